"""What graph quantization is asked to do. None always means the default. Nothing heavy is imported."""

from dataclasses import dataclass, field
from enum import StrEnum

from np_cli.formats.schemes import Scheme
from np_cli.machine.instruction_set import DEFAULT_INSTRUCTION_SET, InstructionSet
from np_cli.measure.metrics import Requirement
from np_cli.quantize.settings import ActivationSettings, WeightSettings


@dataclass(frozen=True)
class Override:
    weight: WeightSettings = field(default_factory=WeightSettings)
    activation: ActivationSettings = field(default_factory=ActivationSettings)


class RuleKind(StrEnum):
    """In rising order of precedence."""

    BY_OPERATOR = "by_operator"
    BY_NAME = "by_name"
    BY_MODULE = "by_module"


@dataclass(frozen=True)
class Rule:
    kind: RuleKind
    pattern: str  # an Operator's name, a regular expression, or a module id
    override: Override | None  # None leaves the module in float


def _on(about: str) -> bool:
    return field(default=True, metadata={"about": about})


@dataclass(frozen=True)
class Techniques:
    """What makes a quantized graph faster or more faithful. Each is used only where it applies."""

    smoothing: bool = _on("Evens out a layer's input channels: SmoothQuant, and cross-layer equalization.")
    outlier_channels: bool = _on("Sends a linear layer's few widest input channels through a small float matmul.")
    bias_correction: bool = _on("Takes the mean error of the rounded weights out of each bias.")
    error_feedback: bool = _on("Rounds small convolutions and the first layer with GPTQ.")
    patch_convolutions: bool = _on("Runs a convolution that cuts an image into tokens as a linear layer.")
    fused_attention: bool = _on("Runs attention as one of ONNX Runtime's operators, unless `portable`.")
    read_tokens_only: bool = _on("Computes the last block only for the token that the output reads.")
    separate_norms: bool = _on("Stops the runtime fusing a residual Add into a layer norm, which is slower on a CPU.")
    padded_channels: bool = _on("Gives a convolution of RGB a fourth channel of zeros, for a faster kernel on x86.")
    linear_convolutions: bool = _on("Runs INT8 linear layers as 1x1 convolutions, which OpenVINO does faster on AVX2.")
    integer_embeddings: bool = _on("Quantizes embedding tables.")


class FloatType(StrEnum):
    FP32 = "FP32"
    BF16 = "BF16"


class ErrorMetric(StrEnum):
    SNR = "snr"
    MSE = "mse"
    KLD = "kld"


@dataclass(frozen=True)
class Candidate:
    scheme: Scheme | None  # None is float
    ratio: float | None = None  # its share of the modules; None under a budget


@dataclass(frozen=True)
class AutomaticSettings:
    metric: ErrorMetric = ErrorMetric.SNR
    candidates: tuple[Candidate, ...] = ()  # by default, those that suit the step's scheme
    budget: tuple[Requirement, ...] = ()
    num_samples: int = 8  # on which each module's sensitivity is measured


@dataclass(frozen=True)
class KernelSupport:
    """What a target's integer kernels can run. The defaults rule nothing out."""

    runtime: str = "The runtime"  # as messages name it
    schemes: tuple[Scheme, ...] = tuple(Scheme)
    int8_groups: bool = True
    dynamic_tensor_ranges: bool = True  # besides a range for each token
    pads_channels: bool = False  # its convolutions pair their inputs anew at each place of the window
    most_gptq_inputs: int = 768  # a Hessian takes time and memory by the square
    meaningless: tuple[tuple[str, str], ...] = ()  # settings that it refuses, each with the reason
    unused_techniques: tuple[str, ...] = ()


@dataclass(frozen=True)
class QuantizeSettings:
    scheme: Scheme = Scheme.W8_A8
    weight: WeightSettings = field(default_factory=WeightSettings)
    activation: ActivationSettings = field(default_factory=ActivationSettings)
    rules: tuple[Rule, ...] = ()  # in the order written
    instruction_set: InstructionSet | None = None  # of the machine that will run the model; by default any
    float_type: FloatType | None = None  # of what is not in integers; by default it is measured
    techniques: Techniques = field(default_factory=Techniques)
    portable: bool = False  # standard ONNX operators only
    automatic: AutomaticSettings | None = None
    sequence_length: int | None = None  # of a language model's calibration windows
    components: tuple["ComponentSettings", ...] = ()  # those of a model's graphs that depart from the above
    kernels: KernelSupport = KernelSupport()  # the target's
    generates: bool = False  # the graph is part of a model in which one changed token changes all that follow

    @property
    def quantized_for(self) -> InstructionSet:
        return self.instruction_set or DEFAULT_INSTRUCTION_SET

    @property
    def budget(self) -> tuple[Requirement, ...]:
        return self.automatic.budget if self.automatic else ()


@dataclass(frozen=True)
class ComponentSettings:
    name: str
    settings: QuantizeSettings | None  # None leaves it in float. Its rules are its own, which follow the step's.
    num_samples: int
