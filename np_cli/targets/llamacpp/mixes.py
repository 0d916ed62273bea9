"""The type that a scheme gives each tensor. A mix has the types that `llama-quantize` gives it, and so its size."""

from dataclasses import replace

from gguf import MODEL_TENSOR

from np_cli.formats.precision import Precision
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.targets.llamacpp.target import MIXES, TYPES
from np_cli.targets.llamacpp.tensors import FileTensor, file_tensors

# For rows that are no multiple of 256.
_FALLBACKS = {"Q2_K": "IQ4_NL", "Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_VALUES = (MODEL_TENSOR.ATTN_V, MODEL_TENSOR.ATTN_QKV)
_DOWN = (MODEL_TENSOR.FFN_DOWN, MODEL_TENSOR.FFN_DOWN_EXP, MODEL_TENSOR.FFN_DOWN_SHEXP)
_BLOCKS_OF_70B = 80


def tensor_precisions(plan: LayerPlan) -> dict[str, Precision | None]:
    """A type that a rule names is kept, or refused later. A scheme gives way to what each tensor's rows can take."""
    tensors = {tensor.parameter: tensor for tensor in file_tensors(plan.model)}
    has_head = any(tensor.kind is MODEL_TENSOR.OUTPUT for tensor in tensors.values())
    head, ruled = MODEL_TENSOR.OUTPUT if has_head else MODEL_TENSOR.TOKEN_EMBD, plan.ruled
    precisions: dict[str, Precision | None] = {}
    for layer, asked in plan.quantized.values():
        tensor, name = tensors.get(layer.parameter), str(asked.name)
        if tensor and layer.name in ruled and name not in MIXES:
            continue
        if tensor and tensor.kind is head:
            name = "Q8_0" if name == "Q8_0" else "Q6_K"
        elif tensor and name in MIXES:
            name = _in_mix(name, tensor, plan) or name[:-2]
        fitting = (each for each in (name, _FALLBACKS.get(name, name)) if tensor and each in TYPES)
        found = next((TYPES[each] for each in fitting if layer.shape[1] % TYPES[each].weights.row_multiple == 0), None)
        precisions[layer.name] = found and replace(found, weight_range=asked.weight_range)
    return precisions


def _in_mix(mix: str, tensor: FileTensor, plan: LayerPlan) -> str | None:
    """The larger type that a mix gives this tensor, if any."""
    config = plan.model.config.get_text_config()
    depth, count, has_eight = tensor.block, config.num_hidden_layers, getattr(config, "num_local_experts", 0) == 8
    if depth is None:
        return None
    eighth = count // 8
    is_favoured = depth < eighth or depth >= 7 * count // 8 or (depth - eighth) % 3 == 2
    larger = {"Q3_K_L": "Q5_K"} | dict.fromkeys(("Q4_K_M", "Q5_K_M") if is_favoured else (), "Q6_K")
    if has_eight and tensor.kind in (*_VALUES, MODEL_TENSOR.ATTN_K):
        return "Q8_0"
    if tensor.kind in _VALUES:
        larger |= {"Q3_K_M": "Q5_K" if depth < 2 else "Q4_K"} | ({"Q4_K_S": "Q5_K"} if depth < 4 else {})
        is_small = larger.get(mix, mix[:-2]) in ("Q3_K", "Q4_K")
        return "Q5_K" if is_small and count == _BLOCKS_OF_70B else larger.get(mix)
    if tensor.kind in _DOWN:
        larger |= {"Q3_K_M": "Q5_K" if depth < count // 16 else "Q4_K"} | ({"Q4_K_S": "Q5_K"} if depth < eighth else {})
        return larger.get(mix)
    if tensor.kind is MODEL_TENSOR.ATTN_OUT and has_eight:
        return None if mix == "Q3_K_L" else "Q5_K"
    return {"Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix) if tensor.kind is MODEL_TENSOR.ATTN_OUT else None
