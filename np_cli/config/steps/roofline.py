"""The settings of roofline: the flags of `np roofline`, which may stand in either file. The search shares them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from np_cli.config.declaration import OneOf, Refusal, Settings, spell
from np_cli.config.hardware import HardwareName, Modes, find_hardware
from np_cli.config.steps.kind import Defaults, Form, Resolved, StepKind, merged
from np_cli.config.values import Words
from np_cli.errors import InputError, SettingError
from np_cli.search.export_formats import check_format
from np_cli.search.hardware import HARDWARE
from np_cli.search.kernels import ExportFormat
from np_cli.search.roofline.candidates import allowed_modes
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.targets.table import SERVER, SERVER_MIXES

_PLAIN_KEYS = [each.name for each in fields(RooflineSettings) if each.name not in ("hardware", "modes", "kernels")]
_MOST_TOKENS = 100_000_000
FIRST_HARDWARE = "mi300"  # what a new run.yaml names


def _version(text: str) -> str:
    oldest = SERVER_MIXES.kernels.oldest
    if not (found := re.match(r"v?0\.(\d{2,3})(?!\d)", text)) or int(found[1]) < oldest:
        raise Refusal(f"np does not know {SERVER.title} `{text}`.", f"Write a version from 0.{oldest} on.")
    return f"0.{found[1]}"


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
    batch: int | None = Field(
        default=None, ge=1, le=1_000_000, description="The most requests that are served at once."
    )
    modes: Modes | None = Field(
        default=None, description="Modes to try besides `native`; the GPU's usual ones if unset."
    )
    kv_cache_quant: bool | None = Field(default=None, description="Also tries each candidate with an FP8 KV cache.")
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="The share of a GPU's memory that weights and cache may take."
    )
    separate_mlps: bool | None = Field(default=None, description="Gives dense MLPs and routed experts a mode each.")
    exclude: Words | None = Field(default=None, description="Layers that stay native, by name or glob.")
    export_format: Annotated[ExportFormat, OneOf(ExportFormat, "export format")] | None = Field(
        default=None, description="The checkpoint's format. By default the one that serves the most of the modes."
    )
    vllm_version: Annotated[str, AfterValidator(_version)] | None = Field(
        default=None, description="The vLLM that will serve it. By default the installed one, or else the newest known."
    )


def roofline_settings(values: Mapping[str, Any], errors: list[SettingError]) -> RooflineSettings:
    """After an error, it returns placeholder settings, so that the remaining checks can run."""
    hardware, plain = HARDWARE[FIRST_HARDWARE], {key: values[key] for key in _PLAIN_KEYS if key in values}
    with suppress(Refusal):
        plain = {"vllm_version": _version(SERVER.installed_version or "")} | plain
    try:
        if "hardware" not in values:
            fix = f"Set `hardware` to {', '.join(HARDWARE)} or a file."
            raise SettingError("No GPU is named.", fix, key=("hardware",))
        hardware = find_hardware(values["hardware"])
        settings = RooflineSettings(
            hardware, allowed_modes(hardware, values.get("modes")), SERVER_MIXES.kernels, **plain
        )
        check_format(settings.export_format, values.get("modes", ()))
        if settings.tensor_parallel_size > 1 and not hardware.links:
            problem, fix = f"{hardware.name} has no links to other GPUs.", "Add `link_gb_per_second` to its file."
            raise SettingError(problem, fix, key=("tensor_parallel_size",))
        return settings
    except SettingError as error:
        errors.append(error)
    except InputError as error:  # in the hardware's file, which has places of its own
        for each in getattr(error, "errors", (error,)):
            errors.append(SettingError(each.placed_problem, each.fix, key=("hardware",)))
    return RooflineSettings(hardware, hardware.default_modes, SERVER_MIXES.kernels, **plain)


def resolve_roofline(choices: RooflineChoices, detail: RooflineChoices) -> Resolved[RooflineSettings]:
    errors: list[SettingError] = []
    settings = roofline_settings(merged(choices, detail, errors), errors)
    return Resolved(settings, errors=errors)


def roofline_defaults(choices: RooflineChoices, target: str) -> Defaults:
    present = {key: spell(getattr(choices, key) or getattr(RooflineSettings, key)) for key in _PLAIN_KEYS}
    present["hardware"] = "as in run.yaml" if choices.hardware else "none"
    present["modes"] = ", ".join(choices.modes) if choices.modes else "the GPU's usual ones"
    present["exclude"] = "as in run.yaml" if choices.exclude else "none"
    present["export_format"] = choices.export_format or "the one that serves the most"
    present["vllm_version"] = choices.vllm_version or "the installed one, or else the newest"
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
