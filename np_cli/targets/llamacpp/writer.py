"""Writing a GGUF file, one tensor at a time, and the Modelfile beside it."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import psutil
import torch
from gguf import MODEL_TENSOR, GGMLQuantizationType, GGUFWriter, LlamaFileType
from transformers import PreTrainedModel

from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError, SettingError
from np_cli.formats import ggml
from np_cli.formats.blocks import BlockFormat
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.loader import Loader
from np_cli.models.checkpoint.quantized import EncodedLayer
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample
from np_cli.quantize.llm.writer import CheckpointWriter, NamedTensors
from np_cli.targets.llamacpp import architectures, mixes, modelfile, reader, runtime
from np_cli.targets.llamacpp.target import INSTALL, LLAMACPP, MODEL_FILE
from np_cli.targets.llamacpp.tensors import FileTensor, file_tensors
from np_cli.targets.llamacpp.vocabulary import END_TOKENS, Vocabulary

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROUTERS = (MODEL_TENSOR.FFN_GATE_INP, MODEL_TENSOR.FFN_GATE_INP_SHEXP)
_ROWS_AT_ONCE = 8192
_AWKWARD_TEXT = "It's 2048 WORDS, I'd say:\n\n\t  x = {'a': -1.5e3}  \r\nçà et là 漢字 🙂"


@dataclass(frozen=True)
class _Entry:
    """A tensor in the file's table of contents."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType

    @property
    def size_bytes(self) -> int:
        return int(np.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type)))


class GgufWriter(CheckpointWriter):
    """The journal holds each tensor as the file will, under its name there."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        model = source.model
        self.carried = []
        self._tensors = file_tensors(model)
        self._vocabulary = _vocabulary(model, source.folder)
        _check_tied(source)
        if window := architectures.ignored_window(model.config):
            self.warnings.append(f"llama.cpp ignores this model's sliding window, so the file's context is {window}.")
        if len(self._vocabulary.end_ids) > END_TOKENS:
            self.warnings.append(
                f"A GGUF file names {END_TOKENS} tokens that end an answer. The Modelfile has them all."
            )
        if len({tensor.parameter for tensor in self._tensors}) < len(list(model.parameters())):
            self.warnings.append("The file holds the language model alone, and reads no images.")

    @classmethod
    def check_model(cls, model: PreTrainedModel, folder: Path) -> None:
        architectures.check_settings(model.config)
        _vocabulary(model, folder)

    @classmethod
    def completed(cls, plan: LayerPlan) -> Mapping[str, Precision | None]:
        return mixes.tensor_precisions(plan)

    @staticmethod
    def joined_experts(layer: LinearLayer) -> str:
        return layer.parameter

    @classmethod
    def check(cls, plan: LayerPlan, tensor_parallel: int) -> None:
        if tensor_parallel > 1:
            raise SettingError("A GGUF file is made on one device.", "Name one in `gpu_device`.", key=("scheme",))

    def layer_tensors(
        self, layer: LinearLayer, levels: torch.Tensor, scales: torch.Tensor, input_scale: torch.Tensor | None
    ) -> Mapping[str, torch.Tensor]:
        """The layer's packed rows. A routed expert's are one slice of their tensor."""
        format = self.source.plan.quantized[layer.name][1].weights
        assert isinstance(format, BlockFormat)
        pieces = zip(levels.split(_ROWS_AT_ONCE), scales.split(_ROWS_AT_ONCE), strict=True)
        tensor = reader.tensor_of(layer, self._tensors)
        return {tensor.name: tensor.arranged(torch.cat([ggml.pack(format, *each) for each in pieces]))}

    def block_tensors(self, block: LoadedBlock, layers: Sequence[LinearLayer]) -> NamedTensors:
        packed: dict[str, list[torch.Tensor]] = {}
        for layer, _, levels, scales in block.quantized_rows(layers):
            for name, rows in self.layer_tensors(layer, levels, scales, None).items():
                packed.setdefault(name, []).append(rows)
        for tensor in self._tensors:
            if tensor.name in packed:
                yield tensor.name, torch.cat(packed.pop(tensor.name))
            elif tensor.parameter.startswith(f"{block.name}."):
                yield tensor.name, self._in_float(tensor, self.source.model.get_parameter(tensor.parameter))

    def write(self, folder: Path, blocks: Sequence[Path]) -> int:
        finished = {name: tensor for block in blocks for name, tensor in stored_tensors(block).items()}
        file = self._begin(folder / MODEL_FILE)
        for tensor in self._tensors:
            if tensor.name in finished:
                _append(file, finished[tensor.name].read())
            else:
                _append(file, self._in_float(tensor, self.source.weights.read(tensor.parameter)))
        for values in architectures.rope_tensors(self.source.model.config).values():
            _append(file, values)
        file.close()
        text, warnings = modelfile.modelfile(self._vocabulary)
        (folder / modelfile.FILE).write_text(text, encoding="utf-8")
        self.warnings += warnings
        return (folder / MODEL_FILE).stat().st_size

    def planned_bytes(self) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            self._begin(path := Path(scratch, MODEL_FILE)).close()
            sizes = [path.stat().st_size, *(entry.size_bytes for entry in self._contents().values())]
        return sum(sizes) + gguf.GGUF_DEFAULT_ALIGNMENT * len(sizes)

    def read_layers(self, folder: Path) -> Mapping[str, EncodedLayer]:
        self._written = reader.WrittenFile(folder / MODEL_FILE, self._tensors)
        return self._written.layers(self.source.plan)

    def read_model(self, folder: Path, layers: Mapping[str, EncodedLayer]) -> Loader:
        return self._written.loader(self.source)

    def runtime_logits(self, folder: Path, batches: Sequence[Sample]) -> Iterator[torch.Tensor] | None:
        file, unrun = folder / MODEL_FILE, "The file was read back, but not run in llama.cpp"
        if not LLAMACPP.is_installed:
            self.highlights.append(f"{unrun}, which is missing. {INSTALL}")
            return None
        if 2 * file.stat().st_size > psutil.virtual_memory().available:  # llama.cpp repacks the weights in memory
            self.highlights.append(f"{unrun}, as it might not fit in this machine's memory.")
            return None
        model, own = runtime.LlamaCppModel(file), self._vocabulary.tokenizer
        texts = [_AWKWARD_TEXT]
        with suppress(InputError):
            texts.append(own.chat([{"role": "user", "content": _AWKWARD_TEXT}]))
        if any(model.tokenizer.encode(text) != own.encode(text) for text in texts):
            self.warnings.append("llama.cpp cuts some text into other tokens than the model's own tokenizer does.")
        return (
            torch.from_numpy(model.logits(row[None].cpu().numpy())[0])
            for batch in batches
            for row in batch["input_ids"]
        )

    def _begin(self, path: Path) -> GGUFWriter:
        """Writes all that comes before the tensors' data."""
        config, contents = self.source.model.config, self._contents()
        file = GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architectures.architecture_of(config)])
        file.add_quantization_version(gguf.GGML_QUANT_VERSION)
        file.add_file_type(_file_type(contents))
        architectures.add_settings(file, config)
        self._vocabulary.add_to(file)
        for name, entry in contents.items():
            file.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.size_bytes, raw_dtype=entry.type)
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_ti_data_to_file()
        return file

    def _contents(self) -> dict[str, _Entry]:
        model, contents = self.source.model, {}
        labels = {layer.parameter: each.label for layer, each in self.source.plan.quantized.values()}
        for tensor in self._tensors:
            shape = tensor.from_parameter(model.get_parameter(tensor.parameter)).shape
            shape = shape[1:] if tensor.kind is MODEL_TENSOR.FFN_GATE_INP_SHEXP else shape
            name = labels.get(tensor.parameter) or self._float_type(tensor)
            contents[tensor.name] = _Entry(tuple(shape), GGMLQuantizationType[name])
        factors = architectures.rope_tensors(model.config)
        return contents | {name: _Entry(tuple(each.shape), GGMLQuantizationType.F32) for name, each in factors.items()}

    def _float_type(self, tensor: FileTensor) -> str:
        if self.source.model.get_parameter(tensor.parameter).ndim == 1 or tensor.kind in _ROUTERS:
            return "F32"
        if tensor.kind is MODEL_TENSOR.POS_EMBD:
            return "F16"
        stored = self.source.dtype_of(tensor.parameter)
        is_table = tensor.kind in (MODEL_TENSOR.TOKEN_EMBD, MODEL_TENSOR.OUTPUT)
        if is_table and stored is torch.float32 and self.source.plan.quantized:
            return "F16"
        return next((name for name, dtype in _FLOAT_TYPES.items() if dtype is stored), "F32")

    def _in_float(self, tensor: FileTensor, values: torch.Tensor) -> torch.Tensor:
        return tensor.from_parameter(values).to(_FLOAT_TYPES[self._float_type(tensor)])


def _vocabulary(model: PreTrainedModel, folder: Path) -> Vocabulary:
    tokenizer = TextTokenizer(folder, trust_code=model.is_custom_code())
    return Vocabulary.read(tokenizer, len(model.get_input_embeddings().weight))


def _check_tied(source: Source) -> None:
    """Files may hold a head that config.json ties to the embedding. Then only the embedding is written."""
    table = source.model.get_input_embeddings().weight
    names = [name for name, each in source.model.named_parameters(remove_duplicate=False) if each is table]
    held = (
        [source.weights.read(name) for name in names if name in source.weights]
        if names[1:] and names[1] in source.weights
        else []
    )
    if held[1:] and not torch.equal(*held):
        problem = "config.json ties the output head to the embedding, but the checkpoint holds two different ones."
        raise InputError(problem, "Set `tie_word_embeddings` to false there.", str(source.folder))


def _file_type(contents: Mapping[str, _Entry]) -> LlamaFileType:
    """The label that llama.cpp and Ollama show: the type of most weights."""
    counts = Counter[str]()
    for entry in contents.values():
        counts[entry.type.name] += int(np.prod(entry.shape))
    name = counts.most_common(1)[0][0]
    return next(
        LlamaFileType[each]
        for each in (f"MOSTLY_{name}", f"MOSTLY_{name}_M", "ALL_F32")
        if each in LlamaFileType.__members__
    )


def _append(file: GGUFWriter, values: torch.Tensor) -> None:
    file.write_tensor_data(values.contiguous().view(torch.uint8).numpy())
