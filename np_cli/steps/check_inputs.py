"""The plan's first task: every sample is read for the model, before anything heavy is done."""

from np_cli.engines.models.prepare import describe_model
from np_cli.errors import InputError, SettingError
from np_cli.steps.jobs import CheckJob, Context, Labels, Outcome
from np_cli.steps.samples import open_data, open_with_labels


def run(job: CheckJob, context: Context) -> Outcome:
    context.progress("Reading the model", 0, 0)
    describe_model(job.model, context.output, trust_code=context.trust_code)
    counts = {}
    if job.calibration:
        samples = open_data(job.calibration, context.output)
        samples.check(context.progress)
        counts["calibration_samples"] = len(samples)
    if job.evaluation:
        samples = open_data(job.evaluation, context.output)  # first without labels, to tell the two faults apart
        try:
            if job.labels is not Labels.UNUSED:
                samples, _, _ = open_with_labels(job.evaluation, context.output, job.labels)
        except InputError as error:
            raise SettingError(error.problem, error.fix, error.where, key=("labels",)) from error
        samples.check(context.progress)
        counts["evaluation_samples"] = len(samples)
    return Outcome(counts)
