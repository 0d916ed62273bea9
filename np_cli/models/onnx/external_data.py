"""Finding an ONNX model's data files. Nothing heavy is imported."""

import mmap
import re
from pathlib import Path


def external_data_files(path: Path) -> dict[str, Path]:
    """The files beside a model that it names. Scanning for them spares importing onnx and parsing the weights."""
    if not path.stat().st_size:
        return {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if path.suffix.lower() == ".onnxtxt":
            names = set(re.findall(rb'"location"\s*:\s*"([^"]+)"', content))
        else:
            names, key, at = set(), b"\x0a\x08location\x12", 0
            while (at := content.find(key, at)) >= 0 and (at := at + len(key)) + 1 < len(content):
                low, high = content[at], content[at + 1]  # the name's length, as a varint
                start, length = (at + 1, low) if low < 128 else (at + 2, low - 128 + high * 128)
                names.add(content[start : start + length])
    found = sorted(Path(name.decode(errors="replace")) for name in names)
    beside = (name for name in found if not name.is_absolute() and ".." not in name.parts)
    return {f"data/{name.as_posix()}": path.parent / name for name in beside if (path.parent / name).is_file()}
