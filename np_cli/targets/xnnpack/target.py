"""What XNNPACK can run, through ExecuTorch. Nothing heavy is imported."""

from pathlib import Path

from np_cli.formats.schemes import Scheme
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.quantize.graph.settings import KernelSupport
from np_cli.targets.graphs import GraphSupport
from np_cli.targets.target import Target
from np_cli.targets.xnnpack.backend import PTE_FILE, ExecuTorch, XnnpackPrograms

KERNELS = KernelSupport(
    "XNNPACK",
    schemes=(Scheme.W8_A8, Scheme.W8_A8_DYNAMIC, Scheme.W4_A8_DYNAMIC),
    int8_groups=False,
    dynamic_tensor_ranges=False,
    most_gptq_inputs=1024,
    meaningless=(
        ("portable", "`portable` chooses among ONNX operators, and the target xnnpack gives a .pte."),
        ("instruction_set", "`instruction_set` has no meaning for XNNPACK: one .pte is right on every processor."),
        ("float_type", "XNNPACK computes the float parts in the model's own type."),
    ),
    unused_techniques=(
        "outlier_channels",
        "patch_convolutions",
        "fused_attention",
        "separate_norms",
        "padded_channels",
        "linear_convolutions",
    ),
)


def _loading(folder: Path) -> str:
    program = f"Runtime.get().load_program({str(folder / PTE_FILE)!r})"
    return f"from executorch.runtime import Runtime\nmodel = {program}.load_method('forward')"


XNNPACK = Target(
    "xnnpack",
    "XNNPACK",
    library="executorch",
    usual_steps="go,gq",
    graphs=GraphSupport(
        PTE_FILE, ExecuTorch(), KERNELS, PROGRAM_HANDLERS, PROGRAM_HANDLERS, programs=XnnpackPrograms()
    ),
    extra="executorch",
    loading=_loading,
    is_timed_here=False,  # it is for phones
)
