"""Plain output. Data goes to stdout, and everything else to stderr."""

import json
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str = "") -> None:
    print(printable(text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def show_json(value: object) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    print(json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda name: None), indent=2))
