"""What the `ls` commands say of a file. A file with errors is still listed; `np validate` explains them."""

from pathlib import Path

from np_cli.config.document import Document, try_document
from np_cli.config.problems import Problems
from np_cli.config.run_files import RUN_FILE, outline_steps


def written_path(file: Path, *key: str) -> str | None:
    entry = _read(file).at(*key)
    value = entry.at("path").value or entry.value
    components = (entry.at("components", name).value for name in entry.at("components").names())
    files = ", ".join(each for each in components if isinstance(each, str))
    return value if isinstance(value, str) else files or None


def step_names(experiment: Path) -> list[str]:
    return [step.name for step in outline_steps(_read(experiment / RUN_FILE), Problems())]


def _read(file: Path) -> Document:
    return try_document(file, Problems()) or Document(file.name)
