import itertools

import numpy as np
import onnx_ir as ir
import pytest

from np_cli.formats.format import WEIGHT_GRANULARITIES, Format, Granularity
from np_cli.formats.integer_arrays import pack_unsigned, quantize_weight
from np_cli.formats.integers import WEIGHT_INTEGERS, BoundedPairs
from np_cli.formats.schemes import CalibrationMethod, RangeMethod
from np_cli.quantize.graph.gptq import gptq_round


def weights(seed):
    generator = np.random.default_rng(seed)
    rows = generator.standard_t(4, (9, generator.integers(1, 300))) * 10.0 ** generator.integers(-8, 8)
    rows[0] = 0
    return rows.astype(np.float32)


def rounded(rows, bits, granularity, method=CalibrationMethod.MINMAX, bounded_pairs=False):
    size = 32 if granularity is Granularity.GROUP else None
    element = BoundedPairs() if bounded_pairs else WEIGHT_INTEGERS[bits]
    return quantize_weight(rows, Format(element, granularity, size, signed_scales=bits == 4), RangeMethod(method, 99))


def error(rows, weight):
    return np.square(rows - weight.dequantized(), dtype=np.float64).sum()


@pytest.mark.parametrize(("bits", "granularity"), list(itertools.product((4, 8), WEIGHT_GRANULARITIES)))
def test_rounding_errs_by_half_a_step_and_a_search_only_helps(bits, granularity):
    for seed in range(20):
        rows = weights(seed)
        weight = rounded(rows, bits, granularity)
        steps = np.abs((rows - weight.dequantized()) / weight.element_scales())
        assert (steps <= np.where(weight.values == 7, 1.001, 0.501)).all()  # 4 bits reach -8, but only +7
        assert np.abs(weight.values).max() == (8 if bits == 4 else 127)
        assert error(rows, rounded(rows, bits, granularity, CalibrationMethod.HISTOGRAM)) <= 1.001 * error(rows, weight)


def test_a_percentile_sets_the_scale():
    rows = weights(1)[1:]
    weight = rounded(rows, 8, Granularity.CHANNEL, CalibrationMethod.PERCENTILE)
    np.testing.assert_allclose(weight.scales[:, 0] * 127, np.percentile(np.abs(rows), 99, axis=1), rtol=1e-5)


@pytest.mark.parametrize("method", CalibrationMethod)
@pytest.mark.parametrize("granularity", [Granularity.TENSOR, Granularity.CHANNEL])
def test_bounded_pairs_fit_16_bits(method, granularity):
    for seed in range(20):
        values = rounded(weights(seed), 8, granularity, method, bounded_pairs=True).values.astype(int)
        values = np.pad(values, ((0, 0), (0, values.shape[1] % 2)))
        assert 255 * np.abs(values[:, 0::2] + values[:, 1::2]).max() <= np.iinfo(np.int16).max


def test_bounded_pairs_lose_less_than_7_bit_weights():
    rows = np.random.default_rng(0).normal(size=(64, 768)).astype(np.float32)
    scales = np.abs(rows).max(axis=1, keepdims=True) / 63
    seven_bit = np.square(np.rint(rows / scales) * scales - rows).sum()
    assert error(rows, rounded(rows, 8, Granularity.CHANNEL, bounded_pairs=True)) < 0.55 * seven_bit


def test_nibbles_are_in_onnxs_order():
    values = np.arange(-8, 8, dtype=np.int8)
    expected = ir.Tensor((values + 8).astype(np.uint8), dtype=ir.DataType.UINT4).tobytes()
    assert pack_unsigned(values, 4).tobytes() == expected


@pytest.mark.parametrize("seed", range(5))
def test_error_feedback_keeps_the_pair_bound_and_lowers_the_output_error(seed):
    generator = np.random.default_rng(seed)
    rows = (generator.normal(size=(16, 75)) + seed).astype(np.float32)
    inputs = generator.normal(size=(999, 75)).cumsum(axis=1)
    nearest = rounded(rows, 8, Granularity.CHANNEL, bounded_pairs=True)
    better = gptq_round(rows, nearest, inputs.T @ inputs)
    assert np.abs(better.values[:, 0:74:2].astype(int) + better.values[:, 1::2]).max() <= 128
    errors = [np.square(inputs @ (rows - weight.dequantized()).T).sum() for weight in (better, nearest)]
    assert errors[0] < 0.3 * errors[1]
