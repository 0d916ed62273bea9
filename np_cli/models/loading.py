"""Loading anything through transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from np_cli.errors import InputError, first_line
from np_cli.models.source import TRUST_CODE

EXPORT_YOURSELF = "Export it to ONNX yourself, and give np the .onnx file."


@contextmanager
def loading(what: str, folder: Path) -> Iterator[None]:
    """Quietens transformers, and turns its many kinds of error into np's."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"Loading {what} would run code of its own.", TRUST_CODE, str(folder)) from error
        raise InputError(f"Cannot load {what}: {first_line(error)}", _fix(error), str(folder)) from error


def _fix(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install the package that it names."
    if "does not recognize this architecture" in str(error) or "module transformers has no attribute" in str(error):
        return f"Upgrade transformers, which does not know this architecture. Or: {EXPORT_YOURSELF}"
    if "Unrecognized configuration class" in str(error):  # the architecture has no head for this task
        return f"Remove `task`, so that np takes the class that saved the model. Or: {EXPORT_YOURSELF}"
    return f"Check that every file of the model is there and whole. If so: {EXPORT_YOURSELF}"
