from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from np_cli.data.card import ModelCard, Port, write_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import Color, DataSource, ImagePreprocess, Interpolation, Layout, Resize
from np_cli.data.formats import data_files, has_labels
from np_cli.data.image_files import load_image
from np_cli.data.images import complete
from np_cli.data.pixels import preprocess_image
from np_cli.errors import InputError
from tests.tiny_models import prepared, write_graph, write_image

PORT = Port("x", "float32", ("N", 3, 8, 8))
IMAGENET = Path(__file__).parents[3] / "shared/data/imagenet"


def labels_of(tmp_path, names=(), classes=3, data=None, **description):
    outputs = (Port("y", "float32", ("N", classes)),)
    write_card(ModelCard((PORT,), outputs, labels=names, image=ImagePreprocess(8)), tmp_path)
    samples = open_samples(DataSource(data or tmp_path / "set/test", **description), tmp_path, labelled=True)
    return [int(batch.labels[0]) for batch in samples.batches()]


def write_classes(tmp_path, *folders):
    for name in folders:
        write_image(tmp_path / "set/test" / name / "a.jpg")


@pytest.fixture
def bare_model(tmp_path):
    return write_graph(tmp_path / "m.onnx", "g (float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }")


def test_a_flat_folder_as_users_have_it(tmp_path, bare_model):
    for name, mode in {"A.JPG": "RGB", "b.jpeg": "L", "c.Png": "RGBA", "d.jpg": "CMYK", "e.gif": "P"}.items():
        write_image(tmp_path / "flat" / name, mode=mode)
    for clutter in (".DS_Store", "._A.JPG", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg"):
        (tmp_path / "flat" / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / "flat" / clutter).write_text("no image")
    source, folder = DataSource(tmp_path / "flat"), prepared(bare_model, preprocess=ImagePreprocess(scale=1 / 255))
    assert [batch.inputs["x"].shape for batch in open_samples(source, folder, batch_size=3).batches()] == [
        (3, 3, 8, 8),
        (2, 3, 8, 8),
    ]
    assert not has_labels(source)
    with pytest.raises(InputError, match=r"A\.JPG.*no label"):
        open_samples(source, folder, labelled=True)


def test_preprocessing_is_never_guessed(tmp_path, bare_model):
    write_image(tmp_path / "flat/a.jpg")
    with pytest.raises(InputError, match="never guesses") as caught:
        open_samples(DataSource(tmp_path / "flat"), prepared(bare_model))
    block = yaml.safe_load(caught.value.fix.partition("\n")[2])["preprocess"]
    assert ImagePreprocess(**block).size == [8, 8]


def test_an_unreadable_image_is_found_by_the_check(tmp_path, bare_model):
    write_image(tmp_path / "flat/a.jpg")
    cut = write_image(tmp_path / "flat/b.jpg", (99, 99))
    cut.write_bytes(cut.read_bytes()[:-900])
    with pytest.raises(InputError, match=r"b\.jpg: Cannot read the image"):
        open_samples(DataSource(tmp_path / "flat"), prepared(bare_model, preprocess=ImagePreprocess())).check()


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned clockwise
    stored = np.asarray(load_image(write_image(tmp_path / "plain.png")))
    np.testing.assert_array_equal(load_image(write_image(tmp_path / "turned.png", exif=exif)), np.rot90(stored, -1))


def test_sixteen_bit_grey_is_scaled(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert np.asarray(load_image(tmp_path / "a.png"))[0, :, 0].tolist() == [0, 128, 255]


def test_letterbox_colour_order_and_normalization():
    recipe = ImagePreprocess(
        4, Resize.LETTERBOX, None, Interpolation.NEAREST, 114, 0.5, (1, 2, 3), 2, Color.BGR, Layout.NHWC
    )
    pixels = preprocess_image(Image.new("RGB", (20, 10), (10, 20, 30)), recipe)
    padding, inside = [28, 27.5, 27], [7, 4, 1]
    assert pixels.tolist() == [[row] * 4 for row in (padding, inside, inside, padding)]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (ImagePreprocess(16), "16x16"),
        (ImagePreprocess(layout=Layout.NHWC), "layout"),
        (ImagePreprocess(mean=(1, 2)), "mean"),
        (ImagePreprocess(std=0), "std"),
        (ImagePreprocess(resize_to=16), "center_crop"),
        (ImagePreprocess(resize=Resize.CENTER_CROP, resize_to=4), "within it"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(recipe, message):
    with pytest.raises(InputError, match=message):
        complete(recipe, PORT)


def test_folders_match_the_models_names_before_classes_txt(tmp_path):
    write_classes(tmp_path, "Cat", "red_fox")
    (tmp_path / "set/classes.txt").write_text("Cat\nred_fox\n")
    assert labels_of(tmp_path, ("red fox, Vulpes vulpes", "dog", "cat")) == [2, 0]


@pytest.mark.parametrize(
    "listing",
    ["n1\tcat\nn2\tdog\nn3\tred fox\n", "n1 cat, felid\r\nn2 dog\r\n\r\nn3 fox", '\ufeff"n1","a"\nN2,b\n"n3","c"\n\n'],
)
def test_classes_txt_numbers_classes_by_line(tmp_path, listing):
    write_classes(tmp_path, "n2", "n3")
    (tmp_path / "set/classes.txt").write_bytes(listing.encode())
    assert labels_of(tmp_path, ("a", "b", "c")) == [1, 2]
    assert tmp_path / "set/classes.txt" in data_files(DataSource(tmp_path / "set/test")).values()


def test_a_header_in_classes_txt_cannot_shift_the_classes(tmp_path):
    write_classes(tmp_path, "n1")
    (tmp_path / "set/classes.txt").write_text("id\nn1\nn2\nn3\n")
    with pytest.raises(InputError, match="lists 4 classes, and the model has 3"):
        labels_of(tmp_path)


def test_labels_are_never_guessed_from_the_folders_order(tmp_path):
    write_classes(tmp_path, "cat", "dog")
    with pytest.raises(InputError, match=r'label_map: \{"cat": <class>, "dog": <class>\}'):
        labels_of(tmp_path)
    assert labels_of(tmp_path, label_map={"cat": 2, "dog": 0}) == [2, 0]


@pytest.mark.parametrize(("folder", "names"), [("crane", ("crane", "crane", "dog")), ("0", ("1", "2", "3"))])
def test_an_ambiguous_label_is_refused(tmp_path, folder, names):
    write_classes(tmp_path, folder)
    with pytest.raises(InputError, match="label_map"):
        labels_of(tmp_path, names)


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write_classes(tmp_path, "0")
    write_image(tmp_path / "elsewhere/a.jpg")
    (tmp_path / "set/test/2").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "set/test")
    assert labels_of(tmp_path) == [0, 2]


@pytest.mark.skipif(not IMAGENET.exists(), reason="the shared ImageNet sample is absent")
def test_imagenet_loads_as_it_is(tmp_path):
    found = labels_of(tmp_path, classes=1000, data=IMAGENET / "calibration")
    assert (len(found), found[:2]) == (128, [6, 25])  # stingray and fire salamander
