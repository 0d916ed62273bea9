"""ONNX's own operator cases: whatever the runtime gets right before rewriting, it must get right after."""

import copy
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from np_cli.errors import NpError
from tests.optimize.handlers.graphs import ALL, rewrite, run


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def matches(found, expected, case):
    if isinstance(expected, list):
        return len(found) == len(expected) and all(matches(a, b, case) for a, b in zip(found, expected, strict=True))
    if expected is None or found is None:
        return expected is found
    expected = np.asarray(as_array(expected))
    if found.shape != expected.shape or (found.dtype != expected.dtype and expected.dtype.kind not in "OSU"):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    return np.allclose(found, expected, rtol=case.rtol, atol=case.atol, equal_nan=True)


def passes(model, feeds, case):
    try:
        found = run(model, feeds)
    except NpError:
        return False
    return matches(list(found.values()), list(case.data_sets[0][1]), case)


def variant(case, with_constants):
    model = copy.deepcopy(case.model)
    feeds = {value.name: as_array(item) for value, item in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    feeds = {name: np.asarray(item) if isinstance(item, np.generic) else item for name, item in feeds.items()}
    for value in list(model.graph.input)[1:] if with_constants else []:
        if value.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
            model.graph.input.remove(value)
            model.ir_version = max(model.ir_version, 4)
    return model, feeds


@pytest.mark.parametrize(
    "with_constants", [pytest.param(False, marks=pytest.mark.slow), True], ids=["as_it_is", "with_constants"]
)
def test_cases_that_the_runtime_passes_still_pass(cases, with_constants):
    checked, changed, broken = 0, 0, []
    for case in cases:
        model, feeds = variant(case, with_constants)
        if not passes(model, feeds, case):
            continue
        after, fired = rewrite(model, *ALL)
        checked += 1
        changed += bool(fired)
        if not passes(after, feeds, case):
            broken.append((case.name, sorted(fired)))
    print(f"{len(cases)} cases, {checked} pass in the runtime, {changed} rewritten, {len(broken)} broken")
    assert not broken, str(broken)
    assert checked > 1000
    assert changed > 200
