"""advanced_quantize's default for each of vLLM's schemes, against the best settings of llm-compressor and auto-round.

It uses a GPU if there is one. Every score is kept in the work folder, so a second run does only what is missing.
"""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.headlines import Comparison
from benchmarks.llm_quantize import MODELS, SAMPLE_TOKENS, SAMPLES, first_windows, timed
from benchmarks.llm_quantize_scores import DEVICE, gsm8k, score, wikitext

TEXTS = {"KL": wikitext, "KL on GSM8K": gsm8k}
NP, AUTO_ROUND, BATCH_SIZE = "np", "AUTOROUND", 8
FOUR_BITS = (AUTO_ROUND, "GPTQ", "AWQ+GPTQ")
# FP8_BLOCK is missing, as blocks of 128 do not divide these models' widths. auto-round has no FP8_DYNAMIC.
SETTINGS = {
    **dict.fromkeys(("W4-A16", "NVFP4A16", "MXFP4A16", "NVFP4", "MXFP4"), FOUR_BITS),
    "FP8": (AUTO_ROUND, "GPTQ+MINMAX", "SMOOTHQUANT+GPTQ+MINMAX"),
    "FP8_DYNAMIC": ("GPTQ+MINMAX",),
}


@dataclass(frozen=True)
class Entry:
    options: argparse.Namespace
    model: str
    scheme: str
    setting: str

    @property
    def peer(self) -> str:
        return "auto-round" if self.setting == AUTO_ROUND else f"llm-compressor, {self.setting.replace('+MINMAX', '')}"

    def file(self, suffix: str) -> Path:
        return self.options.work.resolve() / "schemes" / f"{self.model}-{self.scheme}-{self.setting}{suffix}"

    def measured(self) -> dict | None:
        """None if it does not run here."""
        if not (saved := self.file(".json")).exists():
            saved.parent.mkdir(parents=True, exist_ok=True)
            try:
                found = timed(self._by_np if self.setting == NP else self._by_peer)
            except subprocess.CalledProcessError:
                print(f"{saved.stem} does not run here: see {self.file('.log')}", file=sys.stderr)
                return None
            for title, items in TEXTS.items():
                source, cache = MODELS[self.model], self.file(".pt")
                found[title] = float(score(self.file(""), source, items(source, self.options.data), cache)["kl"].mean())
                cache.unlink()
            machine = harness.machine().partition(", ONNX")[0] if DEVICE == "cpu" else torch.cuda.get_device_name()
            saved.write_text(json.dumps(found | {"machine": machine}))
            shutil.rmtree(self.file(""))
            print(saved.stem, found, flush=True)
        return json.loads(saved.read_text())

    def _by_np(self) -> None:
        run_yaml = f"steps: [advanced_quantize: {{scheme: {self.scheme}}}]"
        name, windows = f"{self.model}-{self.scheme}".lower(), "advanced_quantize[0].parameters.calibration"
        work, model = self.options.work, MODELS[self.model]
        text = first_windows(model, self._text(), work)
        folder = harness.create_experiment(work, name, model, text, run_yaml, "vllm")
        settings = [f"{windows}.num_samples={SAMPLES}", f"{windows}.sequence_length={SAMPLE_TOKENS}"]
        settings += [] if DEVICE == "cpu" else [f"gpu_device={DEVICE}", f"batch_size={BATCH_SIZE}"]
        harness.run_experiment(folder, *settings, force=True)
        harness.np_command("export", "--output", self.file(""), "--force", cwd=folder)

    def _by_peer(self) -> None:
        command = [self.options.peers, "-P", Path(__file__).with_name("llm_quantize_peers.py"), MODELS[self.model]]
        command += [self.setting, self._text(), self.file(""), "--scheme", self.scheme, "--device", DEVICE]
        command += [
            "--samples",
            SAMPLES,
            "--length",
            SAMPLE_TOKENS,
            "--batch-size",
            1 if DEVICE == "cpu" else BATCH_SIZE,
        ]
        with self.file(".log").open("w") as log:
            subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True)

    def _text(self) -> Path:
        return self.options.data / "wikitext2" / "calibration.txt"


def comparisons(results: list[tuple[Entry, dict]]) -> Iterator[Comparison]:
    """Against each tool's best setting, and on GSM8K against the best of all. KLs may come from several machines."""
    machines = ", and on ".join(sorted({found["machine"] for _, found in results}))
    for entry, own in (each for each in results if each[0].setting == NP):
        title = f"{MODELS[entry.model].partition('/')[2]}, {entry.scheme}"
        alike = [each for each in results if (each[0].model, each[0].scheme) == (entry.model, entry.scheme)]
        peers = [each for each in alike if each[0].setting != NP]
        tools = ([each for each in peers if (each[0].setting == AUTO_ROUND) == wanted] for wanted in (False, True))
        for text, rivals in (*(("KL", tool) for tool in tools), ("KL on GSM8K", peers)):
            if rivals:
                peer, found = min(rivals, key=lambda each: each[1][text])
                yield Comparison(title, text, own[text], found[text], peer.peer, "lower", machine=machines)
        for peer, found in peers:
            is_on_one_cpu = own["machine"] == found["machine"] and own["machine"].endswith("threads")
            if peer.setting in ("GPTQ", "GPTQ+MINMAX") and is_on_one_cpu:
                seconds = own["cpu_seconds"], found["cpu_seconds"]
                yield Comparison(title, "Quantizing, CPU s", *seconds, peer.peer, "lower", machine=own["machine"])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a Python that has llmcompressor and auto-round")
    parser.add_argument("--models", nargs="+", choices=("135m", "360m"), default=["135m"])
    parser.add_argument("--schemes", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--without", nargs="+", default=[], help="settings to leave out, such as AUTOROUND")
    parser.add_argument("--jobs", type=int, default=1, help="how many run at once")
    options = parser.parse_args()
    entries = [
        Entry(options, model, scheme, setting)
        for model in options.models
        for scheme in options.schemes
        for setting in (NP, *SETTINGS[scheme])
        if setting not in options.without
    ]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = [
            (entry, found) for entry, found in zip(entries, pool.map(Entry.measured, entries), strict=True) if found
        ]
    harness.record("llm_schemes", comparisons(results))


if __name__ == "__main__":
    main()
