"""What ONNX Runtime can run. Nothing heavy is imported."""

from np_cli.data.card import MODEL_FILE
from np_cli.optimize.handlers.catalog import HANDLER_NAMES, USUAL_HANDLERS
from np_cli.quantize.graph.settings import KernelSupport
from np_cli.targets.graphs import GraphSupport
from np_cli.targets.onnxruntime.backend import OnnxDecoders, OnnxRuntime
from np_cli.targets.target import Target

_MEASURED_FASTER = ("PatternHandlerReplaceGatherWithConv",)

ONNXRUNTIME = Target(
    "onnxruntime",
    "ONNX Runtime",
    library="onnxruntime",
    usual_steps="go,gq",
    graphs=GraphSupport(
        MODEL_FILE,
        OnnxRuntime(),
        KernelSupport("ONNX Runtime"),
        HANDLER_NAMES,
        tuple(sorted(USUAL_HANDLERS + _MEASURED_FASTER)),
        decoders=OnnxDecoders(),
        runs_on_gpus=True,
    ),
)
