"""The pictures of one page, kept from run to run so that a chart that has not changed is not drawn again."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from np_cli.report.charts import Chart

_DRAWING = Path(__file__).with_name("drawing.py")


class Pictures:
    """`file` is a cache: if it is missing, damaged or cannot be written, the next page draws its charts again."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._known: dict[str, str] = {}
        self._used: dict[str, str] = {}
        self._source = hashlib.sha256(_DRAWING.read_bytes()).hexdigest()
        with suppress(OSError, ValueError, TypeError):
            self._known = dict(json.loads(file.read_bytes())) if file else {}

    def svg(self, chart: Chart) -> str:
        key = hashlib.sha256(ascii((self._source, len(self._used), chart)).encode()).hexdigest()
        if str(self._known.get(key)).rstrip().endswith("</svg>"):
            self._used[key] = self._known[key]
        else:
            from np_cli.report.drawing import draw

            self._used[key] = draw(chart, key)
        return self._used[key]

    def save(self) -> None:
        if self._file and self._used != self._known:
            with suppress(OSError):
                self._file.parent.mkdir(exist_ok=True)
                self._file.write_text(json.dumps(self._used), encoding="ascii")
