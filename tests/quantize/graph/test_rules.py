import pytest

from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.schemes import CalibrationMethod, WeightType
from np_cli.optimize.graph import optimize_graph
from np_cli.quantize.graph.precision import check_settings
from np_cli.quantize.graph.settings import Override, QuantizeSettings, Rule, RuleKind
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from np_cli.targets.lookup import graph_support
from tests.quantize.graph.harness import list_modules, mlp, normal, quantize, residual_cnn, write_model

INT4, INT8, FLOAT = (Override(WeightSettings(dtype)) for dtype in WeightType)


def by_name(pattern, override):
    return Rule(RuleKind.BY_NAME, pattern, override)


def linear_precisions(source, *rules):
    rows = list_modules(source, QuantizeSettings(rules=rules))
    return {row.name: (row.precision, row.chosen_by) for row in rows if row.operator == "LINEAR"}


def test_precedence_does_not_depend_on_the_order_of_kinds(tmp_path):
    source, _ = mlp(tmp_path)
    rules = Rule(RuleKind.BY_MODULE, "0", INT8), by_name("up", None), Rule(RuleKind.BY_OPERATOR, "LINEAR", INT4)
    expected = {"up": ("W8-A8", "by_module 0"), "down": ("W4-A8_dynamic", "by_operator LINEAR")}
    assert linear_precisions(source, *rules) == linear_precisions(source, *reversed(rules)) == expected


def test_the_last_name_wins_and_model_may_lead_it(tmp_path):
    source, _ = mlp(tmp_path)
    found = linear_precisions(source, by_name(".*", INT4), by_name("model.down", FLOAT))
    assert found == {"up": ("W4-A8_dynamic", "by_name .*"), "down": ("float", "by_name model.down")}


def test_rules_reach_the_kernels_and_the_summary(tmp_path):
    static = ActivationSettings(Granularity.TENSOR, CalibrationMethod.PERCENTILE, 99.9)
    quantized = quantize(*mlp(tmp_path), activation=static, rules=(by_name("up", INT4), by_name("d", None)))
    operators = quantized.operators()
    assert (operators["MatMulNBits"], operators["MatMulIntegerToFloat"]) == (1, 0)
    assert quantized.result.summary.rules == {"by_name up": ["up"], "by_name d": ["down"]}
    assert quantized.reasons()["down"] == "because of by_name d"


def test_one_convolutions_own_calibration_method(tmp_path):
    model = residual_cnn(tmp_path)
    usual = quantize(*model).snr()
    clipped = quantize(*model, rules=(by_name("pointwise", Override(activation=ActivationSettings(percentile=70.0))),))
    assert clipped.operators()["QLinearConv"] == 4
    assert clipped.snr() < usual - 6


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        (by_name("dwon", None), "nearest names are `down"),
        (by_name("own", None), r"`\.\*own` finds `down"),
        (Rule(RuleKind.BY_MODULE, "99", None), "Ids end at 2"),
        (Rule(RuleKind.BY_OPERATOR, "CONV", INT4), "This model has LINEAR"),
        (by_name("active", INT4), "nothing that can be quantized"),
    ],
)
def test_a_rule_that_would_do_nothing_is_an_error(tmp_path, rule, hint):
    with pytest.raises(SettingError, match=hint) as error:
        list_modules(mlp(tmp_path)[0], QuantizeSettings(rules=(rule,)))
    assert error.value.key == ("mixed_precision", rule.kind, rule.pattern)


def test_every_bad_rule_is_found_without_the_model():
    by_token = Override(activation=ActivationSettings(Granularity.TOKEN))
    errors = check_settings(
        QuantizeSettings(rules=(by_name("*up", None), by_name("ok", INT4), by_name("down", by_token)))
    )
    assert [error.key[2:] for error in errors] == [("*up",), ("down", "activation", "granularity")]


def test_an_operator_inside_a_layers_kernel_is_listed_as_its_part(tmp_path):
    rows = {row.name: row for row in list_modules(residual_cnn(tmp_path)[0], QuantizeSettings())}
    assert (rows["stem"].operator, rows["stem"].shape) == ("CONV", (16, 3, 3, 3))
    assert (rows["a"].operator, rows["a"].shape, rows["a"].chosen_by) == ("fused", None, "part of module 0")


@pytest.mark.parametrize("bias", ["", "y = Add(up, B)"])
def test_a_layer_keeps_its_name_when_the_scale_before_it_is_folded_in(tmp_path, bias):
    nodes = f"root = Tanh(x) norm = Mul(root, S) up = MatMul(norm, W) {bias or 'y = Identity(up)'}"
    weights = {"S": normal(32), "W": normal(32, 64), "B": normal(64)}
    source = write_model(tmp_path, f"g (float[n,4,32] x) => (float[n,4,64] y) {{{nodes}}}", **weights)
    optimize_graph(source, optimized := tmp_path / "optimized.onnx", graph_support("onnxruntime").default_handlers)
    rows = {row.name: row for row in list_modules(optimized, QuantizeSettings())}
    assert (rows["up"].operator, rows["up"].shape) == ("LINEAR", (32, 64))
    assert (rows["norm"].operator, rows["norm"].chosen_by) == ("fused", f"part of module {rows['up'].id}")
