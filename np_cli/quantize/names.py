"""What a `by_name` pattern matches, in every step. Nothing heavy is imported."""

import re
from collections.abc import Sequence

from np_cli.errors import SettingError, nearest


def check_pattern(pattern: str, key: tuple[str, ...]) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        fix = "Write `.*` for any text, and `\\[` for a bracket."
        raise SettingError(f"`{pattern}` is not a regular expression: {error}.", fix, key=key) from error


def matching_names(pattern: str, names: Sequence[str]) -> list[str]:
    """The names whose start matches. People call the whole network `model`, so if no name matches as it is,
    each is tried with `model.` in front: `model.lm_head` then finds `lm_head`."""
    for prefix in ("", "model."):
        if matched := [name for name in names if re.match(pattern, prefix + name)]:
            return matched
    return []


def suggest_names(pattern: str, names: Sequence[str]) -> str:
    """The fix for a pattern that matches none of them."""
    if found := next((name for name in names if re.search(pattern, name)), None):
        hint = f"Patterns match from a name's start: `.*{pattern}` finds `{found}`."
    else:
        text = re.sub(r"\.[*+]|[\\^$]", "", pattern)
        by_ending = {name.rpartition(".")[2]: name for name in reversed(names)}
        close = nearest(text, names) or [by_ending[ending] for ending in nearest(text, by_ending)]
        listed = ", ".join(f"`{name}`" for name in close or names[:3])
        hint = f"The nearest names are {listed}." if close else f"Names look like {listed}."
    return f"{hint} `np modules ls` lists them all."
