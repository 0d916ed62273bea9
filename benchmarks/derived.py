"""Data sets that are made from the public ones, for the tasks that those do not cover. Each is written once."""

import json
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from np_cli.data.card import read_card
from np_cli.data.texts import Encoder
from np_cli.models.onnx.session import OnnxSession

WHISPER = "openai/whisper-tiny"
VOICES = ("en-us", "en-gb+f3", "en-gb-scotland", "en-us+f2")
_WORDS = range(8, 26)

Sets = tuple[Path, Path]  # for calibration, and for evaluation


def arc_questions(data: Path) -> list[str]:
    questions = (" ".join(row["query"].split()[1:]) for row in _rows(data / "arc_easy" / "test.jsonl"))
    return [question for question in questions if len(question.split()) in _WORDS]


def speak(texts: Sequence[str], folder: Path) -> None:
    """A sound from espeak-ng for each text, with its transcript."""
    folder.mkdir()
    for index, text in enumerate(texts):
        command = ["espeak-ng", "-v", VOICES[index % len(VOICES)], "--stdin", "-w", folder / f"{index:02}.wav"]
        subprocess.run(command, input=text, text=True, check=True)
        (folder / f"{index:02}.txt").write_text(text)


def speech(data: Path, folder: Path) -> Sets:
    """ARC's questions, spoken."""
    questions = [question for question in arc_questions(data) if not re.search(r"\d", question)]
    for name, texts in (("seen", questions[:16]), ("unseen", questions[-48:])):
        if not (folder / name).exists():
            speak(texts, folder / name)
    return folder / "seen", folder / "unseen"


def whisper_encoder(data: Path, folder: Path) -> tuple[Path, Sets]:
    """The encoder as an ONNX file, and the spectrograms of 16 sounds for each set."""
    model, sets = folder / "encoder.onnx", (folder / "seen.npz", folder / "unseen.npz")
    if not model.exists():
        import soundfile
        import soxr
        import torch
        from transformers import WhisperFeatureExtractor, WhisperModel

        extractor = WhisperFeatureExtractor.from_pretrained(WHISPER)
        for spoken, path in zip(speech(data, folder), sets, strict=True):
            files = sorted(spoken.glob("*.wav"))[:16]
            sounds = [soxr.resample(*soundfile.read(file), extractor.sampling_rate) for file in files]
            spectra = extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"]
            np.savez(path, input_features=spectra)
        encoder, example = WhisperModel.from_pretrained(WHISPER).encoder.eval(), torch.from_numpy(spectra[:1])
        torch.onnx.export(encoder, (example,), model, optimize=False, external_data=False, verbose=False)
    return model, sets


def sentences(data: Path, folder: Path) -> Sets:
    """WikiText's sentences, which have capitals and names."""
    for part, count in (("calibration", 512), ("test", 300)):
        found = [sentence for text in _paragraphs(data, part) for sentence in text.split(" . ")[:2]]
        (folder / f"{part}.txt").write_text("".join(f"{sentence} .\n" for sentence in found[:count]))
    return folder / "calibration.txt", folder / "test.txt"


def retrieval(data: Path, folder: Path) -> Sets:
    """The first sentence of a WikiText paragraph is a query, and the next two are its document."""
    for part, queries in (("calibration", 170), ("test", 200)):
        split = [text.split(" . ") for text in _paragraphs(data, part)][: 2 * queries]
        (root := folder / part).joinpath("qrels").mkdir(parents=True, exist_ok=True)
        _write(
            root / "corpus.jsonl", ({"_id": f"d{at}", "text": " . ".join(each[1:3])} for at, each in enumerate(split))
        )
        _write(root / "queries.jsonl", ({"_id": f"q{at}", "text": split[at][0]} for at in range(queries)))
        relevant = "".join(f"q{at}\td{at}\t1\n" for at in range(queries))
        (root / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{relevant}")
    return folder / "calibration", folder / "test"


def pairs(data: Path, folder: Path) -> Sets:
    """GSM8K's questions, each with its own solution (class 1) or with that of the question before it (class 0)."""
    for part in ("train", "test"):
        rows = _rows(data / "gsm8k" / f"{part}.jsonl")[:512]
        paired = (
            {"query": row["question"], "passage": rows[at - at % 2]["answer"], "label": 1 - at % 2}
            for at, row in enumerate(rows)
        )
        _write(folder / f"{part}.jsonl", paired)
    return folder / "train.jsonl", folder / "test.jsonl"


def questions(data: Path, folder: Path) -> Sets:
    """A WikiText sentence that starts with a date becomes the question of when that happened."""
    dated = re.compile(r"(?:^| \. )(?:In|On) ([\w ]{0,14}\d{4}) , ([^.]{20,160}) \.")
    for part in ("calibration", "test"):
        asked = (
            {"question": f"When did this happen: {found[2]}?", "context": text, "answers": [found[1]]}
            for text in _paragraphs(data, part)
            if (found := dated.search(text))
        )
        _write(folder / f"{part}.jsonl", asked)
    return folder / "calibration.jsonl", folder / "test.jsonl"


def problems(data: Path, folder: Path) -> Path:
    """GSM8K's questions, as plain texts."""
    folder.mkdir(exist_ok=True)
    lines = (" ".join(row["question"].split()) for row in _rows(data / "gsm8k" / "test.jsonl")[:200])
    (folder / "problems.txt").write_text("\n".join(lines))
    return folder / "problems.txt"


def other_pairs(data: Path, folder: Path) -> Path:
    """The first sentence of a WikiText paragraph, with the next one or with another paragraph's."""
    folder.mkdir(exist_ok=True)
    split = [text.split(" . ") for text in _paragraphs(data, "test")][:200]
    _write(folder / "pairs.jsonl", ({"query": split[at][0], "passage": split[at - at % 2][1]} for at in range(200)))
    return folder / "pairs.jsonl"


def entities(texts: Path, model: Path, companions: Path) -> Path:
    """The texts' words, model-labelled by a tagger. `companions` is a folder with its card and its tokenizer."""
    if not (path := texts.with_suffix(".tagged.jsonl")).exists():
        card, session, rows = read_card(companions), OnnxSession(model), []
        encoder = Encoder(card.inputs, card.text, companions)
        for words in (re.findall(r"\w+|\S", line) for line in texts.read_text().splitlines()):
            encoding = encoder.encode(words)
            inputs = {name: array[None] for name, array in encoder.sample(encoding, "").inputs.items()}
            tags = session.run(inputs)["logits"][0].argmax(axis=1)
            rows.append(
                {"tokens": words, "tags": [card.labels[tags[encoding.word_ids.index(at)]] for at in range(len(words))]}
            )
        _write(path, rows)
    return path


def _paragraphs(data: Path, part: str) -> list[str]:
    lines = (data / "wikitext2" / f"{part}.txt").read_text().splitlines()
    return [re.sub(r" @(.)@ ", r"\1", line.strip()) for line in lines if len(line) < 1000 and line.count(" . ") > 3]


def _rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _write(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
