"""The settings of roofline: the flags of `np roofline`, which may stand in either file. The search shares them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import Field

from np_cli.config.declaration import Settings, spell
from np_cli.config.hardware import HardwareName, Modes, find_hardware
from np_cli.config.steps.kind import Defaults, Form, Resolved, StepKind, merged
from np_cli.errors import InputError, SettingError
from np_cli.search.candidates import allowed_modes
from np_cli.search.hardware import HARDWARE
from np_cli.search.roofline.settings import RooflineSettings

_PLAIN_KEYS = [each.name for each in fields(RooflineSettings) if each.name not in ("hardware", "modes")]
_MOST_TOKENS = 100_000_000
FIRST_HARDWARE = "mi300"  # what a new run.yaml names


class RooflineChoices(Settings):
    hints = {  # noqa: RUF012
        "model_dir": "A step takes the model from the step before it, or from project.yaml.",
        "tp": "Write `tensor_parallel_size`.",
    }

    hardware: HardwareName | None = Field(
        default=None, examples=list(HARDWARE), description="The GPU that will serve the model, or a file about one."
    )
    tensor_parallel_size: int | None = Field(default=None, ge=1, le=1024, description="The GPUs that share the model.")
    isl: int | None = Field(default=None, ge=1, le=_MOST_TOKENS, description="A request's input tokens.")
    osl: int | None = Field(default=None, ge=1, le=_MOST_TOKENS, description="A request's output tokens.")
    batch: int | None = Field(default=None, ge=1, le=1_000_000, description="The requests that are served at once.")
    modes: Modes | None = Field(default=None, description="Modes to try besides `native`; all of the GPU's if unset.")
    kv_cache_quant: bool | None = Field(default=None, description="Also tries each candidate with an FP8 KV cache.")
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="The share of a GPU's memory that weights and cache may take."
    )


def roofline_settings(values: Mapping[str, Any], errors: list[SettingError]) -> RooflineSettings:
    """After an error, it returns placeholder settings, so that the remaining checks can run."""
    hardware, plain = HARDWARE[FIRST_HARDWARE], {key: values[key] for key in _PLAIN_KEYS if key in values}
    try:
        if "hardware" not in values:
            fix = f"Set `hardware` to {', '.join(HARDWARE)} or a file."
            raise SettingError("No GPU is named.", fix, key=("hardware",))
        hardware = find_hardware(values["hardware"])
        settings = RooflineSettings(hardware, allowed_modes(hardware, values.get("modes")), **plain)
        if settings.tensor_parallel_size > 1 and not hardware.links:
            problem, fix = f"{hardware.name} has no links to other GPUs.", "Add `link_gb_per_second` to its file."
            raise SettingError(problem, fix, key=("tensor_parallel_size",))
        return settings
    except SettingError as error:
        errors.append(error)
    except InputError as error:  # in the hardware's file, which has places of its own
        for each in getattr(error, "errors", (error,)):
            errors.append(SettingError(each.placed_problem, each.fix, key=("hardware",)))
    return RooflineSettings(hardware, hardware.modes, **plain)


def resolve_roofline(choices: RooflineChoices, detail: RooflineChoices) -> Resolved[RooflineSettings]:
    errors: list[SettingError] = []
    settings = roofline_settings(merged(choices, detail, errors), errors)
    return Resolved(settings, errors=errors)


def roofline_defaults(choices: RooflineChoices, target: str) -> Defaults:
    present = {key: spell(getattr(choices, key) or getattr(RooflineSettings, key)) for key in _PLAIN_KEYS}
    present["hardware"] = "as in run.yaml" if choices.hardware else "none"
    present["modes"] = ", ".join(choices.modes) if choices.modes else "all of the GPU's"
    return {(key,): text for key, text in present.items()}


ROOFLINE = StepKind(
    name="roofline",
    short_name="roofline",
    about="Estimates each precision mix's speed on a GPU from config.json, and passes the model on unchanged.",
    choices=RooflineChoices,
    detail=RooflineChoices,
    resolve=lambda choices, detail, target: resolve_roofline(choices, detail),
    defaults=roofline_defaults,
    uses_batch_size=False,
    first_choices=lambda has_data, target: {"hardware": FIRST_HARDWARE},
    takes=Form.CHECKPOINT,
    passes_on=True,
)
