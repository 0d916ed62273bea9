"""Decoding speed, size and KL of np's INT4 graph against onnxruntime-genai's own, on SmolLM2-135M-Instruct.

The models are kept in --work, so a second run only measures.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks.harness import create_experiment, export, parser, print_machine, print_table, record, run_experiment
from benchmarks.headlines import Comparison
from np_cli.data.descriptions import DataSource
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import token_windows
from np_cli.machine.devices import cpu_threads
from np_cli.measure.perplexity import summed_divergence
from np_cli.models.language import likelihood
from np_cli.models.onnx.files import load_graph
from np_cli.models.source import ModelSource, locate_model
from np_cli.targets.onnxruntime.decoder.session import DecoderSession

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER, FLOAT = "onnxruntime-genai INT4", "float"
HEADS = {"np, INT8 head": "W8-A8_dynamic", "np, INT4 head": "W4-A8_dynamic"}
PROMPT, NEW = 128, 64
RUN = """\
steps:
  - advanced_quantize: {algorithm: GPTQ, scheme: W4-A8_dynamic}
  - graph_optimize:
  - graph_quantize: {scheme: %s}"""
DETAIL = "detail: {'advanced_quantize[0]': {parameters: {calibration: {num_samples: 32, sequence_length: 256}}}}"

Loop = Callable[[list[int], int], Iterator[int]]


def build(work: Path, data: Path) -> dict[str, Path]:
    folders = {PEER: work / "genai"}
    if not (folders[PEER] / "genai_config.json").exists():
        checkpoint = locate_model(ModelSource(MODEL)).folder
        options = ["-i", checkpoint, "-o", folders[PEER], "-p", "int4", "-e", "cpu", "-c", work / "genai-cache"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    exports = work.resolve() / "projects" / "decode" / "exports"
    for name, scheme in HEADS.items():
        folders[name] = exports / scheme
        if not folders[name].exists():
            experiment = create_experiment(work, "decode", MODEL, data / "wikitext2/calibration.txt", RUN % scheme)
            (experiment / "run.detail.yaml").write_text(DETAIL)
            run_experiment(experiment)
            export(experiment, scheme)
    folders[FLOAT] = exports / FLOAT
    if not folders[FLOAT].exists():
        export(exports.with_name("experiment"), FLOAT, "INPUT_MODEL")
    return folders


def fidelity(folders: Mapping[str, Path], windows: np.ndarray) -> None:
    """Each model's size and perplexity, and its KL from the float graph."""
    sessions = {name: DecoderSession(folder) for name, folder in folders.items()}
    loss, kl, tokens = dict.fromkeys(folders, 0.0), dict.fromkeys(folders, 0.0), windows[:, 1:].size
    for window in windows:
        logits = {name: session.logits(window[None, :-1])[0] for name, session in sessions.items()}
        for name, found in logits.items():
            loss[name] -= likelihood(found, window[1:]).log_probability / tokens
            kl[name] += summed_divergence(logits[FLOAT], found) / tokens if name != FLOAT else 0
    size = {name: sum(map(os.path.getsize, folder.glob("model.onnx*"))) / 1e6 for name, folder in folders.items()}
    rows = ([name, f"{size[name]:.1f}", f"{np.exp(loss[name]):.2f}", f"{kl[name]:.3f}"] for name in folders)
    print_table(["Model", "MB", "Perplexity", "KL"], rows)
    headline("KL, nats a token", kl, "lower")
    headline("Perplexity", {name: np.exp(each) for name, each in loss.items()}, "lower")
    headline("Size, MB", size, "lower")


def headline(measure: str, values: Mapping[str, float], better: Literal["lower", "higher"]) -> None:
    """Of the recipe that `np experiments create` writes."""
    ours, subject = next(iter(HEADS)), "SmolLM2-135M, INT4 graph"
    figures = values[ours], values[PEER]
    record("decode", [Comparison(subject, measure, *figures, "onnxruntime-genai", better, original=values.get(FLOAT))])


def genai_loop(folder: Path) -> Loop:
    import onnxruntime_genai as genai  # after np's runtime, which switches telemetry off

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": cpu_threads()}}}}))
    model = genai.Model(config)

    def loop(prompt: list[int], count: int) -> Iterator[int]:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=len(prompt) + count, max_length=len(prompt) + count, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return loop


def take_turns(loops: Mapping[str, Loop], prompt: list[int], rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds to the first token, and tokens a second after it, each the median of the rounds."""
    waits: dict[str, list[np.ndarray]] = {name: [] for name in loops}
    for _ in range(rounds):
        for name, loop in loops.items():
            time.sleep(0.05)  # until the last model's threads stop spinning
            waits[name].append(np.diff([time.perf_counter(), *(time.perf_counter() for _ in loop(prompt, NEW))]))
    first = {name: 1000 * statistics.median(each[0] for each in turns) for name, turns in waits.items()}
    return first, {name: 1 / statistics.median(each[1:].mean() for each in turns) for name, turns in waits.items()}


def bandwidth() -> float:
    """Bytes a second that all threads together read from memory."""
    arrays, best = [np.ones(2**26, np.float32) for _ in range(cpu_threads())], float("inf")
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.max, arrays))
            best = min(best, time.perf_counter() - start)
    return sum(array.nbytes for array in arrays) / best


def bytes_a_token(folder: Path) -> float:
    """The integers, two floats that the x86 kernels keep for each block, and the cache halfway through the answer."""
    total = 0.0
    for node in load_graph(folder / "model.onnx").graph:
        if node.op_type == "MatMulNBits":
            inputs, outputs, bits, block = (node.attributes[each].as_int() for each in ("K", "N", "bits", "block_size"))
            total += inputs * outputs * (bits / 8 + 8 / block)
    return total + sum(each.nbytes for each in DecoderSession(folder).start(PROMPT + NEW // 2).buffers.values())


def speed(folders: Mapping[str, Path], prompt: list[int], rounds: int) -> None:
    quantized = {name: folder for name, folder in folders.items() if name != FLOAT}
    rates = {}
    for loop, open_loop in (("np", lambda folder: DecoderSession(folder).greedy), ("onnxruntime-genai", genai_loop)):
        first, rates[loop] = take_turns({name: open_loop(each) for name, each in quantized.items()}, prompt, rounds)
        rows = (
            [name, f"{first[name]:.0f}", f"{rate:.0f}", f"{rate / rates[loop][PEER]:.2f}"]
            for name, rate in rates[loop].items()
        )
        print_table([f"In {loop}'s loop", "First token, ms", "Tokens a second", "Of the peer's"], rows)
        headline(f"Tokens a second, in {loop}'s loop", rates[loop], "higher")
    memory, read = bandwidth(), {name: bytes_a_token(folder) for name, folder in quantized.items()}
    rows = ([name, f"{each / 1e6:.0f}", f"{memory / each:.0f}"] for name, each in read.items())
    print_table(["Model", "MB read for a token", f"Tokens a second at {memory / 1e9:.1f} GB/s"], rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=11, help="turns that each model takes in each loop")
    arguments.add_argument("--only", choices=["fidelity", "speed"])
    options = arguments.parse_args()
    print_machine()
    folders = build(options.work, options.data)
    windows = token_windows(DataSource(options.data / "wikitext2/test.txt"), TextTokenizer(folders[FLOAT]), 512, 16)
    if options.only != "speed":
        fidelity(folders, windows)
    if options.only != "fidelity":
        speed(folders, windows[0, :PROMPT].tolist(), options.rounds)


if __name__ == "__main__":
    main()
