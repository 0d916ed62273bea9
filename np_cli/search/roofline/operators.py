"""What each operator asks of one GPU in one step: arithmetic, memory traffic, kernels and all-reduces."""

from dataclasses import dataclass

from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.search.layout import AttentionKind, AttentionLayer, Split, WeightMatrix
from np_cli.search.modes import NATIVE_BITS

FLOAT_BYTES = NATIVE_BITS / 8
_STATE_BYTES = 4  # linear attention keeps its state in float32
# Besides the matmuls: rotation, writing the cache, attention and merging its splits; or a convolution, gates, the
# recurrence and a norm. Latent attention adds two norms and two small matmuls that absorb its up-projection.
_ATTENTION_KERNELS = {AttentionKind.GROUPED: 4, AttentionKind.LINEAR: 6, AttentionKind.LATENT: 9}


@dataclass(frozen=True)
class ForwardPass:
    """One forward pass. Each sequence adds as many tokens as the others."""

    sequences: float
    tokens: float
    start: float  # the tokens that a sequence holds already
    is_prefill: bool = False


@dataclass(frozen=True)
class Work:
    flops: float = 0
    bytes: float = 0
    precision: Precision | None = None  # of a matmul
    kernels: int = 1
    all_reduce_bytes: float = 0


def shard(matrix: WeightMatrix, gpus: int, kv_heads: int) -> tuple[float, float]:
    """The outputs and inputs that one GPU holds."""
    across_outputs = {Split.OUTPUTS: gpus, Split.KV_HEADS: min(gpus, kv_heads)}.get(matrix.split, 1)
    return matrix.outputs / across_outputs, matrix.inputs / (gpus if matrix.split is Split.INPUTS else 1)


def matrix_bytes(rows: float, columns: float, format: Format | None) -> float:
    return format.size_bytes(rows, columns) if format else rows * columns * FLOAT_BYTES


def matmul(outputs: float, inputs: float, rows: float, precision: Precision | None, copies: float = 1) -> Work:
    """A GEMM, or with `copies`, a fused MoE kernel that reads so many experts."""
    weights, activations = (precision.weights, precision.activations) if precision else (None, None)
    read = copies * matrix_bytes(outputs, inputs, weights) + matrix_bytes(rows, inputs, activations)
    return Work(2 * rows * outputs * inputs, read + rows * outputs * FLOAT_BYTES, precision)


def emulation(outputs: float, inputs: float, rows: float, format: Format, copies: float) -> Work:
    """What precedes a 16-bit GEMM where there is no kernel: dequantizing all the weights, and rounding the inputs."""
    weights = copies * (matrix_bytes(outputs, inputs, format) + matrix_bytes(outputs, inputs, None))
    return Work(bytes=weights + 2 * matrix_bytes(rows, inputs, None), kernels=2)


def experts_read(experts: int, chosen: int, tokens: float) -> float:
    """How many experts at least one token chooses, if they choose evenly."""
    return experts * (1 - (1 - min(chosen / experts, 1)) ** tokens)


def cache_bytes(attention: AttentionLayer, gpus: int, tokens: float, value_bytes: float) -> float:
    """What one GPU keeps for one sequence of this length."""
    if attention.kind is AttentionKind.LINEAR:
        return attention.heads / gpus * attention.key_size * attention.value_size * _STATE_BYTES
    grouped = max(attention.kv_heads / gpus, 1) * (attention.key_size + attention.value_size)
    return min(tokens, attention.window or tokens) * (attention.latent_size or grouped) * value_bytes


def attend(attention: AttentionLayer, gpus: int, step: ForwardPass, value_bytes: float) -> Work:
    heads, width = attention.heads / gpus, attention.key_size + attention.value_size
    end = step.start + step.tokens / step.sequences
    cached = step.sequences * cache_bytes(attention, gpus, end, value_bytes)
    flops_a_head: float
    if attention.kind is AttentionKind.LINEAR:
        # The state is decayed, read for a correction, corrected, and read for the output; then it is written back.
        flops_a_head, cached = 7 * attention.key_size * attention.value_size, 2 * cached
    else:
        seen = min(end, attention.window or end)
        if step.is_prefill:
            seen -= seen * seen / (2 * end)  # the mean over a causal prompt
        elif attention.kind is AttentionKind.LATENT:
            width = 2 * attention.latent_size  # decoding attends to the latent vectors themselves
        flops_a_head = 2 * seen * width
    queries_and_results = step.tokens * heads * width * FLOAT_BYTES
    kernels = _ATTENTION_KERNELS[attention.kind]
    return Work(step.tokens * heads * flops_a_head, cached + queries_and_results, kernels=kernels)
