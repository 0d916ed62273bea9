"""Checking part of a document against a declaration, with pydantic's errors put into np's words."""

from collections.abc import Collection, Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from np_cli.config.declaration import Refusal, Section, bare_type, section_type
from np_cli.config.document import Place, Value
from np_cli.config.problems import Problems, suggest
from np_cli.errors import InputError

S = TypeVar("S", bound=Section)

_EXPECTED = {
    "int": ("a whole number", "Write one, such as `8`."),
    "float": ("a number", "Write one, such as `0.5`."),
    "finite": ("a finite number", "Write one, such as `0.5`."),
    "bool": ("true or false", "Write `true` or `false`."),
    "string": ("text", "Write one value, in quotes if it holds `:` or brackets."),
    "list": ("a list", "Write `[a, b]`, or one `- item` a line."),
    "dict": ("a mapping", "Write `key: value` lines below it, indented, with a space after each colon."),
    "model": ("a mapping", "Write `key: value` lines below it, indented, with a space after each colon."),
}


def parse(
    section: type[S], place: Place, problems: Problems, without: Collection[str] = (), also_suggest: Iterable[str] = ()
) -> S | None:
    """The value at a place, less some keys that the caller reads itself. None if it is wrong.

    Unknown keys are reported and then passed over, so that the checks that follow can report their errors too.
    """
    value = deepcopy(place.value)
    context = {"folder": Path(place.document.name).parent}  # where a relative path starts
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key not in without}
    try:
        return section.model_validate(value, context=context)
    except ValidationError as failure:
        details = failure.errors(include_url=False)
    refused_keys = {detail["loc"][:-1] for detail in details if detail["loc"][-1:] == ("[key]",)}
    for detail in details:
        if detail["loc"][:-1] not in refused_keys or detail["loc"][-1] == "[key]":  # not what lies under such a key
            problems.add(_explain(section, place, detail, also_suggest))
    if any(detail["type"] != "extra_forbidden" for detail in details):
        return None
    try:
        for detail in details:
            _remove(value, detail["loc"])
        return section.model_validate(value, context=context)
    except (ValidationError, LookupError):
        return None


def _remove(value: Any, key: tuple[str | int, ...]) -> None:
    for part in key[:-1]:
        value = value[part]
    del value[key[-1]]


def _explain(root: type[Section], place: Place, detail: ErrorDetails, also: Iterable[str]) -> InputError:
    key = tuple(part for part in detail["loc"] if part != "[key]")
    at, kind = place.at(*key), detail["type"]
    name = next((f"`{part}`" for part in reversed(at.key) if isinstance(part, str)), "The file")
    if isinstance(refusal := detail.get("ctx", {}).get("error"), Refusal):
        return at.error(refusal.problem, refusal.fix)
    if kind == "extra_forbidden":
        return _unknown_key(_section_at(root, key[:-1]), at, also if len(key) == 1 else ())
    if kind == "missing":
        about = _section_at(root, key[:-1]).model_fields[str(key[-1])].description
        return at.error(f"{name} is missing.", f"Add it. {about}")
    if expected := _EXPECTED.get(kind.split("_")[0]):
        return at.error(f"{name} must be {expected[0]}, not {describe(detail['input'])}.", expected[1])
    rule = detail["msg"].removeprefix("Input should be ")
    return at.error(f"{name} cannot be {describe(detail['input'])}.", f"Make it {rule}.")


def _unknown_key(section: type[Section], at: Place, also: Iterable[str] = ()) -> InputError:
    key = str(at.key[-1])
    if "sweep" in section.model_fields and "." in key:
        return at.error(f"`{key}` is outside `sweep`.", "Indent it under the key `sweep:`.")
    fix = section.hints.get(key) or suggest(key, dict.fromkeys([*section.model_fields, *also]))
    return at.error(f"The key `{key}` is unknown.", fix)


def describe(value: Value) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "empty" if value in (None, "") else f"`{str(value)[:60]}`"


def _section_at(root: type[Section], key: tuple[str | int, ...]) -> type[Section]:
    annotation: Any = root
    for part in key:
        if section := section_type(annotation):
            annotation = section.model_fields[str(part)].annotation
        elif get_origin(bare_type(annotation)) in (list, dict):
            annotation = get_args(bare_type(annotation))[-1]
    return section_type(annotation) or root
