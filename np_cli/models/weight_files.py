"""Which files hold a Hugging Face model's weights, chosen as transformers chooses them. Nothing heavy is imported."""

import re
from pathlib import Path

from np_cli.data.side_files import CONFIG_FILE, ModelFolder
from np_cli.errors import InputError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
COPY_AGAIN = "Download or copy the model's folder again."
PICKLED_ENTRY_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ENTRY_FILES = (SINGLE_FILE, INDEX_FILE, *PICKLED_ENTRY_FILES)


def entry_file(folder: ModelFolder) -> str | None:
    """The one file of weights, or the index of the shards."""
    if (stated := folder.settings(CONFIG_FILE).get("transformers_weights")) and not folder.has(str(stated)):
        problem = f"`transformers_weights` names {stated}, which is not in the model's folder."
        raise InputError(problem, COPY_AGAIN, str(folder.path / CONFIG_FILE))
    return stated or next(filter(folder.has, _ENTRY_FILES), None)


def weight_names(folder: ModelFolder) -> list[str]:
    """The files of weights, and their index if they have one. Empty if the folder has no weights."""
    entry = entry_file(folder)
    if entry is None or not is_index(entry):
        return [entry] if entry else []
    weight_map = folder.settings(entry).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError("This is not an index of weight files.", COPY_AGAIN, str(folder.path / entry))
    shards = sorted(set(map(str, weight_map.values())))
    if missing := [shard for shard in shards if not folder.has(shard)]:
        problem = f"The index names {missing[0]}, which is not in the model's folder."
        raise InputError(problem, COPY_AGAIN, str(folder.path / entry))
    return [entry, *shards]


def adapter_names(folder: ModelFolder) -> list[str]:
    """A PEFT adapter's settings and weights. Empty if the folder has no adapter."""
    if not folder.has(ADAPTER_CONFIG_FILE):
        return []
    if (weights := next(filter(folder.has, ADAPTER_WEIGHTS), None)) is None:
        fix = f"Put {ADAPTER_WEIGHTS[0]} beside it. If the weights hold the adapter already, remove this file."
        raise InputError("The adapter has no weights.", fix, str(folder.path / ADAPTER_CONFIG_FILE))
    return [ADAPTER_CONFIG_FILE, weights]


def gguf_parts(path: Path) -> list[Path]:
    """The file itself, or all the files of a model that is split, of which any one is named."""
    if not (split := re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", path.name)):
        return [path]
    parts = [path.with_name(f"{split[1]}-{number:05}{split[2]}") for number in range(1, int(split[3]) + 1)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise InputError(f"The model's part {missing.name} is missing.", "Download it to the same folder.", str(path))
    return parts


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def is_pickled(name: str) -> bool:
    return not name.endswith((".safetensors", ".json"))
