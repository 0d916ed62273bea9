"""The table of targets. No other code outside a target's own folder names one.

An installed package adds a target through an entry point in the group `np_cli.targets`, which names a `Target`.
"""

import warnings
from collections.abc import Iterator
from importlib.metadata import entry_points

from np_cli.errors import InputError, did_you_mean
from np_cli.quantize.llm.settings import CheckpointSupport
from np_cli.targets.llamacpp.target import LLAMACPP
from np_cli.targets.onnxruntime.target import ONNXRUNTIME
from np_cli.targets.openvino.target import OPENVINO
from np_cli.targets.target import Target
from np_cli.targets.vllm.target import FOR_TRANSFORMERS, MIXES, VLLM
from np_cli.targets.xnnpack.target import XNNPACK

_OWN = {target.name: target for target in (ONNXRUNTIME, OPENVINO, XNNPACK, VLLM, LLAMACPP)}


def _installed() -> Iterator[Target]:
    for entry in entry_points(group="np_cli.targets"):
        try:
            target = entry.load()
            if not isinstance(target, Target) or target.name in _OWN:
                raise ValueError("it must be a Target with a name of its own")
            yield target
        except Exception as error:  # another package's fault must not stop every command
            warnings.warn(f"The target {entry.value} is left out: {error}", stacklevel=1)


TARGETS = _OWN | {target.name: target for target in _installed()}
DEFAULT_TARGET = ONNXRUNTIME.name
SERVER, SERVER_MIXES = VLLM, MIXES  # what the mixed-precision search exports for


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"Unknown target `{name}`.", f"{did_you_mean(name, TARGETS)}Available: {', '.join(TARGETS)}.")
    return TARGETS[name]


def checkpoint_support(name: str) -> CheckpointSupport:
    """For a target that runs no checkpoint itself, checkpoints are laid out for transformers."""
    return find_target(name).checkpoints or FOR_TRANSFORMERS
