import compressed_tensors
import ml_dtypes
import numpy
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

from np_cli.search.modes import PRECISIONS, Mode
from np_cli.search.quantizers import emulate_activation, emulate_weight, static_scale
from tests.devices import DEVICES
from tests.search.helpers import SOURCES_MODES
from tests.search.reference import decoded, expected_weight, rounded
from tests.search.saved import as_saved


def weights(*shape, dtype=torch.bfloat16):
    """Rows of very different sizes. In bfloat16, many values are ties."""
    generator = torch.Generator().manual_seed(0)
    sizes = 10 ** (6 * torch.rand((*shape[:-1], 1), generator=generator) - 5)
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("mode", SOURCES_MODES[1:])
def test_stored_and_emulated_weights_are_those_of_ml_dtypes(mode, dtype, device):
    weight = weights(96, 256, dtype=dtype).to(device)
    weight[0], weight[1, :32] = 0, 0
    expected, before, format = expected_weight(weight, mode), weight.clone(), PRECISIONS[mode].weights
    codes, scale = as_saved(weight, mode)
    levels = format.element.unpack(codes.view(torch.uint8))
    assert numpy.array_equal(decoded(codes.cpu(), scale.cpu(), mode), expected)
    assert numpy.array_equal(format.dequantized(levels, format.unpack_scales(scale)).cpu(), expected)
    assert torch.equal(emulate_weight(weight, mode).cpu(), torch.from_numpy(expected).to(dtype))
    assert torch.equal(weight, before)
    assert codes.nbytes + scale.nbytes == format.size_bytes(96, 256)


@pytest.mark.parametrize("mode", [Mode.FP8, Mode.PTPC_FP8, Mode.MXFP4, Mode.MXFP6_E2M3])
def test_weights_are_those_of_compressed_tensors(mode):
    if mode is Mode.MXFP6_E2M3 and not hasattr(compressed_tensors.quantization.quant_args, "FP6_E2M3_DATA"):
        pytest.skip("this compressed-tensors has no FP6")
    preset = {Mode.FP8: "FP8", Mode.PTPC_FP8: "FP8_DYNAMIC"}.get(mode, "MXFP4")
    arguments = preset_name_to_scheme(preset, ["Linear"]).weights
    if mode is Mode.MXFP6_E2M3:
        arguments = QuantizationArgs(**dict(arguments) | {"num_bits": 6})
    weight = weights(64, 128).float()
    sharing = weight.reshape({Mode.FP8: (1, -1), Mode.PTPC_FP8: (64, 1, -1)}.get(mode, (64, -1, 32)))
    scale, zero = calculate_qparams(sharing.amin(-1), sharing.amax(-1), arguments)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(emulate_weight(weight, mode), fake_quantize(weight, scale, zero, arguments))


@pytest.mark.parametrize(("mode", "axis"), [*((mode, -2) for mode in PRECISIONS), (Mode.FP8, -1), (Mode.NVFP4, -1)])
def test_shards_that_share_their_amax_give_the_whole_weights_numbers(mode, axis):
    whole = weights(256, 128)
    shards = whole.chunk(2, axis)
    peak = PRECISIONS[mode].weights.shared_peak(shards)
    assert torch.equal(
        torch.cat([emulate_weight(shard, mode, peak) for shard in shards], axis), emulate_weight(whole, mode)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", SOURCES_MODES)
def test_activations(mode, device):
    tokens, scale = weights(2, 9, 64, dtype=torch.float32), static_scale(3.0)
    assert tokens.abs().max() > 3 and scale == numpy.float32(3) / numpy.float32(448)
    if mode.calibrates:  # what calibration never saw saturates
        expected = rounded(tokens.numpy() / numpy.float32(scale), ml_dtypes.float8_e4m3fn) * numpy.float32(scale)
    else:
        expected = expected_weight(tokens, mode)
    assert numpy.array_equal(emulate_activation(tokens.to(device), PRECISIONS.get(mode), scale).cpu(), expected)
