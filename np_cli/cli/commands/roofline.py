"""np roofline, and the arguments that `np search` shares with it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from np_cli.cli.flags import declared_flags, either_spelling
from np_cli.cli.loose_flags import loosely_parsed
from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import show, show_json, warn
from np_cli.cli.tables import show_table
from np_cli.config.problems import Problems
from np_cli.config.steps.roofline import RooflineChoices, resolve_roofline
from np_cli.errors import InputError
from np_cli.models.source import ModelKind, ModelSource, locate_model, model_kind
from np_cli.report.tables import candidate_table
from np_cli.report.text import counted
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.summaries.stored import as_stored
from np_cli.workspace.arguments import at_its_flag, flag_values, model_argument, naming_flags

if TYPE_CHECKING:
    from np_cli.search.roofline.analysis import Analysis


ModelDir = Annotated[str, either_spelling("model_dir", help="A Hugging Face folder, a hub id or a registered name.")]
TrustCodeFlag = Annotated[bool, either_spelling("trust_code", help="Let the model's own code run.")]


@loosely_parsed
@declared_flags(RooflineChoices, defaults=[RooflineSettings], flag=either_spelling)
def command(
    model_dir: ModelDir,
    *,
    top: Annotated[int, typer.Option(min=1, help="The table's rows besides native; JSON has all.")] = 20,
    trust_code: TrustCodeFlag = False,
    format: FormatOption = OutputFormat.TABLE,
    **flags: Any,
) -> None:
    choices = flag_values(RooflineChoices, **given_flags(flags))
    with naming_flags():
        resolved = resolve_roofline(choices, RooflineChoices())
        Problems(map(at_its_flag, resolved.errors)).raise_any()
        folder = locate_model(replace(checkpoint_argument(model_dir), weights=False), trust_code=trust_code).path
        from np_cli.search.roofline.analysis import analyze

        analysis = analyze(folder, resolved.settings, trust_code)
    warn(*analysis.warnings)
    if format is OutputFormat.JSON:
        show_json(as_stored(analysis.summary()) | {"warnings": analysis.warnings})
    else:
        _show(analysis, top)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, [])}


def checkpoint_argument(model_dir: str) -> ModelSource:
    """A model's config.json stands for its folder."""
    folder = str(Path(model_dir).parent) if Path(model_dir).name == "config.json" else model_dir
    source = model_argument(folder).source
    if model_kind(source.path) is not ModelKind.HUGGING_FACE:
        raise InputError("This is not a Hugging Face model.", "Give a folder with a config.json.", model_dir)
    return source


def _show(analysis: "Analysis", top: int) -> None:
    layout, settings, baseline = analysis.layout, analysis.settings, analysis.baseline
    size = f"{layout.parameters / 1e9:.2f} B" if layout.parameters >= 1e9 else f"{layout.parameters / 1e6:.2f} M"
    gpus = f"{settings.tensor_parallel_size} x {settings.hardware.description}"
    show(f"{layout.model_type}, {size} parameters, on {gpus}")
    show(f"Up to {counted(settings.batch, 'request')} at once, each of {settings.isl} tokens in and {settings.osl} out")
    table = candidate_table(baseline, analysis.summary().candidates)
    native = table.rows[analysis.estimates.index(baseline)]
    rows = [row for rank, row in enumerate(table.rows, 1) if rank <= top or row is native]
    show()
    show_table(replace(table, rows=rows))
    show()
    if len(rows) < len(analysis.estimates):
        show(f"{len(rows)} of {len(analysis.estimates)} candidates; --top shows more, and --format json all.")
    show("Each row is for the batch that fits. `Per token` is a decode step and its share of the others' prompts.")
    show(analysis.basis())
