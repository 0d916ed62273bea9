"""The adapters of the target xnnpack. Its models are model.pte files, all lowered from one captured program."""

from dataclasses import asdict
from typing import Any

from np_cli.data.card import copy_companions
from np_cli.optimize.handlers.program.report import read_program_report, write_program_report
from np_cli.quantize.graph.check import describe_check
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.steps.jobs import Context, LowerJob, ModulesJob, Outcome, SensitivityJob, StepJob
from np_cli.steps.quantizing import (
    highlights,
    quantizing_samples,
    refuse_others_settings,
    unmet_budget,
)
from np_cli.steps.samples import random_data, step_samples
from np_cli.targets.xnnpack.backend import PTE_FILE
from np_cli.targets.xnnpack.pipeline import analyze_sensitivity, list_modules, lower_float, quantize_program


def prepare(job: LowerJob, context: Context) -> Outcome:
    result = lower_float(job.program, context.output / PTE_FILE, context.progress)
    copy_companions(job.program, context.output)
    if report := read_program_report(job.program):
        write_program_report(report, context.output)
    return Outcome(_with_not_delegated(asdict(result)), highlights=[str(result.delegation)])


def quantize(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    """`job.input_model` is the program's folder, as below."""
    samples, destination = quantizing_samples(job), context.output / PTE_FILE
    result = quantize_program(job.input_model, destination, _checked(job.settings), samples, context.progress)
    copy_companions(job.input_model, context.output)
    unmet = unmet_budget(result.summary.automatic)
    lines = [*highlights(result.summary), str(result.summary.delegation), *describe_check(result.summary.check)]
    return Outcome(_with_not_delegated(asdict(result.summary)), result.warnings, lines, unmet, result.ruined)


def check_rules(job: StepJob[QuantizeSettings], context: Context) -> Outcome:
    list_modules(job.input_model, _checked(job.settings), None)
    return Outcome()


def modules(job: ModulesJob, context: Context) -> Outcome:
    rows = list_modules(job.input_model, _checked(job.settings), job.search_result)
    return Outcome({"modules": [asdict(row) for row in rows]})


def sensitivity(job: SensitivityJob, context: Context) -> Outcome:
    step = job.step
    samples = step_samples(step) or random_data(step.input_model)
    settings = _checked(step.settings)
    found = analyze_sensitivity(step.input_model, settings, samples, job.metric, job.samples, context.progress)
    return Outcome({**asdict(found), "random_inputs": samples.is_random})


def _checked(settings: QuantizeSettings) -> QuantizeSettings:
    refuse_others_settings(settings)
    return settings


def _with_not_delegated(summary: dict[str, Any]) -> dict[str, Any]:
    return summary | {"not_delegated": summary["delegation"].pop("not_delegated")}
