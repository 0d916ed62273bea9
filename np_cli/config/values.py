"""Values with a syntax of their own: devices, shapes, sizes and counts."""

import json
import math
import re
import shlex
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, ByteSize, PlainValidator, TypeAdapter, ValidationError, WithJsonSchema

from np_cli.config.declaration import Refusal
from np_cli.config.document import Value
from np_cli.config.parsing import describe
from np_cli.data.descriptions import ALL_SAMPLES


def read_device(value: Value) -> str:
    """A device's name. A list of GPUs is returned as one string, joined by commas."""
    listed = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if isinstance(listed, list) and len(listed) > 1:
        names = [read_device(name) for name in listed]
        if len(set(names)) < len(names) or not all(re.fullmatch(r"cuda:\d+", name) for name in names):
            raise Refusal("A list of devices names each GPU once.", "Write one such as `[cuda:0, cuda:1]`.")
        return ",".join(names)
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", name := value.lower()):
        return "cuda:0" if name == "cuda" else name
    raise Refusal(f"The device cannot be {describe(value)}.", "Write `auto`, `cpu`, or a GPU such as `cuda:0`.")


def split_shape(text: str) -> list[Value]:
    """The axes of `1x3x224x224` or `1,max_length`. Beside commas, an x separates only numbers."""
    separator = r",|(?<=\d)\s*x\s*(?=[-\d])" if "," in text else "x"
    return [axis.strip() for axis in re.split(separator, text)]


def read_shape(value: Value) -> tuple[int | str, ...]:
    axes = split_shape(value) if isinstance(value, str) else value
    fix = "Write sizes such as [1, 3, 224, 224], with -1 or a name for an axis that stays dynamic."
    if not isinstance(axes, list):
        raise Refusal(f"A shape cannot be {describe(value)}.", fix)
    shape: list[int | str] = []
    for axis in axes:
        if axis in (None, "-1"):
            shape.append(-1)
        elif isinstance(axis, str) and axis.isidentifier():
            shape.append(axis)
        elif isinstance(axis, str) and re.fullmatch(r"[1-9][0-9]{0,9}", axis):
            shape.append(int(axis))
        else:
            raise Refusal(f"An axis cannot be {describe(axis)}.", fix)
    return tuple(shape)


def _size(value: Value) -> int | tuple[int, int]:
    sides = split_shape(value) if isinstance(value, str) else value
    if isinstance(sides, list):
        sizes = [int(side) for side in sides if isinstance(side, str) and re.fullmatch(r"[1-9][0-9]{0,4}", side)]
        if len(sizes) == len(sides) in (1, 2):
            return sizes[0] if len(sizes) == 1 else (sizes[0], sizes[1])
    raise Refusal(f"A size cannot be {describe(value)}.", "Write pixels as one number, or as [height, width].")


def read_number(value: Value) -> float:
    """A number, or a fraction such as 1/255."""
    try:
        above, slash, below = value.partition("/") if isinstance(value, str) else ("", "", "")
        if math.isfinite(number := float(above) / float(below if slash else 1)):
            return number
    except (ValueError, ZeroDivisionError):
        pass
    raise Refusal(f"A number is expected here, not {describe(value)}.", "Write one such as `0.5`, with a point.")


def _bytes(value: Value) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)? *[a-zA-Z]*", value):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=[kmgt])$", "B", value)))
    raise Refusal(f"A file's size cannot be {describe(value)}.", "Write one such as `90 MB`, `4.5 GB` or `8 GiB`.")


def _seconds(value: Value) -> float:
    units = {"s": 1, "m": 60, "h": 3600}
    parts = r"([0-9]{1,9}(?:\.[0-9]+)?) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?) *"
    text = value.lower() if isinstance(value, str) else ""
    if re.fullmatch(f"(?:{parts})+", text) and (
        seconds := sum(float(count) * units[unit[0]] for count, unit in re.findall(parts, text))
    ):
        return seconds
    raise Refusal(
        f"A length of time cannot be {describe(value)}.", "Write one with its unit, such as `90s`, `15m` or `2h`."
    )


def _by_channel(value: Value) -> float | tuple[float, ...]:
    return tuple(map(read_number, value)) if isinstance(value, list) and value else read_number(value)


def _sample_count(count: int) -> int:
    if count < 1 and count != ALL_SAMPLES:
        raise Refusal(f"There cannot be {count} samples.", "Write a positive number, or -1 for all.")
    return count


_NUMBER = {"type": ["number", "string"]}
_GPU = {"type": "string", "pattern": r"^cuda(:\d+)?(, ?cuda:\d+)*$"}
_DEVICE = {"anyOf": [{"enum": ["auto", "cpu"]}, _GPU, {"type": "array", "items": _GPU}]}
_NUMBERS = {"anyOf": [_NUMBER, {"type": "array", "items": _NUMBER}]}

Device = Annotated[str, PlainValidator(read_device), WithJsonSchema(_DEVICE)]
Shape = Annotated[tuple[int | str, ...], PlainValidator(read_shape), WithJsonSchema({"type": ["array", "string"]})]
Size = Annotated[int | tuple[int, int], PlainValidator(_size), WithJsonSchema({"type": ["integer", "array", "string"]})]
Number = Annotated[float, PlainValidator(read_number), WithJsonSchema(_NUMBER)]
ByChannel = Annotated[float | tuple[float, ...], PlainValidator(_by_channel), WithJsonSchema(_NUMBERS)]
Bytes = Annotated[int, PlainValidator(_bytes), WithJsonSchema({"type": ["integer", "string"]})]
Seconds = Annotated[float, PlainValidator(_seconds), WithJsonSchema({"type": "string"})]
SampleCount = Annotated[int, AfterValidator(_sample_count)]


def _words(value: Value) -> tuple[str, ...]:
    """A list, or text in which quotes hold words together."""
    try:
        items = _split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Refusal(f"This cannot be split into words: {error}.", "Write them as a list.") from error
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise Refusal(f"This cannot be {describe(value)}.", "Write a list of words, in quotes where they hold a `*`.")
    return tuple(map(str, items))


def _split(text: str) -> list[Value]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""  # a backslash belongs to a pattern
    return list(words)


def _variables(value: Value) -> str:
    """A mapping, a JSON object or `name=value,name=value`, as a JSON object."""

    def typed(item: Value) -> object:
        if isinstance(item, dict):
            return {name: typed(each) for name, each in item.items()}
        if isinstance(item, list):
            return list(map(typed, item))
        with suppress(ValueError):
            return json.loads(item.lower() if item.lower() in ("true", "false") else item) if item else None
        return item

    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            return json.dumps(json.loads(value), sort_keys=True)
        if isinstance(value, str):
            pairs = (re.split(r"\s*=\s*", pair.strip(), maxsplit=1) for pair in value.split(","))
            value = {name: item for name, item in pairs}  # noqa: C416 (its values are of a wider type)
        if isinstance(value, dict):
            return json.dumps(typed(value), sort_keys=True)
    raise Refusal(f"The variables cannot be {describe(value)}.", "Write them like `enable_thinking=false`, or as JSON.")


Words = Annotated[tuple[str, ...], PlainValidator(_words), WithJsonSchema({"type": ["array", "string"]})]
Variables = Annotated[str, PlainValidator(_variables), WithJsonSchema({"type": ["object", "string"]})]
