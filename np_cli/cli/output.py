"""Plain output. Data goes to stdout, and everything else to stderr."""

import io
import json
import sys

from np_cli.report.text import printable


def show(text: str = "") -> None:
    print(printable(text))


def show_document(text: str) -> None:
    """In UTF-8 whatever the locale, since it is meant for a file."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="")


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def show_json(value: object) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    print(json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda name: None), indent=2))
