import struct
import zlib

import numpy as np
import pytest
from PIL import EpsImagePlugin, Image

from np_cli.data.formats import list_files
from np_cli.data.image_files import WhiteLevels, load_image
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


def write_png(path, levels):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def write_tiff(path, levels, is_compressed=False):
    height, width, channels = levels.shape
    data = (zlib.compress if is_compressed else bytes)(levels.astype("<u2").tobytes())
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: channels}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


@pytest.mark.parametrize(
    ("name", "channels", "write"),
    [
        *(("a.png", channels, write_png) for channels in (2, 3, 4)),
        ("a.tif", 3, write_tiff),
        ("a.tif", 3, lambda path, levels: write_tiff(path, levels, is_compressed=True)),
    ],
)
def test_sixteen_bit_colour_follows_the_rule_for_grey(tmp_path, name, channels, write):
    original = np.random.default_rng(0).integers(0, 256, (8, 6, channels))
    expected = original[..., [0, 0, 0] if channels == 2 else [0, 1, 2]]
    for factor in (1, 256, 257):
        write(tmp_path / name, original * factor)
        np.testing.assert_array_equal(loaded(tmp_path), [expected])
    write(tmp_path / name, original * 16)
    with pytest.raises(InputError, match="which value is white"):
        loaded(tmp_path)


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
        ([GREY.astype("u2"), GREY.astype("u2") * 257], "another scale"),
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
