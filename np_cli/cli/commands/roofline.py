"""np roofline, and the flags that `np search` shares with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from np_cli.cli.options import Format, FormatOption
from np_cli.cli.output import say, show, show_json
from np_cli.cli.tables import show_table
from np_cli.config.problems import InvalidFiles
from np_cli.config.steps.roofline import RooflineChoices, resolve_roofline
from np_cli.engines.models.source import ModelKind, ModelSource, locate_model, model_kind
from np_cli.engines.search.hardware import HARDWARE
from np_cli.errors import InputError, SettingError
from np_cli.report.tables import Table, show_bytes, show_milliseconds
from np_cli.workspace.arguments import flag_values, model_argument
from np_cli.workspace.layout import find_workspace

if TYPE_CHECKING:
    from np_cli.engines.search.roofline.analysis import Analysis


def flag(name: str, *others: str, **options: Any) -> Any:
    """A long flag that takes `-` or `_` between its words."""
    return typer.Option(*dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}", *others)), **options)


ModelDir = Annotated[str, flag("model_dir", "--model", help="A Hugging Face folder, a hub id or a registered name.")]
HardwareOption = Annotated[
    str, flag("hardware", metavar="|".join((*HARDWARE, "FILE")), help="The GPU that will serve.")
]
TensorParallelSize = Annotated[int | None, flag("tensor_parallel_size", "--tp", "-tp", help="GPUs; by default 1.")]
Isl = Annotated[int | None, flag("isl", help="A request's input tokens; by default 8192.")]
Osl = Annotated[int | None, flag("osl", help="A request's output tokens; by default 1024.")]
Batch = Annotated[int | None, flag("batch", help="The requests that are served at once; by default 128.")]
ModesOption = Annotated[
    list[str] | None,
    flag("modes", metavar="MODE ...", help="Those to try besides native; by default all of the GPU's."),
]
MoreModes = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]  # an option takes only one word
KvCacheQuant = Annotated[bool, flag("kv_cache_quant", help="Also try each candidate with an FP8 KV cache.")]
GpuMemoryUtilization = Annotated[
    float | None, flag("gpu_memory_utilization", help="The share of a GPU for weights and cache; by default 0.9.")
]
TrustCodeFlag = Annotated[bool, flag("trust_code", help="Let the model's own code run.")]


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
    format: FormatOption = Format.TABLE,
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
        from np_cli.engines.search.roofline.analysis import analyze

        analysis = analyze(folder, resolved.settings, trust_code)
    for warning in analysis.warnings:
        say(f"Warning: {warning}")
    if format is Format.JSON:
        show_json(analysis.summary() | {"warnings": analysis.warnings})
    else:
        _show(analysis, top)


def listed_modes(modes: list[str] | None, more_modes: list[str] | None) -> list[str] | None:
    """`--modes a b`, `--modes a,b` and `--modes a --modes b` are the same."""
    if more_modes and not modes:
        raise InputError(f"`{more_modes[0]}` belongs to no flag.", "Put its flag before it; `--help` lists them.")
    return [*modes, *(more_modes or ())] if modes else None


def checkpoint_argument(model_dir: str) -> ModelSource:
    """A model's config.json stands for its folder."""
    folder = str(Path(model_dir).parent) if Path(model_dir).name == "config.json" else model_dir
    source = model_argument(folder, find_workspace(Path.cwd()), None, ()).source
    if model_kind(source.path) is not ModelKind.HUGGING_FACE:
        raise InputError("This is not a Hugging Face model.", "Give a folder with a config.json.", model_dir)
    return source


@contextmanager
def naming_flags() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise at_its_flag(error) from error


def at_its_flag(error: SettingError) -> InputError:
    return InputError(error.problem, error.fix, f"--{error.key[0].replace('_', '-')}" if error.key else error.where)


def _show(analysis: "Analysis", top: int) -> None:
    layout, settings, baseline = analysis.layout, analysis.settings, analysis.baseline
    size = f"{layout.parameters / 1e9:.2f} B" if layout.parameters >= 1e9 else f"{layout.parameters / 1e6:.2f} M"
    show(
        f"{layout.model_type}, {size} parameters, on {settings.tensor_parallel_size} x {settings.hardware.description}"
    )
    show(f"{settings.batch} requests at once, each of {settings.isl} tokens in and {settings.osl} out")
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
