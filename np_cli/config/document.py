"""Reading a YAML file so that every value remembers its line.

Scalars stay text, and the declarations convert them. So a label called `no` or a revision `0123e45` is never misread.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from np_cli.config.problems import Problems, shown
from np_cli.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted with every alias written out

Value = str | list["Value"] | dict[str, "Value"] | None
Key = tuple[str | int, ...]

_NULLS = ("", "~", "null", "Null", "NULL")
_PASTED = (
    (r"^```", "This line is a Markdown fence, not YAML.", "Remove it."),
    (r"^[^#\n]*\xa0", "This line holds a no-break space, as text copied from a page may.", "Type a plain space."),
)
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")} | {None, "!"}


@dataclass
class Document:
    name: str
    root: Value = None
    places: dict[Key, str] = field(default_factory=dict)

    def at(self, *key: str | int) -> "Place":
        return Place(self, key)

    def move_places(self, old: Key, new: Key) -> None:
        """Lets the values that were written inside `old` be found under `new`."""
        inside = [key for key in self.places if len(key) > len(old) and key[: len(old)] == old] if old != new else []
        self.places |= {new + key[len(old) :]: self.places[key] for key in inside}


@dataclass(frozen=True)
class Place:
    """A position in a document, which need not hold a value."""

    document: Document
    key: Key = ()

    def at(self, *key: str | int) -> "Place":
        return Place(self.document, self.key + key)

    @property
    def value(self) -> Value:
        value = self.document.root
        for part in self.key:
            if isinstance(value, dict) and isinstance(part, str):
                value = value.get(part)
            elif isinstance(value, list) and isinstance(part, int) and part < len(value):
                value = value[part]
            else:
                return None
        return value

    @property
    def where(self) -> str:
        """`file:line` of this value, or else of the nearest one around it."""
        around = (self.key[:length] for length in range(len(self.key), -1, -1))
        return next((self.document.places[key] for key in around if key in self.document.places), self.document.name)

    def replace(self, value: Value) -> None:
        """Sets the value, making the mappings above it where there are none."""
        if not self.key:
            self.document.root = value
            return
        parent, last = Place(self.document, self.key[:-1]), self.key[-1]
        container = parent.value
        if isinstance(container, list) and isinstance(last, int):
            container[last] = value
        elif isinstance(container, dict):
            container[str(last)] = value
        else:
            parent.replace({str(last): value})

    def override(self, value: Value, where: str) -> None:
        """Sets a value from a flag or a sweep. Errors in it, and in keys made for it, point at `where`."""
        places = {key: line for key, line in self.document.places.items() if key[: len(self.key)] != self.key}
        for length in range(1, len(self.key) + 1):
            places.setdefault(self.key[:length], where)
        self.document.places = places
        self.replace(value)

    def take(self, other: "Place") -> None:
        """Gets the other's value, with the lines that it was written on."""
        self.replace(other.value)
        inside = (key for key in other.document.places if key[: len(other.key)] == other.key)
        self.document.places |= {self.key + key[len(other.key) :]: other.document.places[key] for key in inside}

    def names(self) -> list[str]:
        """The keys of a mapping; none if it is anything else."""
        return list(value) if isinstance(value := self.value, dict) else []

    def items(self) -> list["Place"]:
        """The entries of a list; none if it is anything else."""
        value = self.value
        return [self.at(index) for index in range(len(value))] if isinstance(value, list) else []

    def error(self, problem: str, fix: str | None) -> InputError:
        return InputError(problem, fix, self.where)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            fix = "Check that this is the YAML file, and not a model or a data set."
            raise InputError(f"The file is larger than the limit of {MAX_BYTES:,} bytes.", fix, shown(path))
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError("The file is not UTF-8 text.", "Save it as UTF-8.", f"{shown(path)}:{line}") from error
    except OSError as error:
        raise InputError(f"The file cannot be read: {error.strerror}.", "Check the path.", shown(path)) from error


def load_document(path: Path, problems: Problems) -> Document:
    return parse_document(read_text(path), shown(path), problems)


def try_document(path: Path, problems: Problems) -> Document | None:
    """None if the file cannot be read at all. That error goes to `problems` too."""
    with problems.collecting():
        return load_document(path, problems)
    return None


def parse_document(text: str, name: str, problems: Problems) -> Document:
    """Repeated keys go to `problems`. What stops the reading altogether is raised."""
    document = Document(name, places={(): f"{name}:1"})
    try:
        _Builder(yaml.parse(text, yaml.SafeLoader), document, problems).build()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError("There is a control character here.", "Remove it.", f"{name}:{line}") from error
    return document


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> InputError:
    mark = error.problem_mark
    assert mark is not None
    if text[mark.index : mark.index + 1] == "\t":
        return InputError("There is a tab here, which YAML forbids.", "Use spaces.", f"{name}:{mark.line + 1}")
    if indexed := re.search(r"\w+\[$", text[: mark.index + 1].rpartition("\n")[2][-64:]):
        fix = f"Put it in quotes: '{indexed[0]}{text[mark.index + 1 :].partition(']')[0][:9]}]'."
        return InputError("Inside brackets or braces, YAML cannot read an index.", fix, f"{name}:{mark.line + 1}")
    for pattern, problem, fix in _PASTED:
        if found := re.search(pattern, text, re.MULTILINE):
            return InputError(problem, fix, f"{name}:{len(text[: found.end()].splitlines())}")
    begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    fix = "Check the indentation, brackets and quotes. Put text that holds `:`, `#`, `*` or `\\` in single quotes."
    return InputError(f"This is not valid YAML: {error.problem}{begun}.", fix, f"{name}:{mark.line + 1}")


class _Builder:
    """Builds values from the parser's events, so that the limits hold before anything is expanded."""

    def __init__(self, events: Iterator[yaml.Event], document: Document, problems: Problems) -> None:
        self._events = events
        self._document = document
        self._problems = problems
        self._anchors: dict[str, Value] = {}
        self._count = 0

    def build(self) -> None:
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            if self._count and (not isinstance(event, yaml.ScalarEvent) or event.value):
                raise self._error(event, "The file holds a second YAML document.", "Remove the `---` above this line.")
            if not self._count:
                self._document.root = self._value(event, ())

    def _value(self, event: yaml.Event, key: Key) -> Value:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                fix = "Define it above with `&`; or, if this is text, put it in quotes."
                raise self._error(event, f"The alias `*{event.anchor}` refers to nothing.", fix)
            return self._copy(self._anchors[event.anchor], event, len(key))
        self._count_value(event, len(key))
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            raise self._error(event, f"The YAML tag `{tag}` is not allowed.", "Remove it, or put the text in quotes.")
        value: Value
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(key)
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _list(self, key: Key) -> list[Value]:
        items: list[Value] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            if isinstance(event, yaml.ScalarEvent) and event.implicit[0] and not (event.value or event.anchor):
                continue  # a dash alone is an empty row, and `null` is spelt out
            self._document.places[(*key, len(items))] = self._where(event)
            items.append(self._value(event, (*key, len(items))))
        return items

    def _mapping(self, key: Key) -> dict[str, Value]:
        own: dict[str, Value] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "A key must be text.", "Put it in quotes.")
            inner = (*key, event.value)
            if event.value in own:
                problem = f"The key `{event.value}` is repeated; it is also at {self._document.places[inner]}."
                self._problems.add(self._error(event, problem, "Keep one of the two."))
            self._document.places[inner] = self._where(event)
            own[event.value] = self._value(next(self._events), inner)
        merged = own.get("<<")
        bases = merged if isinstance(merged, list) else [merged]
        if not all(isinstance(base, dict) for base in bases):
            return own
        del own["<<"]
        inherited = {name: item for base in reversed(bases) if isinstance(base, dict) for name, item in base.items()}
        return inherited | own

    def _copy(self, value: Value, alias: yaml.Event, depth: int) -> Value:
        self._count_value(alias, depth)
        if isinstance(value, dict):
            return {name: self._copy(item, alias, depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, alias, depth + 1) for item in value]
        return value

    def _count_value(self, event: yaml.Event, depth: int) -> None:
        self._count += 1
        if depth > MAX_DEPTH:
            raise self._error(event, f"The nesting passes the limit of {MAX_DEPTH} levels.", "Flatten it.")
        if self._count > MAX_VALUES:
            problem = f"With its aliases written out, the file passes the limit of {MAX_VALUES:,} values."
            raise self._error(event, problem, "Use fewer values or aliases.")

    def _where(self, event: yaml.Event) -> str:
        assert event.start_mark is not None
        return f"{self._document.name}:{event.start_mark.line + 1}"

    def _error(self, event: yaml.Event, problem: str, fix: str) -> InputError:
        return InputError(problem, fix, self._where(event))
