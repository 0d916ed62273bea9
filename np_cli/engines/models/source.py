"""What users say about a model, and where its files are. Nothing heavy is imported."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from np_cli.data.card import CARD_FILE, COMPANION_FILES, PROCESSOR_FILE, read_card
from np_cli.data.descriptions import ENCODER_DECODER_TASKS, Preprocess, Task, TextPreprocess
from np_cli.engines.models.external_data import external_data_files
from np_cli.engines.models.hub import fetch
from np_cli.errors import InputError, NpError

TRUST_CODE = "If you trust its author, pass --trust-code."
TOKENIZER_FILES = ("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*_tokens*.json")
_CONFIG_FILES = ("config.json", "modules.json")
_SETTINGS_FILES = (
    *_CONFIG_FILES,
    PROCESSOR_FILE,
    "processor_config.json",
    "generation_config.json",
    "chat_template.*",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",
)
_SAFE_WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
_PICKLED_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json")
_TASKS_BY_ARCHITECTURE = {
    "ForImageClassification": Task.IMAGE_CLASSIFICATION,
    "ForSequenceClassification": Task.TEXT_CLASSIFICATION,
    "ForTokenClassification": Task.TOKEN_CLASSIFICATION,
    "ForObjectDetection": Task.OBJECT_DETECTION,
    "ForCausalLM|LMHeadModel|ForConditionalGeneration|ForSpeechSeq2Seq|MarianMTModel": Task.TEXT_GENERATION,
    "(?<!Head)Model$": Task.EMBEDDINGS,
}
_MAKE_A_PROGRAM = """Save a .pt2 file from the code that defines the model, and give np that:
    program = torch.export.export(model.eval(), (example_input,))
    torch.export.save(program, "model.pt2")"""


class ModelKind(StrEnum):
    ONNX = "onnx"
    HUGGING_FACE = "huggingface"
    PROGRAM = "program"
    PTE = "pte"  # finished: it can only be measured


_KINDS_BY_SUFFIX = {
    ".onnx": ModelKind.ONNX,
    ".onnxtxt": ModelKind.ONNX,
    ".pt2": ModelKind.PROGRAM,
    ".pte": ModelKind.PTE,
}
FILE_SUFFIXES = (*_KINDS_BY_SUFFIX, ".pt", ".pth", ".json")  # a name that ends so is no hub id


@dataclass(frozen=True)
class ModelSource:
    path: str  # a hub id, or a path
    task: Task | None = None
    revision: str | None = None
    shapes: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)  # a name or -1 leaves an axis dynamic
    preprocess: Preprocess | None = None
    components: Mapping[str, str] = field(default_factory=dict)  # ONNX files by name; `path` is then the first
    weights: bool = True  # without them, config.json is all that is fetched and hashed


@dataclass(frozen=True)
class LocatedModel:
    kind: ModelKind
    path: Path  # a file, or a Hugging Face folder
    commit: str | None
    files: Mapping[str, Path]  # all that shapes the result, by a name that holds no absolute path
    tokenizer: Path | None = None  # the folder or tokenizer.json that `preprocess` names

    @property
    def folder(self) -> Path:
        return self.path if self.kind is ModelKind.HUGGING_FACE else self.path.parent


def is_hub_id(path: str) -> bool:
    looks_like_file = Path(path).suffix.lower() in FILE_SUFFIXES
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path)) and not looks_like_file and not Path(path).exists()


def model_kind(path: str) -> ModelKind:
    """From the name alone, without the network."""
    file = Path(path)
    if is_hub_id(path) or (file / "config.json").is_file():
        return ModelKind.HUGGING_FACE
    if not file.exists():
        raise InputError("There is no such model file or folder.", "Check the path.", path)
    if file.is_dir():
        graphs = sorted(file.glob("*.onnx")) or sorted(file.glob("*.pte"))
        fix = f"Name the file itself: {graphs[0]}" if graphs else "Give the folder that `save_pretrained` wrote."
        raise InputError("This folder has no config.json, so it is not a Hugging Face model.", fix, path)
    if file.suffix.lower() in (".pt", ".pth"):
        raise InputError("A PyTorch checkpoint does not hold the model's code.", _MAKE_A_PROGRAM, path)
    if file.suffix.lower() not in _KINDS_BY_SUFFIX:
        fix = "Give a hub id, a Hugging Face folder, or a .onnx, .onnxtxt, .pt2 or .pte file."
        raise InputError("np does not know this kind of model file.", fix, path)
    return _KINDS_BY_SUFFIX[file.suffix.lower()]


def locate_model(source: ModelSource, *, trust_code: bool = False) -> LocatedModel:
    """Finds the model's files, and downloads those that are not yet cached."""
    kind, path, on_hub = model_kind(source.path), Path(source.path), is_hub_id(source.path)
    if source.revision and not on_hub:
        raise InputError("`revision` applies only to a model on the hub.", "Remove it.", source.path)
    code = ("*.py",) if trust_code else ()
    if kind is ModelKind.HUGGING_FACE and not source.weights:
        path = fetch(source.path, source.revision, ("config.json", *code)) if on_hub else path
        files = _matching(path, ("config.json", *code))
    elif kind is ModelKind.HUGGING_FACE:
        patterns = (*_SETTINGS_FILES, *TOKENIZER_FILES, *_SAFE_WEIGHTS, *code)
        path = fetch(source.path, source.revision, patterns) if on_hub else path
        files = _matching(path, patterns)
        if not _matching(path, _SAFE_WEIGHTS):
            files |= _pickled_weights(source, path, trust_code)
    else:
        files = {"model": path} | _matching(path.parent, (*COMPANION_FILES, *TOKENIZER_FILES, *code))
        files |= external_data_files(path) if kind is ModelKind.ONNX else {}
        for component, graph in source.components.items():
            files[f"components/{component}"] = Path(graph)
            files |= {f"components/{component}/{key}": file for key, file in external_data_files(Path(graph)).items()}

    tokenizer = None
    if isinstance(source.preprocess, TextPreprocess) and (name := source.preprocess.tokenizer):
        patterns = ("config.json", *TOKENIZER_FILES, *code)
        tokenizer = fetch(name, None, patterns) if is_hub_id(name) else Path(name)
        found = {"file": tokenizer} if tokenizer.is_file() else _matching(tokenizer, patterns)
        if not found.keys() - {"config.json"}:
            raise InputError("There is no tokenizer here.", "Give a hub id, a folder or a tokenizer.json.", name)
        files |= {f"tokenizer/{key}": file for key, file in found.items()}
    return LocatedModel(kind, path, path.name if on_hub else None, files, tokenizer)


def guess_task(source: ModelSource) -> Task | None:
    """The stated task, or the one that the model's own files name. No weights are fetched."""
    if source.task:
        return source.task
    try:
        if is_hub_id(source.path):
            return task_of(fetch(source.path, source.revision, _CONFIG_FILES))
        path = Path(source.path)
        return task_of(path if path.is_dir() else path.parent)
    except NpError:
        return None


def component_names(source: ModelSource) -> tuple[str, ...]:
    """Empty for a model of one graph."""
    if source.components or guess_task(source) not in ENCODER_DECODER_TASKS:
        return tuple(source.components)
    return ("encoder", "decoder") if model_kind(source.path) is ModelKind.HUGGING_FACE else ()


def task_of(folder: Path) -> Task | None:
    if (folder / CARD_FILE).is_file():
        return read_card(folder).task
    config = read_settings(folder / "config.json")
    architecture = " ".join(config.get("architectures") or ())
    named = next((task for pattern, task in _TASKS_BY_ARCHITECTURE.items() if re.search(pattern, architecture)), None)
    if named is Task.TEXT_GENERATION and config.get("is_encoder_decoder"):
        hears = config.keys() & {"num_mel_bins", "input_feat_per_channel"} or config.get("model_type") == "moonshine"
        named = Task.SPEECH_TO_TEXT if hears else Task.TEXT_TO_TEXT
    is_sentence_model = (folder / "modules.json").is_file() and named is not Task.TEXT_CLASSIFICATION
    return Task.EMBEDDINGS if is_sentence_model else named


def read_settings(path: Path) -> dict[str, Any]:
    """One of Hugging Face's JSON files; empty if it is absent."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InputError(f"This is not valid JSON: {error}.", "Correct it, or fetch it again.", str(path)) from error
    return settings if isinstance(settings, dict) else {}


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _pickled_weights(source: ModelSource, folder: Path, trust_code: bool) -> dict[str, Path]:
    on_hub = is_hub_id(source.path)
    if trust_code and on_hub:
        fetch(source.path, folder.name, _PICKLED_WEIGHTS)  # at the same commit
    weights = _matching(folder, _PICKLED_WEIGHTS)
    if not trust_code and (weights or on_hub):
        problem = "The model has no safetensors weights, and loading pickled ones can run code."
        raise InputError(problem, TRUST_CODE, source.path)
    if not weights:
        graphs = sorted(folder.glob("*.onnx"))
        fix = f"Name the ONNX file itself: {graphs[0]}" if graphs else "Put model.safetensors beside config.json."
        raise InputError("The model has no PyTorch weights.", fix, source.path)
    return weights
