"""How a server runs each precision on each GPU. Its target holds the table. Nothing heavy is imported."""

from dataclasses import dataclass, replace
from enum import StrEnum

from np_cli.formats.floats import E2M1, E4M3
from np_cli.formats.format import Granularity
from np_cli.formats.integers import Integer
from np_cli.formats.nvfp4 import NVFP4
from np_cli.formats.precision import Precision


class Architecture(StrEnum):
    AMPERE = "sm80"
    ADA = "sm89"
    HOPPER = "sm90"
    BLACKWELL = "sm100"
    CDNA3 = "gfx942"
    CDNA4 = "gfx950"


AMD = (Architecture.CDNA3, Architecture.CDNA4)


class ExportFormat(StrEnum):
    QUARK = "quark"
    COMPRESSED_TENSORS = "compressed-tensors"


class LayerKind(StrEnum):
    DENSE = "dense layers"
    EXPERTS = "routed experts"
    INTERLEAVED_EXPERTS = "gpt-oss's experts"
    CACHE = "the KV cache"
    SINKS_CACHE = "gpt-oss's KV cache"


class Support(StrEnum):
    KERNEL = "has a kernel for"
    WEIGHTS_ONLY = "keeps 16-bit activations for"
    EMULATED = "only emulates"  # it dequantizes the weights in each forward pass
    FAILS = "cannot run"
    MISREAD = "miscomputes"  # with no error

    @property
    def serves(self) -> bool:
        return self not in (Support.FAILS, Support.MISREAD)


@dataclass(frozen=True)
class KernelRule:
    support: Support
    schemes: tuple[str, ...]  # as `scheme_of` names them
    layers: tuple[LayerKind, ...]
    source: str  # the place in the server's code
    architectures: tuple[Architecture, ...] = tuple(Architecture)
    formats: tuple[ExportFormat, ...] = tuple(ExportFormat)
    since: int = 0  # the first and last minor versions
    until: int = 999
    environment: tuple[str, ...] = ()  # what the server needs for this, as NAME=VALUE
    flags: tuple[str, ...] = ()
    rounds_queries: bool = False  # attention on an FP8 cache takes its queries in FP8 too


@dataclass(frozen=True)
class KernelTable:
    title: str
    rules: tuple[KernelRule, ...]  # the first that applies counts
    oldest: int  # the minor versions that it covers
    newest: int


@dataclass(frozen=True)
class Server:
    """One version of a server, on one kind of GPU, reading one format."""

    table: KernelTable
    version: int
    architecture: Architecture | None  # if it is unknown, the best that any GPU has counts
    format: ExportFormat

    def rule(self, precision: Precision | None, layer: LayerKind) -> KernelRule:
        scheme = scheme_of(precision)
        if self.architecture is None:
            everywhere = (replace(self, architecture=each).rule(precision, layer) for each in Architecture)
            best = min(everywhere, key=lambda rule: list(Support).index(rule.support))
            return KernelRule(best.support, (scheme,), (layer,), best.source)
        for rule in self.table.rules:
            is_here = self.architecture in rule.architectures and rule.since <= self.version <= rule.until
            if is_here and scheme in rule.schemes and layer in rule.layers and self.format in rule.formats:
                return rule
        return KernelRule(Support.KERNEL, (scheme,), (layer,), "")

    def describe(self, precision: Precision | None, layer: LayerKind) -> str:
        """Such as `vLLM 0.36 only emulates mxfp6_e2m3 in dense layers from the quark format`."""
        what = f"{self.rule(precision, layer).support} {scheme_of(precision)} in {layer}"
        return f"{self.table.title} 0.{self.version} {what} from the {self.format} format"


def scheme_of(precision: Precision | None) -> str:
    """The name by which a rule knows a precision. That of a search's mode is the mode's."""
    if precision is None:
        return "native"
    weights, inputs = precision.weights, precision.activations
    if isinstance(weights.element, Integer):
        if inputs and (weights.bits == 4 or weights.group_size):
            return "w4a8" if weights.bits == 4 else "w8a8_grouped"
        if weights.bits == 4:
            return "int4" if weights.group_size else "int4_channel"
        if inputs:
            return "int8_static" if precision.is_static else "int8"
        return f"w8a16_{weights.group_size or 'channel'}"
    if weights.element == E4M3:
        return {Granularity.TENSOR: "fp8", Granularity.BLOCK: "fp8_block"}.get(weights.granularity, "ptpc_fp8")
    if weights.element != E2M1:
        return "mxfp6_e2m3"
    return ("nvfp4" if weights == NVFP4 else "mxfp4") + ("a16" if not inputs else "_fp8" * (inputs.bits == 8))


def minor_version(version: str) -> int:
    return int(version.split(".")[1])
