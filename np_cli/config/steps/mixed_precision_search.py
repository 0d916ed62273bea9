"""The settings of mixed_precision_search: the flags of `np search`, which may stand in either file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from np_cli.config.declaration import OneOf, spell
from np_cli.config.steps.kind import CalibrationNeed, Defaults, Form, Resolved, StepKind, merged
from np_cli.config.steps.roofline import FIRST_HARDWARE, RooflineChoices, roofline_defaults, roofline_settings
from np_cli.config.values import Variables, Words
from np_cli.errors import InputError, SettingError
from np_cli.measure.harness.files import TASK_SUFFIXES, LmTask, check_task
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.settings import (
    ADAPTIVE_EVALUATIONS,
    DEFAULT_WINDOWS,
    TORCH,
    Engine,
    SearchSettings,
    TextMetric,
    Walk,
)
from np_cli.targets.table import SERVER, TARGETS

_DEFAULT_TASK = "gsm8k"
_TASK_KEYS = ("num_fewshot", "max_tokens", "apply_chat_template", "chat_template_kwargs", "eval_filter")
_BUILT_KEYS = ("roofline", "engine", "metric")
_PLAIN_KEYS = [each.name for each in fields(SearchSettings) if each.name not in _BUILT_KEYS]
_TARGET_OF = {each.engine: each for each in TARGETS.values() if each.engine}
_ENGINES = {each.name: each for each in (*_TARGET_OF, TORCH)}


def _placed(text: str, info: ValidationInfo) -> str:
    """The absolute path, if the text names a file or a folder; otherwise the text."""
    path = Path((info.context or {}).get("folder", "")) / Path(text).expanduser()
    return str(path.resolve()) if path.exists() else text


def _metric(text: str, info: ValidationInfo) -> str:
    if text.lower().endswith(TASK_SUFFIXES):
        return _placed(text, info)
    name = "ppl" if text.lower() == "perplexity" else text.lower()
    return name if name in (*TextMetric, _DEFAULT_TASK) else text


class SearchChoices(RooflineChoices):
    hints = {**RooflineChoices.hints, "output_dir": "`np export --output` copies the result out."}  # noqa: RUF012

    engine: Annotated[str, OneOf(_ENGINES, "engine")] | None = Field(
        default=None, description="What evaluates the candidates; vllm if it is installed."
    )
    eval_metric: Annotated[str, AfterValidator(_metric)] | None = Field(
        default=None,
        examples=[_DEFAULT_TASK, *TextMetric],
        description="ppl, kld, or any lm-eval task by its name or its file; gsm8k if unset.",
    )
    eval_data: Annotated[str, AfterValidator(_placed)] | None = Field(
        default=None, description="A task's questions, or text for ppl and kld. In a step, the project's by default."
    )
    limit: int | None = Field(
        default=None,
        ge=1,
        description=f"How many questions or windows to use. By default all questions, or {DEFAULT_WINDOWS} windows. "
        "A winner whose verdict is uncertain gets more.",
    )
    num_fewshot: int | None = Field(default=None, ge=0, le=1000, description="Examples in a task's prompt.")
    max_tokens: int | None = Field(default=None, ge=1, le=100_000, description="The most tokens in a generated answer.")
    apply_chat_template: bool | None = Field(default=None, description="Asks a task's questions as a conversation.")
    chat_template_kwargs: Variables | None = Field(
        default=None, description="Asks as a chat, with these variables for the template, such as `enable_thinking`."
    )
    eval_filter: str | None = Field(default=None, description="Which of a task's filters counts. By default its first.")
    sequence_length: int | None = Field(default=None, ge=4, le=1_000_000, description="The tokens in a window of text.")
    calibration: str | None = Field(
        default=None,
        description="Text for GPTQ, static scales and `refine`. By default the project's, or the task's training text.",
    )
    calibration_windows: int | None = Field(default=None, ge=1, description="Windows of calibration text to read.")
    algorithm: Annotated[Algorithm, OneOf((Algorithm.GPTQ, Algorithm.RTN), "algorithm for a search")] | None = Field(
        default=None, description="How the weights are rounded. By default GPTQ, if there is calibration text."
    )
    max_drop: float | None = Field(
        default=None, ge=0, description="The budget: a share of the baseline's score, or for kld a bound in nats."
    )
    max_configs: int | None = Field(default=None, ge=1, description="The most mixes of whole partitions to evaluate.")
    exhaustive: bool | None = Field(default=None, description="Evaluates every candidate.")
    walk: Annotated[Walk, OneOf(Walk, "walk")] | None = Field(
        default=None, description="Takes long steps, or goes from each candidate to the next in speed."
    )
    refine: bool | None = Field(default=None, description="Goes on to choose a mode for each layer's fused groups.")
    export_best_model: bool | None = Field(
        default=None, description="Writes a checkpoint. Otherwise only the mix is written, to be exported later."
    )
    file2file_quantization: bool | None = Field(default=None, description="Leaves out whatever needs calibration.")
    engine_arguments: Words | None = Field(
        default=None, description="Flags for vLLM's engine. `np search` passes on those that it does not know."
    )
    measure_speed: bool | None = Field(
        default=None, description="Serves and times the winner. By default it does on the GPU that is searched for."
    )


def resolve_search(choices: SearchChoices, detail: SearchChoices) -> Resolved[SearchSettings]:
    errors: list[SettingError] = []
    values = merged(choices, detail, errors)
    metric = _task_or_text(values, errors)
    most = re.search(r"--max.num.seqs[ =]([1-9]\d*)", " ".join(values.get("engine_arguments", ())))
    if most and values.setdefault("batch", min(int(most[1]), RooflineSettings.batch)) > int(most[1]):
        errors.append(SettingError(f"`{most[0]}` allows no such batch.", "Make them agree.", key=("batch",)))
    roofline, has_errors = roofline_settings(values, errors), bool(errors)
    settings = SearchSettings(
        roofline,
        _ENGINES[values["engine"]] if "engine" in values else _default_engine(),
        metric,
        **{key: values[key] for key in _PLAIN_KEYS if key in values},
    )
    errors += (*_engine_errors(settings), *_clashes(settings, values), *(() if has_errors else _mode_errors(settings)))
    if isinstance(metric, LmTask) and (drop := settings.max_drop) > 1:
        fix = f"For {drop:g}%, write {drop / 100:g}."
        errors.append(SettingError(f"A score cannot drop by {drop:.0%}.", fix, key=("max_drop",)))
    texts = ("eval_data", "calibration") if isinstance(metric, TextMetric) else ("calibration",)
    named = [key for key in texts if key in values]
    lacks_text = "eval_data" in texts and "eval_data" not in named
    need = CalibrationNeed("eval_metric", "name a text as `eval_data`") if lacks_text else None
    return Resolved(settings, need, errors=errors, welcomes_calibration="calibration" not in named, datasets=named)


def _default_engine() -> Engine:
    return next((engine for engine, target in _TARGET_OF.items() if find_spec(target.library)), TORCH)


def _task_or_text(values: Mapping[str, Any], errors: list[SettingError]) -> TextMetric | LmTask:
    name, options = values.get("eval_metric", _DEFAULT_TASK), {key: values[key] for key in _TASK_KEYS if key in values}
    if name in tuple(TextMetric):
        for key in filter(lambda key: options[key] is not False, options):
            errors.append(SettingError(f"`{key}` is for lm-eval's tasks, not for {name}.", "Remove it.", key=(key,)))
        return TextMetric(name)
    task = LmTask(name, values.get("eval_data"), filter=options.pop("eval_filter", None), **options)
    try:
        for path in filter(None, (task.data, task.task if task.is_file else None)):
            if not Path(path).is_absolute():
                fix = "Check the path. In a file, a relative one starts at that file's folder."
                raise InputError("There is no such file or folder.", fix, path)
        check_task(task)
    except InputError as error:
        key = "eval_data" if task.data and error.where == task.data else "eval_metric"
        errors.append(SettingError(error.placed_problem, error.fix, key=(key,)))
    return task


def _engine_errors(settings: SearchSettings) -> Iterator[SettingError]:
    default = _default_engine()
    target = _TARGET_OF.get(settings.engine) or _TARGET_OF.get(default) or SERVER
    is_installed = target.engine == default or find_spec(target.library)
    install = f"Run `pip install 'np-cli[{target.extra}]'`, or install np in {target.title}'s container."
    if settings.engine != TORCH and not is_installed:
        fix = f"{install} Or use the `torch` engine."
        yield SettingError(f"{target.title} is not installed.", fix, key=("engine",))
    if settings.engine == TORCH and settings.roofline.tensor_parallel_size > 1:
        problem = f"Tensor parallelism needs {target.title}, "
        problem += "not the `torch` engine." if is_installed else "which is absent."
        fix = f"Use the `{default.name}` engine." if is_installed else install
        yield SettingError(problem, f"{fix} `np roofline` ranks candidates without it.", key=("tensor_parallel_size",))
    if settings.engine == TORCH and settings.measure_speed:
        yield SettingError(
            f"Only {target.title} is timed, not the `torch` engine.", "Remove it.", key=("measure_speed",)
        )
    if settings.engine == TORCH and settings.engine_arguments:
        problem = (
            f"np has no flag `{settings.engine_arguments[0]}`, and the `torch` engine takes none of {target.title}'s."
        )
        yield SettingError(problem, "Remove it, or correct it.", key=("engine_arguments",))


def _clashes(settings: SearchSettings, values: Mapping[str, Any]) -> Iterator[SettingError]:
    if settings.file2file_quantization and settings.algorithm is Algorithm.GPTQ:
        yield SettingError("File-to-file quantization does not calibrate.", "Remove one of them.", key=("algorithm",))
    if settings.exhaustive and values.get("walk") is Walk.ADAPTIVE:
        yield SettingError("An exhaustive search skips no candidate.", "Remove one of them.", key=("walk",))


def _mode_errors(settings: SearchSettings) -> Iterator[SettingError]:
    usable, warnings = settings.narrowed()
    if len(usable.modes) == 1 and not usable.kv_cache_quant:
        problem = " ".join(("No candidate is left to evaluate.", *warnings))
        yield SettingError(problem, "Allow another mode, such as ptpc_fp8.", key=("modes",))


def _defaults(choices: SearchChoices, target: str) -> Defaults:
    unset = dict.fromkeys(_TASK_KEYS, "the task's own") | {
        "engine": "vllm if it is installed, else torch",
        "eval_metric": _DEFAULT_TASK,
        "eval_data": "the task's own, or the project's calibration set",
        "limit": f"all questions, or {DEFAULT_WINDOWS} windows",
        "calibration": "the project's, or the task's training text",
        "max_configs": f"{ADAPTIVE_EVALUATIONS} on the adaptive walk",
        "algorithm": "GPTQ, if there is calibration text",
        "chat_template_kwargs": "none",
        "engine_arguments": "none",
        "measure_speed": "true on the GPU that is searched for",
        "apply_chat_template": "false",
    }
    own: dict[tuple[str, ...], str] = {}
    for key in SearchChoices.model_fields.keys() - RooflineChoices.model_fields.keys():
        if (value := getattr(choices, key)) is not None:
            own[key,] = "as in run.yaml" if isinstance(value, tuple) or Path(str(value)).is_absolute() else spell(value)
        else:
            own[key,] = unset.get(key) or spell(getattr(SearchSettings, key))
    return {**roofline_defaults(choices, target), **own}


MIXED_PRECISION_SEARCH = StepKind(
    name="mixed_precision_search",
    short_name="search",
    about="Finds the precision mix that decodes fastest on a GPU within an accuracy budget, for vLLM.",
    choices=SearchChoices,
    detail=SearchChoices,
    resolve=lambda choices, detail, target: resolve_search(choices, detail),
    defaults=_defaults,
    uses_batch_size=False,
    first_choices=lambda has_data, target: {
        "hardware": FIRST_HARDWARE,
        "eval_metric": "ppl" if has_data else _DEFAULT_TASK,
    },
    takes=Form.CHECKPOINT,
    is_last=True,
)
