"""Files from the Hugging Face hub. What is already cached is used without the network."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from np_cli.errors import InputError, first_line

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def fetch(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The snapshot folder, named after its commit, with all the repository's files that match."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    try:
        # Only with the repository's listing can the cache tell a file that is absent from one never fetched.
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            get_cached_repo_tree(repository, revision=revision)
            return Path(
                snapshot_download(repository, revision=revision, allow_patterns=list(patterns), local_files_only=True)
            )
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except errors.GatedRepoError as error:
        fix = "Accept its terms on the hub, then run `hf auth login`."
        raise InputError(f"The hub model '{repository}' is gated.", fix) from error
    except errors.RevisionNotFoundError as error:
        fix = "Give a branch, tag or commit of that repository, or leave `revision` out."
        raise InputError(f"The hub model '{repository}' has no revision '{revision}'.", fix) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        fix = "Check the spelling. For a private model, run `hf auth login`."
        raise InputError(f"'{repository}' is neither a file or folder here nor a model on the hub.", fix) from error
    except Exception as error:  # its HTTP client's errors come through too
        fix = "Check the name and the network, or download the model and give its folder."
        raise InputError(f"Cannot fetch '{repository}' from the hub: {first_line(error)}", fix) from error
