import onnx
import onnx_ir as ir
import pytest

from np_cli.models.onnx import modules
from tests.optimize.handlers.cases import CASES, COMBINATION
from tests.optimize.handlers.graphs import ALL, assert_equivalent, operators, parse, rewrite


def cases(table, firing):
    return [
        pytest.param(handler, case, id=f"{handler}-{index}")
        for handler, listed in table.items()
        for index, case in enumerate(listed)
        if (case.leaves is not None) in firing
    ]


def test_every_handler_has_a_match_and_a_near_miss():
    assert sorted(CASES) == sorted(ALL)
    assert all({case.leaves is None for case in listed} == {True, False} for listed in CASES.values())


@pytest.mark.parametrize(("handler", "case"), cases(CASES, [True]))
def test_fires_alone_and_keeps_the_outputs(handler, case):
    before = parse(case.text, case.opset)
    after, fired = rewrite(before, handler)
    assert set(fired) == {handler}
    assert operators(after) == case.leaves
    assert_equivalent(after, before)
    assert not rewrite(after, handler)[1]


@pytest.mark.parametrize(("handler", "case"), cases(CASES, [False]))
def test_spares_a_near_miss(handler, case):
    before = parse(case.text, case.opset)
    after, fired = rewrite(before, handler)
    assert not fired
    assert operators(after) == operators(before)
    assert len(after.graph.initializer) == len(before.graph.initializer)


@pytest.mark.parametrize(("handler", "case"), cases(CASES, [True, False]))
def test_all_handlers_together_keep_the_outputs(handler, case):
    before = parse(case.text, case.opset)
    after, _ = rewrite(before, *ALL)
    if all(output.type.tensor_type.HasField("shape") for output in before.graph.output):
        onnx.checker.check_model(after, full_check=True)
    assert_equivalent(after, before)
    assert not rewrite(after, *ALL)[1]


@pytest.mark.parametrize(("handler", "case"), cases(COMBINATION, [True]))
def test_a_combined_module_answers_to_all_its_members(handler, case):
    labelled, combined = (ir.from_proto(rewrite(parse(case.text), *names)[0]) for names in ([], [handler]))
    everyone = tuple(sorted({member for node in labelled.graph for member in modules.members(node)}))
    assert len(everyone) > 1
    assert {modules.members(node) for node in combined.graph if node.op_type != "Transpose"} == {everyone}
