"""advanced_quantize's algorithms against their namesakes in llm-compressor and auto-round.

Every checkpoint, cost and score is kept in the work folder, so a second run does only what is missing.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks import harness
from benchmarks.llm_quantize_scores import WINDOW_TOKENS, Scores, lambada, score, wikitext

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
SAMPLES, SAMPLE_TOKENS = 32, 256
FLOAT = "float"
EVERYWHERE = [FLOAT, "np-RTN", "peer-GPTQ", "np-GPTQ"]
NAMESAKES = ["peer-RTN", "peer-AWQ", "np-AWQ", "peer-AUTOROUND", "np-AUTOROUND", "peer-SMOOTHQUANT", "np-SMOOTHQUANT"]


@dataclass(frozen=True)
class Entry:
    """One tool's algorithm on one model."""

    arguments: argparse.Namespace
    subject: str
    name: str

    @property
    def algorithm(self) -> str:
        return self.name.partition("-")[2]

    @property
    def folder(self) -> Path:
        iterations = f"-{self.arguments.iterations}" if self.algorithm == "AUTOROUND" else ""
        return self.arguments.work.resolve() / self.subject / f"{self.name}{iterations}"

    def file(self, suffix: str) -> Path:
        return self.folder.with_name(f"{self.folder.name}.{suffix}")

    def cost(self) -> dict[str, float]:
        """Of the whole command, from starting Python to the saved files."""
        if not (file := self.file("cost.json")).exists():
            file.write_text(json.dumps(self._by_np() if self.name.startswith("np") else self._by_peer()))
        return json.loads(file.read_text())

    def scores(self, questions: int | None = None) -> Scores:
        """On WikiText, or on some questions of LAMBADA."""
        task, model, data = (
            f"lambada-{questions}" if questions else "wikitext",
            MODELS[self.subject],
            self.arguments.data,
        )
        if not (file := self.file(f"{task}.npz")).exists():
            items = lambada(model, data, questions) if questions else wikitext(model, data)
            checkpoint = model if self.name == FLOAT else self.folder
            np.savez(file, **score(checkpoint, model, items, self.folder.with_name(f"{task}.pt")))
        return dict(np.load(file))

    def perplexity(self) -> float:
        return float(np.exp(self.scores()["loss"].mean() / (WINDOW_TOKENS - 1)))

    def _by_np(self) -> dict[str, float]:
        scheme = "W8-A8_dynamic" if self.algorithm == "SMOOTHQUANT" else "W4-A16"
        run_yaml = f"steps: [advanced_quantize: {{algorithm: {self.algorithm}, scheme: {scheme}}}]"
        name = f"{self.subject}-{self.folder.name}"
        text = first_windows(MODELS[self.subject], self._text(), self.arguments.work)
        experiment = harness.create_experiment(self.arguments.work, name, MODELS[self.subject], text, run_yaml)
        parameters: dict[str, object] = {"calibration": {"num_samples": SAMPLES, "sequence_length": SAMPLE_TOKENS}}
        if self.algorithm == "AUTOROUND":
            parameters["iterations"] = self.arguments.iterations
        if self.algorithm == "GPTQ":  # llm_schemes.py measures the default, with them
            parameters["gradients"] = False
        detail = {"detail": {"advanced_quantize[0]": {"parameters": parameters}}}
        (experiment / "run.detail.yaml").write_text(json.dumps(detail))
        cost = timed(lambda: harness.run_experiment(experiment, force=True))
        harness.np_command("export", "--output", self.folder, "--force", cwd=experiment)
        return cost

    def _by_peer(self) -> dict[str, float]:
        script = Path(__file__).with_name("llm_quantize_peers.py")
        command = [self.arguments.peers, "-P", script, MODELS[self.subject], self.algorithm, self._text(), self.folder]
        command += ["--samples", SAMPLES, "--length", SAMPLE_TOKENS, "--iterations", self.arguments.iterations]
        with self.file("log").open("w") as log:
            return timed(lambda: subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True))

    def _text(self) -> Path:
        return self.arguments.data / "wikitext2" / "calibration.txt"


def first_windows(model: str, text: Path, work: Path) -> Path:
    """The start of the text, which is all that the peers read. np would spread its windows over the whole."""
    whole, start = text.read_text(encoding="utf-8"), work / f"first-windows-{os.getpid()}.txt"
    spans = AutoTokenizer.from_pretrained(model)(whole, return_offsets_mapping=True, verbose=False).offset_mapping
    work.mkdir(parents=True, exist_ok=True)
    start.write_text(whole[: spans[SAMPLES * SAMPLE_TOKENS + SAMPLE_TOKENS // 2][0]], encoding="utf-8")
    return start


def timed(work: Callable[[], object]) -> dict[str, float]:
    def clocks() -> np.ndarray:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), children.ru_utime + children.ru_stime])

    start = clocks()
    work()
    return dict(zip(("seconds", "cpu_seconds"), clocks() - start, strict=True))


def difference(values: np.ndarray, baseline: np.ndarray, digits: int = 3) -> str:
    """The mean difference, with a 95% interval from a bootstrap over the pairs."""
    if not (gaps := values - baseline).any():
        return ""
    low, high = np.quantile(np.random.default_rng(0).choice(gaps, (4000, len(gaps))).mean(axis=1), [0.025, 0.975])
    return f"{gaps.mean():+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"


def wikitext_rows(entries: dict[str, Entry]) -> Iterator[list[str]]:
    for name, entry in entries.items():
        scores, ours = entry.scores(), entries.get(f"np-{entry.algorithm}", entry).scores()
        costs = ["", ""] if name == FLOAT else [f"{seconds:.0f}" for seconds in entry.cost().values()]
        gap = difference(scores["kl"], ours["kl"], 4)
        yield [name, f"{entry.perplexity():.2f}", f"{scores['kl'].mean():.4f}", gap, *costs]


def lambada_rows(entries: dict[str, Entry], questions: int) -> Iterator[list[str]]:
    for name in (name for name in entries if name in EVERYWHERE):
        scores, ours = entries[name].scores(questions), entries.get("np-GPTQ", entries[name]).scores(questions)
        cells = ((f"{scores[key].mean():.3f}", difference(scores[key], ours[key])) for key in ("correct", "loss", "kl"))
        yield [name, *(cell for pair in cells for cell in pair)]


def record(subject: str, entries: dict[str, Entry], questions: int) -> None:
    rows = []
    for ours in (entry for name, entry in entries.items() if name.startswith("np")):
        if not (theirs := entries.get(f"peer-{ours.algorithm}")):
            continue
        pair = ours, theirs
        figures = {"KL, nats a token": [each.scores()["kl"].mean() for each in pair]}
        if ours.algorithm == "GPTQ":
            figures["Perplexity"] = [each.perplexity() for each in pair]
            figures["Quantizing, CPU s"] = [each.cost()["cpu_seconds"] for each in pair]
            if questions:
                figures["KL on LAMBADA"] = [each.scores(questions)["kl"].mean() for each in pair]
        title = f"{MODELS[subject].rpartition('/')[2]}, {ours.algorithm}"
        peer = "auto-round" if ours.algorithm == "AUTOROUND" else "llm-compressor"
        in_float = {"Perplexity": entries[FLOAT].perplexity()} if FLOAT in entries else {}
        for measure, values in figures.items():
            rows.append(harness.Comparison(title, measure, *values, peer, "lower", original=in_float.get(measure)))
    harness.record("llm_quantize", rows)


def built(entry: Entry) -> bool:
    entry.folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        return entry.name == FLOAT or bool(entry.cost())
    except subprocess.CalledProcessError:
        print(f"{entry.name} does not run here: see {entry.file('log')}\n", file=sys.stderr)
        return False


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a Python that has llmcompressor and auto-round")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["135m"])
    parser.add_argument("--only", nargs="+", choices=EVERYWHERE + NAMESAKES, help="the rows to make")
    parser.add_argument("--iterations", type=int, default=10, help="AutoRound's, in both tools")
    parser.add_argument("--questions", type=int, default=300, help="of LAMBADA; 0 leaves it out")
    arguments = parser.parse_args()
    harness.print_machine()
    for subject in arguments.models:
        names = arguments.only or EVERYWHERE + NAMESAKES * (subject == "135m")
        entries = {name: entry for name in names if built(entry := Entry(arguments, subject, name))}
        print(f"{MODELS[subject]}, WikiText-2\n")
        header = ["", "Perplexity", "KL", "KL less np's", "Seconds", "CPU seconds"]
        harness.print_table(header, list(wikitext_rows(entries)))
        if arguments.questions:
            print(f"{MODELS[subject]}, {arguments.questions} questions of LAMBADA\n")
            header = ["", "Accuracy", "less np's", "The word's loss", "less np's", "KL", "less np's"]
            harness.print_table(header, list(lambada_rows(entries, arguments.questions)))
        record(subject, entries, arguments.questions)


if __name__ == "__main__":
    main()
