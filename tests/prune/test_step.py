"""graph_prune through the command line."""

import numpy as np
import pytest

from tests.experiments import np as np_command
from tests.prune.graphs import WIDTH, encoder, multiply_adds
from tests.quantize.graph.harness import normal, run


def experiment(root, steps, samples=48, detail=None):
    def weaken(weights):  # so that the first FFN does nearly nothing, and half of the second
        weights["w20"] *= 1e-3
        weights["w21"][::2] *= 1e-2

    encoder(root, edit=weaken)
    np.savez(root / "seen.npz", x0=normal(samples, 6, WIDTH))
    (folder := root / "projects" / "p" / "e").mkdir(parents=True)
    (folder.parent / "project.yaml").write_text("model: ../../float.onnx\ncalibration: ../../seen.npz\ngpu_device: cpu")
    (folder / "run.yaml").write_text(f"steps: [{steps}]")
    if detail:
        (folder / "run.detail.yaml").write_text(f"detail: {detail}")
    return folder


def test_keep_is_met_rules_still_name_a_removed_layer_and_the_page_draws_the_result(tmp_path):
    rules = "{by_name: {down0: {weight: {dtype: INT4}}, out1: null}}"
    detail = (
        f'{{"graph_prune[0]": {{methods: {{low_rank: false}}}}, "graph_quantize[0]": {{mixed_precision: {rules}}}}}'
    )
    folder = experiment(tmp_path, "graph_prune: {keep: 0.66}, graph_quantize", detail=detail)
    result = np_command(folder, "run", "--format", "json")
    assert result.status == 0, result.err
    pruned, quantized = (step["summary"] for step in result.json["steps"])
    assert {layer["name"]: layer["after"] for layer in pruned["layers"]}["down0"] == 0
    assert {layer["method"] for layer in pruned["layers"]} == {"heads", "neurons"}
    assert list(quantized["rules"].values()) == [["down0"], ["out1"]]
    assert np_command(folder, "export", "--checkpoint", "GRAPH_PRUNE", "--output", tmp_path / "out").status == 0
    after, before = (
        multiply_adds(tmp_path / each, {"x0": normal(1, 6, WIDTH)}) for each in ("out/model.onnx", "float.onnx")
    )
    assert 0.58 < after / before <= 0.66 and pruned["kept"] == pytest.approx(after / before)
    assert [point["chosen"] for point in pruned["curve"]].count(True) == 1 and pruned["fitted_samples"] == 42
    page = (folder / "report.html").read_text()
    assert "What each layer kept" in page and "Speed over the unpruned model" in page


def test_a_budget_holds_on_new_samples_after_quantizing(tmp_path):
    folder = experiment(tmp_path, "graph_prune: {budget: {SNR: 20}}, graph_quantize", samples=96)
    result = np_command(folder, "run", "--format", "json")
    summary = result.json["steps"][0]["summary"]
    assert result.status == 0 and summary["budget"]["met"] and summary["scheme"] == "W8-A8" and summary["kept"] < 0.8
    assert np_command(folder, "export", "--output", tmp_path / "out").status == 0
    [expected], [found] = (
        run(tmp_path / each, {"x0": normal(200, 6, WIDTH, seed=1)}) for each in ("float.onnx", "out/model.onnx")
    )
    assert 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum()) > 19.5


def test_a_budget_that_quantizing_alone_breaks_is_not_met(tmp_path):
    result = np_command(experiment(tmp_path, "graph_prune: {budget: {SNR: 70}}, graph_quantize"), "run")
    assert result.status == 3 and "must be at least 70" in " ".join(result.err.split())


def test_too_few_samples_or_too_small_a_share_name_what_would_do(tmp_path):
    folder = experiment(tmp_path, "graph_prune: {budget: {AGREEMENT: 0.98}}")
    result = np_command(folder, "run")
    assert result.status == 2 and "needs at least 200 calibration samples, and has 48" in " ".join(result.err.split())
    (folder / "run.yaml").write_text("steps: [graph_prune: {keep: 0.0001}]")
    assert "Write `keep: 0.01` or more" in " ".join(np_command(folder, "run").err.split())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("graph_prune", "does not say how much"),
        ("graph_prune: {keep: 60}", "equal to 1"),
        ("graph_prune: {keep: 0.5, budget: {SNR: 20}}", "Remove one"),
        ("graph_prune: {budget: {AGREEMENT: 98}}", "between 0 and 1"),
        ("graph_quantize, graph_prune: {keep: 0.5}", "Move it before `graph_quantize`"),
        ("graph_prune: {budget: {SNR: 20}}, ffn_quantize", "A budget covers what follows it only if"),
        (
            "graph_prune: {budget: {SNR: 20}}, graph_quantize: {automatic_mixed_precision: GREEDY}",
            "no search of its own",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_work(tmp_path, steps, message):
    result = np_command(experiment(tmp_path, steps), "validate")
    assert result.status == 2 and message in " ".join(result.err.split()) and "run.yaml:1" in result.err


def test_the_scaffold_and_its_detail_file_are_valid(tmp_path):
    experiment(tmp_path, "graph_optimize")
    assert np_command(tmp_path, "experiments", "create", "new", "--steps", "go,gp,gq").status == 0
    folder = tmp_path / "projects" / "p" / "new"
    assert np_command(folder, "experiments", "detail").status == np_command(folder, "validate").status == 0
    assert (
        "keep: 0.7" in (folder / "run.yaml").read_text() and "tokens: true" in (folder / "run.detail.yaml").read_text()
    )
