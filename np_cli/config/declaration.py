"""How settings are declared. The validator, the schemas, the scaffolds and the reference all read one declaration."""

from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from np_cli.config.problems import suggest
from np_cli.errors import InputError

DEFAULT = "default"
FORMAT_VERSION = "1.0"


class Refusal(InputError, ValueError):
    """What a validator raises. Pydantic adds the key, from which the line is found."""


class Section(BaseModel):
    """A mapping in a file. An unknown key is an error, and an empty value is the same as none."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    hints: ClassVar[Mapping[str, str]] = {}  # fixes for keys that belong somewhere else
    shorthand: ClassVar[str | None] = None  # the key that plain text in place of the mapping stands for
    takes_default: ClassVar[bool] = False  # whether the word `default` may stand for any value

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, value: object) -> object:
        if value is None:
            return {}
        if isinstance(value, str) and cls.shorthand:
            return {cls.shorthand: value}
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if not cls._is_unset(key, item)}

    @classmethod
    def _is_unset(cls, key: str, item: object) -> bool:
        if key not in cls.model_fields:
            return False
        if item is None:
            return not any(isinstance(mark, KeepEmpty) for mark in cls.model_fields[key].metadata)
        return cls.takes_default and isinstance(item, str) and item.casefold() == DEFAULT

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        reference = handler(core)
        schema = handler.resolve_ref_schema(reference)
        schema["type"] = ["object", "null", *(["string"] if cls.shorthand else [])]
        unset = {"enum": [DEFAULT, None] if cls.takes_default else [None]}
        for name, entry in schema["properties"].items():
            if not cls.model_fields[name].is_required() and unset not in entry.get("anyOf", ()):
                about = {key: entry.pop(key) for key in ("title", "description", "default") if key in entry}
                schema["properties"][name] = {"anyOf": [*entry.get("anyOf", [entry]), unset], **about}
        return reference


class Settings(Section):
    takes_default = True


class KeepEmpty:
    """Marks a key whose empty value means something else than leaving the key out."""


class OneOf:
    """Marks a field of enumerated values, which ignore letter case."""

    def __init__(self, choices: Iterable[str], noun: str) -> None:
        self.choices = tuple(choices)
        self.noun = noun

    def match(self, value: object) -> str:
        if not isinstance(value, str):
            several = " To try several, list them under `sweep:` in run.yaml." if isinstance(value, list) else ""
            raise Refusal(f"One {self.noun} is expected here.", suggest("", self.choices) + several)
        for choice in self.choices:
            if choice.casefold() == value.casefold():
                return choice
        raise Refusal(f"There is no {self.noun} `{value}`.", suggest(value, self.choices))

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.match)

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        names = [str(choice) for choice in self.choices]
        return {"enum": list(dict.fromkeys([*names, *map(str.lower, names)]))}


def distinct_keys(mapping: object) -> object:
    """Refuses a mapping with two keys that differ only in letter case."""
    if isinstance(mapping, dict) and len({name.upper() for name in mapping}) < len(mapping):
        raise Refusal("A key is repeated in another letter case.", "Keep one of the two.")
    return mapping


def _version(value: object) -> str:
    if value in (FORMAT_VERSION, "1"):
        return FORMAT_VERSION
    fix = f'Upgrade np if a newer one wrote the file; otherwise write `version: "{FORMAT_VERSION}"`.'
    raise Refusal(f"The format version `{value}` is not one that this np knows.", fix)


Version = Annotated[str, PlainValidator(_version), WithJsonSchema({"enum": [FORMAT_VERSION, 1]})]


def bare_type(annotation: Any) -> Any:
    """A field's type without its marks and without `| None`."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = next(argument for argument in get_args(annotation) if argument is not NoneType)
    return annotation


def section_type(annotation: Any) -> type[Section] | None:
    bare = bare_type(annotation)
    return bare if get_origin(bare) is None and isinstance(bare, type) and issubclass(bare, Section) else None


def choices_of(section: type[Section], name: str) -> tuple[str, ...]:
    """The enumerated values of a field, or of the items of a list."""
    field = section.model_fields[name]
    pending = [*field.metadata, field.annotation]
    while pending:
        item = pending.pop(0)
        if isinstance(item, OneOf):
            return item.choices
        if item is bool:
            return ("true", "false")
        if get_origin(item) is not dict:
            pending += get_args(item)
    return tuple(map(str, field.examples or ()))


def spell(value: object) -> str:
    """A default as a file would hold it."""
    return str(value).lower() if isinstance(value, bool) else str(value)
