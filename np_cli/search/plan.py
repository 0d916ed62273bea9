"""What a search will choose among. It needs no weights, so `--dry-run` makes one too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from np_cli.errors import SettingError
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.export_formats import first_conv1d, is_fused_in_files, refusal
from np_cli.search.layout import Group, ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.roofline.candidates import list_candidates, searched_groups, why_not, with_format
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.settings import SearchSettings

_WITHOUT_EXPORT = "Leave it out, to search without an export."


@dataclass(frozen=True)
class SearchPlan:
    settings: SearchSettings  # with its export format
    usable: RooflineSettings  # without the modes that this search cannot use
    algorithm: Algorithm
    mixes: Sequence[Mix]
    choices: Mapping[Group, Sequence[Mode]]  # besides native; of the groups that are searched
    warnings: Sequence[str]


def plan_search(layout: ModelLayout, settings: SearchSettings, has_calibration: bool = True) -> SearchPlan:
    if not has_calibration and (settings.refine or settings.algorithm is Algorithm.GPTQ):
        problem = f"{'Refining' if settings.refine else 'GPTQ'} needs calibration text, and the data has none to spare."
        raise SettingError(
            problem, "Name a text as `calibration`.", key=("refine" if settings.refine else "algorithm",)
        )
    format = with_format(layout, settings.narrowed(has_calibration=has_calibration)[0]).export_format
    settings = replace(settings, roofline=replace(settings.roofline, export_format=format))
    usable, warnings = settings.narrowed(has_calibration=has_calibration)
    mixes, groups = _candidates(layout, settings, usable, warnings), searched_groups(layout, usable)
    if settings.refine:
        _check_refinable(groups, settings, usable)
        able = {group: [mode for mode in usable.modes if not why_not(group, mode, usable)] for group in groups}
    else:
        pairs = {pair for mix in mixes for pair in mix.modes.items()}
        own = {group: {group.partition, group.narrow_partition} for group in groups}
        able = {group: sorted(mode for partition, mode in pairs if partition in own[group]) for group in groups}
    choices = {group: [mode for mode in modes if mode is not Mode.NATIVE] for group, modes in able.items()}
    algorithm = Algorithm.GPTQ if settings.wants_gptq and has_calibration else Algorithm.RTN
    return SearchPlan(settings, usable, algorithm, mixes, choices, warnings)


def _candidates(
    layout: ModelLayout, settings: SearchSettings, usable: RooflineSettings, warnings: list[str]
) -> list[Mix]:
    listed, left_out = list_candidates(layout, usable)
    warnings += left_out
    unusual = [group for group in layout.groups if is_fused_in_files(group) or first_conv1d([group])]
    reasons = [(mix, refusal(usable.server.format, unusual, mix)) for mix in listed if mix.used_modes]
    mixes = [mix for mix, why in reasons if not why]
    reason = next((why for _, why in reasons if why), None)
    if reason and not mixes and not settings.export_best_model:
        warnings.append(f"No candidate could be exported: {reason}.")
        mixes = [mix for mix, _ in reasons]
    elif reason:
        warnings.append(f"{len(reasons) - len(mixes)} candidates are removed: {reason}.")
    if not mixes:
        problem = " ".join(("No candidate is left to evaluate.", *warnings))
        if reason:
            raise SettingError(problem, _WITHOUT_EXPORT, key=("export_best_model",))
        if not searched_groups(layout, usable):
            raise SettingError("Every layer is excluded.", "Exclude less.", key=("exclude",))
        raise SettingError(problem, f"Allow another of {', '.join(usable.hardware.modes)}.", key=("modes",))
    return mixes


def _check_refinable(groups: Sequence[Group], settings: SearchSettings, usable: RooflineSettings) -> None:
    if settings.export_best_model and (conv1d := first_conv1d(groups)):
        problem = f"Refining may quantize {conv1d}, a Conv1D, which neither format describes."
        raise SettingError(problem, _WITHOUT_EXPORT, key=("export_best_model",))
    if reason := next(filter(None, (why_not(group, Mode.NATIVE, usable) for group in groups)), None):
        problem = f"Refining may leave any group native, but {reason}."
        raise SettingError(problem, "Leave it out, or choose the other format.", key=("refine",))
