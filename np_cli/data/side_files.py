"""Which files of a folder belong to a model, besides its weights or its graph. Nothing heavy is imported.

A file belongs if the libraries look for it by name, or if a file that belongs names it. So a model may lie in a busy
folder: whatever else is there is never hashed, downloaded, shown to a task or exported.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from np_cli.errors import InputError

CONFIG_FILE = "config.json"
CARD_FILE = "np_model.json"
PROCESSOR_FILE = "preprocessor_config.json"
MODULES_FILE = "modules.json"
SENTENCE_FILE = "sentence_bert_config.json"

ARCHITECTURE_FILES = (CONFIG_FILE, MODULES_FILE, CARD_FILE)  # these say what a model is, and what it is for
# A test holds these to the names that transformers' tokenizers declare.
VOCABULARY_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "tekken.json", "*.model", "*.spm", "*.tiktoken", "*.tokenizer"),
    *("vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("added_tokens.json", "special_tokens_map.json", "normalizer.json", "byte_maps.json", "emoji.json"),
    *("word_pronunciation.json", "word_shape.json"),
)
TOKENIZER_FILES = (CONFIG_FILE, SENTENCE_FILE, *VOCABULARY_FILES, "chat_template.*", "additional_chat_templates/*")
UNREAD_FILES = ("LICENSE*", "NOTICE*", "config_sentence_transformers.json")  # they only travel with the model
SIDE_FILES = (
    *ARCHITECTURE_FILES,
    *TOKENIZER_FILES,
    *UNREAD_FILES,
    *("*processor_config.json", "audio_tokenizer_config.json", "generation_config.json", "genai_config.json"),
)
_MODEL_CONFIG_KEYS = ("model_type", "auto_map", "architectures", "tokenizer_class")
# Settings name these too, and they are the model itself.
_MODEL_FILES = ("*.onnx*", "*.pte", "*.pt2", "*.index.json", "model*.safetensors", "pytorch_model*.bin", "adapter_*")


@dataclass(frozen=True)
class ModelFolder:
    """A folder on disk. Files are named by their POSIX paths inside it."""

    path: Path

    def names_in(self, subfolder: str = "") -> list[str]:
        folder = self.path / subfolder
        files = (file for file in folder.iterdir() if file.is_file()) if folder.is_dir() else ()
        return [file.relative_to(self.path).as_posix() for file in files]

    def has(self, name: str) -> bool:
        try:
            return is_inside(name) and (self.path / name).is_file()
        except OSError:  # any text in a settings file is tried, and may be too long for a name
            return False

    def get(self, names: Iterable[str]) -> dict[str, Path]:
        return {name: self.path / name for name in sorted(names)}

    def settings(self, name: str) -> dict[str, Any]:
        return read_settings(self.get([name])[name]) if self.has(name) else {}


def side_files(folder: ModelFolder, patterns: Iterable[str] = SIDE_FILES) -> dict[str, Path]:
    """The files that match, and all that they name in turn."""
    patterns = tuple(patterns)
    subfolders = {pattern.rpartition("/")[0] for pattern in patterns}
    present = (name for subfolder in subfolders for name in folder.names_in(subfolder))
    waiting = {name for name in present if matches(name, patterns) and not name.startswith(".")}
    found: dict[str, Path] = {}
    while waiting:
        new = folder.get(waiting)
        found |= new
        waiting = {named for name, file in new.items() for named in _named_by(name, file, folder)} - found.keys()
    return dict(sorted(found.items()))


def code_references(settings: object) -> list[str]:
    """The modules that an `auto_map` names, each as `module` or as `owner/repository--module`."""
    classes = settings.get("auto_map") if isinstance(settings, dict) else None
    return sorted({name.rpartition(".")[0] for name in strings_in(classes) if "." in name})


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def read_settings(path: Path) -> dict[str, Any]:
    """One of Hugging Face's JSON files; empty if it is absent."""
    settings = _read_json(path) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise InputError("This is not a JSON object.", "Correct it, or fetch it again.", str(path))
    return settings


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"This is not valid JSON: {error}.", "Correct it, or fetch it again.", str(path)) from error


def _named_by(name: str, file: Path, folder: ModelFolder) -> list[str]:
    if name == MODULES_FILE:
        modules = _read_json(file)
        entries = [each for each in modules if isinstance(each, dict)] if isinstance(modules, list) else []
        paths = (PurePosixPath(str(entry.get("path") or "")) for entry in entries)
        return [each for path in paths if path.parts and is_inside(str(path)) for each in folder.names_in(str(path))]
    if name.endswith("config.json"):
        settings = _read_json(file)
        if not isinstance(settings, dict) or (name == CONFIG_FILE and settings.keys().isdisjoint(_MODEL_CONFIG_KEYS)):
            return []  # another program's settings, from which transformers would load nothing
        settings.pop("transformers_weights", None)
        names = [*strings_in(settings), *(f"{module}.py" for module in code_references(settings))]
    elif name.endswith(".py"):
        names = _names_in_code(file.read_text(encoding="utf-8", errors="replace"), PurePosixPath(name).parent)
    else:
        return []
    paths = (PurePosixPath(each) for each in set(names))
    return [
        str(path) for path in paths if path.suffix and not matches(str(path), _MODEL_FILES) and folder.has(str(path))
    ]


def _names_in_code(code: str, package: PurePosixPath) -> list[str]:
    """Its relative imports, and whatever it quotes that looks like a file's name."""
    modules = re.findall(r"(?m)^\s*(?:from|import)\s+\.(\w[\w.]*)", code)
    for imported in re.findall(r"(?m)^\s*from\s+\.\s+import\s+(\([^)]*\)|.*)", code):
        modules += re.findall(r"\w+", imported)
    quoted = re.findall(r"""["'}]/?([\w./-]+\.\w+)["']""", code)
    return [*(str(package / f"{module.replace('.', '/')}.py") for module in modules), *quoted]


def strings_in(value: object) -> Iterator[str]:
    """Every string in nested lists and mappings, keys aside."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
