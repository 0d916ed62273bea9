import json
import os
import time
from dataclasses import asdict

import pytest

from np_cli.errors import InputError
from np_cli.workspace import digests
from np_cli.workspace.store import Record, Store, link_artifacts
from tests.experiments import edit

RECORD = Record({"nodes": 3}, ["3 nodes"], ["careful"], 1.5, 1000, [])


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / ".np")
    with store.staging("key") as staged:
        (staged / "artifacts/model.onnx").write_bytes(b"weights")
        assert store.find("key") is None
        store.commit("key", staged, RECORD)
    return store


def test_an_entry_is_read_only_and_a_damaged_one_is_a_miss(store):
    model = store.artifacts("key") / "model.onnx"
    assert store.find("key") == RECORD
    assert model.stat().st_mode & 0o222 == 0
    model.chmod(0o644)
    model.write_bytes(b"wei")
    assert store.find("key") is None


def test_an_entry_of_a_newer_np_is_an_error(store):
    record = store.artifacts("key").with_name("record.json")
    record.chmod(0o644)
    edit(record, '"version": 1', '"version": 2')
    with pytest.raises(InputError, match="newer np"):
        store.find("key")


def test_links_replace_links_and_never_a_users_files(store, tmp_path):
    link_artifacts(tmp_path, {"01_old/artifacts": store.artifacts("key")})
    (tmp_path / "01_new/artifacts").mkdir(parents=True)
    (tmp_path / "01_new/artifacts/mine.txt").write_text("mine")
    [moved] = link_artifacts(tmp_path, {"01_new/artifacts": store.artifacts("key")})
    assert not (tmp_path / "01_old").exists()
    assert (moved / "mine.txt").read_text() == "mine"
    assert (tmp_path / "01_new/artifacts/model.onnx").read_bytes() == b"weights"


def test_a_file_is_hashed_once_until_it_is_edited_even_if_its_size_and_date_stay(tmp_path, monkeypatch):
    file, reads, real = tmp_path / "data", [], digests.file_digest
    monkeypatch.setattr(digests, "file_digest", lambda path: reads.append(path) or real(path))

    def digest():
        memory = digests.Digests(tmp_path)
        found = memory.of_files({"data": file})
        memory.save()
        return found

    file.write_text("one")
    time.sleep(0.1)
    first, stat = digest(), file.stat()
    assert (digest(), len(reads)) == (first, 1)
    file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digest() != first


def test_any_flipped_bit_of_a_record_is_noticed_or_harmless(store):
    path = store.entry("key") / "record.json"
    whole = path.read_bytes()
    path.chmod(0o644)
    for at in range(whole.index(b'"task"'), len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert store.find("key") in (None, RECORD)


def test_an_entry_with_no_hashes_counts_as_damaged(store):
    path = store.entry("key") / "record.json"
    path.chmod(0o644)
    path.write_text(json.dumps({"version": 1, "record": asdict(RECORD), "sizes": {"model.onnx": 7}}))
    assert store.find("key") is None


def test_a_large_entry_is_not_read_again(tmp_path, monkeypatch):
    store = Store(tmp_path)
    with store.staging("key") as staged:
        (staged / "artifacts/model.onnx").write_bytes(bytes(21_000_000))
        store.commit("key", staged, RECORD)
    monkeypatch.delattr(digests, "file_digest")
    assert Store(tmp_path).find("key") == RECORD


def test_what_a_task_saves_outlives_its_failure_and_not_its_success(tmp_path):
    store = Store(tmp_path)
    with pytest.raises(RuntimeError), store.staging("key"):
        (store.resume("key") / "block").write_text("70")
        raise RuntimeError
    with store.staging("key") as staged:
        assert (store.resume("key") / "block").read_text() == "70"
        store.commit("key", staged, RECORD)
    assert not store.resume("key").exists()
