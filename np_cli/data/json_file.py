"""The JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any

from np_cli.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"This is not a JSON object: {error}.", "Correct it, or fetch it again.", str(path)) from error
