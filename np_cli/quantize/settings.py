"""The `weight` and `activation` settings, which every quantizing step reads alike. Nothing heavy is imported."""

from dataclasses import dataclass, replace

from np_cli.errors import SettingError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import WEIGHT_INTEGERS
from np_cli.formats.schemes import GROUP_SIZES, CalibrationMethod, RangeMethod, WeightType


@dataclass(frozen=True)
class WeightSettings:
    dtype: WeightType | None = None  # only in an override; otherwise the scheme says
    granularity: Granularity | None = None
    group_size: int | None = None
    calibration_method: CalibrationMethod | None = None
    percentile: float | None = None


@dataclass(frozen=True)
class ActivationSettings:
    granularity: Granularity | None = None
    calibration_method: CalibrationMethod | None = None
    percentile: float | None = None


def weight_format(bits: int, weight: WeightSettings) -> Format:
    """The weights' format. By default, INT4 is in groups with signed scales, and INT8 is by channel."""
    grouped_by_default = weight.group_size is not None or bits == 4
    granularity = weight.granularity or (Granularity.GROUP if grouped_by_default else Granularity.CHANNEL)
    key = ("weight", "group_size")
    if weight.group_size is not None and granularity is not Granularity.GROUP:
        fix = "Set `granularity: GROUP`, or remove `group_size`."
        raise SettingError(f"`group_size` has no meaning with {granularity} weights.", fix, key=key)
    if weight.group_size not in (None, *GROUP_SIZES):
        fix = f"Use one of {', '.join(map(str, GROUP_SIZES))}."
        raise SettingError(f"No kernel runs groups of {weight.group_size}.", fix, key=key)
    group_size = (weight.group_size or GROUP_SIZES[0]) if granularity is Granularity.GROUP else None
    return Format(WEIGHT_INTEGERS[bits], granularity, group_size, signed_scales=bits == 4)


def weight_range(bits: int, weight: WeightSettings) -> RangeMethod:
    """The weights' calibration method. By default INT4 is clipped a little, for finer steps; INT8 would not gain."""
    default = CalibrationMethod.HISTOGRAM if bits == 4 else CalibrationMethod.MINMAX
    return range_method(weight, "weight") or RangeMethod(default)


def range_method(settings: WeightSettings | ActivationSettings, section: str) -> RangeMethod | None:
    method, percentile, key = settings.calibration_method, settings.percentile, (section, "percentile")
    if percentile is None:
        return None if method is None else RangeMethod(method)
    if method not in (None, CalibrationMethod.PERCENTILE):
        fix = "Set `calibration_method: PERCENTILE`, or remove `percentile`."
        raise SettingError(f"`percentile` has no meaning with {method}.", fix, key=key)
    if not 50 < percentile <= 100:
        fix = "Write a number above 50 and up to 100, such as 99.99."
        raise SettingError(f"A percentile of {percentile:g} would clip most values.", fix, key=key)
    return RangeMethod(CalibrationMethod.PERCENTILE, percentile)


def is_grouped(weight: WeightSettings) -> bool:
    return weight.granularity is Granularity.GROUP or weight.group_size is not None


def inherit_weight(own: WeightSettings, base: WeightSettings) -> WeightSettings:
    if own.granularity in (None, base.granularity) and own.group_size is None:
        own = replace(own, granularity=base.granularity, group_size=base.group_size)
    if own.calibration_method in (None, base.calibration_method) and own.percentile is None:
        own = replace(own, calibration_method=base.calibration_method, percentile=base.percentile)
    return own


def inherit_activation(own: ActivationSettings, base: ActivationSettings) -> ActivationSettings:
    if own.calibration_method in (None, base.calibration_method) and own.percentile is None:
        own = replace(own, calibration_method=base.calibration_method, percentile=base.percentile)
    return replace(own, granularity=own.granularity or base.granularity)
