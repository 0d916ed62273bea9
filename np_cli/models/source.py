"""What users say about a model, and where its files are. Nothing heavy is imported."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from np_cli.data.card import read_card
from np_cli.data.descriptions import ENCODER_DECODER_TASKS, GENERATING_TASKS, Preprocess, Task, TextPreprocess
from np_cli.data.side_files import (
    ARCHITECTURE_FILES,
    CARD_FILE,
    CONFIG_FILE,
    MODULES_FILE,
    SIDE_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    ModelFolder,
    code_references,
    matches,
    read_settings,
    side_files,
)
from np_cli.errors import InputError
from np_cli.models.hub import Commits, HubFolder, HubReference, open_repository, remember
from np_cli.models.onnx.external_data import external_data_files, weights_beside
from np_cli.models.weight_files import (
    ADAPTER_CONFIG_FILE,
    PICKLED_ENTRY_FILES,
    adapter_names,
    entry_file,
    gguf_parts,
    weight_names,
)

TRUST_CODE = "If you trust its author, pass --trust-code."
_TASKS_BY_ADAPTER = {"SEQ_CLS": Task.TEXT_CLASSIFICATION, "TOKEN_CLS": Task.TOKEN_CLASSIFICATION}  # they add a head
_TASKS_BY_ARCHITECTURE = {
    "ForImageClassification": Task.IMAGE_CLASSIFICATION,
    "ForSequenceClassification": Task.TEXT_CLASSIFICATION,
    "ForTokenClassification": Task.TOKEN_CLASSIFICATION,
    "ForQuestionAnswering$": Task.QUESTION_ANSWERING,
    "ForMaskedLM": Task.FILL_MASK,
    "ForCTC": Task.SPEECH_CTC,
    "ForSemanticSegmentation": Task.SEMANTIC_SEGMENTATION,
    "ForObjectDetection": Task.OBJECT_DETECTION,
    "ForCausalLM|LMHeadModel|ForConditionalGeneration|ForSpeechSeq2Seq|MarianMTModel": Task.TEXT_GENERATION,
    "VisionEncoderDecoderModel": Task.IMAGE_TO_TEXT,
    "SpeechEncoderDecoderModel": Task.SPEECH_TO_TEXT,
    "^EncoderDecoderModel": Task.TEXT_TO_TEXT,
    "(?<!Head)Model$": Task.EMBEDDINGS,
}
_MAKE_A_PROGRAM = """Save a .pt2 file from the code that defines the model, and give np that:
    program = torch.export.export(model.eval(), (example_input,))
    torch.export.save(program, "model.pt2")"""


class ModelKind(StrEnum):
    ONNX = "onnx"
    HUGGING_FACE = "huggingface"
    PROGRAM = "program"
    LOWERED = "pte"  # a runtime's own file, which can only be measured
    GGUF = "gguf"  # the same for a language model, with its tokenizer inside


_KINDS_BY_SUFFIX = {
    ".onnx": ModelKind.ONNX,
    ".onnxtxt": ModelKind.ONNX,
    ".pt2": ModelKind.PROGRAM,
    ".pte": ModelKind.LOWERED,
    ".xml": ModelKind.LOWERED,
    ".gguf": ModelKind.GGUF,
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
    weights: bool = True  # without them, only what describes the architecture is fetched and hashed
    with_tokenizer: bool = False  # and with this, the other side files too
    # The runner sets these two for a task.
    commits: Commits = field(default_factory=dict, repr=False, compare=False)  # where the run found each hub branch
    side_folder: str | None = field(default=None, repr=False)  # a graph's side files, if they are not beside it


@dataclass(frozen=True)
class LocatedModel:
    """The one list of a model's files. They are what is downloaded, hashed, shown to a task and exported."""

    kind: ModelKind
    path: Path  # a file, or a Hugging Face folder
    folder: Path
    folder_files: Mapping[str, Path]  # a Hugging Face model's files, or a graph's side files, by their names there
    other_files: Mapping[str, Path] = field(default_factory=dict)  # graphs and their data, and other models' code
    tokenizer: Path | None = None  # the folder or tokenizer.json that `preprocess` names
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)
    commit: str | None = None
    commits: Commits = field(default_factory=dict)  # of every hub repository that was read

    @property
    def files(self) -> dict[str, Path]:
        """All the model's files, by names that hold no absolute path."""
        tokenizer = {f"tokenizer/{name}": file for name, file in self.tokenizer_files.items()}
        return {**self.folder_files, **self.other_files, **tokenizer}

    @property
    def has_adapter(self) -> bool:
        return ADAPTER_CONFIG_FILE in self.folder_files

    @property
    def needs_conversion(self) -> bool:
        """Whether its weights must be merged or unpickled before a task reads them."""
        return self.has_adapter or any(name in PICKLED_ENTRY_FILES for name in self.folder_files)


def is_hub_id(path: str) -> bool:
    looks_like_file = Path(path).suffix.lower() in FILE_SUFFIXES
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path)) and not looks_like_file and not Path(path).exists()


def model_kind(path: str) -> ModelKind:
    """The kind of model that a path or hub id names. It needs no network."""
    file = Path(path)
    if is_hub_id(path) or (file / CONFIG_FILE).is_file() or (file / ADAPTER_CONFIG_FILE).is_file():
        return ModelKind.HUGGING_FACE
    if not file.exists():
        raise InputError("There is no such model file or folder.", "Check the path.", path)
    if file.is_dir():
        graphs = [each for suffix in _KINDS_BY_SUFFIX for each in sorted(file.glob(f"*{suffix}"))]
        fix = f"Name the file itself: {graphs[0]}" if graphs else "Give the folder that `save_pretrained` wrote."
        raise InputError("This folder has no config.json, so it is not a Hugging Face model.", fix, path)
    if file.suffix.lower() in (".pt", ".pth"):
        raise InputError("A file of PyTorch weights does not hold the model's code.", _MAKE_A_PROGRAM, path)
    if file.suffix.lower() not in _KINDS_BY_SUFFIX:
        fix = "Give a hub id, a Hugging Face folder, or a .onnx, .onnxtxt, .pt2, .pte, .xml or .gguf file."
        raise InputError("np does not know this kind of model file.", fix, path)
    return _KINDS_BY_SUFFIX[file.suffix.lower()]


def locate_model(source: ModelSource, *, trust_code: bool = False) -> LocatedModel:
    """Lists the model's files, and downloads those that are not yet cached."""
    kind, path = model_kind(source.path), Path(source.path)
    if source.revision and not is_hub_id(source.path):
        raise InputError("`revision` applies only to a model on the hub.", "Remove it.", source.path)
    commits = dict(source.commits)
    if kind is ModelKind.HUGGING_FACE:
        located = _locate_pretrained(source, commits)
    elif kind is ModelKind.GGUF:
        parts = gguf_parts(path)
        located = LocatedModel(
            kind, parts[0], path.parent, {}, {f"part{at}.gguf": each for at, each in enumerate(parts)}
        )
    else:
        folder = _side_folder(source)
        located = LocatedModel(kind, path, folder, side_files(ModelFolder(folder)), _graph_files(source, kind))
    if isinstance(source.preprocess, TextPreprocess) and (name := source.preprocess.tokenizer):
        tokenizer, files = _locate_tokenizer(name, commits)
        located = replace(located, tokenizer=tokenizer, tokenizer_files=files)
    borrowed = _borrowed_code(located.files, commits) if trust_code else {}
    return replace(located, other_files={**located.other_files, **borrowed}, commits=commits)


def guess_task(source: ModelSource) -> Task | None:
    """The stated task, or the one that the model's own files name. No weights are fetched."""
    if source.task:
        return source.task
    path = Path(source.path)
    if _KINDS_BY_SUFFIX.get(path.suffix.lower()) is ModelKind.GGUF:
        return Task.TEXT_GENERATION
    if not is_hub_id(source.path) and not path.is_dir():
        return task_of(_side_folder(source))
    own, base = _folders(source, dict(source.commits))
    side_files(base, ARCHITECTURE_FILES)
    return _TASKS_BY_ADAPTER.get(str(own.settings(ADAPTER_CONFIG_FILE).get("task_type"))) or task_of(base.path)


def component_names(source: ModelSource) -> tuple[str, ...]:
    """The names of a model's graphs; empty if it has only one."""
    if source.components or guess_task(source) not in ENCODER_DECODER_TASKS:
        return tuple(source.components)
    return ("encoder", "decoder") if model_kind(source.path) is ModelKind.HUGGING_FACE else ()


def task_of(folder: Path) -> Task | None:
    if (folder / CARD_FILE).is_file():
        return read_card(folder).task
    config = read_settings(folder / CONFIG_FILE)
    if is_timm(config) and not config.get("architectures"):
        return Task.IMAGE_CLASSIFICATION if config.get("num_classes") else Task.EMBEDDINGS
    architecture = " ".join(config.get("architectures") or ())
    named = next((task for pattern, task in _TASKS_BY_ARCHITECTURE.items() if re.search(pattern, architecture)), None)
    if named is Task.TEXT_GENERATION and config.get("is_encoder_decoder"):
        has_audio_keys = config.keys() & {"num_mel_bins", "input_feat_per_channel"}
        takes_audio = has_audio_keys or config.get("model_type") == "moonshine"
        named = Task.SPEECH_TO_TEXT if takes_audio else Task.TEXT_TO_TEXT
    if named is Task.EMBEDDINGS and reads_texts_and_images(config):
        return None
    is_sentence_model = (folder / MODULES_FILE).is_file() and named is not Task.TEXT_CLASSIFICATION
    return Task.EMBEDDINGS if is_sentence_model else named


def is_timm(config: Mapping[str, object]) -> bool:
    return "pretrained_cfg" in config


def reads_texts_and_images(config: Mapping[str, object]) -> bool:
    """As CLIP and SigLIP do."""
    return {"text_config", "vision_config"} <= config.keys()


def graph_in(folder: ModelFolder) -> str | None:
    """The ONNX file of a model in Optimum's layout, unless it has PyTorch weights too."""
    graph = next(filter(folder.has, ("onnx/model.onnx", "model.onnx")), None)
    return graph if graph and not entry_file(folder) and not folder.has(ADAPTER_CONFIG_FILE) else None


def _side_folder(source: ModelSource) -> Path:
    """Optimum's layout keeps a graph in onnx/, and its tokenizer one level up."""
    beside = Path(source.path).parent
    is_above = beside.name == "onnx" and not (beside / CONFIG_FILE).exists() and (beside.parent / CONFIG_FILE).exists()
    return Path(source.side_folder or (beside.parent if is_above else beside))


def _open(name: str, revision: str | None, commits: dict[HubReference, str]) -> ModelFolder:
    """A hub repository's commit is taken from `commits`, or added to it."""
    if not is_hub_id(name):
        return ModelFolder(Path(name))
    folder = open_repository(HubReference(name, revision or "main"), commits)
    commits[folder.reference] = folder.commit
    return folder


def _folders(source: ModelSource, commits: dict[HubReference, str]) -> tuple[ModelFolder, ModelFolder]:
    """The model's folder, and the one with its weights: the same, unless it holds only an adapter."""
    own = _open(source.path, source.revision, commits)
    if not own.has(ADAPTER_CONFIG_FILE) or entry_file(own):
        return own, own
    adapter = own.settings(ADAPTER_CONFIG_FILE)
    name = str(adapter.get("base_model_name_or_path") or "")
    if name and not isinstance(own, HubFolder) and (own.path / name).is_dir():
        name = str(own.path / name)
    base = _open(name, adapter.get("revision"), commits) if name else None
    if base is None or not base.has(CONFIG_FILE):
        problem = f"The adapter's base model '{name}' is neither a hub id nor a folder with {CONFIG_FILE}."
        fix = "Correct `base_model_name_or_path`, or put the adapter's two files beside the base model's weights."
        raise InputError(problem, fix, str(own.path / ADAPTER_CONFIG_FILE))
    if base.has(ADAPTER_CONFIG_FILE):
        fix = "Merge that adapter into its weights first, and name the result."
        raise InputError(f"The adapter's base model '{name}' has an adapter of its own.", fix, source.path)
    return own, base


def _locate_pretrained(source: ModelSource, commits: dict[HubReference, str]) -> LocatedModel:
    own, base = _folders(source, commits)
    patterns = SIDE_FILES if source.weights or source.with_tokenizer else ARCHITECTURE_FILES
    files = side_files(base, patterns)
    if own is not base:  # a tokenizer that was saved with the adapter replaces the base model's
        saved = side_files(own, patterns)
        if any(matches(name, VOCABULARY_FILES) for name in saved.keys() - {"tokenizer_config.json"}):
            files = {name: file for name, file in files.items() if not matches(name, VOCABULARY_FILES)}
        files |= saved
    if CONFIG_FILE not in files:
        fix = "Give a model that transformers loads, or download its .onnx file and name that."
        raise InputError(f"The model has no {CONFIG_FILE}.", fix, source.path)
    commit = own.commit if isinstance(own, HubFolder) else None
    if source.weights and (graph := graph_in(own)) and task_of(own.path) not in GENERATING_TASKS:
        data = (name for name in own.names_in(graph.rpartition("/")[0]) if name.startswith(graph))
        path = own.get(data)[graph]
        _keep_as_local_copies(own)
        return LocatedModel(
            ModelKind.ONNX, path, own.path, files, {"model": path} | external_data_files(path), commit=commit
        )
    if source.weights:
        weights, adapter = weight_names(base), adapter_names(own)
        if not weights:
            graphs = sorted(name for name in base.names_in() if name.endswith(".onnx"))
            fix = "Put model.safetensors beside config.json."
            if isinstance(base, HubFolder):
                fix = "Name a model that has them. For an ONNX model, download the file and name that."
            elif graphs:
                fix = f"Name the ONNX file itself: {base.path / graphs[0]}"
            raise InputError("The model has no PyTorch weights.", fix, source.path)
        files |= base.get(weights) | own.get(adapter)
        _keep_as_local_copies(own, base)
    return LocatedModel(ModelKind.HUGGING_FACE, base.path, base.path, files, commit=commit)


def _keep_as_local_copies(*folders: ModelFolder) -> None:
    """Records these commits for offline use. It comes after the download, so a failed one keeps the older copy."""
    for folder in folders:
        if isinstance(folder, HubFolder):
            remember(folder.reference, folder.commit)


def _graph_files(source: ModelSource, kind: ModelKind) -> dict[str, Path]:
    def beside(graph: Path) -> dict[str, Path]:
        own = {f"weights{file.suffix}": file for file in weights_beside(graph)}
        return external_data_files(graph) if kind is ModelKind.ONNX else own

    files = {"model": Path(source.path)} | beside(Path(source.path))
    for component, graph in source.components.items():
        files[f"components/{component}"] = Path(graph)
        files |= {f"components/{component}/{key}": file for key, file in beside(Path(graph)).items()}
    return files


def _locate_tokenizer(name: str, commits: dict[HubReference, str]) -> tuple[Path, dict[str, Path]]:
    if Path(name).is_file():
        return Path(name), {"file": Path(name)}
    folder = _open(name, None, commits)
    files = side_files(folder, TOKENIZER_FILES)
    if not any(matches(each, VOCABULARY_FILES) for each in files):
        raise InputError("There is no tokenizer here.", "Give a hub id, a folder or a tokenizer.json.", name)
    _keep_as_local_copies(folder)
    return folder.path, files


def _borrowed_code(files: Mapping[str, Path], commits: dict[HubReference, str]) -> dict[str, Path]:
    """An `auto_map` may name code in another repository, which transformers fetches from there."""
    settings = (read_settings(file) for name, file in files.items() if name.endswith("config.json"))
    found: dict[str, Path] = {}
    for reference in sorted({reference for each in settings for reference in code_references(each)}):
        repository, _, module = reference.rpartition("--")
        if repository:
            code = side_files(_open(repository, None, commits), [f"{module}.py"])
            found |= {f"code/{repository}/{name}": file for name, file in code.items()}
    return found
