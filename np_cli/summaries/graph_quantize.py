"""The summary of graph_quantize, for any kind of model and any target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from np_cli.summaries.stored import optional


class Kernel(StrEnum):
    """The kinds of kernel. Their values are the keys of a summary's `modules`, and `label` is what users read."""

    STATIC_MATMUL = "static integer product"
    DYNAMIC_MATMUL = "dynamic integer product"
    PER_TOKEN_MATMUL = "per-token integer product"
    BLOCKWISE_MATMUL = "block product"
    STATIC_CONVOLUTION = "integer convolution"
    DYNAMIC_CONVOLUTION = "dynamic integer convolution"
    DYNAMIC_LSTM = "dynamic INT8 LSTM"
    INTEGER_OPERATOR = "integer operator"
    EMBEDDING = "integer lookup"
    WEIGHT_ONLY = "float, from integer weights"
    FLOAT = "float"


_LABELS = {
    Kernel.STATIC_MATMUL: "static INT8 matmul",
    Kernel.DYNAMIC_MATMUL: "dynamic INT8 matmul",
    Kernel.PER_TOKEN_MATMUL: "per-token INT8 matmul",
    Kernel.BLOCKWISE_MATMUL: "block-wise quantized matmul",
    Kernel.STATIC_CONVOLUTION: "static INT8 convolution",
    Kernel.DYNAMIC_CONVOLUTION: "dynamic INT8 convolution",
    Kernel.INTEGER_OPERATOR: "INT8 add, pool or activation",
    Kernel.EMBEDDING: "quantized embedding",
    Kernel.WEIGHT_ONLY: "weight-only, dequantized at load",
}


def kernel_label(key: str) -> str:
    """A key of a summary's `modules`, in the words that users read."""
    return next((label for kernel, label in _LABELS.items() if kernel == key), key)


@dataclass(frozen=True)
class ModuleRow:
    id: int
    name: str
    operator: str
    shape: tuple[int, ...] | None  # of its weight
    precision: str
    chosen_by: str


@dataclass(frozen=True)
class LayerRow(ModuleRow):
    output_snr_db: float | None = None  # None where it has no weight, or its output could not be observed


@dataclass(frozen=True)
class LeftInFloat:
    reason: str
    weights: str  # "unchanged", "integer" where only the arithmetic is in float, or "none"
    modules: list[str]


@dataclass(frozen=True)
class BudgetReport:
    met: bool
    verdicts: list[str]  # on the confirmation samples
    search_samples: int
    confirmation_samples: int
    confirmed: bool  # False if the first choice failed on the confirmation samples, which then helped to choose


@dataclass(frozen=True)
class AutomaticReport:
    modules: dict[str, str]  # the precision of each module that the search chose for
    shares: dict[str, int]
    budget: BudgetReport | None


@dataclass(frozen=True)
class OutputFigures:
    snr: float | None  # like every figure, None in a stored summary if it was not finite
    worst_channel_snr: float | None
    agreement: float | None


@dataclass(frozen=True)
class OutputCheck:
    samples: int
    random_inputs: bool
    outputs: dict[str, OutputFigures]
    ungraded: Mapping[str, str] | None = optional()  # why the SNR of each of these outputs means little
    device: str | None = optional()  # where the quantized model really ran
    integer_kernels: dict[str, int] | None = optional()  # as the runtime ran them, after its own optimizations
    float_kernels: dict[str, int] | None = optional()


@dataclass(frozen=True)
class LogitsCheck:
    """A language model's output check."""

    text: str  # where the tokens came from
    tokens: int
    kld: float  # nats a token
    decode_kld: float  # over the tokens that were fed one at a time
    source_perplexity: float
    perplexity: float
    agreement: float
    error: float  # of the logits, as a share of their spread; the worse of prefill and decoding

    def __str__(self) -> str:
        return f"KLD {self.kld:.2g} ({self.decode_kld:.2g} in cached decoding) on {self.tokens} tokens of {self.text}"


@dataclass(frozen=True)
class DecoderExport:
    """The summary of the task that exports a language model."""

    nodes: int
    attention_layers: int
    fused_rotary_layers: int
    context: int
    quantized_modules: dict[str, int]  # by scheme
    check: LogitsCheck  # against transformers, with the checkpoint's weights and float activations
    check_with_integer_activations: LogitsCheck | None


@dataclass(frozen=True)
class Delegation:
    """What a runtime handed to its fast kernels."""

    partitions: int
    operators: int  # in those, less the conversions that mark integer kernels
    integer_products: int  # linear layers and convolutions among them that read integer weights


@dataclass(frozen=True)
class NotDelegated:
    """An operator that the runtime's own, slower kernels run."""

    operator: str
    count: int
    modules: list[str]  # the PyTorch modules that call it


@dataclass(frozen=True)
class FloatChoice:
    """What the parts that are not in integers are computed in."""

    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class QuantizeSummary:
    """The summary of quantizing one graph or program."""

    scheme: str
    instruction_set: str | None = optional()
    float_type: FloatChoice | None = optional()  # where the runtime offers one
    calibration_samples: int
    modules: dict[str, int]  # how many run on each kind of kernel
    kept: dict[str, int] | None = optional()  # a decoder's modules that were quantized already, by scheme
    tied_weights: str | None = optional()  # whether a tied head and embedding are saved "once" or "twice"
    left_in_float: list[LeftInFloat]
    rules: dict[str, list[str]]  # the modules that each rule matched
    smoothed_inputs: int | None = optional()
    smoothed_outputs: int | None = optional()
    outlier_channels: int | None = optional()
    no_gain: str | None = optional()  # why the result is of no use, however faithful it is
    removed_inputs: list[str] | None = optional()  # weights that the source also listed as inputs
    largest_shapes: dict[str, tuple[int, ...]] | None = optional()
    delegation: Delegation | None = optional()
    check: OutputCheck | LogitsCheck
    automatic: AutomaticReport | None
    layers: Sequence[LayerRow] = ()
    not_delegated: list[NotDelegated] | None = optional()


@dataclass(frozen=True)
class LoweringSummary:
    """The summary of the task that lowers a program in float."""

    export_snr: float  # against the program, in PyTorch
    largest_shapes: dict[str, tuple[int, ...]]
    delegation: Delegation
    not_delegated: list[NotDelegated]


@dataclass(frozen=True)
class PipelineCheck:
    samples: int
    random_inputs: bool
    outputs: dict[str, float | None]  # the SNR of each
    token_agreement: float | None  # with teacher forcing
    unmet: list[str]  # of the step's budget


@dataclass(frozen=True)
class SearchedModules:
    modules: dict[str, str]  # each precision, by `component/module`


@dataclass(frozen=True)
class ComponentsSummary:
    """The summary of quantizing a model of several graphs."""

    scheme: str
    instruction_set: str
    components: dict[str, QuantizeSummary]
    check: PipelineCheck
    automatic: SearchedModules | None
