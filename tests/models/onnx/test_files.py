import numpy as np
import onnx
import pytest

from np_cli.errors import InputError
from np_cli.models.onnx import files
from np_cli.models.onnx.files import input_specs, load_graph, save_graph
from np_cli.models.onnx.session import OnnxSession
from tests.tiny_models import write_graph, write_linear

WEIGHT = np.arange(1024, dtype=np.float32).reshape(32, 32)


def weight_of(path):
    return OnnxSession(path).run({"x": np.eye(32, dtype=np.float32)})["y"]


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "in/m.onnx"
    onnx.save(onnx.load(write_linear(path, WEIGHT)), path, save_as_external_data=True, location="m.onnx.data")
    return path


def test_every_truncation_is_a_clear_error(tmp_path):
    whole = write_linear(tmp_path / "m.onnx", np.eye(2)).read_bytes()
    for length in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut\.onnx.*truncated"):
            load_graph(tmp_path / "cut.onnx")


def test_text_syntax_round_trips_and_its_errors_name_the_line(tmp_path):
    save_graph(load_graph(write_linear(tmp_path / "m.onnx", WEIGHT)), tmp_path / "m.onnxtxt")
    save_graph(load_graph(tmp_path / "m.onnxtxt"), tmp_path / "again.onnx")
    np.testing.assert_array_equal(weight_of(tmp_path / "again.onnx"), WEIGHT)
    (tmp_path / "bad.onnxtxt").write_text("g (float[1] x) => (float[1] y) {\n y = = Relu(x) }")
    with pytest.raises(InputError, match="line: 2"):
        load_graph(tmp_path / "bad.onnxtxt")


def test_missing_or_short_data_is_a_clear_error(external):
    data = external.with_name("m.onnx.data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"m\.onnx\.data is truncated"):
        load_graph(external)
    data.unlink()
    with pytest.raises(InputError, match="missing"):
        load_graph(external)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(external, tmp_path, how):
    outside = external.with_name("m.onnx.data").rename(tmp_path / "outside")
    external.with_name("link").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    location = {"relative": "../outside", "absolute": str(outside), "link": "link"}[how]
    proto.graph.initializer[0].external_data[0].value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load_graph(external)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_linked_files_load_as_in_a_hub_snapshot(external, tmp_path, link):
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        getattr(tmp_path / "snapshot" / name, link)(external.with_name(name).rename(external.with_name(f"blob-{name}")))
    save_graph(load_graph(tmp_path / "snapshot/m.onnx"), tmp_path / "out.onnx", external_data=True)
    np.testing.assert_array_equal(weight_of(tmp_path / "out.onnx"), WEIGHT)


@pytest.mark.parametrize("external_data", [True, False])
def test_saving_over_the_input_keeps_its_weights(external, external_data):
    save_graph(load_graph(external), external, external_data=external_data)
    np.testing.assert_array_equal(weight_of(external), WEIGHT)


def test_the_inputs_data_file_is_not_taken_by_another_model(external):
    renamed = external.rename(external.with_name("renamed.onnx"))
    with pytest.raises(InputError, match="weights of the input"):
        save_graph(load_graph(renamed), external, external_data=True)


def test_a_failed_save_leaves_the_old_file(external, monkeypatch):
    def fail(model, path, *arguments, **options):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(files.ir, "save", fail)
    with pytest.raises(OSError, match="No space"):
        save_graph(load_graph(external), external)
    np.testing.assert_array_equal(weight_of(external), WEIGHT)
    assert len(list(external.parent.iterdir())) == 2


def test_a_model_near_protobufs_limit_gets_external_data(external, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "EXTERNAL_DATA_THRESHOLD", 4000)
    monkeypatch.setattr(files, "PROTOBUF_LIMIT", 4096)
    save_graph(load_graph(external), tmp_path / "big.onnx")
    assert (tmp_path / "big.onnx").stat().st_size < 500
    with pytest.raises(InputError, match="Allow external data"):
        save_graph(load_graph(external), tmp_path / "one.onnx", external_data=False)


def test_an_external_constant_node_travels_too(tmp_path):
    path = write_graph(tmp_path / "in/m.onnx", "g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }")
    proto = onnx.load(path)
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(WEIGHT)))
    onnx.save(proto, path, save_as_external_data=True, convert_attribute=True, location="data")
    save_graph(load_graph(path), tmp_path / "out.onnx")
    np.testing.assert_array_equal(weight_of(tmp_path / "out.onnx"), WEIGHT)


def test_input_specs_equal_the_runtimes(tmp_path):
    text = "g (float[N,?,2] x, float[2] w) => (float[N,?,2] y) { y = Add(x, w) }"
    path = write_graph(tmp_path / "m.onnx", text, w=np.ones(2, np.float32))
    assert input_specs(load_graph(path)) == OnnxSession(path).inputs
