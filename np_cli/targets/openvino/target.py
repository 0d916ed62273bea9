"""What OpenVINO can run. Nothing heavy is imported."""

from pathlib import Path

from np_cli.formats.schemes import Scheme
from np_cli.optimize.handlers.catalog import CPU_HANDLERS, HANDLER_NAMES
from np_cli.quantize.graph.settings import KernelSupport
from np_cli.targets.graphs import GraphSupport
from np_cli.targets.openvino.backend import IrConverter, OpenVino
from np_cli.targets.target import Target, variable_for

KERNELS = KernelSupport(
    "OpenVINO",
    schemes=(Scheme.W8_A16, Scheme.W8_A8, Scheme.W8_A8_DYNAMIC, Scheme.W4_A16),
    int8_groups=False,
    dynamic_tensor_ranges=False,
    pads_channels=True,
    meaningless=(("portable", "`portable` chooses among ONNX operators, and the target openvino gives model.xml."),),
    unused_techniques=("fused_attention", "separate_norms", "padded_channels"),
)


def _loading(folder: Path) -> str:
    from np_cli.targets.openvino.session import compile_settings, read_model

    lines = ["import openvino", "core = openvino.Core()"]
    for file in sorted(folder.glob("*.xml")):
        settings = compile_settings(read_model(file))
        lines.append(f"{variable_for(file)} = core.compile_model({str(file)!r}, 'CPU', {settings})")
    return "\n".join(lines)


OPENVINO = Target(
    "openvino",
    "OpenVINO",
    library="openvino",
    usual_steps="go,gq",
    graphs=GraphSupport("model.xml", OpenVino(), KERNELS, HANDLER_NAMES, CPU_HANDLERS, converter=IrConverter()),
    extra="openvino",
    loading=_loading,
)
