"""Bringing run.detail.yaml up to date as text, so that the user's own lines stay as they are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import dedent

import yaml

from np_cli.config.declaration import DEFAULT
from np_cli.config.detail_file import fresh_detail, generated_comment
from np_cli.config.document import Document, Key, Value, parse_document
from np_cli.config.problems import Problems
from np_cli.config.run_files import INDEXED
from np_cli.config.steps import STEP_KINDS
from np_cli.config.yaml_text import as_block, find_comments, is_alias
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
    stale, missing = _changed_keys(original, blocks)
    present = original.at("detail").names()
    retired: list[Keys] = [(key,) for key in present if key not in blocks and INDEXED.fullmatch(key)]
    added: dict[Keys, Sequence[str]] = {(key,): block for key, block in blocks.items() if key not in present}
    added |= {path: new for path, new in missing.items() if not is_alias(text, ("detail", *path[:-1]))}
    try:
        lines, retired = _edited_lines(text, original, blocks, retired, stale, added)
    except (InputError, yaml.YAMLError) as error:
        fix = "Add the new blocks by hand, or start afresh with `--force`."
        raise InputError("np cannot add to this file's layout, and has left it as it is.", fix, name) from error
    return Update("\n".join(lines), [".".join(path) for path in added], [".".join(path) for path in retired])


def _edited_lines(
    text: str,
    original: Document,
    blocks: Mapping[str, Sequence[str]],
    retired: Sequence[Keys],
    stale: Sequence[Keys],
    added: Mapping[Keys, Sequence[str]],
) -> tuple[list[str], list[Keys]]:
    """The new lines, and the keys that were commented out. Raises InputError if a value or a comment would be lost."""
    comments = [comment.rstrip() for comment in find_comments(text).values()]
    for parent in dict.fromkeys(path[:-1] for path in (*retired, *stale, *added)):
        text = as_block(text, ("detail", *parent))
    lines = (text + "\n" * bool(added and not text.endswith("\n"))).split("\n")
    own_lines, commented = [], list(retired)
    for path in stale:
        if _is_generated(lines[at := _line(_reread(lines), "detail", *path)], path):
            own_lines.append(lines.pop(at))
        else:
            commented.append(path)
    for path in commented:
        _comment_out(lines, ("detail", *path))
    for path, block in added.items():
        _append(lines, ("detail", *path[:-1]), block)
    gone = [("detail", *path) for path in (*retired, *stale)]
    kept = "\n".join([*lines, *own_lines])
    if not _holds(_reread(lines).root, original.root, (), gone) or any(each not in kept for each in comments):
        raise InputError("A value or a comment would be lost.")
    _refresh_present_values(lines, _reread(lines), blocks)
    return lines, commented


def _changed_keys(original: Document, blocks: Mapping[str, Sequence[str]]) -> tuple[list[Keys], dict[Keys, list[str]]]:
    """The keys to remove and the keys to add, among those that depend on run.yaml, such as GPTQ's parameters."""
    stale, missing = [], {}
    for id in (key for key in original.at("detail").names() if key in blocks):
        kind = STEP_KINDS.get(id.partition("[")[0])
        conditional = kind.conditional if kind else ()
        written = {key for key in conditional if ("detail", id, *key) in original.places}
        wanted = [key for key in conditional if _inner_block(blocks[id], key)]
        stale += [(id, *key) for key in written.difference(wanted)]
        for key in () if written.intersection(wanted) else wanted:  # if one is there, the user deleted the others
            starts = (key[:length] for length in range(1, len(key) + 1))
            absent = next(start for start in starts if ("detail", id, *start) not in original.places)
            if absent[-1] not in original.at("detail", id, *absent[:-1]).names():  # else it is merged in
                missing[id, *absent] = _inner_block(blocks[id], absent)
    return sorted(stale), missing


def _is_generated(line: str, path: Keys) -> bool:
    """Whether a line holds nothing of the user's: no value but `default`, and no comment but np's own."""
    own = re.escape(generated_comment(STEP_KINDS[path[0].partition("[")[0]].detail, path[1:]))
    return re.fullmatch(rf" *{path[-1]}: +{DEFAULT}( +# {own}( \(now [^)]*\))?)? *", line) is not None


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
    while end > start + 1 and _is_outside(lines[end - 1], lines[start]):
        end -= 1
    return end


def _is_outside(line: str, key_line: str) -> bool:
    """Whether a line after a key's value is blank, or is a comment that is not indented into that value."""
    is_value = not line.lstrip().startswith(("#", "...", "---"))
    return not line.strip() or (not is_value and len(_indent(line)) <= len(_indent(key_line)))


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
        return before is None or after == before or (before == DEFAULT and isinstance(after, dict))
    found = after if isinstance(after, dict) else {}
    kept = (name for name in before if (*key, name) not in gone)
    return all(name in found and _holds(found[name], before[name], (*key, name), gone) for name in kept)


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _reread(lines: Sequence[str]) -> Document:
    return _read("\n".join(lines), "")


def _read(text: str, name: str) -> Document:
    problems = Problems()
    return problems.checked(parse_document(text, name, problems))


def _line(document: Document, *key: str | int) -> int:
    return int(document.at(*key).where.rpartition(":")[2]) - 1


def _refresh_present_values(lines: list[str], document: Document, blocks: Mapping[str, Sequence[str]]) -> None:
    fresh = fresh_detail(blocks)
    fresh_lines, fresh_document = fresh.split("\n"), _read(fresh, "")
    shared: set[Key] = document.places.keys() & fresh_document.places.keys()
    for key in shared:
        at = _line(document, *key)
        old, new = _PRESENT_VALUE.search(lines[at]), _PRESENT_VALUE.search(fresh_lines[_line(fresh_document, *key)])
        if old and new and old[1].partition("#")[2] == new[1].partition("#")[2]:  # else the comment is the user's
            lines[at] = old.string[: old.end(1)] + new.string[new.end(1) : new.start(2)] + old.string[old.start(2) :]
