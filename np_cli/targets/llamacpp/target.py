"""What llama.cpp can run. Nothing heavy is imported."""

import shlex
from dataclasses import replace

from np_cli.formats import ggml
from np_cli.formats.format import Format, Granularity, ScaleType
from np_cli.formats.integers import INT8
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.quantize.llm.settings import CheckpointSupport
from np_cli.targets.target import Target

MODEL_FILE = "model.gguf"
INSTALL = "Install np's extra: `pip install 'np-cli[llamacpp]'`."


def _precision(weights: Format, name: str) -> Precision:
    """llama.cpp's kernels round their inputs to 8 bits, in blocks as long as the weights'."""
    size = weights.row_multiple
    inputs = Format(INT8, Granularity.GROUP, size, ScaleType.FLOAT16 if size == 32 else ScaleType.FLOAT32)
    return Precision(weights, inputs, weight_range=RangeMethod(CalibrationMethod.HISTOGRAM), name=name)


TYPES = {each.name: _precision(each, each.name) for each in ggml.TYPES}
MIXES = {
    name: replace(TYPES[name[:-2]], name=name)
    for name in ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")
}
_DEFAULT = "IQ4_NL"

CHECKPOINTS = CheckpointSupport(
    "llama.cpp",
    writer="np_cli.targets.llamacpp.writer:GgufWriter",
    schemes=tuple(({_DEFAULT: TYPES[_DEFAULT]} | TYPES | MIXES).values()),
    file=MODEL_FILE,
    opener="np_cli.targets.llamacpp.runtime:open_model",
    tokenizer="np_cli.targets.llamacpp.runtime:GgufTokenizer",
    quantizes_tables=True,
    # Q4_0 has IQ4_NL's size and speed, and more error.
    tensor_types=tuple(each for name, each in TYPES.items() if name != "Q4_0"),
)

LLAMACPP = Target(
    "llamacpp",
    "llama.cpp",
    library="llama_cpp",
    package="llama-cpp-python",
    usual_steps="aq",
    extra="llamacpp",
    loading=lambda folder: shlex.join(("llama-cli", "-m", str(folder / MODEL_FILE))),
    language_cases=tuple({"advanced_quantize[0].scheme": name} for name in (_DEFAULT, "Q5_0", "Q8_0")),
    checkpoints=CHECKPOINTS,
)
