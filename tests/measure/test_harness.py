import json
import random
from dataclasses import replace
from pathlib import Path

import datasets
import huggingface_hub
import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from np_cli.errors import InputError
from np_cli.measure.harness.files import LmTask, check_task, stock_file, task_files
from np_cli.measure.harness.questions import Questions
from np_cli.measure.language_evaluate import LanguagePair, evaluate_language
from np_cli.measure.loading import StoredModel
from np_cli.measure.metrics import Metric
from tests.tiny_language_models import save_tiny_model, tiny_text, tiny_tokenizer

SHARED = Path(__file__).parents[3] / "shared" / "data"
SPLITS = ("train", "validation", "test")
LINES = tiny_text(200).splitlines()


def arc_row(index):
    choices = {"text": random.Random(index).sample(["a", "b", "the model", "7 layers"], 3), "label": ["A", "B", "C"]}
    return {"question": LINES[index], "choices": choices, "answerKey": "ABC"[index % 3]}


ROWS = {
    "arc_easy": arc_row,
    "lambada_openai": lambda index: {"text": LINES[index]},
    "gsm8k": lambda index: {"question": LINES[index][:20], "answer": f"So.\n#### {index}"},
    "wikitext": lambda index: {"page": " ".join(LINES[index : 2 * index + 1])},  # longer than the model reads
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"), "qwen2", max_position_embeddings=256)
    return StoredModel(folder, batch_size=3).open()


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def write_rows(folder, name):
    for split, numbers in (("test", range(6)), ("train", range(6, 12))):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(ROWS[name](index)) + "\n" for index in numbers))
    return str(folder)


def task_file(folder, text):
    write_rows(folder, "lambada_openai")
    local = "dataset_path: json\ndataset_name: null\ndataset_kwargs: {data_files: {test: test.jsonl}}\n"
    (folder / "mine.yaml").write_text(f"include: lambada_openai\ntask: mine\n{local}{text}\n")
    return LmTask(str(folder / "mine.yaml"))


@pytest.mark.parametrize(
    ("name", "shots", "chat"),
    [("arc_easy", 1, False), ("lambada_openai", 0, False), ("wikitext", 0, False)]
    + [("gsm8k", 2, chat) for chat in (False, True)],
)
def test_prompts_answers_and_scores_are_those_of_lm_evals_own_model(tmp_path, monkeypatch, model, name, shots, chat):
    generates = name == "gsm8k"
    task = LmTask(name, write_rows(tmp_path, name), 5, shots, max_tokens=12 if generates else None)
    questions = Questions(replace(task, apply_chat_template=chat), model.tokenizer)
    marks = questions.answer_all(model)

    files = {split: str(tmp_path / f"{split}.jsonl") for split in ("test", "train")}
    settings = {"include": str(stock_file(name)), "dataset_path": "json", "dataset_name": None}
    settings |= {"validation_split": None, "dataset_kwargs": {"data_files": files}}
    (tmp_path / "oracle.yaml").write_text(json.dumps(settings))
    for function in ("add_env_info", "get_git_commit_hash"):  # they start other programs
        monkeypatch.setattr(f"lm_eval.evaluator.{function}", lambda *arguments: None)
    expected = lm_eval.simple_evaluate(
        HFLM(model.module, tokenizer=tiny_tokenizer()),
        tasks=[name],
        task_manager=TaskManager(include_path=tmp_path, include_defaults=False),
        num_fewshot=shots,
        limit=5,
        bootstrap_iters=0,
        gen_kwargs={"max_gen_toks": 12} if generates else None,
        apply_chat_template=chat,
    )
    totals = {key.removesuffix(",none"): value for key, value in expected["results"][name].items()}
    assert len(marks.totals) > 1
    assert marks.totals == pytest.approx({key: totals[key] for key in marks.totals}, rel=1e-4)
    logged = [
        each
        for sample in expected["samples"][name][:5]
        for each in zip(sample["arguments"], sample["resps"], strict=True)
    ]
    for request, (arguments, [response]) in zip(questions._tasks[0].instances, logged, strict=True):
        assert request.args[0] == arguments[0]
        assert request.resps == [response if generates else pytest.approx(response, rel=1e-4)]


def test_a_question_scores_the_same_in_any_subset(tmp_path, model):
    task = LmTask("lambada_openai", write_rows(tmp_path, "lambada_openai"), num_fewshot=2, metric="Perplexity")
    questions = Questions(task, model.tokenizer)
    whole = questions.scores(model).values
    assert len(set(whole)) == len(questions) == 6
    assert questions.scores(model, [4, 1]).values == pytest.approx((whole[4], whole[1]), rel=1e-5)
    assert not questions.higher_is_better


def test_a_spreadsheet_of_choices_scores_as_its_json_does(tmp_path, model):
    rows = [{"query": line, "choices": ["a", "the model", "7"], "gold": at % 3} for at, line in enumerate(LINES[:6])]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cells = (f"{row['query']};{row['choices']};{row['gold']}" for row in rows)
    (tmp_path / "b.csv").write_text("\r\n".join(["My questions", "Query;Choices;Gold", *cells]))
    tasks = (LmTask("arc_easy", str(tmp_path / name)) for name in ("a.jsonl", "b.csv"))
    first, second = (Questions(task, model.tokenizer).scores(model) for task in tasks)
    assert first == second
    assert 0 < first.value < 1


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gsm8k", '{"question": "a", "answer": "b"}\n{"question": "c"}', "test.jsonl:2: The question has no 'answer'"),
        ("gsm8k", '{"prompt": "a", "answer": "b"}', "'question' is undefined"),
        ("boolq", '{"passage": "a", "question": "b"}', "no column 'label'"),
        ("mmlu", '{"question": "a"}', "is a group"),
    ],
)
def test_questions_that_do_not_suit_the_task_are_refused(tmp_path, model, name, content, words):
    (tmp_path / "test.jsonl").write_text(content)
    with pytest.raises(InputError) as refusal:
        Questions(LmTask(name, str(tmp_path)), model.tokenizer)
    assert words in str(refusal.value)


def test_a_comparison_on_a_task_alone_still_finds_ruin(tmp_path):
    source, other = (
        StoredModel(save_tiny_model(tmp_path / str(seed), seed=seed, initializer_range=1.0)) for seed in (0, 1)
    )
    copy, task = replace(source, batch_size=2), task_file(tmp_path, "")
    pairs = [LanguagePair(source, target, (Metric.LM_EVAL,), (task,), None) for target in (copy, other)]
    sound, ruined = evaluate_language(pairs, {task: Questions(task, source.tokenizer())})
    assert sound.ruined == []
    assert "The model is ruined: its KLD is" in ruined.ruined[0]


def test_a_tags_tasks_are_pooled(monkeypatch, model):
    splits = {name: datasets.Dataset.from_list([arc_row(index) for index in range(4)]) for name in SPLITS}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, **unused: splits)
    pooled = Questions(LmTask("ai2_arc", limit=3), model.tokenizer).scores(model)
    assert pooled.values == 2 * Questions(LmTask("arc_easy", limit=3), model.tokenizer).scores(model).values


def test_a_task_files_data_is_found_beside_it_and_keyed(tmp_path, model):
    task = task_file(tmp_path, 'num_fewshot: "1"')
    assert [file.name for file in task_files(task).values()] == ["mine.yaml", "test.jsonl"]
    questions = Questions(task, model.tokenizer)
    assert (len(questions), questions.main) == (6, "acc")


@pytest.mark.parametrize(
    "text",
    [
        "doc_to_text: !function code.text",
        'doc_to_text: "{{ text.__class__.__name__ }}"',
        "metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]\nunsafe_code: true",
    ],
)
def test_a_task_file_runs_code_only_when_trusted(tmp_path, model, text):
    (tmp_path / "code.py").write_text("open(__file__ + '.ran', 'w').close()\ntext = lambda doc: doc['text']\n")
    task = task_file(tmp_path, text)
    with pytest.raises(InputError, match="--trust-code"):
        Questions(task, model.tokenizer)
    assert not (tmp_path / "code.py.ran").exists()
    assert len(Questions(task, model.tokenizer, trust_code=True).scores(model)) == 6
    assert (tmp_path / "code.py" in task_files(task).values()) == ("!function" in text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("metric_list: [{metric: acuracy}]", "download and run code"),
        ("doc_to_text: '{{sentence}}'", "lack a field that mine reads"),
        ("include: mine.yaml", "includes itself"),
        ("dataset_kwargs: {data_files: absent.jsonl}", "absent.jsonl does not exist"),
        ("task: [gsm8k, arc_easy]", "is a group"),
        ("a: b: c", "mine.yaml:6"),
        ("output_type: generate_until\ngeneration_kwargs: {do_sample: true, temperature: 1}", "decodes greedily"),
    ],
)
def test_a_bad_task_file_is_explained(tmp_path, model, text, words):
    with pytest.raises(InputError) as refusal:
        Questions(task_file(tmp_path, text), model.tokenizer).answer_all(model)
    assert words in str(refusal.value)


def test_a_data_set_that_cannot_be_fetched_points_to_local_files(model):
    with pytest.raises(InputError, match=r"(?s)gsm8k cannot be fetched from the hub.*`data`"):
        Questions(LmTask("gsm8k"), model.tokenizer)


def test_a_misspelt_task_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean `gsm8k`"):
        check_task(LmTask("gsm8"))


@pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data is absent")
@pytest.mark.parametrize(
    ("name", "data", "ending"),
    [
        ("gsm8k", "gsm8k/test.jsonl", "farmers' market?\nAnswer:"),
        ("lambada_openai", "lambada", "I don't care about"),
        ("arc_easy", "arc_easy", "most food webs?\nAnswer:"),
    ],
)
def test_stock_tasks_read_the_shared_copies(model, name, data, ending):
    questions = Questions(LmTask(name, str(SHARED / data), limit=2), model.tokenizer)
    assert questions._tasks[0].instances[0].args[0].endswith(ending)
    assert (next(questions.training_text(), "").count("####") == 1) == (name == "gsm8k")
