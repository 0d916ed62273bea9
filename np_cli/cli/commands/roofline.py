"""np roofline"""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import show, show_json, warn
from np_cli.cli.roofline_options import (
    Batch,
    GpuMemoryUtilization,
    Isl,
    KvCacheQuant,
    ModelDir,
    ModesOption,
    MoreModes,
    Osl,
    TensorParallelSize,
    TrustCodeFlag,
    checkpoint_argument,
    flag,
    listed_modes,
)
from np_cli.cli.tables import show_table
from np_cli.config.problems import InvalidFiles
from np_cli.config.steps.roofline import RooflineChoices, resolve_roofline
from np_cli.models.source import locate_model
from np_cli.report.tables import Table, show_bytes, show_milliseconds
from np_cli.report.text import counted
from np_cli.search.hardware import HARDWARE
from np_cli.summaries.stored import as_stored
from np_cli.workspace.arguments import at_its_flag, flag_values, naming_flags

if TYPE_CHECKING:
    from np_cli.search.roofline.analysis import Analysis


HardwareOption = Annotated[
    str, flag("hardware", metavar="|".join((*HARDWARE, "FILE")), help="The GPU that will serve.")
]


def command(
    model_dir: ModelDir,
    hardware: HardwareOption,
    tensor_parallel_size: TensorParallelSize = None,
    isl: Isl = None,
    osl: Osl = None,
    batch: Batch = None,
    modes: ModesOption = None,
    more_modes: MoreModes = None,
    kv_cache_quant: KvCacheQuant = False,
    gpu_memory_utilization: GpuMemoryUtilization = None,
    top: Annotated[int, flag("top", min=1, help="The table's rows besides native; JSON has all.")] = 20,
    trust_code: TrustCodeFlag = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    choices = flag_values(
        RooflineChoices,
        hardware=hardware,
        tensor_parallel_size=tensor_parallel_size,
        isl=isl,
        osl=osl,
        batch=batch,
        modes=listed_modes(modes, more_modes),
        kv_cache_quant=kv_cache_quant,
        gpu_memory_utilization=gpu_memory_utilization,
    )
    with naming_flags():
        resolved = resolve_roofline(choices, RooflineChoices())
        if resolved.errors:
            raise InvalidFiles(list(map(at_its_flag, resolved.errors)))
        folder = locate_model(replace(checkpoint_argument(model_dir), weights=False), trust_code=trust_code).path
        from np_cli.search.roofline.analysis import analyze

        analysis = analyze(folder, resolved.settings, trust_code)
    warn(*analysis.warnings)
    if format is OutputFormat.JSON:
        show_json(as_stored(analysis.summary()) | {"warnings": analysis.warnings})
    else:
        _show(analysis, top)


def _show(analysis: "Analysis", top: int) -> None:
    layout, settings, baseline = analysis.layout, analysis.settings, analysis.baseline
    size = f"{layout.parameters / 1e9:.2f} B" if layout.parameters >= 1e9 else f"{layout.parameters / 1e6:.2f} M"
    show(
        f"{layout.model_type}, {size} parameters, on {settings.tensor_parallel_size} x {settings.hardware.description}"
    )
    show(f"{counted(settings.batch, 'request')} at once, each of {settings.isl} tokens in and {settings.osl} out")
    rows = [
        (
            str(rank),
            *each.mix.modes.values(),
            f"{each.decode_tokens_per_second:,.0f}",
            f"{each.decode_tokens_per_second / baseline.decode_tokens_per_second:.2f}x",
            f"{each.prefill_tokens_per_second:,.0f}",
            show_milliseconds(each.predicted_ms_per_token),
            show_bytes(each.weight_bytes),
            "yes" if each.fits else f"to batch {each.largest_batch}" if each.largest_batch else "no",
        )
        for rank, each in enumerate(analysis.estimates, 1)
        if rank <= top or each is baseline
    ]
    columns = ("", *baseline.mix.modes, "Decode tok/s", "Gain", "Prefill tok/s", "Per token", "Weights", "Fits")
    show()
    show_table(Table("", columns, rows))
    show()
    if len(rows) < len(analysis.estimates):
        show(f"{len(rows)} of {len(analysis.estimates)} candidates; --top shows more, and --format json all.")
    show("`Per token` is a decode step and its share of the other requests' prompts.")
    show(analysis.basis())
