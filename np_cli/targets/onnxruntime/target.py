"""What ONNX Runtime can run. Nothing heavy is imported."""

from pathlib import Path

from np_cli.data.card import MODEL_FILE
from np_cli.formats.schemes import Scheme
from np_cli.optimize.handlers.catalog import CPU_HANDLERS, HANDLER_NAMES
from np_cli.quantize.graph.settings import KernelSupport
from np_cli.targets.graphs import GraphSupport
from np_cli.targets.onnxruntime.backend import OnnxDecoders, OnnxRuntime
from np_cli.targets.target import Target, variable_for

KERNELS = KernelSupport(
    "ONNX Runtime",
    meaningless=(("float_type", "ONNX Runtime computes the float parts in the model's own type."),),
    unused_techniques=("linear_convolutions",),
)


def _loading(folder: Path) -> str:
    if (folder / "genai_config.json").exists():
        return f"import onnxruntime_genai\nmodel = onnxruntime_genai.Model({str(folder)!r})"
    sessions = (
        f"{variable_for(file)} = onnxruntime.InferenceSession({str(file)!r})" for file in sorted(folder.glob("*.onnx"))
    )
    return "\n".join(("import onnxruntime", *sessions))


ONNXRUNTIME = Target(
    "onnxruntime",
    "ONNX Runtime",
    library="onnxruntime",
    usual_steps="go,gq",
    loading=_loading,
    language_cases=(
        {
            "steps": ["advanced_quantize", "graph_optimize", "graph_quantize"],
            "graph_quantize[0].scheme": Scheme.W8_A8_DYNAMIC,
        },
        {"steps": ["graph_optimize", "graph_quantize"], "graph_quantize[0].scheme": Scheme.W8_A8_DYNAMIC},
        {"steps": ["graph_optimize", "graph_quantize"], "graph_quantize[0].scheme": Scheme.W8_A16},
    ),
    graphs=GraphSupport(
        MODEL_FILE,
        OnnxRuntime(),
        KERNELS,
        HANDLER_NAMES,
        CPU_HANDLERS,
        decoders=OnnxDecoders(),
        runs_on_gpus=True,
    ),
)
