"""Real .pte files, in ExecuTorch's runtime, against the PyTorch modules that they came from."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from np_cli.targets.xnnpack import pte

pytest.importorskip("executorch")

from np_cli.errors import InputError, SettingError, StepError
from np_cli.formats.schemes import Scheme, WeightType
from np_cli.measure.metrics import Metric, Requirement
from np_cli.quantize.graph.layer_errors import TRACED_SAMPLES
from np_cli.quantize.graph.sensitivity import analyze_sensitivity
from np_cli.quantize.graph.settings import AutomaticSettings, Candidate, ErrorMetric, Override, Rule, RuleKind
from np_cli.quantize.settings import WeightSettings
from np_cli.steps.graph_quantize import list_modules
from np_cli.targets.xnnpack import lower
from np_cli.targets.xnnpack.session import PteSession
from tests.targets.xnnpack.programs import Model, normal, subject

INT4 = Override(WeightSettings(WeightType.INT4))


def convolution(inputs, outputs, size=3, **others):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **others)


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    def compute(m, x):
        x = functional.max_pool2d(m.norm(m.stem(x * 2)).relu_(), 2)
        x = (m.main(x) + m.shortcut(x)).relu()
        return m.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_(std=0.3), norm.running_var.uniform_(0.2, 3)
    layers = {"stem": convolution(3, 8), "norm": norm, "main": convolution(8, 8), "shortcut": convolution(8, 8, 1)}
    return subject(tmp_path_factory.mktemp("residual"), Model(compute, **layers, head=nn.Linear(8, 4)), normal(3, 8, 8))


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    def compute(m, x):
        x = m.norm(m.table(x) + m.places(torch.arange(6)))  # a layer that reads only constants
        return m.head((x + m.down(functional.gelu(m.up(x + x.mean(1, keepdim=True)))))[:, 0])

    torch.manual_seed(0)
    layers = {
        "table": nn.Embedding(50, 64),
        "norm": nn.LayerNorm(64),
        "up": nn.Linear(64, 96),
        "down": nn.Linear(96, 64),
        "places": nn.Embedding(6, 64),
    }
    ids = np.random.default_rng(0).integers(0, 50, (56, 6))
    return subject(tmp_path_factory.mktemp("tokens"), Model(compute, **layers, head=nn.Linear(64, 8)), ids)


def precisions(result):
    return {row.name: row.precision for row in result.summary.layers}


def errors(result):
    return {row.name: row.output_snr_db for row in result.summary.layers}


def traced_snr(network, session):
    """Of the real file against the module, on the samples that the layers' errors are from."""
    inputs = np.concatenate([batch.inputs["x"] for batch in network.samples.take(TRACED_SAMPLES).batches()])
    return replace(network, unseen=inputs).snr(session)


def test_a_convolutional_network_runs_wholly_in_integers(residual):
    result, session = residual.quantized()
    assert residual.snr(session) > 30
    assert result.summary.modules == {"integer convolution": 3, "integer operator": 2, "static integer product": 1}
    assert (result.summary.delegation.integer_products, result.summary.delegation.partitions) == (4, 1)
    assert result.warnings == []
    assert precisions(result)["norm"] == "W8-A8"
    assert residual.snr(residual.emulated()) == pytest.approx(residual.snr(session), abs=3)
    with pytest.raises(InputError, match=r"at most \[1, 3, 8, 8\]"):
        session.run({"x": residual.unseen})
    assert [row.name for row in result.summary.layers if row.output_snr_db] == ["stem", "main", "shortcut", "head"]
    assert errors(result)["head"] == pytest.approx(traced_snr(residual, session), abs=1)


def test_dynamic_convolutions_may_share_an_input_or_follow_arithmetic(residual):
    result, session = residual.quantized("W8-A8_dynamic")
    assert residual.snr(session) > 30
    assert result.summary.delegation.integer_products == 4


def test_every_precision_mixes_in_one_file(tokens):
    rules = (
        Rule(RuleKind.BY_OPERATOR, "EMBEDDING", INT4),
        Rule(RuleKind.BY_NAME, "up", INT4),
        Rule(
            RuleKind.BY_MODULE,
            str(next(r.id for r in list_modules(tokens.quantizer(), None) if r.name == "head")),
            None,
        ),
    )
    result, session = tokens.quantized(rules=rules)
    wanted = {"table": "W4-A16", "up": "W4-A8_dynamic", "down": "W8-A8", "head": "float", "norm": "float"}
    assert wanted.items() <= precisions(result).items()
    assert 15 < tokens.snr(session) < 30 < tokens.snr(tokens.emulated())
    assert result.summary.delegation.integer_products == 2
    [norm] = [each for each in result.summary.not_delegated if "layer_norm" in each.operator]
    assert (norm.count, norm.modules) == (1, ["norm"])
    assert errors(result)["head"] == pytest.approx(traced_snr(tokens, session), abs=1)
    assert 15 < errors(result)["table"] < 30  # four bits


def test_a_rule_that_matches_nothing_is_an_error(tokens):
    with pytest.raises(SettingError, match="nearest names are `head"):
        list_modules(tokens.quantizer(rules=(Rule(RuleKind.BY_NAME, "haed", None),)), None)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """`second` reads a large offset, which takes up nearly all of its input's levels."""
    torch.manual_seed(0)
    layers = {name: nn.Linear(32, 32) for name in ("first", "second", "third")}
    layers["second"].bias.data -= 40 * layers["second"].weight.data.sum(1)
    model = Model(lambda m, x: m.third(m.second(m.first(x).tanh() + 40).tanh()), **layers)
    return subject(tmp_path_factory.mktemp("fragile"), model, normal(32))


def test_sensitivity_finds_the_fragile_layer(fragile):
    assert analyze_sensitivity(fragile.quantizer(), fragile.samples, ErrorMetric.SNR, 8).culprit == "second"


def test_ratios_spare_the_fragile_layer(fragile):
    automatic = AutomaticSettings(candidates=(Candidate(Scheme.W8_A8, 0.67), Candidate(None, 0.33)))
    result, session = fragile.quantized(automatic=automatic)
    assert result.summary.automatic.modules == {"first": "W8-A8", "second": "float", "third": "W8-A8"}
    assert fragile.snr(session) > fragile.snr(fragile.emulated()) + 10
    rows = list_modules(fragile.quantizer(automatic=automatic), result.summary.automatic.modules)
    assert all(vars(row).items() <= vars(made).items() for row, made in zip(rows, result.summary.layers, strict=True))


@pytest.mark.slow
def test_a_budget_is_met_by_the_real_file(fragile):
    result, session = fragile.quantized(automatic=AutomaticSettings(budget=(Requirement(Metric.SNR, 30),)))
    assert result.summary.automatic.budget.met
    assert result.summary.automatic.modules["second"] == "float"
    assert fragile.snr(session) > 29 > fragile.snr(fragile.emulated())


@pytest.mark.slow
def test_a_file_that_computes_something_else_is_discarded(residual, monkeypatch):
    def export_negated(graph, *others):
        graph = residual.quantizer().graph
        [result] = graph.output_node().args[0]
        with graph.inserting_after(result):
            graph.output_node().args = ((graph.call_function(lower.aten.neg.default, (result,)),),)
        return export(graph, *others)

    export = pte.export_graph
    monkeypatch.setattr(pte, "export_graph", export_negated)
    with pytest.raises(StepError, match="where the same integers give"):
        residual.quantized()


def test_a_broken_file_is_refused(tmp_path):
    (tmp_path / "model.pte").write_bytes(b"\0" * 256)
    with pytest.raises(InputError, match="ExecuTorch cannot load"):
        PteSession(tmp_path / "model.pte")


def joined(m, x):
    x = m.a(x).relu()
    inner = m.d(torch.cat([m.b(x).relu(), functional.max_pool2d(x, 3, 1, 1)], 1))
    return inner + m.e(torch.cat([m.c(x), x], 1))


def squeezed(m, x):
    x = functional.silu(m.b(functional.relu6(m.a(x))))
    return m.d(x * m.c(functional.adaptive_avg_pool2d(x, 1)).sigmoid())


def shapes_of_network():
    five = dict(zip("abcde", map(convolution, (3, 8, 8, 16, 16), (8, 8, 8, 4, 4)), strict=True))
    yield Model(joined, **five), (3, 8, 8)
    depthwise = convolution(8, 8, groups=8)
    yield Model(squeezed, a=convolution(3, 8), b=depthwise, c=convolution(8, 8, 1), d=convolution(8, 4, 1)), (3, 8, 8)
    up = nn.Sequential(convolution(3, 8), nn.ReLU(), nn.ConvTranspose2d(8, 6, 2, 2), nn.Conv2d(6, 4, 3, padding="same"))
    yield Model(lambda m, x: m.all(x), all=up), (3, 8, 8)
    sound = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.Flatten(), nn.Linear(32, 4))
    yield Model(lambda m, x: m.all(x), all=sound), (3, 8)
    yield Model(lambda m, x: m.b(m.a(x).permute(0, 3, 1, 2)), a=nn.Linear(4, 8), b=convolution(8, 8)), (6, 6, 4)
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    yield Model(lambda m, x: m.block(x)[:, -1], block=block), (5, 32)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(6))
def test_other_networks_compute_what_was_planned(tmp_path, index):
    torch.manual_seed(0)
    model, shape = list(shapes_of_network())[index]
    network = subject(tmp_path, model, normal(*shape))
    for scheme in ("W8-A8", "W8-A8_dynamic"):
        result, session = network.quantized(scheme)
        assert network.snr(session) > max(20, network.snr(network.emulated(scheme)) - 3)
        assert not any("slow" in warning for warning in result.warnings)
