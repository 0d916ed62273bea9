"""A layer's precision: the formats of its weights and its inputs. Nothing heavy is imported."""

from dataclasses import dataclass

from np_cli.formats.blocks import BlockFormat
from np_cli.formats.floats import SmallFloat
from np_cli.formats.format import Format
from np_cli.formats.schemes import MINMAX, ActivationMode, RangeMethod, Scheme


@dataclass(frozen=True)
class Precision:
    weights: Format
    activations: Format | None = None  # None is float
    is_static: bool = False  # the activations' scales are fixed at calibration, and not found at run time
    weight_range: RangeMethod = MINMAX
    activation_range: RangeMethod | None = None  # None unless static ranges were given a method
    name: str | None = None  # a target's own name for it, which `scheme` takes

    @property
    def activation_mode(self) -> ActivationMode:
        if self.activations is None:
            return ActivationMode.FLOAT
        return ActivationMode.STATIC if self.is_static else ActivationMode.DYNAMIC

    @property
    def scheme(self) -> Scheme:
        """The name of an integer precision, such as W8-A8."""
        return Scheme(f"W{self.weights.bits}-{self.activation_mode}")

    @property
    def label(self) -> str:
        """The text in a checkpoint's summary, such as `W4-A16, groups of 32`."""
        if isinstance(self.weights, BlockFormat):
            return self.weights.name
        if self.name and isinstance(self.weights.element, SmallFloat):
            return self.name
        granularity = f"groups of {self.weights.group_size}" if self.weights.group_size else "by channel"
        return f"{self.name or self.scheme}, {granularity}"
