"""The adapter of mixed_precision_search."""

import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name

from np_cli.errors import SettingError
from np_cli.machine.devices import CPU, list_devices
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.costs import estimate_search
from np_cli.search.discovery import check_model, read_layout
from np_cli.search.evaluations import NATIVE
from np_cli.search.export_formats import SERVE_IT, refusal
from np_cli.search.measuring import beside_estimate, workload_for
from np_cli.search.mix import Mix, write_mix
from np_cli.search.pipeline import SearchContext, search
from np_cli.search.plan import plan_search
from np_cli.search.record import write_record
from np_cli.search.results import SearchResult
from np_cli.search.samples import Text, Texts, load_samples
from np_cli.search.settings import SearchSettings, TextMetric
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import CheckpointJob, Context, Outcome
from np_cli.summaries.search import MeasuredSpeed, Measurement
from np_cli.summaries.stored import as_stored
from np_cli.targets.table import SERVER, SERVER_MIXES

Job = CheckpointJob[SearchSettings]


def run(job: Job, context: Context) -> Outcome:
    checkpoint, devices = model_folder(job.model, context), _ranks(job)
    settings, device = _on_ranks(job, len(devices)), _description(devices[0])
    is_at_hand = bool(settings.engine.backend) and devices[0] != CPU and settings.roofline.hardware.is_device(device)
    measures = is_at_hand if settings.measure_speed is None else settings.measure_speed
    context.resume.mkdir(parents=True, exist_ok=True)
    visible = dict(os.environ)  # before the engine changes it
    where = SearchContext(context.resume, devices, context.progress, context.trust_code, frees_devices=measures)
    result = search(checkpoint, settings, _texts(job), where)
    if (mix := result.mix) is None:
        return Outcome(as_stored(result.summary()), result.warnings, result.highlights(), [result.unmet or ""])
    layout, format, warnings = result.weights.source.layout, result.settings.roofline.server.format, [*result.warnings]
    command = resolve_name(SERVER_MIXES.command)(layout, mix, format, result.deployment)
    if settings.export_best_model:
        _export(result, mix, context.output, context)
    else:
        write_mix(mix, context.output)
        if mix.algorithm is not Algorithm.RTN:
            result.weights.save(mix, context.output)
    is_exportable = not refusal(format, layout.groups, mix)
    unmet = []
    if measures and is_exportable:
        measured, has_baseline = _measure(result, mix, device, devices, visible, context)
        result = replace(result, measured=measured)
        if has_baseline and not measured:
            unmet.append(f"{SERVER.title} serves the original here, but not the best mix. The log has its error.")
    if measures and not (result.measured or unmet):
        why = f"{SERVER.title} did not start, as the log shows" if is_exportable else "the mix cannot be exported"
        warnings.append(f"The speed is not measured: {why}.")
    write_record(context.output, summary := as_stored(result.summary()), format)
    serving = [f"{SERVE_IT} in the {format} format: {command.line('FOLDER')}"] * is_exportable
    return Outcome(summary, [*warnings, *command.warnings], [*result.highlights(), *serving], unmet)


def estimate(job: Job, context: Context) -> Outcome:
    """No weight is read. If this machine has too few GPUs, the estimate is for that many of its own device."""
    folder, ranks = model_folder(job.model, context), len(job.devices) or job.settings.roofline.tensor_parallel_size
    check_model(folder)
    layout, settings = read_layout(folder, context.trust_code), _on_ranks(job, ranks)
    samples = load_samples(settings, folder, _texts(job), context.resume, trust_code=context.trust_code)
    plan = plan_search(layout, settings, samples.calibration is not None)
    costs = estimate_search(folder, layout, plan, samples, (job.device,) * ranks, context.trust_code)
    return Outcome(asdict(costs), plan.warnings)


def _on_ranks(job: Job, ranks: int) -> SearchSettings:
    return replace(job.settings, roofline=replace(job.settings.roofline, tensor_parallel_size=ranks))


def _description(name: str) -> str:
    return next(device.description for device in list_devices() if device.name == name)


def _export(result: SearchResult, mix: Mix, folder: Path, context: Context) -> None:
    format = result.settings.roofline.server.format
    resolve_name(SERVER_MIXES.exporter)(result.weights, mix, folder, format, result.deployment, context.progress)


def _measure(
    result: SearchResult, mix: Mix, device: str, devices: tuple[str, ...], environment: dict[str, str], context: Context
) -> tuple[Measurement | None, bool]:
    """Serves the original and the winner in turn, and also says whether the original started.

    `environment` is the one in which the devices have these names.
    """
    source, roofline = result.weights.source, result.settings.roofline
    assert result.best is not None
    workload = workload_for(source.layout, roofline, result.best.estimate.batch or roofline.batch)

    def timed(title: str, folder: Path, served: Mix, batch: int) -> MeasuredSpeed | None:
        context.progress(f"Timing {title} in a fresh engine", 0, 0)
        format = None if served is NATIVE else roofline.server.format
        command = resolve_name(SERVER_MIXES.command)(source.layout, served, format, result.deployment)
        speed = resolve_name(SERVER_MIXES.timer)(folder, command, replace(workload, batch=batch), devices, environment)
        return speed and beside_estimate(speed, source.layout, roofline, served, workload)

    baseline = timed("the original", source.folder, NATIVE, result.native.batch) if result.native.batch else None
    with tempfile.TemporaryDirectory(dir=context.resume) as scratch:
        folder = context.output if result.settings.export_best_model else Path(scratch)
        if not result.settings.export_best_model:
            _export(result, mix, folder, context)
        best = timed("the best mix", folder, mix, workload.batch)
    lengths = workload.prompt_tokens, workload.context_tokens
    return Measurement(device, *lengths, baseline, best) if best else None, baseline is not None


def _texts(job: Job) -> Texts:
    """The project's calibration set stands in for either, so that its evaluation set stays unseen."""
    project = Text(job.data.source, job.data.part.value) if job.data else None
    judged, calibration = (
        Text(job.datasets[key]) if key in job.datasets else project for key in ("eval_data", "calibration")
    )
    return Texts(judged if isinstance(job.settings.metric, TextMetric) else None, calibration)


def _ranks(job: Job) -> tuple[str, ...]:
    """The devices that are listed, or else as many as there are ranks, from the one that is named."""
    size, key = job.settings.roofline.tensor_parallel_size, ("tensor_parallel_size",)
    if job.devices:
        if not job.settings.engine.backend:
            raise SettingError(
                f"Only {SERVER.title} can share a model between GPUs.", "Name one device.", key=("engine",)
            )
        if size not in (1, len(job.devices)):
            raise SettingError(f"{len(job.devices)} devices are listed, for {size} ranks.", "Make them agree.", key=key)
        return job.devices
    if job.device == CPU or size == 1:
        return (job.device,) * size
    names = [device.name for device in list_devices()]
    if len(found := names[names.index(job.device) :]) < size:
        problem = f"{size} ranks need {size} GPUs, and from {job.device} on this machine has {len(found)}."
        raise SettingError(problem, "Lower it. `np roofline` ranks candidates for any number.", key=key)
    return tuple(found[:size])
