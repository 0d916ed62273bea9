import pytest

from np_cli.measure.metrics import Metric, Requirement, judge


@pytest.mark.parametrize(
    ("requirement", "value", "source_value", "met"),
    [
        (Requirement(Metric.SNR, 15), 15, None, True),
        (Requirement(Metric.SNR, 15), 14.9, None, False),
        (Requirement(Metric.SNR, 15), None, None, False),
        (Requirement(Metric.MSE, 0.1), 0.05, None, True),
        (Requirement(Metric.MSE, 0.1), 0.2, None, False),
        (Requirement(Metric.MSE, 0), float("nan"), None, False),
        (Requirement(Metric.F1, max_drop=0.01), 0.495, 0.5, True),
        (Requirement(Metric.F1, max_drop=0.01), 0.494, 0.5, False),  # relative, so under a point is too much
        (Requirement(Metric.F1, max_drop=0.1), 0.72, 0.8, True),  # exactly at the limit, but for rounding
        (Requirement(Metric.F1, max_drop=0.01), 0.9, None, False),
        (Requirement(Metric.F1, 0.6, max_drop=0.01), 0.5, 0.5, False),
    ],
)
def test_verdicts(requirement, value, source_value, met):
    assert judge(requirement, value, source_value).met is met
