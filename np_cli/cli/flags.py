"""Flags that are made from a declaration of settings, so that each setting is described once."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar, get_origin

import typer

from np_cli.config.declaration import Section, bare_type, choices_of, spell
from np_cli.workspace.arguments import flag_name

Command = TypeVar("Command", bound=Callable[..., None])

# Those of Quark, vLLM and lm-eval.
_OTHER_NAMES = {
    "model_dir": ("model",),
    "tensor_parallel_size": ("tp",),
    "modes": ("search_modes", "search_configs"),
    "exclude": ("exclude_layers", "exclude_patterns"),
    "limit": ("gsm8k_num_samples", "ppl_max_chunks"),
    "max_tokens": ("gsm8k_max_new_tokens",),
    "sequence_length": ("ppl_seq_len",),
    "calibration_windows": ("num_calib_samples",),
    "chat_template_kwargs": ("chat_template_args", "default_chat_template_kwargs"),
    "trust_code": ("trust_remote_code",),
}
_NEGATED = ("kv_cache_quant", "measure_speed")


def either_spelling(key: str, **options: Any) -> Any:
    """A flag that takes `-` or `_` between its words, as those of `np roofline` and `np search` do."""
    names = [name for each in (key, *_OTHER_NAMES.get(key, ())) for name in (flag_name(each), f"--{each}")]
    if key in _NEGATED:
        names = [f"{flag_name(key)}/{flag_name(f'no_{key}')}", f"--{key}/--no_{key}"]
    return typer.Option(*dict.fromkeys(names), *["-tp"] * (key == "tensor_parallel_size"), **options)


def _with_dashes(key: str, **options: Any) -> Any:
    return typer.Option(flag_name(key), **options)


def declared_flags(
    section: type[Section], keys: Iterable[str] = (), defaults: Iterable[type] = (), flag: Callable = _with_dashes
) -> Callable[[Command], Command]:
    """Gives a command a flag for each of these keys, by default all. Their values arrive in its `**flags`.

    `defaults` are the classes of settings from which the help takes a default that the declaration leaves open.
    """

    def parameter(key: str) -> inspect.Parameter:
        field, kind = section.model_fields[key], bare_type(section.model_fields[key].annotation)
        stated = (field.default, *(getattr(each, key, None) for each in defaults))
        default = next((f" By default {spell(value)}." for value in stated if value), "")
        metavar = None if kind is bool else "|".join(choices_of(section, key)) or None
        if get_origin(kind) is tuple:
            kind, metavar = list[str], f"{key.upper()} ..."
        elif kind not in (bool, int, float):
            kind = str  # the declaration checks it, with np's own messages
        option = flag(key, metavar=metavar, help=f"{field.description}{default}")
        return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])

    def decorate(command: Any) -> Any:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        # In the help, the new flags come before the command's keyword-only ones.
        parameters = sorted([*map(parameter, keys or section.model_fields), *own], key=lambda each: each.kind)
        command.__signature__ = inspect.Signature(parameters)
        return command

    return decorate
