"""The adapters of a model of several graphs. Each component goes through the engines of a single graph."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from np_cli.data.card import copy_companions
from np_cli.data.samples import Samples
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.machine.instruction_set import required_instruction_set
from np_cli.measure.components.answer import answer
from np_cli.measure.components.evaluate import evaluate_pipelines
from np_cli.measure.components.profile import profile_pipelines
from np_cli.measure.profile import TimingRequest
from np_cli.models.components.describe import describe_components
from np_cli.models.components.loading import ComponentSamples, open_pipeline
from np_cli.models.components.prepare import export_checkpoint, prepare_components
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.session import ModelFile
from np_cli.optimize.conversion import OptimizingConversion
from np_cli.optimize.graph import optimize_graph
from np_cli.optimize.handlers.program.report import read_program_report
from np_cli.optimize.settings import OptimizeSettings
from np_cli.progress import Progress
from np_cli.quantize.graph import driver
from np_cli.quantize.graph.components.check import check_pipeline
from np_cli.quantize.graph.components.sensitivity import rank_together
from np_cli.quantize.graph.components.settings import ComponentPlan, divide_settings
from np_cli.quantize.graph.sensitivity import NothingQuantized, analyze_sensitivity
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.search.graph.automatic import MixSearch
from np_cli.steps import prepare_model
from np_cli.steps.check_inputs import check_sets
from np_cli.steps.checkpoints import model_folder, stored_components, stored_folder
from np_cli.steps.evaluate import compare
from np_cli.steps.graph_quantize import (
    check_names,
    highlights,
    list_modules,
    quantizing_samples,
    refuse_windows,
    unmet_budget,
)
from np_cli.steps.jobs import (
    CheckJob,
    Context,
    EvaluateJob,
    ExportJob,
    GenerateJob,
    ModulesJob,
    Outcome,
    PrepareJob,
    ProfileJob,
    SensitivityJob,
    StepJob,
)
from np_cli.steps.samples import open_data, random_data, step_samples
from np_cli.summaries.graph_optimize import OptimizedComponents
from np_cli.summaries.graph_quantize import ComponentsSummary, QuantizeSummary, SearchedModules
from np_cli.summaries.stored import as_stored
from np_cli.targets.lookup import decoder_backend, graph_support


def check(job: CheckJob, context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    describe_components(job.model, context.output, trust_code=context.trust_code)
    return check_sets(job, context)


def prepare(job: PrepareJob, context: Context) -> Outcome:
    return prepare_model.run(
        job, context, partial(prepare_components, keep_integers=decoder_backend(job.target).keep_integers)
    )


def export(job: ExportJob, context: Context) -> Outcome:
    source = replace(job.source, path=str(model_folder(job.model, context)), revision=None)
    prepared, kept = export_checkpoint(
        source,
        context.output,
        OptimizingConversion(job.program_handlers, context.output),
        decoder_backend(job.target).keep_integers,
        job.device,
        context.trust_code,
        context.progress,
    )
    return Outcome(as_stored(prepared.summary(kept)), prepared.warnings)


def optimize(job: StepJob[OptimizeSettings], context: Context) -> Outcome:
    pipeline, samples = open_pipeline(job.input_model, job.device), step_samples(job)
    summaries, warnings, lines = {}, list[str](), []
    for component in pipeline.card.components:
        result = optimize_graph(
            job.input_model / component.file,
            context.output / component.file,
            job.settings.pattern_handlers,
            samples and ComponentSamples(pipeline, component.name, samples, with_usual_call=True),
            job.device,
            _named(context.progress, component.name),
            read_program_report(job.input_model, component.name),
        )
        summaries[component.name] = result.summary
        warnings += _about(component.name, result.warnings)
        lines.append(f"{component.name}: {result.summary.highlight()}")
    copy_companions(job.input_model, context.output)
    return Outcome(as_stored(OptimizedComponents(summaries)), warnings, lines)


def quantize(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Each component is calibrated among the others in float, so its settings change no other's file."""
    plans, pipeline = _plans(job.input_model, job.settings), open_pipeline(job.input_model, job.device)
    summaries: dict[str, QuantizeSummary] = {}
    warnings, lines, unmet, searched = list[str](), list[str](), list[str](), dict[str, str]()
    ruined: list[str] = []
    for plan in plans:
        name, file = plan.component.name, plan.component.file
        source, destination = job.input_model / file, context.output / file
        if plan.settings is None:
            save_graph(load_graph(source), destination)
            lines.append(f"{name}: left as it was")
            continue
        samples = _samples(job, plan.settings, plan.num_samples)
        timed_on = pipeline.usual_call(name, next(samples.batches())) if plan.settings.budget else None
        with plan.locating(job.settings):
            quantizer = graph_support(job.target).runtime.open_quantizer(source, plan.settings, job.device)
            search, progress = MixSearch(pipeline.card.labels, timed_on), _named(context.progress, name)
            result = driver.quantize(
                quantizer, destination, ComponentSamples(pipeline, name, samples), search, progress
            )
        ruined += _about(name, result.ruined)
        summaries[name] = result.summary
        warnings += _about(name, result.warnings)
        lines += _about(name, highlights(result, job.target))
        if found := result.summary.automatic:
            searched |= {f"{name}/{module}": precision for module, precision in found.modules.items()}
            # A part of the step's budget may be missed while the whole is met, which the pipeline's check decides.
            (warnings if plan.divides_budget else unmet).extend(_about(name, unmet_budget(found)))
    del pipeline
    if not summaries:
        warnings.append("Every component has `scheme: FLOAT`, so the model is no smaller or faster.")

    copy_companions(job.input_model, context.output)
    whole, findings = check_pipeline(
        stored_components(job.input_model),
        ModelFile(context.output, graph_support(job.target).runtime),
        _samples(job, job.settings),
        job.settings.budget,
        job.device,
        context.progress,
    )
    if whole.token_agreement is not None:
        inputs = "random inputs" if whole.random_inputs else "calibration samples"
        lines.append(f"The pipeline chooses {whole.token_agreement:.1%} of its source's tokens on {inputs}")
    instruction_set = required_instruction_set(str(each.instruction_set) for each in summaries.values())
    summary = ComponentsSummary(
        job.settings.scheme, instruction_set, summaries, whole, SearchedModules(searched) if searched else None
    )
    # A component's own check names the cause, where it finds the ruin.
    return Outcome(
        as_stored(summary), [*warnings, *findings.warnings], lines, [*unmet, *whole.unmet], ruined or findings.ruined
    )


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """Finds the components, names and ids that the model does not have, before any step runs."""
    for plan in _plans(job.input_model, job.settings):
        if plan.settings and plan.own_rules:
            with plan.locating(job.settings):
                source = job.input_model / plan.component.file
                opener = partial(graph_support(job.target).runtime.open_quantizer, source, device=CPU)
                check_names(opener, replace(plan.settings, rules=plan.own_rules))
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    rows = []
    for plan in _plans(job.input_model, job.settings):
        name, source = plan.component.name, job.input_model / plan.component.file
        searched = {
            key.removeprefix(f"{name}/"): precision
            for key, precision in (job.search_result or {}).items()
            if key.startswith(f"{name}/")
        }
        with plan.locating(job.settings):
            quantizer = graph_support(job.target).runtime.open_quantizer(
                source, plan.settings or QuantizeSettings(), CPU
            )
            listed = list_modules(quantizer, searched or None)
        if plan.settings is None:
            in_float = partial(replace, precision="float", chosen_by="the component's scheme")
            listed = [row if (row.id, row.name) in quantizer.kept else in_float(row) for row in listed]
        rows += [{"component": name, **asdict(row)} for row in listed]
    return Outcome({"modules": rows})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    """Every module's error is read at the pipeline's end, so all are ranked together."""
    step, found = job.step, {}
    pipeline = open_pipeline(step.input_model, step.device)
    for plan in _plans(step.input_model, step.settings):
        if plan.settings is not None:
            name, settings = plan.component.name, replace(plan.settings, automatic=None)
            samples = ComponentSamples(pipeline, name, _samples(step, settings, plan.num_samples))
            source, progress = step.input_model / plan.component.file, _named(context.progress, name)
            with plan.locating(step.settings), suppress(NothingQuantized):
                driver.require_data(settings, samples)
                quantizer = graph_support(step.target).runtime.open_quantizer(source, settings, step.device)
                found[name] = analyze_sensitivity(quantizer, samples, job.metric, job.samples, progress)
    if not found:
        raise InputError("These settings leave every component in float.", "Give one that has weights a `scheme`.")
    return Outcome({**asdict(rank_together(found, job.metric)), "random_inputs": step.data is None})


def profile(job: ProfileJob, context: Context) -> Outcome:
    requests = [
        TimingRequest(stored_folder(each.model), each.num_executions, each.timeout, device=job.device)
        for each in job.entries
    ]
    samples = open_data(job.data, requests[0].model) if job.data else random_data(requests[0].model)
    results = profile_pipelines(
        requests, [stored_components(each.model).runtime for each in job.entries], samples, progress=context.progress
    )
    return Outcome({"entries": [asdict(result) for result in results]})


def evaluate(job: EvaluateJob, context: Context) -> Outcome:
    return compare(job, context, stored_components, evaluate_pipelines)


def generate(job: GenerateJob, context: Context) -> Outcome:
    """The prompt is a text, or the path of a sound."""
    answers = (answer(stored_components(model), job.prompt, job.max_tokens, job.device) for model in job.models)
    return Outcome({"answers": [asdict(each) for each in answers]})


def _plans(model: Path, settings: QuantizeSettings) -> list[ComponentPlan]:
    refuse_windows(settings)
    plans = divide_settings(model, settings)
    for plan in plans:
        with plan.locating(settings):
            refuse_windows(plan.settings or settings)
    return plans


def _samples(job: StepJob[QuantizeSettings], settings: QuantizeSettings, count: int | None = None) -> Samples:
    return quantizing_samples(replace(job, settings=settings, num_samples=count or job.num_samples))


def _named(progress: Progress, component: str) -> Progress:
    return lambda activity, done, total: progress(f"{component}: {activity}", done, total)


def _about(component: str, lines: Iterable[str]) -> list[str]:
    return [f"{component}: {line}" for line in lines]
