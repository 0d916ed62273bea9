import pytest
import yaml

from np_cli.formats.schemes import Scheme
from np_cli.optimize.handlers.catalog import HANDLER_NAMES
from np_cli.workspace.experiment import load_experiment
from tests.experiments import RUN, edit, keys, make_experiment, np


def generate(folder, *flags):
    result = np(folder, "experiments", "detail", *flags)
    assert result.status == 0, result.err
    return (folder / "run.detail.yaml").read_text()


@pytest.mark.parametrize("scheme", Scheme)
def test_the_untouched_file_is_no_file_whatever_changes_afterwards(tmp_path, scheme):
    folder = make_experiment(tmp_path)
    generate(folder)
    edit(folder / "run.yaml", "W8-A8", scheme)
    edit(folder / "run.yaml", "[SNR, TOP1_ACCURACY]", "[MSE]")
    with_file = keys(folder)
    (folder / "run.detail.yaml").unlink()
    assert with_file == keys(folder)


def test_the_projects_device_takes_effect_until_the_file_names_one(tmp_path):
    folder = make_experiment(tmp_path)
    generate(folder)
    edit(folder.parent / "project.yaml", "cpu", "cuda:63")
    result = np(folder, "run")
    assert result.status == 2
    assert "project.yaml:5" in result.err
    assert "gpu_device: cpu" in result.err
    edit(folder / "run.detail.yaml", "gpu_device: default", "gpu_device: cpu")
    assert load_experiment(folder).device == "cpu"


def test_every_handler_has_a_line(tmp_path):
    listed = [line.split("- ")[1] for line in generate(make_experiment(tmp_path)).splitlines() if "- Pattern" in line]
    assert listed == list(HANDLER_NAMES)


def test_generating_again_keeps_every_line_and_adds_new_blocks(tmp_path):
    folder = make_experiment(tmp_path)
    path = folder / "run.detail.yaml"
    generate(folder)
    edit(path, "- PatternHandlerFuseQKV", "# - PatternHandlerFuseQKV  (broke once)")
    edit(path, "num_samples: -1", "num_samples: 8  # enough")
    mine = path.read_text()
    assert generate(folder) == mine
    edit(folder / "run.yaml", "profile:", "  - graph_optimize:\nprofile:")
    text = generate(folder)
    assert text.startswith(mine)
    assert "PatternHandlerFuseQKV" in yaml.safe_load(text)["detail"]["graph_optimize[1]"]["pattern_handlers"]
    assert "enough" not in generate(folder, "--force")


def test_generating_again_refreshes_what_default_means(tmp_path):
    folder = make_experiment(tmp_path)
    generate(folder)
    edit(folder / "run.detail.yaml", "(now CHANNEL)", "(now CHANNEL) try TENSOR (later)")
    edit(folder / "run.yaml", "W8-A8", "W4-A16")
    assert "(now GROUP) try TENSOR (later)" in generate(folder)


def test_the_block_of_a_removed_step_is_commented_out(tmp_path):
    folder = make_experiment(tmp_path, detail="detail:\n  graph_quantize[0]:\n    portable: true\n  batch_size: 2\n")
    (folder / "run.yaml").write_text(RUN.replace("  - graph_quantize:\n      scheme: W8-A8\n", ""))
    assert "  # graph_quantize[0]:\n  #   portable: true\n  batch_size: 2\n" in generate(folder)
    assert np(folder, "validate").status == 0


@pytest.mark.parametrize(
    ("text", "batch_size"),
    [
        ("# mine\n", 1),
        ("# mine\ndetail:", 1),
        ("# mine\ndetail: {}\n", 1),
        ("# mine\ndetail: {batch_size: 2}\n", 2),
        ("# mine\ndetail:\n  {batch_size: 2}\n", 2),
        ("# mine\n{detail: {batch_size: 2}}\n", 2),
        ("detail:\n    batch_size: 2  # mine\nversion: '1.0'\n", 2),
    ],
)
def test_a_file_written_by_hand_is_completed(tmp_path, text, batch_size):
    folder = make_experiment(tmp_path, detail=text)
    updated = generate(folder)
    assert "# mine" in updated
    assert "graph_quantize[0]" in yaml.safe_load(updated)["detail"]
    assert load_experiment(folder).recipe.batch_size == batch_size


@pytest.mark.parametrize("text", ["detail:\n\tbatch_size: 2\n", "batch_size: 2\n", "detail: [batch_size]\n"])
def test_a_file_that_cannot_be_completed_is_left_alone(tmp_path, text):
    folder = make_experiment(tmp_path, detail=text)
    assert np(folder, "experiments", "detail").status == 2
    assert (folder / "run.detail.yaml").read_text() == text


def test_the_automatic_block_comes_and_goes_with_greedy(tmp_path):
    folder = make_experiment(tmp_path)
    assert "automatic_mixed_precision" not in generate(folder)
    edit(folder / "run.yaml", "W8-A8", "W8-A8\n      automatic_mixed_precision: GREEDY")
    without_block = keys(folder)
    block = yaml.safe_load(generate(folder))["detail"]["graph_quantize[0]"]["automatic_mixed_precision"]
    assert (block["metric"], block["candidates"]) == ("snr", "default")
    assert keys(folder) == without_block
    edit(folder / "run.detail.yaml", "metric: snr", "metric: kld")
    edit(folder / "run.yaml", "GREEDY", "null")
    assert "#   metric: kld" in generate(folder)
    assert np(folder, "validate").status == 0
