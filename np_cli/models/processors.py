"""Saving a model's own tokenizer or image processor in a form that np can apply without transformers."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from np_cli.data.card import TOKENIZER_FILE, Port, Tokenizing
from np_cli.data.descriptions import AudioPreprocess, Color, ImagePreprocess, Interpolation, LogMel, Resize
from np_cli.data.pixels import preprocess_image
from np_cli.data.side_files import PROCESSOR_FILE, SENTENCE_FILE, read_settings
from np_cli.data.sound import log_mel
from np_cli.errors import InputError
from np_cli.models.loading import loading

_NO_LIMIT = 10**6  # transformers writes 1e30 for a tokenizer with no limit
_PROBE_SIZES = ((301, 457), (640, 479), (97, 97), (50, 333))
_PROBE_SECONDS = (0.5, 0.8)
# These number their positions from after the padding id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text")


def save_tokenizer(source: Path, folder: Path, trust_code: bool) -> tuple[Tokenizing, bool]:
    """Writes tokenizer.json as transformers builds it. Also says whether the model is given segment ids."""
    with loading("the tokenizer", source):
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if source.is_file():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(source))
        else:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_code)
        tokenizer.save_pretrained(folder)
    # Given a folder with no vocabulary, transformers makes a tokenizer that knows only the special tokens.
    if not (folder / TOKENIZER_FILE).is_file() or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        fix = "Save it there with `tokenizer.save_pretrained`, or name one with `preprocess: {tokenizer: ...}`."
        raise InputError("There is no tokenizer here that the tokenizers library can run.", fix, str(source))
    config, sentence = read_settings(source / "config.json"), read_settings(source / SENTENCE_FILE)
    if sentence:
        shutil.copyfile(source / SENTENCE_FILE, folder / SENTENCE_FILE)
    stated = sentence.get("max_seq_length") or tokenizer.model_max_length
    limits = [int(limit) for limit in (stated, position_limit(config)) if limit and limit < _NO_LIMIT]
    pad_ids = (tokenizer.pad_token_id, config.get("pad_token_id"), 0)
    settings = Tokenizing(
        max_length=min(limits, default=None),
        pad_id=next(each for each in pad_ids if each is not None),
        pad_left=tokenizer.padding_side == "left",
        truncate_left=tokenizer.truncation_side == "left",
        lower_case=bool(sentence.get("do_lower_case")),
        mask_id=tokenizer.mask_token_id,
    )
    return settings, "token_type_ids" in tokenizer.model_input_names


def save_ctc_symbols(source: Path, folder: Path, trust_code: bool) -> tuple[str, ...]:
    """Saves a CTC model's tokenizer, and returns the text of each class. The blank has none."""
    with loading("the tokenizer", source):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_code)
        tokenizer.save_pretrained(folder)
    texts = dict.fromkeys(tokenizer.all_special_tokens, "") | {getattr(tokenizer, "word_delimiter_token", "|"): " "}
    symbols = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    return tuple(texts.get(symbol, symbol.replace("\u2581", " ")) for symbol in symbols)


def save_feature_extractor(source: Path, folder: Path, trust_code: bool) -> tuple[AudioPreprocess, tuple[Port, ...]]:
    """np's own spectrogram, if it gives what the extractor gives on probe sounds; and the inputs that they become."""
    with loading("the audio feature extractor", source):
        from transformers import AutoFeatureExtractor

        extractor = AutoFeatureExtractor.from_pretrained(source, trust_remote_code=trust_code)
        rate, generator = extractor.sampling_rate, np.random.default_rng(0)
        probes = [generator.uniform(-0.5, 0.5, int(rate * seconds)).astype(np.float32) for seconds in _PROBE_SECONDS]
        short, long = (extractor(probe, sampling_rate=rate, return_tensors="np") for probe in probes)
        extractor.save_pretrained(folder)

    def port(name: str) -> Port:
        pairs = zip(short[name].shape[1:], long[name].shape[1:], strict=True)
        axes = (size if size == other else "sequence" for size, other in pairs)
        return Port(name, "float32" if short[name].dtype.kind == "f" else "int64", ("batch", *axes))

    ports = tuple(map(port, short))
    sizes = [getattr(extractor, key, None) for key in ("feature_size", "n_fft", "hop_length", "n_samples")]
    if len(ports) == 1 and all(isinstance(size, int) for size in sizes):
        recipe, expected = LogMel(*sizes), long[ports[0].name][0]  # type: ignore[arg-type]
        ours = log_mel(probes[-1], rate, recipe)
        if ours.shape == expected.shape and np.allclose(ours, expected, 0, 1e-4):
            return AudioPreprocess(rate, recipe), ports
    if "auto_map" in read_settings(folder / PROCESSOR_FILE):
        fix = "Give the data as arrays, to ONNX files that you export yourself."
        raise InputError("np cannot reproduce what the model's own feature extractor does.", fix, str(source))
    return AudioPreprocess(rate), ports


def position_limit(config: dict[str, Any]) -> int | None:
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if not isinstance(positions, int) or positions < 1:
        return None
    return positions - (config.get("pad_token_id", 1) + 1 if config.get("model_type") in _OFFSET_POSITIONS else 0)


def save_image_processor(
    source: Path, folder: Path, trust_code: bool
) -> tuple[ImagePreprocess | None, list[int | None]]:
    """The recipe that gives just what the processor gives on probe images, if one does; and the pixels' shape,
    with None for an axis that follows the image."""
    generator = np.random.default_rng(0)
    probes = [Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)) for size in _PROBE_SIZES]
    with loading("the image processor", source):
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=trust_code, backend="pil")
        expected = [processor(probe, return_tensors="np")["pixel_values"][0] for probe in probes]
        processor.save_pretrained(folder)
    settings, shape = json.loads((folder / PROCESSOR_FILE).read_bytes()), list(expected[0].shape)

    def is_equal(recipe: ImagePreprocess) -> bool:
        pairs = ((preprocess_image(probe, recipe), pixels) for probe, pixels in zip(probes, expected, strict=True))
        return all(ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-6, 1e-6) for ours, theirs in pairs)

    recipe = next(filter(is_equal, _candidates(settings, (shape[-2], shape[-1]))), None)
    if recipe is None and "auto_map" in settings:
        fix = "Describe it with a `preprocess` block, or give the data as arrays."
        raise InputError("np cannot reproduce what the model's own image processor does.", fix, str(source))
    sizes = [size if all(each.shape[axis] == size for each in expected) else None for axis, size in enumerate(shape)]
    return recipe, sizes


def _candidates(settings: dict[str, Any], size: tuple[int, int]) -> Iterator[ImagePreprocess]:
    def normalization(key: str, otherwise: float) -> float | tuple[float, ...]:
        value = settings.get(key) if settings.get("do_normalize") else otherwise
        return tuple(value) if isinstance(value, list) else value or otherwise

    methods = {Image.Resampling[method.name].value: method for method in Interpolation}
    base = ImagePreprocess(
        size=size,
        interpolation=methods.get(settings.get("resample", -1), Interpolation.BILINEAR),
        scale=settings.get("rescale_factor", 1.0) if settings.get("do_rescale") else 1.0,
        mean=normalization("image_mean", 0.0),
        std=normalization("image_std", 1.0),
        color=Color.BGR if settings.get("do_flip_channel_order") else Color.RGB,
    )
    yield base
    yield replace(base, resize=Resize.NONE, size=None)
    stated = settings.get("size") if isinstance(settings.get("size"), dict) else {}
    if stated and stated.get("height"):
        yield replace(base, resize=Resize.CENTER_CROP, resize_to=(stated["height"], stated["width"]))
    if stated and (edge := stated.get("shortest_edge")):
        for kept in (1, settings.get("crop_pct") or 0.875):
            yield replace(base, resize=Resize.CENTER_CROP, resize_to=int(edge / kept))
