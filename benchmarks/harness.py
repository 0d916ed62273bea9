"""What the benchmarks share: np's command line, and measuring several models side by side."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import headlines
from benchmarks.headlines import Comparison
from np_cli.data.dataset import DataSet, open_samples
from np_cli.data.descriptions import DataSource
from np_cli.data.samples import Batch
from np_cli.machine.devices import cpu_threads, list_devices
from np_cli.machine.instruction_set import this_instruction_set
from np_cli.models.onnx.session import OnnxSession, ort
from np_cli.models.session import Session
from np_cli.targets.lookup import graph_file, graph_support, target_of_file

Inputs = Mapping[str, np.ndarray]
TOKENS = 128


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="a workspace for the models")
    return arguments


def np_command(*arguments: object, cwd: Path, allowed: Sequence[int] = (0,)) -> str:
    """Runs np as a user would, and returns its standard output."""
    command = [sys.executable, "-m", "np_cli", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode not in allowed:
        sys.exit(f"np {' '.join(command[3:])} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def create_experiment(
    work: Path, name: str, model: object, calibration: Path, run_yaml: str, target: str | None = None
) -> Path:
    """A project of one experiment, which only builds models: the benchmarks measure all tools' models alike."""
    folder = work.resolve() / "projects" / name / "experiment"
    folder.mkdir(parents=True, exist_ok=True)
    project = {"version": "1.0", "model": str(model), "calibration": str(calibration.resolve()), "gpu_device": "cpu"}
    (folder.parent / "project.yaml").write_text(json.dumps(project | ({"target": target} if target else {})))
    (folder / "run.yaml").write_text(f'version: "1.0"\n{run_yaml}\n')
    return folder


def run_experiment(folder: Path, *settings: str, force: bool = False) -> dict:
    overrides = [word for setting in settings for word in ("--set", setting)]
    return json.loads(np_command("run", "--format", "json", *overrides, *["--force"] * force, cwd=folder))


def export(folder: Path, name: str, checkpoint: str = "OUTPUT_MODEL") -> Path:
    output = folder.parent / "exports" / name
    np_command("export", "--output", output, "--checkpoint", checkpoint, "--force", cwd=folder)
    return graph_file(output) or output / "model.onnx"


def samples(data: Path, model: Path, *, labelled: bool = False) -> DataSet:
    return open_samples(DataSource(data.resolve()), model.parent, labelled=labelled)


def all_inputs(data: Path, model: Path) -> list[Inputs]:
    return [batch.inputs for batch in samples(data, model).batches()]


class Cost(NamedTuple):
    seconds: float
    peak_memory_bytes: int


def child_cost(*arguments: object) -> Cost:
    """Runs Python in a process of its own."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def private_cost(*arguments: object) -> Cost:
    """The same, with memory sampled every millisecond. Mapped files, which Linux can drop, do not count."""
    peak, start = 0, time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)])
    while child.poll() is None:
        status = Path(f"/proc/{child.pid}/status").read_text().partition("RssAnon:")[2].split()
        peak = max(peak, 1024 * int(status[0]) if status else 0)
        time.sleep(0.001)
    if child.returncode:
        sys.exit(f"{arguments} failed")
    return Cost(time.perf_counter() - start, peak)


def first_outputs(model: Path, inputs: Iterable[Inputs]) -> list[np.ndarray]:
    session = OnnxSession(model)
    return [session.run(each)[session.outputs[0].name] for each in inputs]


def snr(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    signal = sum(np.square(each, dtype=np.float64).sum() for each in expected)
    noise = sum(np.square(a - b, dtype=np.float64).sum() for a, b in zip(expected, actual, strict=True))
    return float(10 * np.log10(signal / noise)) if noise else float("inf")


def top_classes(outputs: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([each.argmax(axis=-1).reshape(-1) for each in outputs])


def timed_inputs(batch: Batch) -> Inputs:
    """One image or sound as it is; a text repeated to fill the sequence."""
    if batch.token_mask is None:
        return batch.inputs
    return {name: np.resize(array, (1, TOKENS)) for name, array in batch.inputs.items()}


def open_model(path: Path) -> Session:
    """In the runtime whose file it is."""
    return graph_support(target_of_file(path).name).runtime.open(path, "cpu")


def interleaved_milliseconds(models: Mapping[str, Path], inputs: Inputs, rounds: int = 30) -> dict[str, float]:
    """Median latencies. The models take turns, each warmed by an untimed run, so that drift falls on all alike."""
    sessions = {name: open_model(path) for name, path in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds // 3):
        for name, session in sessions.items():
            session.run(inputs)
            for _ in range(3):
                start = time.perf_counter()
                session.run(inputs)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * float(np.median(seconds)) for name, seconds in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def machine() -> str:
    cpu = list_devices()[0].description
    return f"{cpu} ({this_instruction_set()}), {cpu_threads()} threads, ONNX Runtime {ort.__version__}"


def machine_with_openvino() -> str:
    return f"{machine()}, OpenVINO {version('openvino')}, NNCF {version('nncf')}"


def print_machine() -> None:
    print(f"{machine()}\n", flush=True)


def record(benchmark: str, rows: Iterable[Comparison]) -> None:
    """Saves headline figures under the script's name, for the tables that `python -m benchmarks` writes."""
    measured = [replace(row, machine=row.machine or machine()) for row in rows]
    headlines.save(headlines.results_folder() / f"{benchmark}.json", measured)
