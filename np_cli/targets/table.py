"""The table of targets. No other code outside a target's own folder names one."""

from np_cli.errors import InputError, did_you_mean
from np_cli.targets.onnxruntime.target import ONNXRUNTIME
from np_cli.targets.target import Target
from np_cli.targets.vllm.target import VLLM
from np_cli.targets.xnnpack.target import XNNPACK

TARGETS = {target.name: target for target in (ONNXRUNTIME, XNNPACK, VLLM)}
DEFAULT_TARGET = ONNXRUNTIME.name


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"Unknown target `{name}`.", f"{did_you_mean(name, TARGETS)}Available: {', '.join(TARGETS)}.")
    return TARGETS[name]
