import numpy as np
import pytest

from np_cli.data.card import MODEL_FILE
from np_cli.data.random_inputs import model_samples, random_samples
from np_cli.data.samples import TensorSpec
from np_cli.errors import InputError
from np_cli.models.onnx.session import OnnxSession
from tests.tiny_models import prepared, write_graph

TEXT = [TensorSpec(name, np.dtype("int64"), ("b", "t")) for name in ("input_ids", "attention_mask", "token_type_ids")]


def test_text_inputs_are_valid_and_seeded():
    samples = random_samples(TEXT, 5, dynamic_size=7, batch_size=2)
    batches = list(samples.batches())
    assert [batch.inputs["input_ids"].shape for batch in batches] == [(2, 7), (2, 7), (1, 7)]
    ids, mask, segments = batches[0].inputs.values()
    assert ids.min() >= 1 and len(np.unique(ids)) > 3 and mask.all() and not segments.any()
    np.testing.assert_array_equal(next(samples.batches()).inputs["input_ids"], ids)
    assert samples.is_random and len(samples.take(3)) == 3


def test_images_scalars_and_fixed_axes():
    shapes = {"image": (2, 3, "h", "w"), "threshold": ()}
    specs = [TensorSpec(name, np.dtype("float16"), shape) for name, shape in shapes.items()]
    [batch] = random_samples(specs, 1).batches()
    assert [(array.shape, array.dtype) for array in batch.inputs.values()] == [((2, 3, 224, 224), "f2"), ((), "f2")]
    assert batch.size == 2


def test_an_input_of_unknown_rank_is_refused():
    with pytest.raises(InputError, match="shapes"):
        random_samples([TensorSpec("x", np.dtype("float32"), None)])


@pytest.mark.parametrize("rows", [1, 2, 8, 100])
@pytest.mark.parametrize("name", ["input_ids", "category", "position_ids"])
def test_indices_stay_inside_their_table(tmp_path, name, rows):
    text = f"""g (int32[N,T] {name}) => (float[N,T,1] y) {{
        wide = Cast<to=7>({name})  moved = Add(wide, one)  y = Gather(table, moved) }}"""
    path = write_graph(tmp_path / "m.onnx", text, table=np.arange(rows + 1, dtype="f4")[:, None], one=np.array(1))
    folder = prepared(path)
    session = OnnxSession(folder / MODEL_FILE)
    read = np.unique([session.run(batch.inputs)["y"] for batch in model_samples(folder).batches()])
    assert min(rows - 1, 16) <= len(read) and read.max() <= rows
