"""Writing a model as plain safetensors, one tensor at a time: merging its LoRA adapter, or unpickling its weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from np_cli.data.card import copy_companions
from np_cli.data.side_files import CONFIG_FILE, ModelFolder, read_settings
from np_cli.errors import InputError
from np_cli.models.checkpoint.lora import MERGE_WITH_PEFT, Adapter, read_adapter
from np_cli.models.checkpoint.names import Readable
from np_cli.models.checkpoint.pickles import read_pickled
from np_cli.models.checkpoint.reading import read_config, tensors_in
from np_cli.models.checkpoint.skeleton import auto_class
from np_cli.models.checkpoint.writing import ShardWriter, write_json
from np_cli.models.loading import loading
from np_cli.models.weight_files import ADAPTER_CONFIG_FILE, adapter_names, is_index, is_pickled, weight_names
from np_cli.progress import Progress, silent

# An adapter for one of these tasks brings its own head, whatever the base model was saved with.
_CLASSIFIERS = {"SEQ_CLS": "AutoModelForSequenceClassification", "TOKEN_CLS": "AutoModelForTokenClassification"}
_WRONG_BASE = "Use the base model that the adapter was trained on."


def convert_weights(source: Path, destination: Path, *, trust_code: bool = False, progress: Progress = silent) -> None:
    if (source / ADAPTER_CONFIG_FILE).is_file():
        merge_adapter(source, destination, trust_code=trust_code, progress=progress)
        return
    stored = _tensors(source, weight_names(ModelFolder(source)), trust_code)
    tensors = {name: each.read() for name, each in stored.items()}
    # A state dict lists a tied weight under both of its names, and a safetensors file under one.
    has_aliases = len({tensor.data_ptr() for tensor in tensors.values()}) < len(tensors)
    ties = _skeleton(source, None, trust_code).get_expanded_tied_weights_keys(all_submodels=True) if has_aliases else {}
    with ShardWriter(destination) as writer:
        for done, (name, tensor) in enumerate(tensors.items()):
            progress("Unpickling the weights", done, len(tensors))
            original = tensors.get(ties.get(name, ""))
            if original is None or original.data_ptr() != tensor.data_ptr():
                writer.add(name, tensor)
    copy_companions(source, destination)


def merge_adapter(source: Path, destination: Path, *, trust_code: bool = False, progress: Progress = silent) -> None:
    """From a folder with both the base model and the adapter, writes a model that has no adapter."""
    where, config, folder = source / ADAPTER_CONFIG_FILE, read_config(source), ModelFolder(source)
    settings = read_settings(where)
    adapter = read_adapter(settings, _tensors(source, adapter_names(folder)[1:], trust_code), where)
    if config.get("quantization_config"):
        fix = "Give the adapter the float checkpoint of its base model."
        raise InputError("An adapter cannot be merged into quantized weights.", fix, str(where))
    classifier = _CLASSIFIERS.get(str(settings.get("task_type")))
    model = _skeleton(source, classifier, trust_code)
    merge = _Merge(model, _tensors(source, weight_names(folder), trust_code), adapter, where)

    shapes = {}
    with ShardWriter(destination) as writer:
        for done, (name, key, tensor) in enumerate(merge.tensors()):
            progress("Merging the adapter", done, merge.count)
            writer.add(key, tensor)
            shapes[name] = tensor.shape
    copy_companions(source, destination)
    config.pop("transformers_weights", None)
    if classifier:
        config["architectures"] = [type(model).__name__]
    if merge.untied:
        for part in (config, config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
    _resize(config, model, {name: shapes[name] for name in merge.replacements}, bool(classifier), where)
    write_json(destination / CONFIG_FILE, config)


class _Merge:
    """Matches the base's tensors with the adapter's by their names in memory, which may differ from the files'."""

    def __init__(
        self, model: transformers.PreTrainedModel, stored: Mapping[str, Readable], adapter: Adapter, where: Path
    ) -> None:
        self._model, self._where = model, str(where)
        self._expected = model.state_dict(keep_vars=True)
        self._renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        self._keys = {self._in_memory(key): key for key in stored}
        self._base = {name: stored[key] for name, key in self._keys.items()}
        self._layers = {self._in_memory(f"{module}.weight"): layer for module, layer in adapter.layers.items()}
        self._biases = {
            name.removesuffix("weight") + "bias": layer
            for name, layer in self._layers.items()
            if "B.bias" in layer.parts
        }
        self.replacements = {self._in_memory(key): tensor for key, tensor in adapter.replacements.items()}
        self.untied = self._untie()
        self._names = list(dict.fromkeys((*self._base, *self.replacements)))
        self.count = len(self._names)
        unknown = (self._layers.keys() | self._biases.keys()) - set(self._names)
        unknown |= self.replacements.keys() - self._base.keys() - self._expected.keys()
        if unknown:
            problem = f"The adapter changes {min(unknown)}, which the base model's weights do not hold."
            raise InputError(problem, f"{_WRONG_BASE} Or: {MERGE_WITH_PEFT}", self._where)

    def tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Yields each merged tensor's name in memory, its name in the files, and the tensor."""
        for name in self._names:
            tensor = self._unmerged(name)
            try:
                if name in self._layers:
                    tensor = self._layers[name].merged_weight(tensor, is_transposed=self._is_transposed(name))
                elif name in self._biases:
                    tensor = self._biases[name].merged_bias(tensor)
            except RuntimeError as error:
                problem = f"The adapter does not fit {name}, which is {list(tensor.shape)}."
                raise InputError(problem, _WRONG_BASE, self._where) from error
            yield name, self._keys.get(name, name), tensor

    def _in_memory(self, key: str) -> str:
        if key in self._expected:
            return key
        return rename_source_key(key, self._renamings, [], self._model.base_model_prefix, self._expected)[0]

    def _unmerged(self, name: str) -> torch.Tensor:
        if name not in self.replacements:
            return self._base[name].read()
        tensor = self.replacements[name].read()  # PEFT trains in float32, whatever the base model's type
        return tensor.to(self._base[name].read().dtype) if name in self._base else tensor

    def _is_transposed(self, name: str) -> bool:
        """Whether a weight is [inputs, outputs]. As in PEFT, the module's class decides, and not `fan_in_fan_out`."""
        module = self._model.get_submodule(name.rpartition(".")[0]) if name in self._expected else None
        return isinstance(module, Conv1D | torch.nn.Embedding)

    def _untie(self) -> bool:
        """Gives each tied weight its own copy if the adapter changes one of them, and returns whether it did."""
        tied = defaultdict(list)
        for name, tensor in self._expected.items():
            tied[id(tensor)].append(name)
        groups = [names for names in tied.values() if len(names) > 1 and any(name in self._base for name in names)]
        changed = [name for names in groups for name in names if name in self._layers or name in self.replacements]
        if changed and self._model.config.is_encoder_decoder:  # there, the setting also decides how logits are scaled
            problem = f"np cannot merge an adapter into {changed[0]}, which the encoder and the decoder share."
            raise InputError(problem, "Train the adapter without that module.", self._where)
        for names in groups if changed else ():
            shared = next(self._base[name] for name in names if name in self._base)
            self._base |= {name: shared for name in names if name not in self._base}
        return bool(changed)


@dataclass(frozen=True)
class _Mapped:
    tensor: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.tensor


def _tensors(folder: Path, names: list[str], trust_code: bool) -> dict[str, Readable]:
    tensors: dict[str, Readable] = {}
    for name in names:
        if is_pickled(name):
            tensors |= {key: _Mapped(tensor) for key, tensor in read_pickled(folder / name, trust_code).items()}
        elif not is_index(name):
            tensors |= tensors_in(folder / name)
    return tensors


def _skeleton(folder: Path, classifier: str | None, trust_code: bool) -> transformers.PreTrainedModel:
    with loading("the base model", folder), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
        if classifier:
            return getattr(transformers, classifier).from_config(config, trust_remote_code=trust_code)
        saved = getattr(transformers, (config.architectures or [""])[0], None)
        if saved and saved.config_class is type(config):
            return saved._from_config(config)
        own_code = [name for name in getattr(config, "auto_map", ()) if name.startswith("AutoModel")]
        auto = getattr(transformers, max(own_code, key=len)) if own_code else auto_class(config)
        return auto.from_config(config, trust_remote_code=trust_code)


def _resize(
    config: dict[str, Any],
    model: transformers.PreTrainedModel,
    shapes: Mapping[str, torch.Size],
    is_classifier: bool,
    where: Path,
) -> None:
    """Updates the vocabulary's size and the classes in `config`, which only the adapter's shapes reveal."""
    expected = model.state_dict()
    for name, shape in shapes.items():
        if name not in expected or shape == expected[name].shape:
            continue
        embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
        has_other_rows = shape[1:] == expected[name].shape[1:]
        if has_other_rows and model.get_submodule(name.rpartition(".")[0]) in embeddings:
            (config.get("text_config") or config)["vocab_size"] = shape[0]
        elif has_other_rows and is_classifier and len(expected[name]) == model.config.num_labels:
            config["id2label"] = {str(number): f"LABEL_{number}" for number in range(shape[0])}
            config.pop("label2id", None)
            config.pop("num_labels", None)
        else:
            problem = f"The adapter's {name} is {list(shape)}, and the base model's is {list(expected[name].shape)}."
            raise InputError(problem, _WRONG_BASE, str(where))
