"""Files from the Hugging Face hub. A branch is followed, once a run.

The local copy serves only if the hub cannot be reached. If the hub answers with an error, the download has failed.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.side_files import CONFIG_FILE, UNREAD_FILES, ModelFolder, matches
from np_cli.errors import InputError, first_line

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

_SECONDS_WITH_COPY, _SECONDS_WITHOUT_COPY = 10, 20  # how long the hub has to say where a branch is


class UnreachableHubError(InputError):
    """The hub gave no answer, and there is no local copy of what is needed."""


@dataclass(frozen=True)
class HubReference:
    """A repository at a branch, tag or commit."""

    repository: str
    revision: str = "main"
    kind: str = "model"  # or "dataset"

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}"

    @property
    def cache_folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE).expanduser() / "--".join((f"{self.kind}s", *self.repository.split("/")))


Commits = Mapping[HubReference, str]

_commits: dict[HubReference, str] = {}  # as this run found them
_unreachable: dict[HubReference, BaseException] = {}


@dataclass(frozen=True)
class HubFolder(ModelFolder):
    """A snapshot in the hub's cache, which is filled as its files are asked for."""

    reference: HubReference
    names: frozenset[str]  # of the whole repository

    @property
    def commit(self) -> str:
        return self.path.name

    def names_in(self, subfolder: str = "") -> list[str]:
        return [name for name in self.names if name.rpartition("/")[0] == subfolder]

    def has(self, name: str) -> bool:
        return name in self.names

    def get(self, names: Iterable[str]) -> dict[str, Path]:
        files = super().get(names)
        if missing := [name for name, file in files.items() if not file.is_file()]:
            _download(self.reference, self.commit, missing)
        return files


def start_run() -> None:
    """The hub is asked again where each branch is."""
    _commits.clear()
    _unreachable.clear()


def local_copy_notes() -> list[str]:
    """A sentence for each branch that this run could not follow."""
    return [
        f"The hub could not be reached, so '{each.repository}' is the local copy, at commit {_commits[each][:7]}."
        for each in _unreachable
        if each in _commits
    ]


def open_repository(reference: HubReference, pinned: Commits) -> HubFolder:
    commit = pinned.get(reference) or resolve(reference)
    snapshot = reference.cache_folder / "snapshots" / commit
    if not (snapshot.is_dir() and (reference in _unreachable or _cached_listing(reference, commit))):
        try:
            _download(reference, commit, [CONFIG_FILE, "adapter_config.json", "tokenizer_config.json"])  # and lists it
        except UnreachableHubError as error:
            if not snapshot.is_dir():
                raise
            _unreachable[reference] = error
    present = {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()}
    listed = _cached_listing(reference, commit) or present  # a copy that another library made has no listing
    if reference in _unreachable:  # a copy without these is still the model
        listed = {name for name in listed if name in present or not matches(name, (*UNREAD_FILES, "*.py"))}
    if local_commit(reference) is None:
        remember(reference, commit)
    return HubFolder(snapshot, reference, frozenset(listed))


def resolve(reference: HubReference) -> str:
    """The commit that the hub names or, if it cannot be reached, that of the local copy."""
    from huggingface_hub import HfApi, constants, errors

    if _is_commit(reference.revision):
        if constants.HF_HUB_OFFLINE:
            _unreachable[reference] = errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set.")
        return reference.revision
    if reference not in _commits:
        local = local_commit(reference)
        seconds = _SECONDS_WITH_COPY if local else _SECONDS_WITHOUT_COPY
        try:
            with _explaining(reference):
                found = HfApi().repo_info(
                    reference.repository, revision=reference.revision, repo_type=reference.kind, timeout=seconds
                )
            _commits[reference] = str(found.sha)
        except UnreachableHubError as error:
            if local is None:
                raise
            _commits[reference], _unreachable[reference] = local, error.__cause__ or error
    return _commits[reference]


def remember(reference: HubReference, commit: str) -> None:
    """Makes a commit the local copy of its branch, for np and for transformers."""
    if _is_commit(reference.revision) or local_commit(reference) == commit:
        return
    path = reference.cache_folder / "refs" / reference.revision
    with suppress(OSError):  # the cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = reference.cache_folder / f".ref-{os.getpid()}"
        partial.write_text(commit)
        partial.replace(path)


def _is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def local_commit(reference: HubReference) -> str | None:
    with suppress(OSError, ValueError):
        commit = (reference.cache_folder / "refs" / reference.revision).read_text().strip()
        return commit if _is_commit(commit) else None
    return None


def _cached_listing(reference: HubReference, commit: str) -> set[str]:
    """The repository's file names, or none. Only they can tell a file that is absent from one never fetched."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(reference.repository, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return set()


def _download(reference: HubReference, commit: str, names: list[str]) -> None:
    from huggingface_hub import snapshot_download

    with _explaining(reference):
        if reference in _unreachable:
            raise ConnectionError(f"the local copy lacks {names[0]}, and: {first_line(_unreachable[reference])}")
        snapshot_download(reference.repository, revision=commit, allow_patterns=list(map(glob.escape, names)))


@contextmanager
def _explaining(reference: HubReference) -> Iterator[None]:
    from huggingface_hub import errors

    repository = reference.repository
    try:
        yield
    except errors.GatedRepoError as error:
        fix = "Accept its terms on the hub, then run `hf auth login`."
        raise InputError(f"The hub model '{repository}' is gated.", fix) from error
    except errors.RevisionNotFoundError as error:
        fix = "Give a branch, tag or commit of that repository, or leave `revision` out."
        raise InputError(f"The hub model '{repository}' has no revision '{reference.revision}'.", fix) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        fix = "Check the spelling. For a private model, run `hf auth login`."
        raise InputError(f"'{repository}' is neither a file or folder here nor a model on the hub.", fix) from error
    except Exception as error:  # its HTTP client's errors come through too
        problem = f"Cannot fetch '{repository}' from the hub: {first_line(error)}"
        if any(isinstance(each, errors.HfHubHTTPError) for each in (error, error.__cause__)):
            fix = "Try again later. To work from a copy that was downloaded earlier, set HF_HUB_OFFLINE=1."
            raise InputError(problem, fix) from error
        fix = "Check the name and the network, or download the model and give its folder."
        raise UnreachableHubError(problem, fix) from error
