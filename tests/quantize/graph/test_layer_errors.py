import numpy as np
import onnx
import pytest

from np_cli.quantize.graph.settings import QuantizeSettings
from tests.quantize.graph.harness import mlp, quantize_graph, residual_cnn, run, snr


def tensor(path, name, inputs):
    """From a copy of the file that ends there."""
    model = onnx.load(path)
    model.graph.ClearField("output")
    model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    return run(model.SerializeToString(), inputs)[0]


@pytest.mark.parametrize(("network", "outputs"), [(mlp, {"up": "biased", "down": "y"}), (residual_cnn, {"y": "y"})])
def test_each_layers_error_is_that_between_the_two_files(tmp_path, network, outputs):
    source, samples = network(tmp_path)
    result = tmp_path / "result.onnx"
    rows = quantize_graph(source, result, QuantizeSettings(), samples).summary.layers
    assert all((row.output_snr_db is None) == (row.shape is None) for row in rows)
    found, inputs = {row.name: row.output_snr_db for row in rows}, samples.items[0].inputs
    for name, output in outputs.items():
        expected = snr(tensor(source, output, inputs), tensor(result, output, inputs))
        assert np.isclose(found[name], expected, atol=0.05)
