"""What the quantizer does otherwise for a graph of a model that generates."""

from dataclasses import replace

import numpy as np

from np_cli.formats.schemes import CalibrationMethod, Scheme
from np_cli.quantize.graph.settings import Override, Rule, RuleKind, Techniques
from np_cli.quantize.settings import ActivationSettings
from tests.quantize.graph.harness import Arrays, normal, quantize, run, snr, write_model

PRODUCT = "g (float[N, T, 256] x) => (float[N, T, 32] y) { n = Neg(x)  y = MatMul(n, w) }"


def test_ranges_from_few_tokens_leave_room_for_others_unless_a_method_is_named(tmp_path):
    source, seen = write_model(tmp_path, PRODUCT, w=normal(256, 32)), normal(4, 8, 256).clip(-2, 2)
    unseen, plain = {"x": seen * 1.4}, Techniques(smoothing=False, outlier_channels=False)

    def on_unseen(**settings):
        path = quantize(source, Arrays.of(x=seen), generates=True, techniques=plain, **settings).path
        return snr(run(source, unseen), run(path, unseen))

    assert (
        on_unseen() > 35 and on_unseen(activation=ActivationSettings(calibration_method=CalibrationMethod.MINMAX)) < 20
    )


def test_error_feedback_reaches_every_product_and_spares_the_outlier_channels(tmp_path):
    x = np.rint((normal(32, 20, 1) * 2 + normal(32, 20, 256, scale=0.2)).clip(-3.97, 4) * 32) / 32
    x[..., 100::20] *= 50
    weight = normal(256, 32)
    weight[100::20] /= 50
    weight -= weight.mean(axis=0) * (np.abs(weight).max(axis=1, keepdims=True) > 0.5)  # it ignores what they share
    model, techniques = (write_model(tmp_path, PRODUCT, w=weight), Arrays.of(x=x)), Techniques(smoothing=False)
    settings = {"generates": True, "scheme": Scheme.W8_A8_DYNAMIC}
    plain = quantize(*model, techniques=replace(techniques, error_feedback=False), **settings).snr()
    helped = quantize(*model, techniques=techniques, **settings)
    assert helped.result.summary.outlier_channels == 8 and helped.snr() > plain + 3


def test_convolutions_stay_in_float_unless_a_rule_names_them(tmp_path):
    text = "g (float[N, 8, 16] x) => (float[N, 8, 4] y) { front = Conv(x, k)  y = MatMul(front, w) }"
    model = write_model(tmp_path, text, k=normal(8, 8, 1), w=normal(16, 4)), Arrays.of(x=normal(8, 8, 16))
    quantized = quantize(*model, generates=True)
    assert not quantized.operators()["QLinearConv"] and "generating" in quantized.reasons()["front"]
    rule = Rule(RuleKind.BY_OPERATOR, "CONV", Override())
    assert quantize(*model, generates=True, rules=(rule,)).operators()["QLinearConv"] == 1
