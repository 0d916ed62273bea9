"""The default requirement: no output of a result is ruined. It holds wherever the user states none of their own."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.models.fidelity import Fidelity, OutputFidelity
from np_cli.models.quality import RUINED_BELOW_AGREEMENT, RUINED_BELOW_DB
from np_cli.models.session import Runnable

Run = Callable[[Batch], Tensors]

_SECOND_LOOK_SAMPLES = 8
_RANDOMNESS_MARGIN_DB = 10.0  # two runs of a random model differ by a few dB more or less each time
_NEGLIGIBLE_ERROR = 1e-6  # an output of zeros has no SNR to speak of
_ONE_SIDED_95 = 1.645
_RANKING_OPERATORS = ("TopK", "NonMaxSuppression")


@dataclass(frozen=True)
class Findings:
    """Sentences about a result. Those in `ruined` fail the run, unless the user's own requirement covers it."""

    ruined: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def explained(self, cause: Callable[[], str]) -> "Findings":
        """With the likely cause, which is looked for only if something is ruined."""
        return Findings([" ".join([*self.ruined, cause()])], self.warnings) if self.ruined else self

    def __add__(self, other: "Findings") -> "Findings":
        return Findings([*self.ruined, *other.ruined], [*self.warnings, *other.warnings])


def final_outputs(session: Runnable) -> Run:
    """For a component, those of the whole pipeline."""
    return lambda batch: batch.judged(session.run(batch.inputs))


def find_ruin(fidelity: Fidelity, source: Run, result: Run, samples: Samples, files: Sequence[Path] = ()) -> Findings:
    """`fidelity` compares the two models on `samples`, and `files` are the source's graphs.

    An output that looks ruined gets a second look, since it may be random, or hold the same rows in another order.
    Random inputs are unlike real ones, so ruin on them is only a warning.
    """
    outputs, inputs = fidelity.results(), " on random inputs" if samples.is_random else ""
    faults = {name: fault for name, output in outputs.items() if (fault := _fault(output))}
    excuses = {name: output.problem for name, output in outputs.items() if output.problem and name not in faults}
    if faults:
        again = samples.take(_SECOND_LOOK_SAMPLES)
        ranked = _ranked_outputs(files) & faults.keys()
        for name in _reordered_outputs(ranked, source, result, again):
            excuses[name] = "it holds the source's values in another order"
        for name, between_runs in _between_two_runs(source, again).items():
            if name in faults and _is_as_noisy(between_runs, outputs[name]):
                excuses[name] = "it is random, and two runs of the source differ as much"
    warnings = [f"Output '{name}' could not be checked{inputs}: {excuse}." for name, excuse in excuses.items()]
    ruined = [f"Output '{name}' is ruined{inputs}: {fault}." for name, fault in faults.items() if name not in excuses]
    return Findings((), [*ruined, *warnings]) if samples.is_random else Findings(ruined, warnings)


def _fault(output: OutputFidelity) -> str | None:
    if not output.finite:
        return output.problem if output.reference_finite else None
    if output.is_emptied:
        return "on most samples it has under a quarter of the source's rows"
    if output.problem or output.varies_in_length or output.max_error <= _NEGLIGIBLE_ERROR:
        return None
    if output.is_discrete:
        is_ruined = output.snr < RUINED_BELOW_DB and _surely_disagrees(output)
        return f"only {output.agreement:.0%} of its values are the source's" if is_ruined else None
    if output.snr < RUINED_BELOW_DB:
        return f"its SNR is {output.snr:.1f} dB, and under {RUINED_BELOW_DB:g} dB the error is a third of the signal"
    if lost := output.lost_channel:
        channel = f"channel {lost.index} on axis {lost.axis}"
        return f"nothing is left of {channel}, whose SNR is {lost.snr:.1f} dB, though the whole has {output.snr:.1f} dB"
    return None


def _surely_disagrees(output: OutputFidelity) -> bool:
    """Among a few class ids, one or two change by chance."""
    standard_error = math.sqrt(RUINED_BELOW_AGREEMENT * (1 - RUINED_BELOW_AGREEMENT) / output.values)
    return output.agreement < RUINED_BELOW_AGREEMENT - _ONE_SIDED_95 * standard_error


def _between_two_runs(source: Run, samples: Samples) -> dict[str, OutputFidelity]:
    fidelity = Fidelity()
    for batch in samples.batches():
        fidelity.update(source(batch), source(batch), batch)
    return fidelity.results()


def _is_as_noisy(between_runs: OutputFidelity, output: OutputFidelity) -> bool:
    if between_runs.max_error == 0 or not output.finite:
        return False
    if output.lost_channel and output.snr >= RUINED_BELOW_DB:
        return between_runs.worst_channel_snr < output.lost_channel.snr + _RANDOMNESS_MARGIN_DB
    return between_runs.problem is not None or between_runs.snr < output.snr + _RANDOMNESS_MARGIN_DB


def _ranked_outputs(files: Sequence[Path]) -> set[str]:
    """Those whose rows are sorted by a score, as a detector's best boxes are. Rounding reorders close scores."""
    names = set()
    for graph in (ir.load(file).graph for file in files if file.suffix == ".onnx"):
        ranked: set[ir.Value] = set()
        for node in graph:
            if node.op_type in _RANKING_OPERATORS or not ranked.isdisjoint(node.inputs):
                ranked.update(node.outputs)
        names |= {str(value.name) for value in graph.outputs if value in ranked}
    return names


def _reordered_outputs(names: Collection[str], source: Run, result: Run, samples: Samples) -> set[str]:
    """Those that follow the source once both are sorted along some axis. Indices cannot be compared so, and pass."""
    if not names:
        return set()
    fidelity, original_names = Fidelity(), {}
    for batch in samples.batches():
        expected, found = source(batch), result(batch)
        for name in names:
            for axis in range(np.ndim(expected[name])):
                original_names[key := f"{name}, sorted along {axis}"] = name
                fidelity.update({key: np.sort(expected[name], axis)}, {key: np.sort(found[name], axis)}, batch)
    return {
        original_names[key]
        for key, output in fidelity.results().items()
        if output.is_discrete or not (output.problem or _fault(output))
    }
