"""The patterns by which configs and users name modules. Nothing heavy is imported."""

import re
from fnmatch import fnmatchcase


def matches_module(module: str, pattern: str) -> bool:
    """`pattern` is a name, some parts of a name, a glob or a `re:` pattern."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), module))
    # A multimodal model's files put the language model one level down.
    pattern = pattern.replace("language_model.", "")
    return fnmatchcase(f".{module.replace('language_model.', '')}.", f"*.{pattern}.*")
