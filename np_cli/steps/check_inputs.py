"""The plan's first task: every sample is read for the model, before anything heavy is done."""

from np_cli.data.dataset import DataSet
from np_cli.errors import InputError, SettingError
from np_cli.models.prepare import describe_model
from np_cli.steps.jobs import CheckJob, Context, Data, Labels, Outcome
from np_cli.steps.samples import open_data, open_with_labels


def run(job: CheckJob, context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    describe_model(job.model, context.output, trust_code=context.trust_code)
    return check_sets(job, context)


def check_sets(job: CheckJob, context: Context) -> Outcome:
    """For the model that `context.output` describes."""
    sets = (("calibration", job.calibration, job.calibration_labels), ("evaluation", job.evaluation, job.labels))
    checked = {role: _check(role, data, labels, context) for role, data, labels in sets if data}
    # The task that evaluates gives the evaluation set's warnings.
    repeated = checked["evaluation"].warnings if "evaluation" in checked else ()
    warnings = [each for samples in checked.values() for each in samples.warnings if each not in repeated]
    return Outcome({f"{role}_samples": len(samples) for role, samples in checked.items()}, warnings)


def _check(role: str, data: Data, labels: Labels, context: Context) -> DataSet:
    samples = open_data(data, context.output)  # first without labels, to tell the two faults apart
    if labels is not Labels.UNUSED:
        try:
            samples, _, _ = open_with_labels(data, context.output, labels)
        except InputError as error:
            if labels is Labels.NEEDED:
                raise SettingError(error.problem, error.fix, error.where, key=(role, "labels")) from error
            fix = f"{error.fix}\n  To go without accuracy, name metrics that need no labels, such as SNR."
            raise InputError(error.problem, fix, error.where) from error
    samples.check(context.progress)
    return samples
