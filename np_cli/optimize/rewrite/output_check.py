"""graph_optimize's output check: running a rewritten model and its source, and comparing their outputs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir

from np_cli.data.random_inputs import random_samples
from np_cli.data.samples import Batch, Samples, TensorSpec
from np_cli.errors import NpError
from np_cli.models.error_measures import SNR_CAP
from np_cli.models.fidelity import Fidelity, OutputFidelity
from np_cli.models.onnx.blocks import BlockSession, open_graph, run_batches
from np_cli.models.onnx.files import input_specs
from np_cli.models.onnx.session import OnnxSession, UnloadableModel
from np_cli.optimize.rewrite.nodes import attribute

# Folding changes the order of rounding, which costs float32 networks 110 dB or so. Where values are rounded to
# 16 bits or to integers on the way, a last bit can flip a whole step.
_MIN_SNR, _MIN_COARSE_SNR = 70.0, 30.0
_MIN_AGREEMENT = 0.99  # of an integer output, such as a class for each pixel
_NOISE_FLOOR = 1e-6
_CALIBRATION_SAMPLES = 4
_COARSE_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# Batch and other dynamic axes. The first two that the source accepts are used; None is the generator's own choice.
_SIZES = ((1, None), (3, 64), (2, 32), (2, 256), (2, 5), (1, 64), (1, 1))


class CheckBasis(StrEnum):
    CALIBRATION = "outputs compared on calibration samples"
    RANDOM = "outputs compared on random inputs"
    LOADS = "loads in the runtime; outputs not compared"
    STRUCTURE = "graph structure only; outputs not compared"


@dataclass(frozen=True)
class RewriteCheck:
    problem: str | None
    snr: float | None = None  # of the worst float output


class OutputChecker(Protocol):
    input_shapes: list[dict[str, list[int]]]

    @property
    def basis(self) -> str:
        """What was compared, in words."""

    def judge(self, path: Path) -> RewriteCheck: ...


class GraphOutputCheck:
    """Runs the source once and keeps its outputs, so that only one model is in memory at a time."""

    def __init__(self, path: Path, model: ir.Model, samples: Samples | None, device: str) -> None:
        self.basis = CheckBasis.STRUCTURE
        self.warnings: list[str] = []
        self.input_shapes: list[dict[str, list[int]]] = []
        self._path, self._device = path, device
        self._min_snr = _MIN_COARSE_SNR if _rounds_coarsely(model) else _MIN_SNR
        self._expected: list[tuple[Batch, dict[str, np.ndarray]]] = []
        self._random_outputs: set[str] = set()
        try:
            self._record(open_graph(path, device, optimize=False), model, samples)
        except UnloadableModel as error:
            self.warnings.append(f"The outputs were not compared. {error.problem}")

    def _record(self, session: OnnxSession | BlockSession, model: ir.Model, samples: Samples | None) -> None:
        real = samples is not None and not samples.is_random
        if samples is not None and real:
            batches = list(samples.take(_CALIBRATION_SAMPLES).batches())
            outputs = run_batches(session, (batch.inputs for batch in batches))
            self._expected = list(zip(batches, map(_tensors, outputs), strict=True))
        specs = input_specs(model)
        is_dynamic = any(not isinstance(size, int) for spec in specs for size in spec.shape or ())
        wanted = len(self._expected) + (2 if is_dynamic or not real else 0)
        for seed, (rows, size) in enumerate(_SIZES):
            if len(self._expected) < wanted:
                with suppress(NpError):  # a made-up size or value may not suit the model
                    batch = _random_batch(specs, rows, size, seed)
                    self._expected.append((batch, _tensors(session.run(batch.inputs))))
        if not self._expected:
            self.basis = CheckBasis.STRUCTURE if isinstance(session, BlockSession) else CheckBasis.LOADS
            self.warnings.append(
                "The model rejects random inputs, so its outputs were not compared. Give it a calibration set."
            )
            return

        self.basis = CheckBasis.CALIBRATION if real else CheckBasis.RANDOM
        for batch, _ in self._expected:
            if (shapes := {name: list(np.shape(a)) for name, a in batch.inputs.items()}) not in self.input_shapes:
                self.input_shapes.append(shapes)
        if is_dynamic and len(self.input_shapes) < 2:
            self.warnings.append("The model ran at only one size of its dynamic axes, so it was compared only there.")
        batch, first = self._expected[0]
        again = _tensors(session.run(batch.inputs))
        self._random_outputs = {name for name in first if not _is_close(first[name], again.get(name))}
        if self._random_outputs:
            names = ", ".join(sorted(self._random_outputs))
            self.warnings.append(f"These outputs are random, so their values were not compared: {names}.")

    def judge(self, path: Path) -> RewriteCheck:
        if self.basis is CheckBasis.STRUCTURE:
            return RewriteCheck(None if _flaw(self._path) else _flaw(path))
        fidelity = Fidelity()
        try:
            session = open_graph(path, self._device, optimize=False)
            outputs = run_batches(session, (batch.inputs for batch, _ in self._expected))
            for (batch, expected), found in zip(self._expected, outputs, strict=True):
                if problem := self._compare(expected, _tensors(found), batch, fidelity):
                    return RewriteCheck(problem)
        except NpError as error:
            return RewriteCheck(error.problem)
        results = fidelity.results()
        discrete = {name for _, outputs in self._expected for name, a in outputs.items() if a.dtype.kind != "f"}
        for name, result in results.items():
            if problem := self._shortfall(result, name in discrete):
                return RewriteCheck(f"output '{name}' changed: {problem}")
        changed = [each.snr for name, each in results.items() if name not in discrete and each.max_error > _NOISE_FLOOR]
        worst = min(changed or [each.snr for each in results.values() if each.snr > 0], default=SNR_CAP)
        return RewriteCheck(None, round(worst, 1) if results else None)

    def _compare(
        self, expected: dict[str, np.ndarray], found: dict[str, np.ndarray], batch: Batch, fidelity: Fidelity
    ) -> str | None:
        if list(expected) != list(found):
            return "its outputs are not the same ones"
        for name in expected.keys() - self._random_outputs:
            a, b = expected[name], found[name]
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return f"output '{name}' is {b.dtype} {list(b.shape)}, not {a.dtype} {list(a.shape)}"
            if a.dtype.kind in "OSU" and not np.array_equal(a, b):
                return f"output '{name}' changed"
            if a.dtype.kind == "f":  # made-up inputs may give NaN, which must then stay where it is
                both = np.isnan(a) & np.isnan(b)
                a, b = np.where(both, 0, a), np.where(both, 0, b)
            fidelity.update({name: a}, {name: b}, batch)
        return None

    def _shortfall(self, result: OutputFidelity, is_discrete: bool) -> str | None:
        if result.problem or result.max_error == 0:
            return result.problem
        if is_discrete:
            return f"only {result.agreement:.1%} of it agrees" if result.agreement < _MIN_AGREEMENT else None
        is_too_noisy = result.snr < self._min_snr and result.max_error > _NOISE_FLOOR
        return f"its SNR is {result.snr:.1f} dB" if is_too_noisy else None


def _random_batch(specs: tuple[TensorSpec, ...], rows: int, size: int | None, seed: int) -> Batch:
    batch = next(random_samples(specs, rows, dynamic_size=size, batch_size=rows, seed=seed).batches())
    inputs = {name: array.copy() for name, array in batch.inputs.items()}
    for name, array in inputs.items():
        # A mask of all ones would not notice if it were dropped.
        if "mask" in name.lower() and array.ndim > 1 and array.shape[-1] > 1:
            array[-1, ..., array.shape[-1] // 2 :] = 0
    return replace(batch, inputs=inputs)


def _tensors(outputs: Mapping[str, object]) -> dict[str, np.ndarray]:
    return dict(pair for name, output in outputs.items() for pair in _flattened(name, output))


def _flattened(name: str, output: object) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(output, list | dict):
        for key, item in output.items() if isinstance(output, dict) else enumerate(output):
            yield from _flattened(f"{name}[{key}]", item)
    else:
        yield name, np.asarray(output)


def _is_close(a: np.ndarray, b: np.ndarray | None) -> bool:
    if b is None or a.shape != b.shape:
        return False
    return bool(np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True) if a.dtype.kind == "f" else (a == b).all())


def _rounds_coarsely(model: ir.Model) -> bool:
    values = (*model.graph.inputs, *model.graph.initializers.values())
    return any(value.dtype in _COARSE_TYPES for value in values) or any(
        "Quantize" in node.op_type or (node.op_type == "Cast" and attribute(node, "to") in _COARSE_TYPES)
        for node in model.graph.all_nodes()
    )


def _flaw(path: Path) -> str | None:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        return f"the graph is not valid: {error}"
    return None
