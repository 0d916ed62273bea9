"""The settings of advanced_quantize. Nothing heavy is imported.

A field with `about` in its metadata is a key of the algorithm's `parameters` block; the rest of the metadata bounds it.
No two algorithms share a key, so a block that was written for one cannot pass for another's.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

from np_cli.formats.format import Format
from np_cli.formats.precision import Precision
from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.fusions import Fusion

T = TypeVar("T")


class Algorithm(StrEnum):
    RTN = "RTN"
    AWQ = "AWQ"
    GPTQ = "GPTQ"
    SMOOTHQUANT = "SMOOTHQUANT"
    AUTOROUND = "AUTOROUND"


@dataclass(frozen=True)
class CheckpointSupport:
    """What a target says about checkpoints. The defaults are those of transformers.

    Code is named as `module:name`, and is loaded only when a step runs.
    """

    runtime: str = "transformers"  # as messages name it
    writer: str = "np_cli.quantize.llm.compressed:CompressedWriter"  # a CheckpointWriter
    schemes: tuple[Scheme | Precision, ...] = tuple(Scheme)  # a scheme of its own is a Precision with a `name`
    fusions: tuple[Fusion, ...] = ()  # the layers that it fuses, which must then be quantized alike
    signed_scales: bool = True  # whether INT4 scales may be negative by default
    # For a result that transformers cannot load: a file that marks its folder, and the function that opens it, from
    # a StoredModel to a LocalModel.
    file: str | None = None
    opener: str | None = None
    # For a result that is this one file, which no step can take: the function that reads the tokenizer inside it,
    # from its path to a TextTokenizer.
    tokenizer: str | None = None
    quantizes_tables: bool = False  # the embedding and the output head, which otherwise stay in float
    quantizes_cache: bool = False  # it holds scales for the KV cache
    tensor_types: tuple[Precision, ...] = ()  # what `max_size` and `budget` choose among, for each tensor

    @property
    def is_one_file(self) -> bool:
        return self.tokenizer is not None


@dataclass(frozen=True)
class NameRule:
    pattern: str  # a regular expression, matched from the start of a layer's name
    precision: Precision | None  # None leaves the layers in float


@dataclass(frozen=True)
class ComponentPrecision:
    """What replaces the step's precision in one part of a model. Its rules come after the step's."""

    name: str
    precision: Precision | None
    rules: tuple[NameRule, ...] = ()  # the step's too, as they resolve under this component's settings


def _parameter(default: T, about: str, **bounds: float) -> T:
    return field(default=default, metadata={"about": about, **bounds})


@dataclass(frozen=True)
class RtnParameters:
    pass


@dataclass(frozen=True)
class AwqParameters:
    clip: bool = _parameter(True, "Clips each group's weights where that lowers the layer's output error.")
    grid_points: int = _parameter(20, "How many exponents of the activations' sizes are tried as scales.", ge=2, le=200)


@dataclass(frozen=True)
class GptqParameters:
    damping: float = _parameter(0.01, "The least share of the Hessian's mean diagonal that is added to it.", gt=0, le=1)
    activation_order: bool = _parameter(True, "Rounds the columns with the largest inputs first.")
    channel_scaling: bool = _parameter(True, "First scales input channels as AWQ does, and reorders MLP neurons.")
    refit: bool = _parameter(True, "Fits each layer to the float model's outputs, to make up for earlier errors.")
    gradients: bool | None = _parameter(None, "Weights the errors of a layer's outputs by the final loss's gradients.")
    sweeps: int = _parameter(2, "Passes of coordinate descent over the integers afterwards.", ge=0, le=20)


@dataclass(frozen=True)
class SmoothQuantParameters:
    alpha: float | None = _parameter(
        None, "How much of the activations' range moves into the weights, from 0 to 1.", ge=0, le=1
    )


@dataclass(frozen=True)
class AutoRoundParameters:
    iterations: int = _parameter(200, "Steps of signed gradient descent for each block.", ge=1)
    batch_size: int = _parameter(8, "Calibration samples in each step.", ge=1)
    learning_rate: float | None = _parameter(None, "The first step's size, which falls to 0.", gt=0, le=1)
    learn_ranges: bool = _parameter(True, "Learns how far each scale shrinks, as well as the rounding.")


Parameters = RtnParameters | AwqParameters | GptqParameters | SmoothQuantParameters | AutoRoundParameters

PARAMETERS: dict[Algorithm, type[Parameters]] = {
    Algorithm.RTN: RtnParameters,
    Algorithm.AWQ: AwqParameters,
    Algorithm.GPTQ: GptqParameters,
    Algorithm.SMOOTHQUANT: SmoothQuantParameters,
    Algorithm.AUTOROUND: AutoRoundParameters,
}

DEFAULT_SAMPLES = 32
DEFAULT_SEQUENCE_LENGTH = 512


@dataclass(frozen=True)
class LlmSettings:
    parameters: Parameters  # their type says which algorithm runs
    precision: Precision | None  # of the blocks' linear layers; None, under SMOOTHQUANT, leaves them in float
    rules: tuple[NameRule, ...] = ()  # in the order written
    components: tuple[ComponentPrecision, ...] = ()
    sequence_length: int | None = None  # of a calibration window; by default 512, or the model's limit if less
    target: CheckpointSupport = field(default_factory=CheckpointSupport)
    # With either of these, each tensor that no rule names gets a type of its own in place of `precision`.
    max_bytes: int | None = None
    max_kld: float | None = None
    kv_cache: Format | None = None  # None is float

    @property
    def chooses_types(self) -> bool:
        return self.max_bytes is not None or self.max_kld is not None

    @property
    def algorithm(self) -> Algorithm:
        return next(name for name, kind in PARAMETERS.items() if isinstance(self.parameters, kind))

    @property
    def precisions(self) -> list[Precision]:
        parts: list[LlmSettings | ComponentPrecision] = [self, *self.components]
        return [each.precision for part in parts for each in (part, *part.rules) if each.precision]

    @property
    def has_static_activations(self) -> bool:
        return self.kv_cache is not None or any(each.is_static for each in self.precisions)

    @property
    def uses_gradients(self) -> bool:
        """By default not for 8-bit weights, where they gain too little for their time."""
        if not isinstance(self.parameters, GptqParameters):
            return False
        if self.parameters.gradients is None:
            return self.chooses_types or any(each.weights.bits < 8 for each in self.precisions)
        return self.parameters.gradients

    @property
    def needs_calibration(self) -> bool:
        return self.algorithm is not Algorithm.RTN or self.has_static_activations or self.chooses_types
