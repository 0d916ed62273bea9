"""Tiny encoder-decoder checkpoints, and the adapters called in process."""

import json

import numpy as np
import soundfile

from np_cli.config.steps.graph_quantize import GRAPH_QUANTIZE, QuantizeChoices, QuantizeDetail
from np_cli.data.descriptions import DataSource
from np_cli.progress import silent
from np_cli.steps import components
from np_cli.steps.jobs import Context, Data, StepJob

TEXTS = ["the film is good", "anna lives in paris", "a quick brown fox", "very bad", "not a dog", "the fox was quick"]


def save_checkpoint(folder, family, **generation):
    import torch
    import transformers

    from tests.tiny_language_models import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    shared = {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sides = {f"{side}_{key}": size for key, size in sides.items() for side in ("encoder", "decoder")}
    own = {
        "t5": {"d_model": 32, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2},
        "whisper": {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 16, "bos_token_id": 2},
        "speech_to_text": {"input_feat_per_channel": 8, "conv_channels": 16},
    }.get(family, {"max_position_embeddings": 64})
    own |= {} if family == "t5" else {"d_model": 32, "init_std": 0.3, **sides}
    hears = family in ("whisper", "speech_to_text")
    auto = transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **shared, **own)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family == "whisper":
        transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    elif hears:
        transformers.Speech2TextFeatureExtractor(feature_size=8, num_mel_bins=8).save_pretrained(folder)
    del shared["vocab_size"]
    (folder / "generation_config.json").write_text(json.dumps({**shared, "max_length": 12, **generation}))
    return auto.from_pretrained(folder).eval()


def write_sounds(folder, count=4):
    folder.mkdir()
    for number in range(count):
        rate = (16_000, 22_050)[number % 2]
        time = np.arange(int(rate * (0.4 + 0.1 * number))) / rate
        sound = np.sin(2 * np.pi * (300 + 900 * number) * time * (1 + time)) * 0.3
        soundfile.write(folder / f"{number}.{('wav', 'flac')[number % 2]}", sound, rate)
    return folder


def context(folder):
    folder.mkdir(parents=True)
    return Context(folder, silent, False, folder.parent / "resume")


def resolved(scheme="W8-A8", automatic=None, **detail):
    choices = QuantizeChoices(scheme=scheme, automatic_mixed_precision=automatic)
    return GRAPH_QUANTIZE.resolve(choices, QuantizeDetail(**detail), "onnxruntime")


def quantize_job(model, data, **settings):
    step = resolved(**settings)
    assert not step.errors
    return StepJob(model, step.settings, data and Data(DataSource(data)), step.num_samples, "cpu")


def quantized(model, data, output, **settings):
    return components.quantize(quantize_job(model, data, **settings), context(output))
