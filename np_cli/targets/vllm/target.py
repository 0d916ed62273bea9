"""What vLLM can serve. Nothing heavy is imported."""

import shlex

from np_cli.formats.presets import FLOAT_PRESETS, INTEGER_PRESETS
from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.fusions import USUAL_FUSIONS
from np_cli.quantize.llm.settings import CheckpointSupport
from np_cli.search.settings import Engine
from np_cli.targets.target import MixSupport, Target
from np_cli.targets.vllm.kernels import KERNELS

SPARE_POSITIONS = 2  # one for the token that every request samples, and one that `logits` adds

_SCHEMES = (*Scheme, *INTEGER_PRESETS, *FLOAT_PRESETS)

CHECKPOINTS = CheckpointSupport(
    "vLLM",
    writer="np_cli.targets.vllm.writer:VllmWriter",
    schemes=_SCHEMES,
    quantizes_cache=True,
    fusions=USUAL_FUSIONS,
    signed_scales=False,
)
FOR_TRANSFORMERS = CheckpointSupport(
    writer="np_cli.targets.vllm.writer:GuardedWriter", schemes=_SCHEMES, quantizes_cache=True
)
"""Under another target, a checkpoint may still be handed to vLLM, which must then read it rightly or refuse it."""

MIXES = MixSupport(
    KERNELS,
    exporter="np_cli.targets.vllm.export.writer:export_mix",
    command="np_cli.targets.vllm.serving:command_for_mix",
    timer="np_cli.targets.vllm.speed:measure_speed",
    loaders={"quark": "np_cli.targets.vllm.export.quark_reader:load_quark"},
)

VLLM = Target(
    "vllm",
    "vLLM",
    library="vllm",
    usual_steps="aq",
    extra="vllm",
    loading=lambda folder: shlex.join(("vllm", "serve", str(folder))),
    language_cases=tuple({"advanced_quantize[0].scheme": name} for name in (Scheme.W4_A16, Scheme.W8_A16)),
    is_timed_here=False,  # its checkpoints are measured in transformers
    checkpoints=CHECKPOINTS,
    engine=Engine("vllm", "np_cli.targets.vllm.engine", SPARE_POSITIONS),
)
