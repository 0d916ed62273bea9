import onnx
import pytest

from np_cli.errors import InputError, SettingError, StepError
from np_cli.quantize.graph.ffn import check, destination
from np_cli.quantize.graph.ffn.pipeline import quantize_ffns
from np_cli.quantize.graph.ffn.settings import ExternalData, FfnPrecision, FfnSettings
from tests.quantize.graph.ffn.harness import convert, encoder, fidelity
from tests.quantize.graph.harness import normal, write_model


def with_external_data(source, name="model.onnx", location="model.onnx.data"):
    onnx.save(onnx.load(source), path := source.with_name(name), save_as_external_data=True, location=location)
    return path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_auto_goes_external_when_the_input_or_the_output_is_large(tmp_path, monkeypatch):
    source, samples = encoder(tmp_path)
    small = convert(source, name="small.onnx")
    assert not small.result.summary.external_data
    monkeypatch.setattr(destination, "EXTERNAL_DATA_THRESHOLD", 80_000)  # between the INT8 and the float weights
    for start, precision, external in ((source, "int8", True), (small.path, "int8", False), (small.path, "fp32", True)):
        result = convert(start, name=(name := f"{start.stem}-{precision}.onnx"), precision=FfnPrecision(precision))
        assert (tmp_path / f"{name}.data").exists() == external
        assert fidelity(source, result.path, samples) > 30


def test_auto_goes_external_when_a_tied_weight_and_its_integers_are_large_together(tmp_path, monkeypatch):
    text = "g (float[1, 64] x) => (float[1, 64] y) { embedded = MatMul(x, w)  y = Gemm(embedded, w, b) }"
    source = write_model(tmp_path, text, w=normal(64, 64), b=normal(64))
    monkeypatch.setattr(destination, "EXTERNAL_DATA_THRESHOLD", 18_000)  # above the input's 16,640 bytes
    assert convert(source).result.summary.external_data


def test_off_on_too_large_a_model_is_refused_before_any_work(tmp_path, monkeypatch):
    source, activities = encoder(tmp_path)[0], []
    monkeypatch.setattr(destination, "PROTOBUF_LIMIT", 80_000)
    with pytest.raises(SettingError, match="one ONNX file holds under 2 GiB"):
        settings = FfnSettings(external_data=ExternalData.OFF)
        quantize_ffns(source, tmp_path / "out.onnx", settings, progress=lambda text, *_: activities.append(text))
    assert activities == ["Reading the model"] and list(contents(tmp_path)) == [source.name]


@pytest.mark.parametrize("external_data", [ExternalData.ON, ExternalData.OFF])
@pytest.mark.parametrize("location", ["model.onnx.data", "weights.bin"])
def test_the_output_may_be_the_input(tmp_path, external_data, location):
    source, samples = encoder(tmp_path)
    path = with_external_data(source, location=location)
    result = quantize_ffns(path, path, FfnSettings(layer_filter="up", external_data=external_data), samples)
    assert 25 < result.summary.check.outputs["y"].snr < 60
    assert 25 < fidelity(source, path, samples) < 60


def test_a_failed_check_leaves_the_input_as_it_was(tmp_path, monkeypatch):
    def fail(*arguments):
        raise StepError("It is not finite.")

    path = with_external_data(encoder(tmp_path)[0])
    before = contents(tmp_path)
    monkeypatch.setattr(check, "check_onnx", fail)
    with pytest.raises(StepError):
        quantize_ffns(path, path, FfnSettings(external_data=ExternalData.ON))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("output", ["other.onnx", "other.onnx.data"])
def test_the_inputs_weights_are_never_overwritten_by_another_output(tmp_path, output):
    path = with_external_data(encoder(tmp_path)[0], location="other.onnx.data")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="holds the weights of the input"):
        quantize_ffns(path, tmp_path / output, FfnSettings(external_data=ExternalData.ON))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("fault", ["missing", "truncated", "outside"])
def test_a_bad_data_file_is_a_clear_error(tmp_path, fault):
    path, data = with_external_data(encoder(tmp_path)[0]), tmp_path / "model.onnx.data"
    if fault == "missing":
        data.unlink()
    elif fault == "truncated":
        data.write_bytes(data.read_bytes()[:-1])
    else:
        model = onnx.load(path, load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = f"../{entry.value}" if entry.key == "location" else entry.value
        (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
        path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=fault):
        quantize_ffns(path, tmp_path / "out.onnx", FfnSettings())
