"""The target through np's commands."""

import re
import shutil

import pytest

from np_cli.targets import target
from tests.experiments import edit, np
from tests.targets.llamacpp.harness import convert, needs_llama_cpp, types_in
from tests.tiny_language_models import save_tiny_model, tiny_text

SHORT = ("--set", "advanced_quantize[0].parameters.calibration.sequence_length=64")


def scaffold(root):
    save_tiny_model(root / "llama", num_hidden_layers=1)
    (root / "seen.txt").write_text(tiny_text(1000))
    created = np(
        root, "projects", "create", "chat", "--model", "llama", "--target", "llamacpp", "--calibration", "seen.txt"
    )
    assert created.status == 0, created.err
    assert np(root, "experiments", "create", "q4", "--project", "chat", "--steps", "aq").status == 0
    return root / "projects" / "chat" / "q4"


@needs_llama_cpp
def test_a_new_project_runs_exports_and_measures_its_file(tmp_path):
    folder = scaffold(tmp_path)
    assert np(folder, "experiments", "detail").status == 0
    run = np(folder, "run", "--format", "json", *SHORT)
    assert run.status == 0, run.err
    assert [entry["runtime"] for entry in run.json["profile"]] == ["transformers", "llamacpp"]
    assert run.json["steps"][0]["summary"]["proof"]["kind"] == "run"
    assert np(folder, "export", "--output", tmp_path / "out").status == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["Modelfile", "manifest.json", "model.gguf"]
    assert run.json["checkpoints"]["OUTPUT_MODEL"]["size_bytes"] == (tmp_path / "out" / "model.gguf").stat().st_size
    assert set(types_in(tmp_path / "out" / "model.gguf").values()) == {"F32", "IQ4_NL", "Q8_0"}


@needs_llama_cpp
def test_anyones_file_is_measured_by_itself_and_beside_another(tmp_path):
    source = save_tiny_model(tmp_path / "llama", num_hidden_layers=1)
    (tmp_path / "text.txt").write_text(tiny_text(300))
    for name, scheme in (("Theirs.Q4_0.GGUF", "Q4_0"), ("float.gguf", None)):
        shutil.move(convert(source, scheme)[0], tmp_path / name)

    def measured(*arguments):
        done = np(tmp_path, "evaluate", *arguments, "--data", "text.txt", "--format", "json")
        assert done.status == 0, done.err
        return {each["name"]: each for each in done.json["metrics"]}

    against_folder, against_file = (measured("Theirs.Q4_0.GGUF", "--source", each) for each in ("llama", "float.gguf"))
    assert against_file["KLD"]["value"] == pytest.approx(against_folder["KLD"]["value"], rel=0.05)
    assert against_file["PERPLEXITY"]["source_value"] == pytest.approx(
        against_folder["PERPLEXITY"]["source_value"], rel=0.01
    )
    timed = np(tmp_path, "profile", "float.gguf", "--new-tokens", "4", "--format", "json")
    assert timed.json["size_bytes"] == (tmp_path / "float.gguf").stat().st_size and not timed.json["emulated"]
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "float.gguf").read_bytes()[:20000])
    refused = np(tmp_path, "evaluate", "cut.gguf", "--data", "text.txt")
    assert refused.status == 2 and "cut.gguf" in refused.err and "llama.cpp cannot load" in refused.err


def test_without_llama_cpp_the_scaffold_only_writes_and_measuring_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "find_spec", lambda name: None)
    folder = scaffold(tmp_path)
    assert np(folder, "run", "--dry-run", "--format", "json").json["estimates"]["advanced_quantize[0]"]["seconds"] > 0
    edit(folder / "run.yaml", "# evaluate:", "evaluate:")
    assert "pip install 'np-cli[llamacpp]'" in " ".join(np(folder, "run").err.split())


def test_a_size_that_nothing_reaches_names_one_that_works(tmp_path):
    folder = scaffold(tmp_path)
    (folder / "run.yaml").write_text("steps: [advanced_quantize: {algorithm: RTN, max_size: 1 kB}]")
    edit(folder / "run.yaml", "1 kB", re.search(r"`max_size:\s+(.*?)`", np(folder, "run", *SHORT).err)[1])
    assert np(folder, "run", *SHORT).status == 0


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("advanced_quantize: {max_size: 90 MB, scheme: Q4_0}", "Remove `scheme`"),
        ("advanced_quantize: {max_size: ninety}", "such as `90 MB`"),
        ("advanced_quantize: {budget: {SNR: 20}}", "budget is a KLD"),
        ("advanced_quantize: {scheme: W4-A16}", "Choose one of IQ4_NL"),
        ("advanced_quantize, graph_quantize", "makes a graph"),
        *((f"advanced_quantize: {{max_size: {size}}}", None) for size in ("90MB", "4.5 gb", "8 GiB", "4G")),
        ("advanced_quantize: {scheme: q4_k_m}", None),
    ],
)
def test_settings(tmp_path, steps, said):
    folder = scaffold(tmp_path)
    (folder / "run.yaml").write_text(f"steps: [{steps}]")
    checked = np(folder, "validate")
    assert said in " ".join(checked.err.split()) if said else checked.status == 0
