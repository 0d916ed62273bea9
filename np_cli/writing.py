"""The one way in which np writes to the user's paths.

New files are made in a hidden folder beside their place, and then renamed into it. So a reader never finds half a file,
a failure leaves what was there, and nothing is written through a link into a file that has another name.
"""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from np_cli.errors import InputError

REPLACE_OR_RENAME = "Choose another name, or replace it with `--force`."


class Staging:
    """Write files under `new`, and then call `put_in_place`."""

    def __init__(self, folder: Path, hidden: Path) -> None:
        self._folder = folder
        self.new = hidden / "new"
        self._earlier = hidden / "earlier"
        self._moves: list[tuple[Path, Path]] = []

    def names(self) -> list[str]:
        return sorted(files_in(self.new))

    def clashes(self) -> list[str]:
        """The new files whose place holds something else."""
        return [name for name in self.names() if differs(self.new / name, self._folder / name)]

    def put_in_place(
        self,
        *,
        replace: Collection[str] = (),
        remove: Iterable[str] = (),
        last: str | None = None,
        fix: str = REPLACE_OR_RENAME,
    ) -> None:
        """Only the files named in `replace` may be replaced. `last` is the file that tells a reader all is there."""
        names = sorted(self.names(), key=lambda name: name == last)
        check_places(self._folder, names)
        if others := [name for name in self.clashes() if name not in replace]:
            raise clash_error(self._folder, others, fix)
        for name in (*reversed(names), *remove):
            old, new = self._folder / name, self.new / name
            if new.exists() and old.is_file() and not old.is_symlink():
                shutil.copymode(old, new)
            if os.path.lexists(old):
                self._move(old, self._earlier / name)
        for name in names:
            self._move(self.new / name, self._folder / name)

    def undo(self) -> None:
        for source, target in reversed(self._moves):
            if not os.path.lexists(source):  # else the move itself is what failed
                target.replace(source)

    def _move(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._moves.append((source, target))
        source.replace(target)


@contextmanager
def staging(folder: Path) -> Iterator[Staging]:
    """If the block fails, even after `put_in_place`, the folder is as it was."""
    check_folder(folder)
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    hidden = Path(mkdtemp(dir=folder, prefix=".np-"))
    staged = Staging(folder, hidden)
    try:
        staged.new.mkdir()
        yield staged
    except BaseException:
        staged.undo()  # if this fails too, the hidden folder stays, since it holds the earlier files
        shutil.rmtree(hidden)
        for each in new_folders:
            with suppress(OSError):
                each.rmdir()
        raise
    shutil.rmtree(hidden)


def write_whole(path: Path, text: str) -> None:
    """Rewrites a file of np's own, or one that the user asked np to edit. It keeps its mode, and a link to it."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        if path.is_file():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_texts(folder: Path, texts: dict[str, str], *, force: bool = False) -> None:
    """Writes all the files or none."""
    with staging(folder) as staged:
        for name, text in texts.items():
            (staged.new / name).write_text(text, encoding="utf-8")
        staged.put_in_place(replace=texts if force else ())


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def refuse_existing(path: Path, what: str, fix: str = REPLACE_OR_RENAME) -> None:
    if os.path.lexists(path):
        raise InputError(f"{what} exists already.", fix, min(os.path.relpath(path), str(path.absolute()), key=len))


def check_folder(folder: Path) -> None:
    existing = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError("np cannot write a folder here.", "Choose another place.", str(folder))


def check_places(folder: Path, names: Iterable[str]) -> None:
    """Refuses what `--force` does not allow either: replacing a folder, or following a link out of this one."""
    fix = "Move it away, or choose another place."
    for name in names:
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            raise InputError("A folder stands where np would write a file.", fix, str(path))
        for parent in (folder / each for each in Path(name).parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                raise InputError("A link or a file stands where np would write a folder.", fix, str(parent))


def differs(new: Path, old: Path) -> bool:
    """Whether putting `new` in the place of `old` would lose something."""
    return old.is_symlink() or (old.exists() and not filecmp.cmp(new, old, shallow=False))


def clash_error(folder: Path, names: Iterable[str], fix: str) -> InputError:
    return InputError(f"The folder holds other files of the same names: {', '.join(names)}.", fix, str(folder))
