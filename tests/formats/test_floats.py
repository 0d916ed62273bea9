import ml_dtypes
import numpy
import pytest
import torch

from np_cli.formats.floats import E2M1, E2M3, E4M3
from np_cli.formats.mx import MXFP4
from tests.devices import DEVICES
from tests.search.reference import rounded

ELEMENTS = {E4M3: ml_dtypes.float8_e4m3fn, E2M1: ml_dtypes.float4_e2m1fn, E2M3: ml_dtypes.float6_e2m3fn}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ELEMENTS)
def test_rounding_has_the_bits_of_ml_dtypes_at_every_tie_and_beside_it(format, device):
    every_bfloat16 = numpy.arange(1 << 16, dtype=numpy.uint32) << 16
    values = numpy.concatenate([every_bfloat16, every_bfloat16 + 1, every_bfloat16 - 1]).view(numpy.float32)
    values = values[~numpy.isnan(values)]
    ours = format.round_(torch.tensor(values, device=device)).cpu().numpy()
    assert ours.tobytes() == rounded(values, ELEMENTS[format]).tobytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", [E2M1, E2M3])
def test_every_code_in_every_place_of_a_word(format, device):
    codes = numpy.stack([numpy.roll(numpy.arange(1 << format.bits, dtype=numpy.uint8), shift) for shift in range(4)])
    values = torch.from_numpy(codes.view(ELEMENTS[format]).astype(numpy.float32)).to(device)
    bits = numpy.unpackbits(codes[..., None], axis=-1, bitorder="little")[..., : format.bits].reshape(4, -1)
    packed = format.pack(values)
    assert packed.cpu().numpy().tobytes() == numpy.packbits(bits, axis=-1, bitorder="little").tobytes()
    assert format.unpack(packed).cpu().numpy().tobytes() == values.cpu().numpy().tobytes()


def test_every_scale_byte():
    exponents = numpy.arange(255, dtype=numpy.uint8)
    expected = exponents.view(ml_dtypes.float8_e8m0fnu).astype(numpy.float32)
    scales = MXFP4.unpack_scales(torch.from_numpy(exponents))
    assert scales.tolist() == expected.tolist()
    assert MXFP4.pack_scales(MXFP4.storable(scales)).tolist() == exponents.tolist()
