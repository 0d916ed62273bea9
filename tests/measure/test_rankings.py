import json

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity

from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import DataSource, Task
from np_cli.data.formats import data_files
from np_cli.data.references import Document, Query
from np_cli.data.samples import Batch
from np_cli.errors import InputError
from np_cli.measure.evaluate import Meter
from np_cli.measure.metrics import Metric
from tests.experiments import np as np_command
from tests.tiny_models import VOCABULARY, prepared, write_graph, write_tokenizer


def measured(metrics, source, target, references=()):
    meter = Meter(metrics, ())
    for start in range(0, len(source), 7):
        rows = slice(start, start + 7)
        meter.update(
            {"e": source[rows]}, {"e": target[rows]}, Batch({}, len(source[rows]), references=references[rows])
        )
    return meter.results(len(source), 0)


@pytest.mark.parametrize("seed", range(3))
def test_retrieval_metrics_equal_scikit_learns(seed):
    generator = np.random.default_rng(seed)
    source = generator.normal(size=(70, 8))
    target = source + 0.3 * generator.normal(size=source.shape)
    gains = generator.choice([0, 1, 2], (10, 60), p=[0.9, 0.05, 0.05])
    gains[:, 0] = 1
    references = [Query(f"q{q}", {f"d{d}": int(row[d]) for d in np.flatnonzero(row)}) for q, row in enumerate(gains)]
    references += [Document(f"d{d}") for d in range(60)]
    metrics = (Metric.NDCG_10, Metric.RECALL_5, Metric.MRR, Metric.RANK_CORRELATION, Metric.OVERLAP_10)
    ndcg, recall, mrr, correlation, overlap = measured(metrics, source, target, references)

    before, after = (cosine_similarity(each[:10], each[10:]) for each in (source, target))
    assert (ndcg.source_value, ndcg.value) == pytest.approx([ndcg_score(gains, each, k=10) for each in (before, after)])
    assert ndcg.difference_interval[0] < ndcg.value - ndcg.source_value < ndcg.difference_interval[1]
    old, ranks = ((-each).argsort().argsort() for each in (before, after))
    assert recall.value == pytest.approx((((ranks < 5) & (gains > 0)).sum(1) / (gains > 0).sum(1)).mean())
    assert mrr.value == pytest.approx((1 / (1 + np.where(gains > 0, ranks, 99).min(1))).mean())
    assert correlation.value == pytest.approx(np.mean([spearmanr(a, b)[0] for a, b in zip(before, after, strict=True)]))
    assert overlap.value == pytest.approx(((old < 10) & (ranks < 10)).sum() / 100) and overlap.source_value is None


def test_plain_texts_query_each_other_and_never_find_themselves():
    source, target = np.random.default_rng(0).normal(size=(2, 200, 8))
    [unrelated], [same] = (measured([Metric.OVERLAP_1], source, each) for each in (target, source))
    assert unrelated.value < 0.05 and same.value == 1


def test_too_few_documents_give_no_value_that_could_meet_a_requirement():
    source, target = np.random.default_rng(0).normal(size=(2, 11, 8))
    [result] = measured([Metric.OVERLAP_10], source, target)
    assert result.value is None and "more than 10 documents" in result.note


@pytest.fixture
def encoder(tmp_path):
    """In Optimum's layout."""
    text = """g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 32] last_hidden_state) {
        e = Gather(table, input_ids)  last_hidden_state = MatMul(e, w) }"""
    generator, folder = np.random.default_rng(0), tmp_path / "encoder"
    table, w = (generator.normal(size=(rows, 32)).astype(np.float32) for rows in (len(VOCABULARY), 32))
    write_graph(folder / "onnx" / "model.onnx", text, table=table, w=w)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", "architectures": ["BertModel"]}))
    return folder


@pytest.fixture
def beir(tmp_path):
    generator, folder = np.random.default_rng(0), tmp_path / "beir"
    (folder / "qrels").mkdir(parents=True)
    words = [generator.choice(VOCABULARY[5:22], 6).tolist() for _ in range(60)]
    corpus = [{"_id": f"d{n}", "title": each[0], "text": " ".join(each[1:])} for n, each in enumerate(words)]
    queries = [{"_id": n, "text": " ".join(words[3 * n][:5])} for n in range(15)]
    for name, rows in (("corpus", corpus), ("queries", queries)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    judged = "".join(f"{n}\td{3 * n}\t1\n{n}\td1\t0\n" for n in range(12))
    (folder / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    (folder / "qrels" / "train.tsv").write_text("query-id\tcorpus-id\tscore\n14\td0\t1\n")
    return folder


def test_a_share_of_a_retrieval_set_keeps_each_query_with_its_documents(encoder, beir):
    samples = open_samples(DataSource(beir), prepared(encoder / "onnx" / "model.onnx"), labelled=True)
    assert samples.card.task is Task.EMBEDDINGS and len(samples) == 12 + 60
    assert set(data_files(DataSource(beir))) == {"corpus.jsonl", "queries.jsonl", "qrels/test.tsv"}
    for part in (samples.take(20), *samples.deal(3)):
        references = [each for batch in part.batches() for each in batch.references]
        wanted = {id for each in references if isinstance(each, Query) for id in each.relevance}
        assert wanted and wanted < {each.id for each in references if isinstance(each, Document)}


def test_a_relevance_file_with_no_header_is_an_error_whose_fix_works(encoder, beir):
    folder, file = prepared(encoder / "onnx" / "model.onnx"), beir / "qrels" / "test.tsv"
    file.write_text("0\td0\t1\n1\td3\t1\n")
    with pytest.raises(InputError, match="query-id, corpus-id, score"):
        open_samples(DataSource(beir), folder)
    file.write_text("query-id\tcorpus-id\tscore\n0\td0\tNaN\n")
    with pytest.raises(InputError, match="each score as a number"):
        open_samples(DataSource(beir), folder)
    file.write_text("0\td0\t1\n1\td3\t1\n")
    file.write_text("Query-ID\tcorpus-id\tscore\n" + file.read_text())
    assert len(open_samples(DataSource(beir), folder)) == 62


def test_an_experiment_requires_retrieval_quality_of_a_folder_in_optimums_layout(tmp_path, encoder, beir):
    create = ("projects", "create", "p", "--model", encoder, "--evaluation", beir, "--calibration", beir)
    assert np_command(tmp_path, *create).status == 0
    assert np_command(tmp_path, "experiments", "create", "e", "--project", "p", "--steps", "gq").status == 0
    folder = tmp_path / "projects" / "p" / "e"
    scaffold = (folder / "run.yaml").read_text()
    assert "[SNR, COSINE, NDCG@10, RECALL@10]" in scaffold and "ACCURACY" not in scaffold
    (folder / "run.yaml").write_text(
        scaffold.replace("RECALL@10]", "RANK_CORRELATION]")
        + "    require: {nDCG@10: {max_drop: 0.05}, RANK_CORRELATION: 1}\n"
    )
    result = np_command(folder, "run", "--set", "profile=[]", "--format", "json")
    assert result.status == 3, result.err
    [entry] = result.json["evaluate"]
    assert [each["met"] for each in entry["requirements"]] == [True, False]
    assert next(each for each in entry["metrics"] if each["name"] == "NDCG@10")["source_value"] > 0.8


def test_a_budget_on_the_overlap_keeps_in_float_what_four_bits_would_reorder(tmp_path, encoder):
    texts = np.random.default_rng(0).choice(VOCABULARY[5:22], (512, 6))
    (tmp_path / "texts.txt").write_text("\n".join(map(" ".join, texts)))
    np_command(tmp_path, "projects", "create", "p", "--model", encoder, "--calibration", "texts.txt")
    (folder := tmp_path / "projects" / "p" / "e").mkdir()
    (folder / "run.yaml").write_text("steps: [graph_quantize: {automatic_mixed_precision: GREEDY}]")
    search = "graph_quantize[0].automatic_mixed_precision"
    settings = f"{search}.budget={{OVERLAP@10: 0.99}}", f"{search}.candidates=[{{scheme: W4-A16}}]"
    result = np_command(folder, "run", "--format", "json", *(word for each in settings for word in ("--set", each)))
    assert result.status == 0, result.err
    automatic = result.json["steps"][0]["summary"]["automatic"]
    assert automatic["budget"]["met"] and automatic["shares"] == {"float": 2}
