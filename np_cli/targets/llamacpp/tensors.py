"""How a model's parameters lie in a GGUF file: their names there, and the order and offset of their values."""

from dataclasses import dataclass

import torch
from gguf import MODEL_ARCH, MODEL_TENSOR, TensorNameMap
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from np_cli.errors import InputError
from np_cli.targets.llamacpp.architectures import ANOTHER_TARGET, architecture_of

_TOWERS = ("vision_tower", "multi_modal_projector")  # llama.cpp keeps them in a file of their own
_FUSED_EXPERTS = "experts.gate_up_proj"


@dataclass(frozen=True)
class FileTensor:
    name: str
    kind: MODEL_TENSOR
    block: int | None
    parameter: str
    rows: slice  # of the parameter, or of each expert's part of it
    heads: int = 0  # in each of so many heads, llama.cpp rotates neighbouring rows where transformers rotates halves
    is_transposed: bool = False
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight

    def arranged(self, rows: torch.Tensor) -> torch.Tensor:
        """Whole rows in the file's order, be they floats or packed bytes."""
        return rows.unflatten(0, (self.heads, 2, -1)).transpose(1, 2).flatten(0, 2) if self.heads else rows

    def from_parameter(self, values: torch.Tensor) -> torch.Tensor:
        values = values.T if self.is_transposed else values[:, self.rows] if values.ndim == 3 else values
        return self.arranged(values.float() + self.offset if self.offset else values)

    def to_rows(self, values: torch.Tensor) -> torch.Tensor:
        """The file's values as [..., outputs, inputs], in the order and with the meaning that transformers has."""
        values = values.unflatten(0, (self.heads, -1, 2)).transpose(1, 2).flatten(0, 2) if self.heads else values
        return values - self.offset if self.offset else values


def file_tensors(model: PreTrainedModel) -> list[FileTensor]:
    """A head that shares the embedding's weight is left out, as are the parts that read images."""
    config, architecture = model.config.get_text_config(), architecture_of(model.config)
    names, tensors = TensorNameMap(architecture, config.num_hidden_layers), []
    rotated = {MODEL_TENSOR.ATTN_Q: "num_attention_heads", MODEL_TENSOR.ATTN_K: "num_key_value_heads"}
    for parameter, values in model.named_parameters():
        if any(part in _TOWERS for part in parameter.split(".")):
            continue
        parts = {parameter.replace("language_model.", ""): slice(None)}
        if parameter.endswith(_FUSED_EXPERTS):
            stem, half = parameter.removesuffix("gate_up_proj"), values.shape[1] // 2
            parts = {f"{stem}gate_proj": slice(0, half), f"{stem}up_proj": slice(half, 2 * half)}
        for part, rows in parts.items():
            found = names.get_type_and_name(f"{part}.weight" if values.ndim == 3 else part, (".weight", ".bias"))
            if found is None:
                raise InputError(f"llama.cpp has no place for {parameter}.", ANOTHER_TARGET)
            kind, name = found
            is_gemma_norm = architecture in (MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3) and "norm" in name
            tensor = FileTensor(
                name,
                kind,
                int(name.split(".")[1]) if name.startswith("blk.") else None,
                parameter,
                rows,
                getattr(config, rotated[kind]) if architecture is MODEL_ARCH.LLAMA and kind in rotated else 0,
                isinstance(model.get_submodule(parameter.rpartition(".")[0]), Conv1D) and values.ndim == 2,
                1.0 if is_gemma_norm else 0.0,
            )
            tensors.append(tensor)
    return tensors
