"""Bringing run.detail.yaml up to date as text, so that the user's own lines stay as they are."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from textwrap import dedent

from ruamel.yaml import YAML

from np_cli.config.declaration import DEFAULT
from np_cli.config.detail_file import fresh_detail
from np_cli.config.document import Document, Key, Value, parse_document
from np_cli.config.problems import Problems
from np_cli.config.run_files import INDEXED
from np_cli.config.steps import STEP_KINDS
from np_cli.errors import InputError

_PRESENT_VALUE = re.compile(rf"(:\s+{DEFAULT}\s+#.*?\(now )[^)]*(\))")

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Update:
    text: str
    added: Sequence[str]
    retired: Sequence[str]  # blocks whose entry has left run.yaml; they are commented out


def update_detail(text: str, name: str, blocks: Mapping[str, Sequence[str]]) -> Update:
    original = _read(text, name)
    if original.root is None:
        return Update(text + "\n" * bool(text.strip()) + fresh_detail(blocks), list(blocks), [])
    if "detail" not in original.at().names() or isinstance(original.at("detail").value, str | list):
        fix = "Put every setting under the key `detail:`, or start afresh with `--force`."
        raise original.at().error("The file has no `detail` mapping.", fix)
    if not _opens_a_block(text.split("\n")[_line(original, "detail")]):
        text = _in_block_style(text, ("detail",))
    stale, missing = _changed_keys(original, blocks)
    for path in [*stale, *missing]:
        text = _opened(text, ("detail", *path[:-1]))
    lines, present = text.rstrip("\n").split("\n"), original.at("detail").names()
    _refresh_present_values(lines, _read(text, name), blocks)
    retired: list[Keys] = [(key,) for key in present if key not in blocks and INDEXED.fullmatch(key)]
    added: dict[Keys, Sequence[str]] = {(key,): block for key, block in blocks.items() if key not in present}
    for id in (key for key in present if key in blocks):
        kind = STEP_KINDS.get(id.partition("[")[0])
        for key in kind.switched if kind and _opens_a_block(lines[_line(_reread(lines), "detail", id)]) else ():
            wanted, is_written = _inner_block(blocks[id], (key,)), key in original.at("detail", id).names()
            if wanted and not is_written:
                added[id, key] = wanted
            elif is_written and not wanted:
                retired.append((id, key))
    added |= missing
    untouched = [path for path in stale if original.at("detail", *path).value == DEFAULT]
    retired += [path for path in stale if path not in untouched]
    try:
        for path in untouched:
            del lines[_line(_reread(lines), "detail", *path)]
        for path in retired:
            _comment_out(lines, ("detail", *path))
        for path, block in added.items():
            _append(lines, ("detail", *path[:-1]), block)
        gone = [("detail", *path) for path in (*untouched, *retired)]
        is_whole = _holds(_reread(lines).root, original.root, (), gone)
    except InputError:
        is_whole = False
    if not is_whole:
        fix = "Add the new blocks by hand, or start afresh with `--force`."
        raise InputError("np cannot add to this file's layout, and has left it as it is.", fix, name)
    return Update("\n".join(lines) + "\n", [".".join(path) for path in added], [".".join(path) for path in retired])


def _changed_keys(original: Document, blocks: Mapping[str, Sequence[str]]) -> tuple[list[Keys], dict[Keys, list[str]]]:
    """Of the keys that depend on run.yaml, such as an algorithm's parameters: those that must go, and those to add."""
    stale, missing = [], {}
    for id in (key for key in original.at("detail").names() if key in blocks):
        kind = STEP_KINDS.get(id.partition("[")[0])
        written = {key for key in (kind.conditional if kind else ()) if ("detail", id, *key) in original.places}
        wanted = [key for key in (kind.conditional if kind else ()) if _inner_block(blocks[id], key)]
        stale += [(id, *key) for key in written.difference(wanted)]
        for key in () if written.intersection(wanted) else wanted:  # if one is there, the user deleted the others
            starts = (key[:length] for length in range(1, len(key) + 1))
            absent = next(start for start in starts if ("detail", id, *start) not in original.places)
            missing[id, *absent] = _inner_block(blocks[id], absent)
    return sorted(stale), missing


def _opened(text: str, key: Keys) -> str:
    for length in range(2, len(key) + 1):
        if not _opens_a_block(text.split("\n")[_line(_read(text, ""), *key[:length])]):
            text = _in_block_style(text, key[:length])
    return text


def _opens_a_block(line: str) -> bool:
    return re.match(r"[^{:#]+:\s*(&\w+\s*)?(#|$)", line) is not None


def _inner_block(block: Sequence[str], key: Keys) -> list[str]:
    lines = "\n".join(block).strip("\n").split("\n")
    document, path = _reread(lines), (lines[0].removesuffix(":"), *key)
    if path not in document.places:
        return []
    return dedent("\n".join(lines[_line(document, *path) : _end(document, path, lines)])).split("\n")


def _end(document: Document, key: Key, lines: Sequence[str]) -> int:
    """The line after a key's value, and after the comments that are indented into it."""
    start = _line(document, *key)
    later = (_line(document, *other) for other in document.places if other[: len(key)] != key)
    end = min((line for line in later if line > start), default=len(lines))
    while end > start + 1 and (
        not lines[end - 1].strip() or len(_indent(lines[end - 1])) <= len(_indent(lines[start]))
    ):
        end -= 1
    return end


def _comment_out(lines: list[str], key: Key) -> None:
    document = _reread(lines)
    start, end = _line(document, *key), _end(document, key, lines)
    indent = _indent(lines[start])
    lines[start:end] = [line and f"{indent}# {line.removeprefix(indent)}" for line in lines[start:end]]


def _append(lines: list[str], parent: Key, block: Sequence[str]) -> None:
    document = _reread(lines)
    siblings = [_line(document, *parent, name) for name in document.at(*parent).names()]
    indent = _indent(lines[max(siblings)]) if siblings else _indent(lines[_line(document, *parent)]) + "  "
    end = _end(document, parent, lines)
    lines[end:end] = [line and indent + line for line in block]


def _holds(after: Value, before: Value, key: Key, gone: Sequence[Key]) -> bool:
    """Whether every value of the user's is still there."""
    if not isinstance(before, dict):
        return before is None or after == before
    found = after if isinstance(after, dict) else {}
    kept = (name for name in before if (*key, name) not in gone)
    return all(name in found and _holds(found[name], before[name], (*key, name), gone) for name in kept)


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _reread(lines: Sequence[str]) -> Document:
    return _read("\n".join(lines), "")


def _read(text: str, name: str) -> Document:
    problems = Problems()
    document = parse_document(text, name, problems)
    problems.raise_any()
    return document


def _line(document: Document, *key: str | int) -> int:
    return int(document.at(*key).where.rpartition(":")[2]) - 1


def _refresh_present_values(lines: list[str], document: Document, blocks: Mapping[str, Sequence[str]]) -> None:
    fresh = fresh_detail(blocks)
    fresh_lines, fresh_document = fresh.split("\n"), _read(fresh, "")
    shared: set[Key] = document.places.keys() & fresh_document.places.keys()
    for key in shared:
        at = _line(document, *key)
        old, new = _PRESENT_VALUE.search(lines[at]), _PRESENT_VALUE.search(fresh_lines[_line(fresh_document, *key)])
        if old and new:
            lines[at] = old.string[: old.end(1)] + new.string[new.end(1) : new.start(2)] + old.string[old.start(2) :]


def _in_block_style(text: str, key: Keys) -> str:
    """A mapping such as `detail: {...}` written as a block, to which lines can be added."""
    round_trip, output = YAML(), io.StringIO()
    round_trip.preserve_quotes = True
    root = round_trip.load(text)
    root.fa.set_block_style()
    parent = reduce(getitem, key[:-1], root)
    if isinstance(parent[key[-1]], dict) and parent[key[-1]]:
        parent[key[-1]].fa.set_block_style()
    else:
        parent[key[-1]] = None
    round_trip.dump(root, output)
    return output.getvalue()
