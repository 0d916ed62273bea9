"""Models, data sets and settings that are given on the command line, checked as a file's would be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from np_cli.config.document import Document, Place, Value, load_document
from np_cli.config.parsing import S, parse
from np_cli.config.problems import Problems
from np_cli.config.project import ProjectOptions
from np_cli.config.values import split_shape
from np_cli.data.descriptions import DataSource
from np_cli.errors import InputError, SettingError
from np_cli.machine.devices import resolve_device
from np_cli.models.source import ModelSource
from np_cli.workspace.layout import find_workspace
from np_cli.workspace.sources import Named, pointing_at, resolve_dataset, resolve_model


def model_argument(text: str, task: str | None = None, shapes: Sequence[str] | None = None) -> Named[ModelSource]:
    problems = Problems()
    document, base = described_by(text, problems)
    drop_registration_keys(document)
    if task:
        set_in_entry(document.at(), ("task",), task, "--task")
    set_shapes(document.at(), shapes or ())
    return problems.checked(resolve_model(document.at(), base, find_workspace(), problems))


def dataset_argument(text: str) -> Named[DataSource]:
    problems = Problems()
    document, base = described_by(text, problems)
    drop_registration_keys(document)
    return problems.checked(resolve_dataset(document.at(), base, find_workspace(), problems))


def asked_device(text: str | None) -> str:
    """`--gpu-device`, checked but not resolved, so it may be `auto`."""
    return flag_values(ProjectOptions, gpu_device=text).gpu_device


def device_argument(text: str | None) -> str:
    asked = asked_device(text)
    with pointing_at("--gpu-device"):
        return resolve_device(asked)


def flag_values(section: type[S], **flags: object) -> S:
    """Checks flags against the declaration whose keys they are named after. An error names the flag."""
    values: dict[str, Value] = {
        key: value if value is None or isinstance(value, list) else str(value) for key, value in flags.items()
    }
    document, problems = Document("", values, {(key,): flag_name(key) for key in flags}), Problems()
    return problems.checked(parse(section, document.at(), problems))


def flag_name(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def at_its_flag(error: SettingError) -> InputError:
    return InputError(error.problem, error.fix, flag_name(error.key[0]) if error.key else error.where)


@contextmanager
def naming_flags() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise at_its_flag(error) from error


def drop_registration_keys(document: Document) -> dict[str, Value]:
    """Leaves a registration file as the mapping that project.yaml would hold."""
    entries = document.root if isinstance(document.root, dict) else {"path": document.root}
    document.root = {key: value for key, value in entries.items() if key not in ("name", "version")}
    return document.root


def described_by(argument: str, problems: Problems) -> tuple[Document, Path]:
    """The mapping in a YAML file, or else the argument as a `path`; and the folder that its paths start from."""
    if argument.lower().endswith((".yaml", ".yml")):
        return load_document(Path(argument), problems), Path(argument).absolute().parent
    return Document(argument, {"path": argument}), Path.cwd()


def set_shapes(model: Place, shapes: Sequence[str]) -> None:
    for shape in shapes:
        name, equals, sizes = shape.rpartition("=")
        if not name or not equals:
            raise InputError("This is not INPUT=SHAPE.", "Write it like `images=1x3x224x224`.", f"--shape {shape}")
        set_in_entry(model, ("shapes", name), split_shape(sizes), f"--shape {shape}")


def set_in_entry(entry: Place, key: Sequence[str], value: Value, where: str) -> None:
    """Sets a key of a model or a data set, which may have been written as its path alone."""
    if isinstance(entry.value, str):
        entry.replace({"path": entry.value})
    entry.at(*key).override(value, where)
