import numpy as np
import pytest
from PIL import EpsImagePlugin, Image

from np_cli.data.decoding import WhiteLevels, load_image
from np_cli.data.formats import list_files
from np_cli.errors import InputError

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
DEPTHS = {
    "16-bit": lambda grey: grey.astype("u2") * 257,
    "16-bit, shifted": lambda grey: grey.astype("u2") << 8,
    "16-bit, big-endian": lambda grey: (grey.astype("u2") * 257).astype(">u2"),
    "8 bits in 16": lambda grey: grey.astype("u2"),
    "8 bits in 32": lambda grey: grey.astype("i4"),
    "16 bits in 32": lambda grey: grey.astype("i4") * 257,
    "32-bit": lambda grey: grey.astype("i4") << 23,
    "float to 1": lambda grey: grey.astype("f4") / 255,
    "float to 255": lambda grey: grey.astype("f4"),
    "float to 65535": lambda grey: grey.astype("f4") * 257,
}


def loaded(folder):
    files = list_files(folder)[1]
    whites = WhiteLevels(files)
    return [np.asarray(load_image(file, whites)) for file in files]


@pytest.mark.parametrize(
    ("suffix", "depth"),
    [
        *(("tif", depth) for depth in DEPTHS),
        *((suffix, "16-bit") for suffix in ("png", "pgm", "jp2")),
        ("pfm", "float to 1"),
    ],
)
def test_deep_images_equal_their_eight_bit_originals(tmp_path, suffix, depth):
    originals = [GREY // 64, GREY]  # alone, the dark one would not tell the scale
    for index, grey in enumerate(originals):
        Image.fromarray(DEPTHS[depth](grey)).save(tmp_path / f"{index}.{suffix}")
    np.testing.assert_array_equal(np.array(loaded(tmp_path))[..., 0], originals)


def test_a_pgm_states_its_own_white(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 1023\n" + np.array([0, 512, 1023], ">u2").tobytes())
    assert loaded(tmp_path)[0][0, :, 0].tolist() == [0, 128, 255]


def test_a_deep_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for suffix in ("png", "tif"):
        Image.fromarray(DEPTHS["16-bit"](GREY)).save(tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_array_equal(np.array(loaded(tmp_path))[..., 0], [np.rot90(GREY, -1)] * 2)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([GREY.astype("u2") * 16], "which value is white"),
        ([GREY.astype("f4") / 128 - 1], "no scale of brightness"),
        ([np.full((2, 2), np.nan, "f4")], "NaN"),
        ([GREY.astype("f4") / 255, GREY.astype("f4")], "another scale"),
    ],
)
def test_a_scale_that_cannot_be_known_is_refused(tmp_path, images, message):
    for index, levels in enumerate(images):
        Image.fromarray(levels).save(tmp_path / f"{index}.tif")
    with pytest.raises(InputError, match=rf"0\.tif.*{message}"):
        loaded(tmp_path)


def test_every_format_and_mode_gives_the_same_pixels(tmp_path):
    colours = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (16, 16, 3))
    image = Image.fromarray(colours)
    for suffix in ("tga", "pcx", "sgi", "qoi", "jp2", "dds", "dib", "pnm", "ico", "apng"):
        image.save(tmp_path / f"a.{suffix}")
    for mode in ("P", "PA", "RGBA", "CMYK"):
        image.convert("P").convert(mode).save(tmp_path / f"{mode}.tif")
    image.save(tmp_path / "no suffix", "PNG")
    image.save(tmp_path / "photo.jpg_large", "PNG")
    count = len(list(tmp_path.iterdir()))
    for clutter in ("LICENSE", "paper.pdf", "features.h5"):
        (tmp_path / clutter).write_text("no image")
    np.testing.assert_array_equal(loaded(tmp_path), [colours] * count)


@pytest.mark.parametrize("name", ["a.eps", "a.png"])
def test_postscript_is_refused_and_never_run(tmp_path, monkeypatch, name):
    calls = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *arguments: calls.append(arguments))
    Image.fromarray(GREY).save(tmp_path / name, "EPS")
    with pytest.raises(InputError, match="Convert it to PNG"):
        loaded(tmp_path)
    assert not calls
