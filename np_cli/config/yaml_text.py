"""Changes to a YAML file's layout that keep its comments, its spelling and its line ends."""

import re
from collections import Counter
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise

import yaml

_ALIAS = "alias"
_BOM = "\ufeff"
_LINE_END = re.compile(r"\r\n|\r|\n")


class _Composer(yaml.SafeLoader):
    """Leaves each alias as a node of its own, with its place in the text."""

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.anchors.clear()  # none is looked up, and a name may be defined twice
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()
        return yaml.Node(_ALIAS, alias.anchor, alias.start_mark, alias.end_mark)


def find_comments(text: str) -> dict[int, str]:
    """Each comment, by its position. Between two of the scanner's tokens there is nothing but space and comments."""
    tokens = pairwise(yaml.scan(text, yaml.SafeLoader))
    gaps = ((before.end_mark.index, after.start_mark.index) for before, after in tokens)
    return {found.start(): found[0] for gap in gaps for found in re.compile("#.*").finditer(text, *gap)}


def is_alias(text: str, key: tuple[str, ...]) -> bool:
    """Whether the value at a key, or one around it, is written elsewhere."""
    found = (_find(text, key[:length]) for length in range(len(key) + 1))
    return any(each is None or each[1].tag == _ALIAS for each in found)


def as_block(text: str, key: tuple[str, ...]) -> str:
    """The text with the mapping at a key, and those around it, in block style, so that lines can be added."""
    for length in range(len(key) + 1):
        if (found := _find(text, key[:length])) is None:
            break
        indent, node = found
        if isinstance(node, yaml.MappingNode) and node.flow_style:
            text = _without_braces(text, node, " " * indent)
        elif isinstance(node, yaml.ScalarNode) and node.value:  # `null` or `default`
            text = text[: node.start_mark.index].rstrip(" ") + text[node.end_mark.index :]
    return text


def styled_like(text: str, original: str) -> str:
    """The text with the byte order mark and line ends of `original`. A new line gets the commonest end."""
    old_lines, lines = _LINE_END.split(original.removeprefix(_BOM)), text.split("\n")
    old_ends = _LINE_END.findall(original)
    [(usual, _)] = Counter(old_ends or ["\n"]).most_common(1)
    ends = [usual] * (len(lines) - 1)
    if len(set(old_ends)) > 1:
        for old, new, size in SequenceMatcher(None, old_lines[:-1], lines[:-1], autojunk=False).get_matching_blocks():
            ends[new : new + size] = old_ends[old : old + size]
    return _BOM * original.startswith(_BOM) + "".join(map(str.__add__, lines, [*ends, ""]))


def _find(text: str, key: tuple[str, ...]) -> tuple[int, yaml.Node] | None:
    """The indent that the entries of the value at a key need, and that value."""
    indent, node = 0, _root(text)
    for part in key:
        entries = node.value if isinstance(node, yaml.MappingNode) else ()
        if (entry := next((each for each in entries if each[0].value == part), None)) is None:
            return None
        indent, node = entry[0].start_mark.column + 2, entry[1]
    return indent, node


@lru_cache(maxsize=1)
def _root(text: str) -> yaml.Node:
    return next(yaml.compose_all(text, _Composer))


def _without_braces(text: str, mapping: yaml.MappingNode, indent: str) -> str:
    """Each entry gets a line. A comment stays beside the entry that it followed, or on a line of its own."""
    brace, end = text.index("{", mapping.start_mark.index), f"{text}\n".index("\n", mapping.end_mark.index)
    pieces = {at: comment for at, comment in find_comments(text).items() if brace < at < end}
    for key, value in mapping.value:
        start, stop = value.start_mark.index, value.end_mark.index
        pieces = {at: piece for at, piece in pieces.items() if not start <= at < stop}  # these stay inside the value
        entry = f"{text[key.start_mark.index : key.end_mark.index]}: {text[start:stop]}".rstrip()
        pieces[key.start_mark.index] = re.sub(r"\n *", f"\n{indent}  ", entry)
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
