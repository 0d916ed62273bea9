"""The handlers that act on a torch.export program. The oracle is the PyTorch module itself."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from np_cli.models.onnx.files import save_graph
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.program.running import operator
from np_cli.optimize import program as engine
from np_cli.optimize.conversion import OptimizingConversion
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.optimize.handlers.program.report import read_program_report
from np_cli.optimize.rewrite import PREFIX


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.norm = nn.BatchNorm1d(4)
        self.weight = nn.Parameter(torch.arange(12.0).reshape(4, 3))
        self.register_buffer("strided", torch.arange(8.0)[::2])

    def forward(self, x):
        return self.function(self, x)


def writing(write):
    def alone(net, x):
        y = x.sin()
        write(y)
        return y

    def behind_a_view(net, x):
        y = x.sin()
        view = y.view(-1)
        write(y)
        return view

    return alone, behind_a_view


def autocast(enabled):
    def function(net, x):
        with torch.autocast("cpu", enabled=enabled):
            y = x @ net.weight
        return y.float() + 1

    return function


def asserting(net, x):
    torch._assert_async((x.abs() < 100).all())
    return x.to(torch.float64)


def counting(net, x):
    return net.norm(x) * net.norm.num_batches_tracked


def filling_a_read_tensor(net, x):
    y = torch.ones(4)
    z = x + y
    return z + y.fill_(2)


# For each handler: the operator that goes, a module where it fires, and a near miss.
CASES = {
    "ReplaceInplaceAdd": ("add_", *writing(lambda y: y.add_(2, alpha=3))),
    "ReplaceInplaceMul": ("mul_", *writing(lambda y: y.mul_(y.cos()))),
    "ReplaceInplaceRelu": ("relu_", *writing(torch.relu_)),
    "ReplaceInplaceLeakyRelu": ("leaky_relu_", *writing(lambda y: F.leaky_relu(y, 0.3, inplace=True))),
    "ReplaceInplaceSilu": ("silu_", *writing(lambda y: F.silu(y, inplace=True))),
    "ReplaceInplaceHardswish": ("hardswish_", *writing(lambda y: F.hardswish(y, inplace=True))),
    "ReplaceInplaceIndexPut": ("index_put_", *writing(lambda y: y.index_put_((torch.tensor([1]),), torch.ones(4)))),
    "FoldInplaceFillOnConstant": ("fill_", lambda net, x: x + x.new_empty(4).fill_(2), filling_a_read_tensor),
    "RemoveGraphAssertsPass": ("_assert_async", asserting, lambda net, x: (x.abs() < 100).all()),
    "RemoveBatchNormTracking": ("add_", lambda net, x: net.norm(x), counting),
    "RemoveDisabledAutocastWrapper": ("wrap_with_autocast", autocast(False), autocast(True)),
    "RemovePositive": ("positive", lambda net, x: torch.positive(x.sin()), lambda net, x: -x),
    "AdjustNonContiguousConstantMathInput": (None, lambda net, x: x * net.strided, lambda net, x: x * x[0]),
}
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def exported(function):
    return torch.export.export(Net(function), (X.clone(),))


def operators(program):
    return [operator(node) for node in program.graph.nodes]


def assert_computes(program, function):
    torch.testing.assert_close(copy.deepcopy(program.module())(X * 2), Net(function)(X * 2))


def test_every_handler_has_a_case():
    assert sorted(PREFIX + name for name in CASES) == sorted(PROGRAM_HANDLERS)


@pytest.mark.parametrize("handler", CASES)
def test_fires_alone_and_keeps_the_outputs(handler):
    gone, function, _ = CASES[handler]
    before = exported(function)
    after, history = engine.rewrite_program(before, [PREFIX + handler])
    assert set(history) == {PREFIX + handler}
    if gone:
        assert gone in operators(before)
        assert gone not in operators(after)
    else:
        assert (before.state_dict["strided"].stride(), after.state_dict["strided"].stride()) == ((2,), (1,))
    assert_computes(after, function)
    assert engine.rewrite_program(after, [PREFIX + handler])[1] == []


@pytest.mark.parametrize("handler", CASES)
def test_spares_a_near_miss(handler):
    function = CASES[handler][2]
    assert engine.rewrite_program(exported(function), [PREFIX + handler])[1] == []
    assert_computes(engine.rewrite_program(exported(function), PROGRAM_HANDLERS)[0], function)


def into_a_slice(net, x):
    y = x.sin()
    y[0].add_(1)
    return y


def through_idle_dropout(net, x):
    y = x.sin()
    F.dropout(y, training=False).add_(1)
    return y


@pytest.mark.parametrize(
    "function",
    [into_a_slice, through_idle_dropout, lambda net, x: x.add_(1), lambda net, x: x.half().add_(x)],
    ids=["slice", "dropout", "input", "narrower_type"],
)
def test_a_write_that_shows_elsewhere_stays_in_place(function):
    assert engine.rewrite_program(exported(function), [PREFIX + "ReplaceInplaceAdd"])[1] == []


def test_a_transposed_weight_is_made_contiguous():
    def function(net, x):
        return x + net.weight.t()

    after, _ = engine.rewrite_program(exported(function), PROGRAM_HANDLERS)
    assert "contiguous" in operators(after)
    assert_computes(after, function)


def test_a_functional_program_stops_returning_the_batch_count():
    function = CASES["RemoveBatchNormTracking"][1]
    after, _ = engine.rewrite_program(exported(function).run_decompositions({}), PROGRAM_HANDLERS)
    assert sorted(after.graph_signature.buffers_to_mutate.values()) == ["norm.running_mean", "norm.running_var"]
    assert_computes(after, function)


def test_a_faulty_handler_is_found_and_left_out(monkeypatch):
    def wrong(program, node):
        node.target = torch.ops.aten.neg.default

    relu = PREFIX + "ReplaceInplaceRelu"
    rules = [dataclasses.replace(rule, rewrite=wrong) if rule.name == relu else rule for rule in engine.PROGRAM_RULES]
    monkeypatch.setattr(engine, "PROGRAM_RULES", rules)

    def function(net, x):
        return x.sin().add_(0.1).relu_().mul_(2)

    after, report = engine.optimize_program(exported(function), PROGRAM_HANDLERS)
    assert report.rejected_handlers == [relu]
    assert relu in report.warnings[0]
    assert list(report.fired) == [PREFIX + "ReplaceInplaceAdd", PREFIX + "ReplaceInplaceMul"]
    assert_computes(after, function)


def test_a_program_rewritten_by_many_handlers_converts_to_onnx(tmp_path):
    def function(net, x):
        for name in sorted(CASES.keys() - {"RemoveBatchNormTracking", "RemoveDisabledAutocastWrapper"}):
            x = CASES[name][1](net, x).float()
        count = (x > -100).sum().item()
        torch._check(count >= 2)
        return autocast(False)(net, x) + torch.ones(count)[1]

    save_graph(OptimizingConversion(PROGRAM_HANDLERS, tmp_path)(exported(function), ["y"], {}), tmp_path / "model.onnx")
    report = read_program_report(tmp_path)
    assert len(report.fired) >= 11
    assert report.rejected_handlers == []
    found = OnnxSession(tmp_path / "model.onnx").run({"x": X.numpy()})["y"]
    torch.testing.assert_close(torch.from_numpy(found), Net(function)(X.clone()))
