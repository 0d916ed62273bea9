import numpy as np
import onnx
from onnx import helper, numpy_helper

from np_cli.models.onnx.external_data import external_data_files


def external(folder, name):
    (folder / name).write_bytes(b"weights")
    tensor = numpy_helper.from_array(np.zeros(2, np.float32), name)
    onnx.external_data_helper.set_external_data(tensor, name)
    return tensor


def graph(nodes=(), **fields):
    return helper.make_graph(nodes, "g", [], [], **fields)


def test_a_tensor_is_found_wherever_onnx_can_hold_one(tmp_path):
    def sparse(name):
        return helper.make_sparse_tensor(external(tmp_path, name), external(tmp_path, f"{name}-indices"), [4])

    def node(name, kind=lambda name: external(tmp_path, name)):
        return helper.make_node("Any", [], [], one=kind(name), many=[kind(f"{name}-listed")])

    nodes = [node("constant"), node("sparse", sparse), node("branch", lambda name: graph([node(name)]))]
    default = helper.make_attribute("default", external(tmp_path, "default"))
    function = helper.make_function("own", "f", [], [], [node("function")], [], attribute_protos=[default])
    top = graph(nodes, initializer=[external(tmp_path, "w" * 200)], sparse_initializer=[sparse("initializer")])
    expected = {f"data/{file.name}": file for file in tmp_path.iterdir()}
    (tmp_path / "model.onnx").write_bytes(helper.make_model(top, functions=[function]).SerializeToString())
    assert external_data_files(tmp_path / "model.onnx") == expected


def test_metadata_with_the_key_location_names_no_file_and_nor_does_a_damaged_model(tmp_path):
    (tmp_path / "notes.txt").touch()
    model = helper.make_model(graph(initializer=[external(tmp_path, "weights")]))
    helper.set_model_props(model, {"location": "notes.txt"})
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert list(external_data_files(path)) == ["data/weights"]
    path.write_bytes(model.SerializeToString()[:-3])
    assert external_data_files(path) == {}
