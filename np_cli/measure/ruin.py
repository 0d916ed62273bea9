"""The default requirement: no output of a result is ruined. It holds wherever the user states none of their own."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from np_cli.data.samples import Batch, Samples, Tensors
from np_cli.measure.detections import BoxAgreement
from np_cli.models.fidelity import Fidelity, OutputFidelity
from np_cli.models.quality import RUINED_BELOW_AGREEMENT, RUINED_BELOW_DB
from np_cli.models.session import Runnable

Run = Callable[[Batch], Tensors]
ArrayPairs = Sequence[tuple[np.ndarray, np.ndarray]]  # one output of the source and of the result, a batch at a time

_RANDOMNESS_SAMPLES, _LIST_SAMPLES = 8, 32
_RANDOMNESS_MARGIN_DB = 10.0  # two runs of a random model differ by a few dB more or less each time
_NEGLIGIBLE_ERROR = 1e-6  # an output of zeros has no SNR to speak of
_FEWEST_SHARED_IDS = 1 / 3  # rounding replaces a ranking's last entries, and a box by its neighbour
_FEWEST_MATCHED_BOXES = 0.5
_ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class Findings:
    """An output check's messages. Those in `ruined` fail the run, unless the user's own requirement covers it."""

    ruined: Sequence[str] = ()
    warnings: Sequence[str] = ()
    ungraded: Mapping[str, str] = field(default_factory=dict)  # why the SNR of each of these outputs means little

    def explained(self, cause: Callable[[], str]) -> "Findings":
        """Adds the likely cause, which is looked for only if something is ruined."""
        return replace(self, ruined=[" ".join([*self.ruined, cause()])]) if self.ruined else self

    def __add__(self, other: "Findings") -> "Findings":
        ungraded = {**self.ungraded, **other.ungraded}
        return Findings([*self.ruined, *other.ruined], [*self.warnings, *other.warnings], ungraded)


def final_outputs(session: Runnable) -> Run:
    """Runs a model on a batch. For a component, the outputs are those of the whole pipeline."""
    return lambda batch: batch.judged(session.run(batch.inputs))


def find_ruin(
    fidelity: Fidelity, source: Run, result: Run, samples: Samples, find_ranked: Callable[[], set[str]]
) -> Findings:
    """`fidelity` compares the two models on `samples`, and `find_ranked` names the outputs that a score sorts.

    An output that looks ruined is run again, since it may be random, or a list whose rows have moved.
    Random inputs are unlike real ones, so ruin on them is only a warning.
    """
    outputs = fidelity.results()
    faults = {name: fault for name, output in outputs.items() if (fault := _fault(output))}
    unchecked = {name: output.problem for name, output in outputs.items() if output.problem and name not in faults}
    suspects = [name for name in (*faults, *unchecked) if outputs[name].finite and not outputs[name].is_emptied]
    ranked = find_ranked() if suspects else set()
    matched, boxes = _matched_boxes(source, result, samples.take(_LIST_SAMPLES)) if ranked & {*suspects} else (0, 0)
    by_boxes = [name for name in suspects if boxes and name in ranked]
    for name in by_boxes:
        faults.pop(name, None)
        unchecked.pop(name, None)
    if by_boxes and _is_surely_below(matched / boxes, _FEWEST_MATCHED_BOXES, boxes):
        faults[by_boxes[0]] = f"only {matched} of the two models' {boxes} confident boxes have a partner in the other"
    suspects = [name for name in suspects if name not in by_boxes]
    lists = [name for name in suspects if name in ranked or name in unchecked or outputs[name].varies_in_length]
    for name, pairs in _array_pairs(lists, source, result, samples.take(_LIST_SAMPLES)).items():
        if fault := _ranking_fault(pairs) if name in ranked else _list_fault(pairs):
            faults.setdefault(name, fault)
            unchecked.pop(name, None)
        else:
            unchecked.setdefault(name, "it is a list, and its rows may only have changed places")
    if faults:
        for name, between_runs in _between_two_runs(source, samples.take(_RANDOMNESS_SAMPLES)).items():
            if name in faults and _is_as_noisy(between_runs, outputs[name]):
                unchecked[name] = "it is random, and two runs of the source differ as much"

    inputs = " on random inputs" if samples.is_random else ""
    warnings = [f"Output '{name}' could not be checked{inputs}: {reason}." for name, reason in unchecked.items()]
    ruined = [f"Output '{name}' is ruined{inputs}: {fault}." for name, fault in faults.items() if name not in unchecked]
    ungraded = {name: "it holds integers, such as ids" for name, each in outputs.items() if each.is_discrete}
    ungraded |= dict.fromkeys(by_boxes, "it lists boxes, which BOX_AGREEMENT compares") | unchecked
    return Findings((), [*ruined, *warnings], ungraded) if samples.is_random else Findings(ruined, warnings, ungraded)


def _fault(output: OutputFidelity) -> str | None:
    """How an output is ruined, if its values are compared place by place."""
    if not output.finite:
        return output.problem if output.reference_finite else None
    if output.is_emptied:
        return "on most samples it has under a quarter of the source's rows"
    if output.problem or output.max_error <= _NEGLIGIBLE_ERROR:
        return None
    if output.is_discrete:
        disagrees = _is_surely_below(output.agreement, RUINED_BELOW_AGREEMENT, output.values)
        is_ruined = disagrees and output.snr < RUINED_BELOW_DB
        return f"only {output.agreement:.0%} of its values are the source's" if is_ruined else None
    if output.snr < RUINED_BELOW_DB:
        return f"its SNR is {output.snr:.1f} dB, and under {RUINED_BELOW_DB:g} dB the error is a third of the signal"
    if lost := output.lost_channel:
        channel = f"channel {lost.index} on axis {lost.axis}"
        return f"nothing is left of {channel}, whose SNR is {lost.snr:.1f} dB, though the whole has {output.snr:.1f} dB"
    return None


def _is_surely_below(share: float, limit: float, count: int) -> bool:
    """A one-sided binomial test, since among a few values one or two change by chance."""
    return share < limit - _ONE_SIDED_95 * math.sqrt(limit * (1 - limit) / count)


def _matched_boxes(source: Run, result: Run, samples: Samples) -> tuple[int, int]:
    agreement = BoxAgreement()
    for batch in samples.batches():
        agreement.update(source(batch), result(batch), batch)
    return agreement.counts()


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


def _array_pairs(names: Sequence[str], source: Run, result: Run, samples: Samples) -> Mapping[str, ArrayPairs]:
    """The values of these outputs, from the batches in which both models gave some."""
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in names}
    for batch in samples.batches() if names else ():
        expected, found = source(batch), result(batch)
        for name in found.keys() & names:
            if np.ndim(expected[name]) == np.ndim(found[name]) and np.size(expected[name]) and np.size(found[name]):
                pairs[name].append((np.atleast_1d(expected[name]), np.atleast_1d(found[name])))
    return pairs


def _compared(pairs: ArrayPairs) -> OutputFidelity:
    fidelity = Fidelity()
    for expected, found in pairs:
        fidelity.update({"": expected}, {"": found}, Batch({}, len(expected)))
    return fidelity.results()[""]


def _list_fault(pairs: ArrayPairs) -> str | None:
    """For a list that a threshold selects. One row more or less shifts all the later ones, so each batch is judged
    alone, and by its first row if the two lengths differ."""
    alike = 0
    for expected, found in pairs:
        shared = tuple(slice(None if is_same else 1) for is_same in np.equal(expected.shape, found.shape))
        batch = _compared([(expected[shared], found[shared])])
        alike += batch.agreement >= RUINED_BELOW_AGREEMENT if batch.is_discrete else not _fault(batch)
    is_aligned = all(expected.shape == found.shape for expected, found in pairs)
    if pairs and (_is_surely_below(alike / len(pairs), 0.5, len(pairs)) or (is_aligned and not alike)):
        return f"its rows are unlike the source's in {len(pairs) - alike} of {len(pairs)} batches"
    return None


def _ranking_fault(pairs: ArrayPairs) -> str | None:
    """For a list that is sorted by a score. Ids are compared as sets, and other values once both are sorted."""
    if not pairs:
        return None
    if pairs[0][0].dtype.kind != "f":
        return _shared_ids_fault(pairs)
    leading = []
    for expected, found in pairs:
        shared = tuple(map(slice, np.minimum(expected.shape, found.shape)))
        leading.append((expected[shared], found[shared]))
    faults = [
        _fault(_compared([(np.sort(expected, axis), np.sort(found, axis)) for expected, found in leading]))
        for axis in range(pairs[0][0].ndim)
    ]
    return faults[0] if all(faults) else None


def _shared_ids_fault(pairs: ArrayPairs) -> str | None:
    if all(expected.shape == found.shape and expected.shape[1:] == (1,) for expected, found in pairs):
        return _fault(_compared(pairs))  # each sample's best class alone has no order
    # NonMaxSuppression gives a row of sample, class and box for each entry, so its first column counts up from 0.
    is_selection = all(each.shape[1:] == (3,) and 0 <= each[0, 0] <= each[-1, 0] < len(each) for each, _ in pairs)
    ids = [(_ids(expected, is_selection), _ids(found, is_selection)) for expected, found in pairs]
    shared = sum((expected & found).total() for expected, found in ids)
    count = sum(expected.total() for expected, _ in ids)
    if _is_surely_below(shared / count, _FEWEST_SHARED_IDS, count):
        return f"in any order, only {shared / count:.0%} of the source's ids are in it"
    return None


def _ids(array: np.ndarray, is_selection: bool) -> Counter[tuple[int, ...]]:
    """A ranking's entries, each with the sample that it belongs to."""
    rows = array.reshape(len(array) if array.ndim > 1 else 1, -1).tolist()
    if is_selection:
        return Counter(map(tuple, rows))
    return Counter((sample, id) for sample, row in enumerate(rows) for id in row)
