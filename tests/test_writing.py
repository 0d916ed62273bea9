from pathlib import Path

import pytest

from np_cli.errors import InputError
from np_cli.writing import staging, write_texts
from tests.processes import contents


def test_nothing_is_replaced_unasked(tmp_path):
    write_texts(tmp_path, {"same": "same", "other": "old"})
    with pytest.raises(InputError, match=r"same names: other\."):
        write_texts(tmp_path, {"same": "same", "other": "new", "added": "new"})
    assert contents(tmp_path) == {"same": b"same", "other": b"old"}


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_nothing_is_written_through_a_link(tmp_path, link):
    (tmp_path / "precious").write_text("mine")
    link(tmp_path / "model", tmp_path / "precious")
    write_texts(tmp_path, {"model": "new"}, force=True)
    assert contents(tmp_path) == {"precious": b"mine", "model": b"new"}


@pytest.mark.parametrize("name", ["folder", "link/file"])
def test_force_replaces_no_folder_and_follows_no_link(tmp_path, name):
    write_texts(tmp_path / "folder", {"file": "mine"})
    (tmp_path / "link").symlink_to("folder")
    with pytest.raises(InputError, match="stands where np would write"), staging(tmp_path) as staged:
        write_texts((staged.new / name).parent, {Path(name).name: "new"})
        staged.put_in_place(replace=[name])
    assert (tmp_path / "folder/file").read_text() == "mine"


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_at_any_move_leaves_what_was_there(tmp_path, monkeypatch, failing):
    write_texts(tmp_path, {"a": "old", "b": "old", "outdated": "old"})
    before, replace, calls = contents(tmp_path), Path.replace, []

    def interrupted(source, target):
        calls.append(source)
        if len(calls) == failing + 1:
            raise KeyboardInterrupt
        return replace(source, target)

    with pytest.raises(KeyboardInterrupt), staging(tmp_path) as staged:
        write_texts(staged.new, dict.fromkeys("abc", "new"))
        monkeypatch.setattr(Path, "replace", interrupted)
        staged.put_in_place(replace="ab", remove=["outdated"])
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 3


def test_a_failure_leaves_no_new_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), staging(tmp_path / "new/folder"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
