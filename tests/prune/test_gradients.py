import numpy as np
import pytest

from np_cli.models.onnx.files import load_graph
from np_cli.progress import silent
from np_cli.prune.gradients import backpropagate, varying_values
from np_cli.prune.graph import FloatGraph
from np_cli.quantize.graph.observe import Tap, observing
from tests.prune.graphs import WIDTH, bottleneck, encoder, ints
from tests.quantize.graph.harness import Arrays, normal, run, write_model


def written_out(folder):
    text = """g (float[N, 3, 8] x0) => (float[N, 3, 8] y) {
        mean = ReduceMean(x0, last)  centred = Sub(x0, mean)  squares = Pow(centred, two)
        variance = ReduceMean(squares, last)  deviation = Sqrt(variance)  n = Div(centred, deviation)
        e = Erf(n)  t = Tanh(x0)  ex = Exp(t)  r = Reciprocal(ex)  m = Neg(r)  joined = Concat<axis = -1>(e, m)
        part = Slice(joined, one, far, last, step)  above = Greater(x0, mean)  l = LeakyRelu(x0)
        picked = Where(above, part, l)  total = ReduceSum(picked, last)  length = ReduceL2(picked, last)
        shifted = Sum(picked, total)  y = Div(shifted, length) }"""
    return write_model(folder, text, last=ints(-1), two=np.float32(2), one=ints(1), far=ints(99), step=ints(2))


MODELS = {
    "transformer": (encoder, (2, 5, WIDTH)),
    "gated": (lambda folder: encoder(folder, "timm", "gated", "mean"), (2, 5, WIDTH)),
    "joined": (lambda folder: encoder(folder, "joined", "written out", "tokens"), (2, 5, WIDTH)),
    "convolutions": (bottleneck, (2, 16, 5, 6)),
    "depthwise": (lambda folder: bottleneck(folder, depthwise=True), (2, 16, 5, 6)),
    "written out": (written_out, (2, 3, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_is_the_slope_that_the_runtime_shows(tmp_path, name):
    write, shape = MODELS[name]
    source, x, direction = write(tmp_path), normal(*shape), normal(*shape, seed=1)
    graph = FloatGraph(load_graph(source))
    first, [output] = graph.model.graph.inputs[0], graph.model.graph.outputs
    taps = [Tap(value.name, -1) for node in graph.nodes for value in node.outputs]
    with observing(graph.model, taps, Arrays([]), "cpu", silent) as activations:
        tensors = activations.session.run({"x0": x}) | {"x0": x}

    def read(value):
        return tensors[value.name] if value.name in tensors else graph.reader.array(value)

    seed = normal(*tensors["y"].shape, seed=2)
    gradient = dict(backpropagate(graph, varying_values(graph, [first]), read, {output: seed}))[first]
    after, before = (run(source, {"x0": x + np.float32(step) * direction})[0] for step in (2e-4, -2e-4))
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(seed, after - before) / 4e-4, rel=0.03)
