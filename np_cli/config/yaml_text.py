"""Changes to a YAML file's layout that keep its comments, its spelling and its line ends."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise

import yaml

_BOM = "\ufeff"
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass
class _Node:
    event: yaml.Event
    start: int
    end: int
    entries: list[tuple["_Node", "_Node"]] = field(default_factory=list)  # of a mapping


def find_comments(text: str) -> dict[int, str]:
    """By position. Between two of the scanner's tokens there is nothing but space and comments."""
    tokens = pairwise(yaml.scan(text, yaml.SafeLoader))
    gaps = ((before.end_mark.index, after.start_mark.index) for before, after in tokens)
    return {found.start(): found[0] for gap in gaps for found in re.compile("#.*").finditer(text, *gap)}


def is_alias(text: str, key: tuple[str, ...]) -> bool:
    """Whether the value at a key, or one around it, is written elsewhere."""
    found = (_find(text, key[:length]) for length in range(len(key) + 1))
    return any(each is None or isinstance(each[1].event, yaml.AliasEvent) for each in found)


def as_block(text: str, key: tuple[str, ...]) -> str:
    """With the mapping at a key, and those around it, written so that lines can be added and removed."""
    for length in range(len(key) + 1):
        if (found := _find(text, key[:length])) is None:
            break
        indent, node = found
        if isinstance(node.event, yaml.MappingStartEvent) and node.event.flow_style:
            text = _without_braces(text, node, " " * indent)
        elif isinstance(node.event, yaml.ScalarEvent) and node.event.value:  # `null` or `default`
            text = text[: node.start].rstrip(" ") + text[node.end :]
    return text


def styled_like(text: str, original: str) -> str:
    """With the byte order mark of `original`, and its line ends: a kept line's own, and the usual one elsewhere."""
    old_lines, lines = _LINE_END.split(original.removeprefix(_BOM)), text.split("\n")
    old_ends = _LINE_END.findall(original)
    [(usual, _)] = Counter(old_ends or ["\n"]).most_common(1)
    ends = [usual] * (len(lines) - 1)
    if len(set(old_ends)) > 1:
        for old, new, size in SequenceMatcher(None, old_lines[:-1], lines[:-1], autojunk=False).get_matching_blocks():
            ends[new : new + size] = old_ends[old : old + size]
    return _BOM * original.startswith(_BOM) + "".join(map(str.__add__, lines, [*ends, ""]))


def _find(text: str, key: tuple[str, ...]) -> tuple[int, _Node] | None:
    """The value at a key, after the indent that its entries need."""
    indent, node = 0, _root(text)
    for part in key:
        entry = next((each for each in node.entries if getattr(each[0].event, "value", None) == part), None)
        if entry is None:
            return None
        indent, node = entry[0].start - text.rfind("\n", 0, entry[0].start) + 1, entry[1]
    return indent, node


@lru_cache(maxsize=1)
def _root(text: str) -> _Node:
    events = yaml.parse(text, yaml.SafeLoader)
    return _node(next(event for event in events if isinstance(event, yaml.NodeEvent)), events)


def _node(event: yaml.Event, events: Iterator[yaml.Event]) -> _Node:
    children, last = [], event
    if isinstance(event, yaml.CollectionStartEvent):
        while not isinstance(last := next(events), yaml.CollectionEndEvent):
            children.append(_node(last, events))
    assert event.start_mark and last.end_mark
    entries = zip(children[::2], children[1::2], strict=True) if isinstance(event, yaml.MappingStartEvent) else ()
    return _Node(event, event.start_mark.index, last.end_mark.index, list(entries))


def _without_braces(text: str, mapping: _Node, indent: str) -> str:
    """Each entry gets a line. A comment stays beside the entry that it followed, or on a line of its own."""
    assert mapping.event.end_mark
    brace, end = mapping.event.end_mark.index - 1, f"{text}\n".index("\n", mapping.end)
    pieces = {at: comment for at, comment in find_comments(text).items() if brace < at < end}
    for key, value in mapping.entries:
        pieces = {at: piece for at, piece in pieces.items() if not value.start <= at < value.end}  # these stay inside
        entry = f"{text[key.start : key.end]}: {text[value.start : value.end]}".rstrip()
        pieces[key.start] = re.sub(r"\n *", f"\n{indent}  ", entry)
    before, line_start = text[:brace].rstrip(" "), text.rfind("\n", 0, brace) + 1
    lines = [before[line_start:]]
    is_one_line, has_comment = "\n" not in text[brace:end], False
    for at, piece in sorted(pieces.items()):
        is_comment = piece.startswith("#")
        follows_code = bool(text[text.rfind("\n", 0, at) + 1 : at].strip(" ,{}"))
        beside = 0 if is_one_line else -1
        if is_comment and follows_code and lines[beside] and not has_comment:
            lines[beside] += f"  {piece}"
        else:
            lines.append(indent + piece)
        has_comment = is_comment
    return text[:line_start] + "\n".join(filter(None, lines)) + text[end:]
