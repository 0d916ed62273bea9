from functools import cache

import pytest
import torch

from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.quantize.llm import output_check
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import LlmSettings, RtnParameters
from np_cli.quantize.settings import WeightSettings
from np_cli.summaries.stored import as_stored
from tests.devices import DEVICES
from tests.tiny_language_models import auto_class, random_tokens, save_tiny_model

UNSEEN = random_tokens(32, 24, seed=1)


class Bench:
    """Quantizes tiny models, and measures them on tokens that calibration did not see."""

    def __init__(self, folders, device):
        self._folders, self._device = folders, device
        self.saved = cache(lambda family, **options: save_tiny_model(folders.mktemp(family), family, **options))
        self.nearest_error = cache(
            lambda source, scheme="W4-A16": self.error(self.quantize(source, RtnParameters(), scheme), source)
        )

    def quantize(self, source, parameters, scheme="W4-A16", tokens=None, batch_size=32, **weight):
        precision = precision_of(Choices(scheme and Scheme(scheme), WeightSettings(**weight)))
        tokens = random_tokens(32, 24) if tokens is None else tokens
        samples = [{"input_ids": batch} for batch in tokens.split(batch_size)]
        folder = self._folders.mktemp("quantized")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(output_check, "WHOLE_MODEL_BYTES", 0)  # `error` loads it
            result = quantize_checkpoint(
                source, folder, LlmSettings(parameters, precision), samples, device=self._device
            )
        self.summary = as_stored(result.summary)
        return folder

    @torch.no_grad()
    def error(self, folder, source, tokens=UNSEEN):
        """The typical token's, relative to its logits, as transformers loads the files."""
        found = auto_class("llama").from_pretrained(folder, dtype=torch.float32)(tokens).logits
        expected = dequantized_model(source)(tokens).logits
        return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@pytest.fixture(scope="session", params=DEVICES)
def bench(request, tmp_path_factory):
    return Bench(tmp_path_factory, request.param)
