"""What a language model consists of, as far as precision and speed go. `discovery.py` finds it from config.json.

Names are those of the model that transformers builds, which can differ from the names in its files.
"""

from dataclasses import dataclass
from enum import StrEnum

from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.precision import Precision
from np_cli.search.kernels import LayerKind
from np_cli.search.modes import PRECISIONS, Mode, Partition


class Split(StrEnum):
    """How tensor parallelism divides a matrix."""

    OUTPUTS = "outputs"
    INPUTS = "inputs"  # an all-reduce follows
    KV_HEADS = "kv_heads"  # by outputs, but never finer than a head: further ranks hold copies
    NONE = "none"


@dataclass(frozen=True)
class WeightMatrix:
    name: str  # a linear module's, or for routed experts their 3-D parameter's
    outputs: int
    inputs: int
    split: Split
    experts: int = 0  # the length of the leading axis, if there is one
    is_transposed: bool = False  # held as [inputs, outputs]
    is_interleaved: bool = False  # of experts whose gate and up rows alternate
    heads: int = 0  # of a matrix that is split by KV heads

    @property
    def parameter(self) -> str:
        return self.name if self.experts else f"{self.name}.weight"

    @property
    def parameters(self) -> int:
        return (self.experts or 1) * self.outputs * self.inputs


@dataclass(frozen=True)
class Group:
    """Matrices that must share a mode: those that vLLM fuses into one, or all of a layer's routed experts."""

    name: str  # as in vLLM: model.layers.0.self_attn.qkv_proj, model.layers.0.mlp.experts
    layer: int
    partition: Partition
    matrices: tuple[WeightMatrix, ...]
    stored: Precision | None = None  # the precision in the files, if the model is quantized already

    @property
    def is_routed(self) -> bool:
        return bool(self.matrices[0].experts)

    @property
    def block(self) -> str:
        return f"{self.name.partition(f'.{self.layer}.')[0]}.{self.layer}"

    @property
    def kind(self) -> LayerKind:
        if not self.is_routed:
            return LayerKind.DENSE
        return LayerKind.INTERLEAVED_EXPERTS if self.matrices[0].is_interleaved else LayerKind.EXPERTS

    @property
    def narrow_partition(self) -> Partition:
        """Its partition where dense and routed MLPs are separate."""
        if self.partition is not Partition.MLP:
            return self.partition
        return Partition.ROUTED_MOE if self.is_routed else Partition.DENSE_MLP

    @property
    def parameters(self) -> int:
        return sum(matrix.parameters for matrix in self.matrices)

    @property
    def fused(self) -> tuple[tuple[WeightMatrix, ...], ...]:
        """The matrices of each matmul: they read one input, and under `fp8` share one scale (one an expert)."""
        return tuple((matrix,) for matrix in self.matrices) if self.is_routed else (self.matrices,)

    def precision(self, mode: Mode) -> Precision | None:
        return PRECISIONS.get(mode, self.stored)

    def refusal(self, mode: Mode, tensor_parallel_size: int = 1) -> str | None:
        """Why the group cannot take the mode, if so."""
        if mode is Mode.NATIVE or not (size := PRECISIONS[mode].weights.group_size):
            return None
        for matrix in self.matrices:
            shards = tensor_parallel_size if matrix.split is Split.INPUTS else 1
            if matrix.inputs % (size * shards):
                where = f" on each of {shards} GPUs" if shards > 1 else ""
                return f"{matrix.name} has {matrix.inputs / shards:g} inputs{where}, not a multiple of {size}"
        is_square = PRECISIONS[mode].weights.granularity is Granularity.BLOCK
        return self._split_block(size, tensor_parallel_size) if is_square else None

    def _split_block(self, size: int, gpus: int) -> str | None:
        """No square block may span two fused layers, or two GPUs."""
        for matrix in self.matrices:
            is_last = matrix is self.matrices[-1] and not self.is_routed
            outputs = matrix.outputs // (2 if "gate_up" in matrix.name and self.is_routed else 1)
            shards = {Split.OUTPUTS: gpus, Split.KV_HEADS: min(gpus, matrix.heads or gpus)}.get(matrix.split, 1)
            if outputs % (size * shards) and not (is_last and shards == 1):
                where = f" on each of {shards} GPUs" if shards > 1 else ""
                return f"{matrix.name} has {outputs / shards:g} outputs{where}, not a multiple of {size}"
        return None


class AttentionKind(StrEnum):
    GROUPED = "grouped"  # multi-head and multi-query too
    LATENT = "latent"  # one compressed vector a token, which every head reads
    LINEAR = "linear"  # a state of fixed size in place of a cache


@dataclass(frozen=True)
class AttentionLayer:
    name: str  # the module's
    layer: int
    kind: AttentionKind
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None = None  # the most tokens that it looks back
    latent_size: int = 0  # the values that latent attention caches for a token


@dataclass(frozen=True)
class ModelLayout:
    model_type: str
    parameters: int  # of the language model
    tower_parameters: int  # of vision and audio towers, which stay native
    layers: int
    hidden_size: int
    groups: tuple[Group, ...]
    attention: tuple[AttentionLayer, ...]
    native: tuple[WeightMatrix, ...]  # never quantized: the output head, routers and gates
    head: WeightMatrix | None  # which reads only each sequence's last token
    unread_parameters: int  # towers, and embedding tables, from which a step reads only its tokens' rows
    experts_per_token: int = 0
    positions: int = 0  # the most tokens in a request, if the model says
    unknown: str | None = None  # what was not recognized, which leaves the Roofline with aggregate memory

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """The partitions that have weights in this model."""
        present = {group.partition for group in self.groups}
        return tuple(partition for partition in Partition if partition in present)

    @property
    def cached_attention(self) -> tuple[AttentionLayer, ...]:
        """The attention layers that have a KV cache."""
        return tuple(each for each in self.attention if each.kind is not AttentionKind.LINEAR)

    @property
    def cache_kind(self) -> LayerKind:
        return LayerKind.SINKS_CACHE if self.model_type == "gpt_oss" else LayerKind.CACHE

    def divides_among(self, gpus: int) -> bool:
        return all(
            each.heads % gpus == 0 and (each.kv_heads % gpus == 0 or gpus % each.kv_heads == 0)
            for each in self.attention
        )

    def check_tensor_parallel_size(self, size: int) -> None:
        if not self.divides_among(size):
            heads = ", ".join(dict.fromkeys(f"{each.heads} with {each.kv_heads} KV heads" for each in self.attention))
            sizes = ", ".join(str(count) for count in range(1, 17) if self.divides_among(count))
            problem = f"The attention heads ({heads}) cannot be divided among {size} GPUs."
            raise SettingError(problem, f"Choose a tensor-parallel size from {sizes}.", key=("tensor_parallel_size",))
