import tracemalloc

import numpy as np
import pytest

from np_cli.data.card import ModelCard, Port, write_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.formats import has_labels
from np_cli.errors import InputError, SettingError

X = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
LABELS = np.arange(10)


def opened(tmp_path, name, shape=("N", 2, 3), dtype="float32", **options):
    write_card(ModelCard((Port("x", dtype, shape),), (Port("y", "float32", ("N", 10)),)), tmp_path)
    return open_samples(DataSource(tmp_path / name), tmp_path, **options)


def joined(samples):
    return np.concatenate([batch.inputs["x"][: batch.size] for batch in samples.batches()])


def labels_of(samples):
    return [label for batch in samples.batches() for label in batch.labels.tolist()]


@pytest.fixture
def archive(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, label=LABELS)
    return "a.npz"


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: np.savez(folder / "a.npz", x=X, label=LABELS, unused=[1]),
        lambda folder: np.savez_compressed(folder / "a.npz", x=X.astype(">f8"), label=LABELS[:, None]),
        lambda folder: np.savez(folder / "a.npz", x=np.asfortranarray(X), label=LABELS.astype(float)),
        lambda folder: np.savez(folder / "a.npz", x=X[:, None], label=LABELS),
        lambda folder: (np.save(folder / "x.npy", X), np.save(folder / "label.npy", LABELS)),
        lambda folder: [np.savez(folder / f"{at}.npz", x=X[at : at + 5], label=LABELS[at : at + 5]) for at in (0, 5)],
        lambda folder: [np.savez(folder / f"{at}.npz", x=X[at], label=at) for at in range(10)],
    ],
)
def test_every_layout_gives_the_same_samples(tmp_path, write):
    (tmp_path / "set").mkdir()
    write(tmp_path / "set")
    samples = opened(tmp_path, "set", labelled=True)
    assert has_labels(DataSource(tmp_path / "set"))
    np.testing.assert_array_equal(joined(samples), X, strict=True)
    taken = samples.take(4)
    np.testing.assert_array_equal(joined(taken), X[labels_of(taken)])


@pytest.mark.parametrize(
    ("arrays", "dtype", "message"),
    [
        ({"x": np.where(X == 20, np.nan, X)}, "float32", "sample 3: 'x' holds NaN"),
        ({"x": X.transpose(0, 2, 1)}, "float32", r"\[10, 3, 2\].*\[N, 2, 3\]"),
        ({"input": X}, "float32", "no array named 'x'.*input"),
        ({"x": X.astype(object)}, "float32", "never unpickles"),
        ({"x": X / 2}, "int64", "cannot"),
        ({"x": X * 1e6}, "float16", "cannot"),
        ({"x": X, "label": LABELS[:9]}, "float32", "x has 10, label has 9"),
        ({"x": X, "label": LABELS + 1}, "float32", "sample 9.*class 10"),
        ({"x": X[:0]}, "float32", "no samples"),
    ],
)
def test_bad_arrays_name_the_sample_and_the_cause(tmp_path, arrays, dtype, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        opened(tmp_path, "a.npz", dtype=dtype, labelled="label" in arrays).check()


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_a_truncated_file_is_a_clear_error(tmp_path, name, save):
    save(tmp_path / name, X)
    whole = (tmp_path / name).read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            opened(tmp_path, name).check()


def test_a_fixed_batch_is_filled_with_repeats_that_do_not_count(tmp_path, archive):
    samples = opened(tmp_path, archive, shape=(4, 2, 3))
    assert [(len(batch.inputs["x"]), batch.size) for batch in samples.batches()] == [(4, 4), (4, 4), (4, 2)]
    np.testing.assert_array_equal(joined(samples), X)
    with pytest.raises(SettingError, match="fixed at 4"):
        opened(tmp_path, archive, shape=(4, 2, 3), batch_size=8)


def test_samples_of_different_shapes_never_share_a_batch(tmp_path):
    (tmp_path / "set").mkdir()
    for index, length in enumerate([2, 5, 2, 5, 7]):
        np.save(tmp_path / f"set/{index}.npy", np.ones((1, length, 3)))
    batches = opened(tmp_path, "set", shape=("N", "T", 3), batch_size=2).batches()
    assert [batch.inputs["x"].shape for batch in batches] == [(2, 2, 3), (2, 5, 3), (1, 7, 3)]


def test_a_split_is_seeded_disjoint_and_whole(tmp_path, archive):
    def split(**options):
        return [labels_of(part) for part in opened(tmp_path, archive, labelled=True, **options).split()]

    calibration, evaluation = split()
    assert (len(calibration), sorted(calibration + evaluation)) == (2, LABELS.tolist())
    assert split(batch_size=3) == [calibration, evaluation] != split(seed=1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_file_is_never_read_whole(tmp_path, save):
    save(tmp_path / "a.npz", x=np.ones((400, 25_000), np.float32))
    tracemalloc.start()
    opened(tmp_path, "a.npz", shape=("N", 25_000)).check()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000  # a tenth of the array


def test_an_additive_mask_with_no_padding_hides_no_token(tmp_path):
    ports = (Port("ids", "int64", ("N", "T")), Port("mask", "float32", ("N", "T")))
    write_card(ModelCard(ports, ()), tmp_path)
    np.savez(tmp_path / "a.npz", ids=np.ones((2, 3), int), mask=[[0, 0, 0], [1, 1, 0]])
    additive, plain = open_samples(DataSource(tmp_path / "a.npz"), tmp_path).batches()
    assert additive.token_mask is None and plain.token_mask.tolist() == [[True, True, False]]


@pytest.mark.parametrize(
    ("scales", "expected"),
    [([1, 2, 3], [[1, 2, 3]] * 2), ([[1, 2, 3], [4, 5, 6]], [[1, 2, 3], [4, 5, 6]])],
    ids=["one for all", "one for each"],
)
def test_an_input_with_no_batch_axis_is_given_as_the_model_takes_it(tmp_path, scales, expected):
    inputs = Port("x", "float32", ("N", 2, 3)), Port("scales", "float32", (3,)), Port("rate", "int64", ())
    write_card(ModelCard(inputs, (Port("y", "float32", ("N", 10)),)), tmp_path)
    np.savez(tmp_path / "a.npz", x=X[:2], scales=scales, rate=16_000, label=[7, 8])
    samples = open_samples(DataSource(tmp_path / "a.npz"), tmp_path, labelled=True)
    assert [batch.inputs["scales"].tolist() for batch in samples.batches()] == expected
    assert [batch.inputs["rate"].tolist() for batch in samples.batches()] == [16_000] * 2
    assert np.array_equal(joined(samples), X[:2]) and labels_of(samples) == [7, 8]
