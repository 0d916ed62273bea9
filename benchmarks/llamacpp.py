"""np's GGUF files against `llama-quantize`'s with an importance matrix, all run in llama.cpp.

Every file and score is kept in the work folder, so a second run does only what is missing.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.headlines import Comparison
from benchmarks.llm_quantize import MODELS, SAMPLE_TOKENS, SAMPLES, first_windows
from benchmarks.llm_quantize_scores import divergence, gsm8k, wikitext
from np_cli.targets.llamacpp.runtime import LlamaCppModel

PLOT = Path(__file__).parents[1] / "docs" / "kl-against-bytes.png"
TEXTS = {"KL": wikitext, "KL on GSM8K": gsm8k}
DEFAULT, PEER, AUTO_ROUND = "np IQ4_NL", "llama-quantize", "auto-round"
# After a `+` comes another type for the embedding, which an expert would try.
THEIRS = {
    "135m": ("IQ4_NL+IQ4_NL", "IQ4_NL+Q5_1", "IQ4_NL", "Q4_0", "Q5_0+Q5_1", "Q4_K_M", "Q5_K_M", "Q8_0"),
    "gpt2": (
        "IQ3_XXS",
        "Q3_K_M",
        "IQ4_XS",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "Q8_0",
        "IQ3_XXS+Q8_0",
        "IQ4_XS+Q8_0",
        "Q4_K_M+F16",
    ),
    "360m": ("IQ4_NL",),
}
OURS = {  # schemes, and sizes in MB
    "135m": ("IQ4_NL", 78, 92, 112, 144.8),
    "gpt2": ("IQ4_NL", "Q4_K", 54, 70, 135),
    "360m": ("IQ4_NL",),
}
TIMED = (DEFAULT, "np 92", f"{PEER} Q4_0")


@dataclass(frozen=True)
class Subject:
    options: argparse.Namespace
    name: str

    @property
    def folder(self) -> Path:
        return self.options.work.resolve() / "gguf" / self.name

    @property
    def text(self) -> Path:
        return self.options.data.resolve() / "wikitext2" / "calibration.txt"

    def labels(self) -> list[str]:
        labels = [f"{PEER} {each}" for each in THEIRS[self.name]] + [f"np {each}" for each in OURS[self.name]]
        return labels + ([f"{AUTO_ROUND} Q4_0"] if self.options.peers and self.name == "135m" else [])

    def file(self, label: str) -> Path:
        if not (file := self.folder / f"{label}.gguf").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            tool, _, setting = label.partition(" ")
            {"np": self._by_np, PEER: self._by_peer, AUTO_ROUND: self._by_auto_round}[tool](setting).rename(file)
        return file

    def scores(self, label: str) -> dict[str, float]:
        if not (saved := self.folder / f"{label}.json").exists():
            found, source = {"MB": self.file(label).stat().st_size / 1e6}, MODELS[self.name]
            model = LlamaCppModel(self.file(label))
            for title, items in TEXTS.items():
                cache = self.folder / f"{items.__name__}.pt"
                found[title] = divergence(model.logits, source, items(source, self.options.data), cache)
            saved.write_text(json.dumps(found))
            print(self.name, label, found, flush=True)
        return json.loads(saved.read_text())

    def _by_np(self, setting: str) -> Path:
        choice = f"max_size: {setting} MB" if setting[0].isdigit() else f"scheme: {setting}"
        run_yaml, name = f"steps: [advanced_quantize: {{{choice}}}]", f"gguf-{self.name}-{setting.replace('.', '-')}"
        text = first_windows(MODELS[self.name], self.text, self.options.work)
        folder = harness.create_experiment(self.options.work, name, MODELS[self.name], text, run_yaml, "llamacpp")
        windows = "advanced_quantize[0].parameters.calibration"
        harness.run_experiment(folder, f"{windows}.num_samples={SAMPLES}", f"{windows}.sequence_length={SAMPLE_TOKENS}")
        return harness.export(folder, "np").with_name("model.gguf")

    def _by_peer(self, setting: str) -> Path:
        tools, whole, matrix = self.options.llamacpp, self.folder / "float.gguf", self.folder / "imatrix.gguf"
        if not matrix.exists():
            with tempfile.TemporaryDirectory() as source:
                # Saved anew, since the converter stops at the causal masks in GPT-2's own file.
                snapshot_download(MODELS[self.name], allow_patterns=["*.json", "*.txt"], local_dir=source)
                AutoModelForCausalLM.from_pretrained(MODELS[self.name]).save_pretrained(source)
                converter = (tools / "convert_hf_to_gguf.py").resolve()
                self._run(sys.executable, converter, source, "--outtype", "f32", "--outfile", whole)
            windows = ("--ctx-size", SAMPLE_TOKENS, "--chunks", SAMPLES, "--no-ppl", "--process-output")
            self._run(tools / "llama-imatrix", "-m", whole, "-f", self.text, "-o", matrix, *windows)
        scheme, _, table = setting.partition("+")
        tables = ("--token-embedding-type", table) if table else ()
        self._run(tools / PEER, "--imatrix", matrix, *tables, whole, made := self.folder / f"{setting}.part", scheme)
        return made

    def _by_auto_round(self, setting: str) -> Path:
        script, output = Path(__file__).with_name("llm_quantize_peers.py"), self.folder / AUTO_ROUND
        windows = ("--samples", SAMPLES, "--length", SAMPLE_TOKENS, "--iterations", self.options.iterations)
        command = self.options.peers, "-P", script, MODELS[self.name], "AUTOROUND", self.text, output
        self._run(*command, *windows, "--scheme", f"gguf:{setting.lower()}")
        return next(output.rglob("*.gguf"))

    def _run(self, *command: object) -> None:
        with (self.folder / "peers.log").open("a") as log:
            subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True)


def best_at(megabytes: float, scores: Sequence[Mapping[str, float]], title: str) -> float | None:
    """The peer's least KL at this size: that of a smaller file, or on the line in log KL between any two around it."""
    below = [each for each in scores if each["MB"] <= megabytes]
    found = [each[title] for each in below]
    for low, high in ((low, high) for low in below for high in scores if high["MB"] > megabytes):
        found.append(float(np.exp(np.interp(megabytes, (low["MB"], high["MB"]), np.log((low[title], high[title]))))))
    return min(found, default=None)


def comparisons(subject: Subject) -> Iterator[Comparison]:
    scores = {label: subject.scores(label) for label in subject.labels()}
    theirs, model = (
        [each for label, each in scores.items() if label.startswith(PEER)],
        MODELS[subject.name].partition("/")[2],
    )
    for label, own in ((label, own) for label, own in scores.items() if label.startswith("np")):
        setting = "max_size" if label[3].isdigit() else label[3:]
        title, smallest = f"{model}, {setting}, {own['MB']:.1f} MB", min(theirs, key=lambda each: each["MB"])
        for text in TEXTS:
            best = best_at(own["MB"], theirs, text)
            peer = f"{PEER}'s best at that size" if best else f"{PEER}'s smallest, {smallest['MB']:.1f} MB"
            yield Comparison(title, text, own[text], best or smallest[text], peer, "lower")
        for other in (other for other in scores if other.startswith(AUTO_ROUND) and label == DEFAULT):
            yield Comparison(
                title, "KL", own["KL"], scores[other]["KL"], f"{other}, {scores[other]['MB']:.1f} MB", "lower"
            )
        if subject.name == "135m" and label in TIMED:
            speeds = tokens_a_second({each: subject.file(each) for each in (label, TIMED[-1])})
            yield Comparison(title, "Decoding, tokens a second", *speeds, TIMED[-1], "higher")


def tokens_a_second(files: Mapping[str, Path], rounds: int = 15, tokens: int = 64) -> list[float]:
    """Medians, of models that take turns."""
    models, rates = [LlamaCppModel(file) for file in files.values()], [list[float]() for _ in files]
    for _ in range(rounds):
        for model, own in zip(models, rates, strict=True):
            times = [time.perf_counter() for _ in model.greedy(range(100, 132), tokens + 1)]
            own.append(tokens / (times[-1] - times[0]))
    return list(map(statistics.median, rates))


def plot(subjects: Sequence[Subject]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * len(subjects), 4), layout="constrained")
    for subject, axes in zip(subjects, figure.subplots(1, len(subjects), squeeze=False)[0], strict=True):
        for kind, style, name in (
            ("np [0-9]", "o-C0", "np, max_size"),
            ("np [A-Z]", "DC0", "np, a scheme"),
            (PEER, "sC1", PEER),
            (AUTO_ROUND, "^C2", AUTO_ROUND),
        ):
            if points := [subject.scores(label) for label in subject.labels() if re.match(kind, label)]:
                axes.semilogy(
                    [each["MB"] for each in points], [each["KL"] for each in points], style, label=name, markersize=5
                )
        axes.set(
            title=MODELS[subject.name].partition("/")[2], xlabel="File size, MB", ylabel="KL from float, nats a token"
        )
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--llamacpp", type=Path, required=True, help="has llama-quantize, llama-imatrix and the converter"
    )
    parser.add_argument("--peers", type=Path, help="a Python that has auto-round")
    parser.add_argument("--iterations", type=int, default=0, help="auto-round's, whose README has 0 for GGUF")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    subjects = [Subject(options, name) for name in options.models]
    machine = f"{harness.machine().partition(', ONNX')[0]}, llama-cpp-python {version('llama-cpp-python')}"
    harness.record("llamacpp", (replace(row, machine=machine) for each in subjects for row in comparisons(each)))
    if curves := [each for each in subjects if len(OURS[each.name]) > 1]:
        plot(curves)


if __name__ == "__main__":
    main()
