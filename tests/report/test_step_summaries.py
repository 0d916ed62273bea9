import math

from np_cli.report.model import read_report
from np_cli.report.step_summaries import read_summary
from tests.report.edits import assert_declared, released


def test_every_step_writes_its_declared_summary(graphs, checkpoints):
    for folder in (graphs["int8"], graphs["ffn"], *checkpoints.values()):
        assert_declared(read_report(folder))


def test_null_is_nan_unless_the_field_may_be_none():
    [step] = released("advanced_quantize").steps
    step.summary["proof"]["kld"] = step.summary["modules"][0]["weight_snr_db"] = None
    summary = read_summary(step)
    assert math.isnan(summary.proof.kld) and summary.modules[0].weight_snr_db is None


def test_a_new_key_is_passed_over_and_a_newer_version_is_not_interpreted():
    [step] = released("roofline").steps
    step.summary["new"] = 1
    assert read_summary(step).batch == 128
    assert read_summary(step.model_copy(update={"summary_version": 2})) is None
