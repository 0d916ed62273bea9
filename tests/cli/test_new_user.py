"""First projects as people really bring them, set up by pasting what np prints."""

import textwrap

import numpy
import onnxruntime
import pytest
import torch
import transformers

from tests.experiments import edit, np
from tests.tiny_models import WORDS, write_bert, write_graph, write_image


def start(root, *flags):
    assert np(root, "projects", "create", "p", *flags).status == 0
    assert np(root, "experiments", "create", "int8", "--steps", "go,gq").status == 0
    return root / "projects/p/int8"


def block_to_paste(folder):
    """The indented lines that end the error of a run, moved to a mapping's depth in project.yaml."""
    result = np(folder, "run", "--format", "json")
    assert (result.status, result.out, list(folder.glob("0*"))) == (2, "", [])
    block = "\n".join(line for line in result.err.splitlines() if line.startswith("    "))
    return textwrap.indent(textwrap.dedent(block), "  ")


def test_an_onnx_file_with_a_flat_folder_of_unlabelled_jpegs(tmp_path):
    random = numpy.random.default_rng(0)
    weights = {"w": random.normal(size=(16, 3, 3, 3)), "v": random.normal(size=(8, 16, 1, 1))}
    text = "g (float[N,3,32,32] x) => (float[N,8,30,30] y) { a = Conv(x, w)  b = Relu(a)  y = Conv(b, v) }"
    model = write_graph(tmp_path / "net.onnx", text, **{name: each.astype("float32") for name, each in weights.items()})
    for index in range(12):
        write_image(tmp_path / f"photos/IMG_{index}.JPG", seed=index)
    folder = start(tmp_path, "--model", "net.onnx", "--calibration", "photos")
    edit(folder.parent / "project.yaml", " ../../net.onnx", f"\n  path: ../../net.onnx\n{block_to_paste(folder)}")

    result = np(folder, "run", "--format", "json")
    assert result.status == 0, result.err
    assert "split" in result.json["notes"][0]
    metrics = result.json["evaluate"][0]["metrics"]
    assert [metric["name"] for metric in metrics] == ["SNR", "WORST_CHANNEL_SNR"]
    assert all(metric["value"] > 25 and not metric["random_inputs"] for metric in metrics)

    assert np(folder, "export", "--output", tmp_path / "out").status == 0
    inputs = {"x": random.uniform(0.3, 0.7, (2, 3, 32, 32)).astype("float32")}
    before, after = (onnxruntime.InferenceSession(f).run(None, inputs)[0] for f in (model, tmp_path / "out/model.onnx"))
    assert 0 < numpy.linalg.norm(after - before) < 0.1 * numpy.linalg.norm(before)


def test_a_bert_folder_with_one_csv_whose_labels_are_words(tmp_path):
    model, random = write_bert(tmp_path / "bert"), numpy.random.default_rng(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")
    texts = [" ".join(random.choice(WORDS.split()[:16], random.integers(2, 9))) for _ in range(40)]
    with torch.no_grad():
        answers = [int(model(**tokenizer(text, return_tensors="pt")).logits.argmax()) for text in texts]
    rows = (f"{('Negative', 'Positive')[answer]},{text}\n" for answer, text in zip(answers, texts, strict=True))
    (tmp_path / "reviews.csv").write_text("verdict,review\n" + "".join(rows))
    folder = start(tmp_path, "--model", "bert", "--evaluation", "reviews.csv")
    edit(folder.parent / "project.yaml", " ../../reviews.csv", f"\n  path: ../../reviews.csv\n{block_to_paste(folder)}")
    edit(folder / "run.yaml", "# require:", "require:\n      ACCURACY: {max_drop: 0.25}\n    #")

    result = np(folder, "run", "--format", "json", "--set", "batch_size=4")
    assert result.status == 0, result.err
    [entry] = result.json["evaluate"]
    accuracy = next(metric for metric in entry["metrics"] if metric["name"] == "ACCURACY")
    assert (accuracy["source_value"], accuracy["samples"]) == (1, 30)  # the labels are PyTorch's own answers
    assert entry["requirements"][0]["met"]

    gated = np(folder, "run", "--set", "batch_size=4", "--set", "evaluate[0].require.SNR=150")
    assert (gated.status, "must be at least 150" in gated.err) == (3, True)

    assert "batch_size=4" in np(folder, "export", "--anyway", "--output", tmp_path / "out").err
    (tmp_path / "data.yaml").write_text("path: reviews.csv\ncolumns: {text: review, label: verdict}\n")
    [alone] = np(tmp_path, "evaluate", "out", "--data", "data.yaml", "--format", "json").json["metrics"]
    assert (alone["samples"], alone["value"]) == (40, pytest.approx(accuracy["value"], abs=0.25))
