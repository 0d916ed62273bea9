import json
import math
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats

from np_cli.errors import InputError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import INT8, int8_activations
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import ActivationMode
from np_cli.measure.language_windows import compare_on_windows
from np_cli.measure.loading import StoredModel
from np_cli.measure.metrics import Metric
from np_cli.measure.perplexity import divergence, perplexity, window_logits
from np_cli.measure.scores import Scores, paired
from np_cli.models.checkpoint.compressed import Compression, quantization_config
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.models.language import Prompt
from tests.devices import DEVICES
from tests.tiny_language_models import random_tokens, save_tiny_model

WINDOWS = random_tokens(6, 24)
STATIC_SCALE = 0.05


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_tiny_model(tmp_path_factory.mktemp("llama"), seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module", params=DEVICES)
def models(request, folders):
    return [StoredModel(folder, device=request.param, batch_size=4).open() for folder in folders]


@torch.no_grad()
def test_window_metrics_are_those_of_transformers_and_torch(models):
    tokens = WINDOWS.to(models[0].device)
    outputs = [model.module(tokens, labels=tokens) for model in models]
    first, second = (each.logits[:, :-1].flatten(0, 1).double().cpu() for each in outputs)
    labels = WINDOWS[:, 1:].flatten()
    expected = {
        Metric.PERPLEXITY: math.exp(outputs[1].loss),
        Metric.KLD: torch.nn.functional.kl_div(
            second.log_softmax(1), first.log_softmax(1), log_target=True, reduction="batchmean"
        ),
        Metric.AGREEMENT: (first.argmax(1) == second.argmax(1)).double().mean(),
        Metric.TOP5_ACCURACY: (second.topk(5).indices == labels[:, None]).any(1).double().mean(),
        Metric.MSE: (first - second).square().mean(),
        Metric.COSINE: torch.cosine_similarity(first, second).mean(),
    }
    results = compare_on_windows(*models, WINDOWS.numpy(), list(expected))
    assert {name: each.value for name, each in results.items()} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, rel=1e-4
    )
    found = results[Metric.PERPLEXITY]
    assert found.source_value == pytest.approx(math.exp(outputs[0].loss), rel=1e-4)
    assert found.difference_interval[0] < found.value - found.source_value < found.difference_interval[1]
    assert perplexity(models[1], WINDOWS.numpy()).value == pytest.approx(found.value, rel=1e-5)
    streams = (window_logits(model, WINDOWS.numpy()) for model in models)
    assert divergence(*streams).value == pytest.approx(results[Metric.KLD].value)


def test_a_model_that_gives_nan_has_no_value(folders):
    source, target = (StoredModel(folders[0]).open() for _ in range(2))
    target.module.model.norm.weight.data[0] = math.nan
    metrics = [Metric.PERPLEXITY, Metric.KLD, Metric.AGREEMENT, Metric.SNR]
    for result in compare_on_windows(source, target, WINDOWS.numpy(), metrics).values():
        assert result.value is None
        assert "NaN" in result.note


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_padded_batches_generate_what_transformers_does_alone(tmp_path, family, device):
    model = StoredModel(save_tiny_model(tmp_path, family), device=device, batch_size=4).open()
    prompts = [Prompt(WINDOWS[row, : 3 + 4 * row].tolist(), 5 + row) for row in range(5)]
    for prompt, answer in zip(prompts, model.complete(prompts), strict=True):
        tokens = torch.tensor([prompt.tokens], device=model.device)
        expected = model.module.generate(tokens, max_new_tokens=prompt.max_tokens, do_sample=False)
        assert answer == [token for token in expected[0, len(prompt.tokens) :].tolist() if token != 2]


@pytest.mark.parametrize("count", [2, 4, 6, 30])
def test_the_interval_is_students_paired_one(count):
    first, second = np.random.default_rng(count).normal(size=(2, count))
    scores = [Scores("loss", tuple(each), (1,) * count, higher_is_better=False) for each in (first, second)]
    assert paired(*scores).interval == pytest.approx(stats.ttest_rel(second, first).confidence_interval(), abs=2e-3)


def quantize(folder, part, activations):
    """INT8 for the layers whose names match `part`."""
    granularity = Granularity.TOKEN if activations is ActivationMode.DYNAMIC else Granularity.TENSOR
    is_static = activations is ActivationMode.STATIC
    inputs = int8_activations(granularity, is_static=is_static)
    compression = Compression(Precision(Format(INT8, Granularity.CHANNEL), inputs, is_static), is_packed=True)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if re.search(part, name)]:
        weight = tensors.pop(name)
        scales = weight.abs().amax(1, keepdim=True) / 127
        input_scale = torch.tensor([STATIC_SCALE]) if activations is ActivationMode.STATIC else None
        tensors |= compression.tensors(name.removesuffix(".weight"), (weight / scales).round(), scales, input_scale)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config([(compression, [f"re:.*({part}).*"])], [])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activations", [ActivationMode.DYNAMIC, ActivationMode.STATIC])
@pytest.mark.parametrize(("family", "part"), [("llama", "down_proj"), ("mixtral", "o_proj|experts")])
@torch.no_grad()
def test_a_checkpoints_activations_are_rounded(tmp_path, monkeypatch, family, part, activations, device):
    quantize(save_tiny_model(tmp_path, family, num_hidden_layers=1), part, activations)
    actual = StoredModel(tmp_path, device=device).open().logits(WINDOWS.numpy())
    plain = dequantized_model(tmp_path).eval()
    plain.set_experts_implementation("eager")
    unrounded = plain(WINDOWS).logits.numpy()
    chosen = {weight.untyped_storage().data_ptr() for name, weight in plain.named_parameters() if re.search(part, name)}
    linear = torch.nn.functional.linear

    def rounding(inputs, weight, bias=None):
        if weight.untyped_storage().data_ptr() in chosen:
            dynamic = activations is ActivationMode.DYNAMIC
            scale = inputs.abs().amax(-1, keepdim=True) / 127.5 if dynamic else STATIC_SCALE
            inputs = (inputs / scale).round().clamp(-128, 127) * scale
        return linear(inputs, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", rounding)
    expected = plain(WINDOWS).logits.numpy()
    assert np.abs(actual - expected).mean() < 0.2 * np.abs(unrounded - expected).mean()


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    tensors = load_file(save_tiny_model(tmp_path) / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"no weights for model\.norm\.weight"):
        StoredModel(tmp_path).open()
