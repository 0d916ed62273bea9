import numpy as np
import pytest

from np_cli.formats.integer_arrays import QuantParams
from np_cli.formats.ranges import ChannelStatistics, Range, range_observer
from np_cli.formats.schemes import CalibrationMethod, RangeMethod


def observed(method, batches, percentile=99.9):
    observer = range_observer(RangeMethod(method, percentile))
    for batch in batches:
        observer.update(batch)
    return observer.range()


def heavy_tailed(seed):
    generator = np.random.default_rng(seed)
    values = generator.laplace(generator.normal(), 1, 200_000) * 10.0 ** generator.integers(-6, 6)
    return (np.maximum(values, 0) if seed % 2 else values).astype(np.float32)


def squared_error(values, span):
    scale, zero_point = QuantParams.covering(span)
    levels = np.clip(np.rint(values / scale) + zero_point, 0, 255)
    return np.square((levels - zero_point) * scale - values, dtype=np.float64).mean()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("percentile", [90, 99.9, 100])
def test_percentiles_are_numpys_in_any_order(seed, percentile):
    values = heavy_tailed(seed)
    found = observed(CalibrationMethod.PERCENTILE, np.split(values, 10), percentile)
    np.testing.assert_allclose(found, np.percentile(values, [100 - percentile, percentile]), rtol=0.01)
    assert found == observed(CalibrationMethod.PERCENTILE, np.split(np.sort(values), 4), percentile)


@pytest.mark.parametrize("seed", range(6))
def test_histogram_is_as_good_as_a_search_on_the_values_themselves(seed):
    values = heavy_tailed(seed)
    shrinks = np.linspace(0.4, 1, 9)
    best = min(squared_error(values, Range(values.min() * a, values.max() * b)) for a in shrinks for b in shrinks)
    assert squared_error(values, observed(CalibrationMethod.HISTOGRAM, np.split(values, 10))) < 1.03 * best


def test_the_moving_average_starts_as_a_mean_and_then_forgets():
    method = CalibrationMethod.MOVING_AVERAGE_MINMAX
    assert observed(method, [np.array([-1, 2]), np.array([-3, 6])]) == (-2, 4)
    assert observed(method, [np.array([0, 9])] * 1000 + [np.array([0, 1])] * 1000).high == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("method", CalibrationMethod)
@pytest.mark.parametrize("value", [0, 1e-42, -7.5])
def test_a_constant_tensor_gets_a_usable_grid(method, value):
    values = np.full(50, value, np.float32)
    assert squared_error(values, observed(method, [values])) < 1e-3


def test_channel_statistics_are_numpys():
    rows = np.random.default_rng(0).normal(3, 2, (300, 5)).astype(np.float32)
    statistics = ChannelStatistics()
    for piece in np.array_split(rows, 7):
        statistics.update(piece)
    found = statistics.low, statistics.high, statistics.mean, statistics.variance
    np.testing.assert_allclose(found, (rows.min(0), rows.max(0), rows.mean(0), rows.var(0)), rtol=1e-4)
