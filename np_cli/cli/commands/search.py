"""np search"""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from np_cli.cli.commands.roofline import ModelDir, TrustCodeFlag, checkpoint_argument, given_flags
from np_cli.cli.flags import declared_flags, either_spelling
from np_cli.cli.loose_flags import loosely_parsed
from np_cli.cli.options import ForceExport, FormatOption, OutputFormat
from np_cli.cli.output import say, show, show_json, warn
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_table
from np_cli.config.steps.kind import Resolved
from np_cli.config.steps.mixed_precision_search import SearchChoices, resolve_search
from np_cli.errors import InputError, RequirementError
from np_cli.machine.devices import passed_over_gpu, resolve_devices
from np_cli.report.tables import costs_table, search_table
from np_cli.runner.destination import Destination
from np_cli.runner.search import Delivery, StandaloneSearch, estimate_search
from np_cli.search.export_formats import SERVE_IT
from np_cli.search.kernels import ExportFormat
from np_cli.search.mix import MIX_FILE
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.settings import SearchSettings
from np_cli.summaries.search import SearchSummary
from np_cli.workspace.arguments import asked_device, dataset_argument, flag_name, flag_values, naming_flags
from np_cli.workspace.sources import pointing_at
from np_cli.workspace.store import Record


@loosely_parsed
@declared_flags(SearchChoices, defaults=[RooflineSettings, SearchSettings], flag=either_spelling)
def command(
    model_dir: ModelDir,
    *,
    gpu_device: Annotated[str | None, either_spelling("gpu_device", help="Where it runs: auto, cpu or cuda:N.")] = None,
    output_dir: Annotated[Path | None, either_spelling("output_dir", help="By default ./<model>-mixed.")] = None,
    from_mix: Annotated[Path | None, either_spelling("from_mix", help="Only export an earlier mix.json.")] = None,
    eval_threshold: Annotated[
        float | None, either_spelling("eval_threshold", help="As in Quark: 1 + max_drop.")
    ] = None,
    dry_run: Annotated[bool, either_spelling("dry_run", help="Only estimate evaluations, time and memory.")] = False,
    force: ForceExport = False,
    trust_code: TrustCodeFlag = False,
    format: FormatOption = OutputFormat.TABLE,
    **flags: Any,
) -> None:
    flags, model = given_flags(flags), checkpoint_argument(model_dir)
    if eval_threshold is not None:
        if "max_drop" in flags or eval_threshold < 1:
            raise InputError("This is 1 + `--max_drop`.", "Give one of them, such as 1.02 for 2%.", "--eval-threshold")
        flags["max_drop"] = round(eval_threshold - 1, 12)
    output_dir = output_dir or Path(f"{Path(model.path).name}-mixed")
    destination = Destination(output_dir.expanduser(), force, "--output-dir")
    if from_mix:
        chosen_format = _format_alone(flags | given_flags({"gpu_device": gpu_device, "dry_run": dry_run or None}))
        with naming_flags(), ProgressDisplay() as display:
            search = StandaloneSearch(model, destination, display, trust_code)
            delivery: Delivery | None = search.deliver_export(from_mix, chosen_format)
        _conclude({}, [], delivery, format)
        return
    with naming_flags(), ProgressDisplay() as display:
        resolved = _resolve(flags)
        settings, devices = resolved.settings, _devices(gpu_device)
        texts = {key: dataset_argument(flags[key]).source for key in resolved.datasets}
        early = settings.narrowed()[1]
        warn(*early)
        if dry_run:
            record = estimate_search(model, settings, texts, devices, display, trust_code)
        else:
            search = StandaloneSearch(model, destination, display, trust_code)
            record, folder = search.run(settings, texts, devices)
    warn(*(warning for warning in record.warnings if warning not in early))
    if dry_run:
        _show_costs(record, devices[0], format)
        return
    if format is OutputFormat.TABLE:
        if record.summary["evaluations"]:
            show_table(search_table(TypeAdapter(SearchSummary).validate_python(record.summary)))
            show()
        show("\n".join(line for line in record.highlights if not line.startswith(SERVE_IT)))
    if not (folder / MIX_FILE).exists():
        delivery = None
    elif settings.export_best_model and not record.unmet:
        with display:
            delivery = search.deliver_export(folder)
    else:
        delivery = search.deliver_mix(folder)
    _conclude({**record.summary, "unmet": record.unmet}, record.warnings, delivery, format)
    if record.unmet:
        say(f"Not met: {' '.join(record.unmet)} Nothing is exported.")
        raise typer.Exit(RequirementError.exit_status)


def _resolve(flags: dict[str, Any]) -> Resolved[SearchSettings]:
    resolved = resolve_search(flag_values(SearchChoices, **flags), SearchChoices())
    if resolved.errors:
        raise resolved.errors[0]
    if resolved.needs_calibration:
        raise InputError(f"{resolved.settings.metric} needs a text.", "Name one, such as a .txt file.", "--eval-data")
    return resolved


def _devices(gpu_device: str | None) -> tuple[str, ...]:
    asked = asked_device(gpu_device)
    if note := passed_over_gpu(asked, for_torch=True):
        say(f"Note: {note}")
    with pointing_at("--gpu-device"):
        return resolve_devices(asked, for_torch=True)


def _show_costs(record: Record, device: str, format: OutputFormat) -> None:
    if format is OutputFormat.JSON:
        show_json({**record.summary, "device": device, "warnings": record.warnings})
    else:
        show_table(costs_table({f"search on {device}": record.summary}))


def _format_alone(flags: dict[str, Any]) -> ExportFormat | None:
    if unused := sorted(flags.keys() - {"export_format", "export_best_model", "file2file_quantization"}):
        raise InputError("With --from-mix, nothing is searched.", "Remove it.", flag_name(unused[0]))
    return flag_values(SearchChoices, export_format=flags.get("export_format")).export_format


def _conclude(summary: dict[str, Any], warnings: list[str], delivery: Delivery | None, format: OutputFormat) -> None:
    later = [warning for warning in (delivery.warnings if delivery else ()) if warning not in warnings]
    warn(*later)
    if format is OutputFormat.JSON:
        written: dict[str, object] = {
            "output_dir": delivery and delivery.folder,
            "exported": bool(delivery and delivery.serve),
        }
        written["serve"] = delivery and delivery.serve
        show_json(summary | written | {"warnings": [*warnings, *later]})
    elif delivery and delivery.serve:
        show(f"Exported to {delivery.folder}. To serve it: {delivery.serve}")
    elif delivery:
        show(f"Wrote the mix to {delivery.folder}. To export it, add --export_best_model, or use --from_mix.")
