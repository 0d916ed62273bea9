"""np search"""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import say, show, show_json, warn
from np_cli.cli.progress import ProgressDisplay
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
from np_cli.config.steps.kind import Resolved
from np_cli.config.steps.mixed_precision_search import SearchChoices, resolve_search
from np_cli.errors import InputError
from np_cli.machine.devices import passed_over_gpu, resolve_devices
from np_cli.report.tables import Table, show_bytes
from np_cli.runner.destination import Destination
from np_cli.runner.search import (
    Delivery,
    check_destination,
    check_export,
    check_for_export,
    deliver_export,
    deliver_mix,
    run_search,
    search_job,
)
from np_cli.search.export.formats import ExportFormat
from np_cli.search.hardware import HARDWARE
from np_cli.search.settings import DEFAULT_WINDOWS, SearchSettings
from np_cli.summaries.search import stage_label
from np_cli.workspace.arguments import asked_device, dataset_argument, flag_name, flag_values, naming_flags
from np_cli.workspace.layout import find_workspace
from np_cli.workspace.sources import pointing_at

_BUDGET_NOT_MET = 3


def command(
    context: typer.Context,
    model_dir: ModelDir,
    hardware: Annotated[
        str | None, flag("hardware", metavar="|".join((*HARDWARE, "FILE")), help="The GPU that will serve.")
    ] = None,
    tensor_parallel_size: TensorParallelSize = None,
    isl: Isl = None,
    osl: Osl = None,
    batch: Batch = None,
    modes: ModesOption = None,
    more_modes: MoreModes = None,
    kv_cache_quant: KvCacheQuant = False,
    gpu_memory_utilization: GpuMemoryUtilization = None,
    engine: Annotated[str | None, flag("engine", metavar="vllm|torch", help="By default vllm, if installed.")] = None,
    gpu_device: Annotated[str | None, flag("gpu_device", help="Where it runs: auto, cpu or cuda:N.")] = None,
    eval_metric: Annotated[
        str | None, flag("eval_metric", metavar="gsm8k|ppl|kld|TASK", help="Or any lm-eval task; by default gsm8k.")
    ] = None,
    eval_data: Annotated[str | None, flag("eval_data", help="The task's questions, or text for ppl and kld.")] = None,
    limit: Annotated[
        int | None, flag("limit", help=f"The first N; by default all questions, or {DEFAULT_WINDOWS} windows.")
    ] = None,
    num_fewshot: Annotated[int | None, flag("num_fewshot", help="Examples in a task's prompt.")] = None,
    max_tokens: Annotated[int | None, flag("max_tokens", help="The most in a generated answer.")] = None,
    apply_chat_template: Annotated[bool, flag("apply_chat_template", help="Ask as a conversation.")] = False,
    sequence_length: Annotated[int | None, flag("sequence_length", help="A window's tokens; by default 512.")] = None,
    calibration: Annotated[str | None, flag("calibration", help="Text; by default the task's training text.")] = None,
    calibration_windows: Annotated[int | None, flag("calibration_windows", help="By default 16.")] = None,
    max_drop: Annotated[float | None, flag("max_drop", help="Relative, or nats for kld; by default 0.02.")] = None,
    max_configs: Annotated[int | None, flag("max_configs", help="The most mixes of whole partitions to try.")] = None,
    exhaustive: Annotated[bool, flag("exhaustive", help="Evaluate every candidate.")] = False,
    refine: Annotated[bool, flag("refine", help="Go on to choose a mode for each layer's fused groups.")] = False,
    export_best_model: Annotated[bool, flag("export_best_model", help="Write a checkpoint, not just the mix.")] = False,
    file2file_quantization: Annotated[
        bool, flag("file2file_quantization", help="Leave out whatever needs calibration.")
    ] = False,
    export_format: Annotated[
        str | None, flag("export_format", metavar="quark|compressed-tensors", help="By default quark.")
    ] = None,
    output_dir: Annotated[Path | None, flag("output_dir", help="By default <model>-mixed, in this folder.")] = None,
    from_mix: Annotated[Path | None, flag("from_mix", help="Export an earlier mix.json, and search nothing.")] = None,
    force: Annotated[bool, flag("force", help="Replace files of the same names, and np's earlier export.")] = False,
    trust_code: TrustCodeFlag = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    given = {key: context.params[key] for key in SearchChoices.model_fields}
    flags = {key: value for key, value in given.items() if value is not None and value is not False and value != ()}
    if listed := listed_modes(modes, more_modes):
        flags["modes"] = listed
    model, workspace = checkpoint_argument(model_dir), find_workspace()
    destination = Destination(
        (output_dir or Path(f"{Path(model.path).name}-mixed")).expanduser(), force, "--output-dir"
    )
    if from_mix:
        chosen_format = _format_alone(flags | ({"gpu_device": gpu_device} if gpu_device else {}))
        with naming_flags(), ProgressDisplay() as display:
            check_destination(destination, model, trust_code)
            delivery: Delivery | None = deliver_export(model, from_mix, chosen_format, destination, display, trust_code)
        _conclude({}, [], delivery, format)
        return
    with naming_flags(), ProgressDisplay() as display:
        resolved = _resolve(flags)
        settings = resolved.settings
        texts = {key: dataset_argument(flags[key]).source for key in resolved.datasets}
        job = search_job(model, settings, texts, _devices(gpu_device))
        early = settings.narrowed()[1]
        warn(*early)
        check_destination(destination, model, trust_code)
        if export_best_model:
            check_export(model, settings, trust_code)
        for_export = partial(check_for_export, destination, model, trust_code=trust_code)
        check = for_export if export_best_model else destination.check_for_mix
        record, folder = run_search(job, workspace, display, trust_code, check)
    warn(*(warning for warning in record.warnings if warning not in early))
    if format is OutputFormat.TABLE:
        _show(record.summary)
        show("\n".join(record.highlights))
    if record.unmet:
        delivery = None
    elif export_best_model:
        with ProgressDisplay() as display:
            delivery = deliver_export(model, folder, None, destination, display, trust_code)
    else:
        delivery = deliver_mix(folder, destination)
    _conclude({**record.summary, "unmet": record.unmet}, record.warnings, delivery, format)
    if record.unmet:
        say(f"Not met: {' '.join(record.unmet)} Nothing is exported.")
        raise typer.Exit(_BUDGET_NOT_MET)


def _resolve(flags: dict[str, Any]) -> Resolved[SearchSettings]:
    if "hardware" not in flags:
        raise InputError("No GPU is named.", f"Choose from {', '.join(HARDWARE)}, or name a file.", "--hardware")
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


def _format_alone(flags: dict[str, Any]) -> ExportFormat | None:
    if unused := sorted(flags.keys() - {"export_format", "export_best_model", "file2file_quantization"}):
        raise InputError("With --from-mix, nothing is searched.", "Remove it.", flag_name(unused[0]))
    return flag_values(SearchChoices, export_format=flags.get("export_format")).export_format


def _conclude(summary: dict[str, Any], warnings: list[str], delivery: Delivery | None, format: OutputFormat) -> None:
    later = [warning for warning in (delivery.warnings if delivery else ()) if warning not in warnings]
    warn(*later)
    if format is OutputFormat.JSON:
        written = {"output_dir": delivery and delivery.folder, "exported": bool(delivery and delivery.serve)}
        show_json(summary | written | {"warnings": [*warnings, *later]})
    elif delivery and delivery.serve:
        show(f"Exported to {delivery.folder}. To serve it: {delivery.serve}")
    elif delivery:
        show(f"Wrote the mix to {delivery.folder}. To export it, add --export_best_model, or use --from_mix.")


def _show(summary: Any) -> None:
    def drop(value: float) -> str:
        return f"{value:.2%}" if summary["drop_is_relative"] else f"{value:.3g}"

    rows = [
        (
            stage_label(each["stage"]),
            each["label"],
            f"{each['decode_tokens_per_second'] / summary['baseline']['decode_tokens_per_second']:.3f}x",
            show_bytes(each["weight_bytes"]),
            f"{each['value']:.5g}",
            f"{each['baseline_value']:.5g}",
            f"{drop(each['drop'])} ({' to '.join(map(drop, each['drop_interval']))})",
            str(each["samples"]),
            ("pass" if each["passed"] else "fail") + ("" if each["is_certain"] else ", uncertain"),
        )
        for each in summary["evaluations"]
    ]
    if rows:
        measured = (summary["metric"], "Baseline", "Drop (95%)", "Samples", "Verdict")
        show_table(Table("", ("Stage", "Mix", "Est. decode", "Weights", *measured), rows))
        show()
