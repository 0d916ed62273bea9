"""Loading anything through transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from np_cli.errors import InputError, first_line
from np_cli.models.source import TRUST_CODE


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
        fix = "Check that the model's files are all there and whole, and its `task`."
        raise InputError(f"Cannot load {what}: {first_line(error)}", fix, str(folder)) from error
