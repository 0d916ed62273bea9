"""The adapter of ffn_quantize."""

from dataclasses import replace

from np_cli.data.card import MODEL_FILE, copy_companions
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.quantize.graph.ffn.layer_errors import layer_rows
from np_cli.quantize.graph.ffn.listing import describe_listing, list_ffns
from np_cli.quantize.graph.ffn.pipeline import check_rules, quantize_ffns
from np_cli.quantize.graph.ffn.settings import FfnSettings
from np_cli.steps.jobs import Context, Outcome, StepJob
from np_cli.steps.samples import step_samples
from np_cli.summaries.stored import as_stored


def run(job: StepJob[FfnSettings], context: Context) -> Outcome:
    source, destination = job.input_model / MODEL_FILE, context.output / MODEL_FILE
    copy_companions(job.input_model, context.output)
    if job.settings.list_only:
        listing = list_ffns(source, job.settings.layer_filter)
        save_graph(load_graph(source), destination)
        return Outcome(as_stored(listing), (), describe_listing(listing))
    samples = step_samples(job)
    result = quantize_ffns(source, destination, job.settings, samples, job.device, context.progress)
    runs_here = result.summary.check is not None
    layers = layer_rows(source, destination, samples if runs_here else None, job.device, context.progress)
    summary = as_stored(replace(result.summary, layers=layers))
    return Outcome(summary, result.warnings, result.highlights(), ruined=result.ruined)


def check(job: StepJob[FfnSettings], context: Context) -> Outcome:
    check_rules(job.input_model / MODEL_FILE, job.settings)
    return Outcome()
