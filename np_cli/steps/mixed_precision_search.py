"""The adapter of mixed_precision_search."""

from dataclasses import replace
from pkgutil import resolve_name

from np_cli.errors import SettingError
from np_cli.machine.devices import CPU, list_devices
from np_cli.search.mix import write_mix
from np_cli.search.pipeline import SearchContext, search
from np_cli.search.record import write_record
from np_cli.search.samples import Text, Texts
from np_cli.search.settings import SearchSettings, TextMetric
from np_cli.steps.checkpoints import model_folder
from np_cli.steps.jobs import CheckpointJob, Context, Outcome
from np_cli.summaries.stored import as_stored
from np_cli.targets.table import SERVER


def run(job: CheckpointJob[SearchSettings], context: Context) -> Outcome:
    checkpoint, devices = model_folder(job.model, context), _ranks(job)
    settings = replace(job.settings, roofline=replace(job.settings.roofline, tensor_parallel_size=len(devices)))
    context.resume.mkdir(parents=True, exist_ok=True)
    where = SearchContext(context.resume, devices, context.progress, context.trust_code)
    result = search(checkpoint, settings, _texts(job), where)
    summary, warnings, highlights = as_stored(result.summary()), [*result.warnings], result.highlights()
    if result.mix is None:
        return Outcome(summary, warnings, highlights, [result.unmet or ""])
    if settings.export_best_model:
        export_mix, format = resolve_name(SERVER.mix_exporter), settings.export_format
        exported = export_mix(checkpoint, result.mix, context.output, format, context.progress, context.trust_code)
        warnings += [warning for warning in exported.warnings if warning not in warnings]
        highlights.append(" ".join((f"Exported as {format}, for", *SERVER.serve_command, *exported.serve_flags)))
    else:
        write_mix(result.mix, context.output)
    write_record(context.output, summary, settings.export_format)
    return Outcome(summary, warnings, highlights)


def _texts(job: CheckpointJob[SearchSettings]) -> Texts:
    """The project's calibration set stands in for either, so that its evaluation set stays unseen."""
    project = Text(job.data.source, job.data.part.value) if job.data else None
    judged, calibration = (
        Text(job.datasets[key]) if key in job.datasets else project for key in ("eval_data", "calibration")
    )
    return Texts(judged if isinstance(job.settings.metric, TextMetric) else None, calibration)


def _ranks(job: CheckpointJob[SearchSettings]) -> tuple[str, ...]:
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
