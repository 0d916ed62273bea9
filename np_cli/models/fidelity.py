"""How closely one model's outputs follow another's, batch by batch, without padding or filler samples."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from np_cli.data.samples import Batch, Tensors
from np_cli.errors import StepError
from np_cli.models.error_measures import (
    Channel,
    ChannelErrors,
    Magnitudes,
    RunningMoments,
    cosines,
    kl_divergences,
    snr_db,
)
from np_cli.models.session import Runnable

ERROR_PERCENTILE = 99.9
MIN_EXPORT_SNR, MIN_HALF_SNR = 50.0, 25.0  # of an export against PyTorch, in float32 and in float16
_EMPTIED_SHARE = 0.25
_FEWEST_EMPTIED = 4  # batches; a short list may lose its rows to a threshold by chance


@dataclass(frozen=True)
class OutputFidelity:
    """When the outputs cannot be compared, `problem` says why and every measure is at its worst."""

    snr: float = -math.inf
    worst_channel_snr: float = -math.inf
    lost_channel: Channel | None = None
    mse: float = math.inf
    mae: float = math.inf
    kld: float = math.inf
    cosine: float = -1.0
    agreement: float = 0.0
    kurtosis: float = math.inf
    pctl_max: float = math.inf
    max_error: float = math.inf
    finite: bool = True  # False for NaN in either model, or an infinity in only one
    reference_finite: bool = True  # False when the reference itself gave NaN
    problem: str | None = None
    values: int = 0  # how many were compared
    is_discrete: bool = False
    varies_in_length: bool = False  # its shape follows the inputs' values, as a list of detections does
    is_emptied: bool = False  # on most samples it is far shorter than the source's


class Fidelity:
    def __init__(self) -> None:
        self._outputs: dict[str, _OutputSums] = {}

    @classmethod
    def of(cls, model: Runnable, expected: Iterable[tuple[Batch, Tensors]]) -> "Fidelity":
        """Runs a model on each batch, and compares its outputs with those that are expected."""
        fidelity = cls()
        for batch, reference in expected:
            fidelity.update(batch.judged(reference), batch.judged(model.run(batch.inputs)), batch)
        return fidelity

    def update(self, reference: Tensors, actual: Tensors, batch: Batch) -> None:
        """Counts each of the reference's numeric outputs; strings, sequences and maps are passed over."""
        for name, expected in reference.items():
            if not isinstance(expected, np.ndarray) or expected.dtype.kind in "OSU" or name in batch.unscored:
                continue
            if name not in self._outputs:
                self._outputs[name] = _OutputSums()
            sums, found = self._outputs[name], actual.get(name)
            if found is None:
                sums.failure = OutputFidelity(problem="the output is missing")
                continue
            sums.lengths.update(expected, found, batch)
            if np.shape(found) != expected.shape:
                problem = f"its shape is {list(np.shape(found))}, and the source's is {list(expected.shape)}"
                sums.failure = sums.failure or OutputFidelity(problem=problem)
            else:
                for pair in zip(counted_parts(name, expected, batch), counted_parts(name, found, batch), strict=True):
                    sums.update(*pair, by_token=_is_by_token(name, expected, batch))

    def results(self) -> dict[str, OutputFidelity]:
        return {name: sums.result() for name, sums in self._outputs.items()}

    def require_match(self, min_snr: float, fix: str, subject: str = "The ONNX export") -> float:
        """Returns the worst output's SNR, or raises StepError if that is too low."""
        name, worst = min(self.results().items(), key=lambda pair: pair[1].snr)
        if worst.snr < min_snr:
            finding = worst.problem or f"its SNR is {worst.snr:.1f} dB, under {min_snr:g}"
            raise StepError(f"{subject} does not match the PyTorch model at '{name}': {finding}.", fix)
        return worst.snr


def _is_by_token(name: str, output: np.ndarray, batch: Batch) -> bool:
    if batch.token_mask is None or output.shape[:2] != batch.token_mask.shape:
        return False
    return output.ndim > 2 if batch.token_outputs is None else name in batch.token_outputs


def counted_parts(name: str, output: np.ndarray, batch: Batch) -> Iterator[np.ndarray]:
    """The parts of an output that count, each with samples or tokens along its first axis."""
    if batch.token_mask is not None and _is_by_token(name, output, batch):
        real, mask = output[: batch.size], batch.token_mask[: batch.size].astype(bool)
        if output.ndim == 2:  # one score a token, such as where an answer starts
            yield from (row[tokens][None] for row, tokens in zip(real, mask, strict=True))
        else:
            yield real[mask]
        return
    rows = next((len(array) for array in batch.inputs.values() if np.ndim(array)), None)
    if output.ndim and len(output) == rows:
        yield output[: batch.size] if output.ndim > 1 else output[: batch.size, None]
    else:
        yield output.reshape(1, -1) if output.ndim < 2 else output


def class_rows(array: np.ndarray) -> np.ndarray:
    """One row for each decision. Classes lie along axis 1 of an image-shaped output, and otherwise along the last."""
    moved = np.moveaxis(array, 1, -1) if array.ndim > 3 else array
    return moved.reshape(-1, moved.shape[-1])


def _top_class(scores: np.ndarray, probabilities: bool = False) -> np.ndarray:
    """The best class along the last axis. A lone score chooses between 0 and 1."""
    if scores.shape[-1] == 1:
        return (scores[..., 0] > (0.5 if probabilities else 0)).astype(np.int64)
    return scores.argmax(axis=-1)


class _Mean:
    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def update(self, values: np.ndarray) -> None:
        self.total += float(values.sum())
        self.count += values.size

    def value(self, if_empty: float = 0.0) -> float:
        return self.total / self.count if self.count else if_empty


class _Lengths:
    """How the size of one output varies between batches, and between the two models."""

    def __init__(self) -> None:
        self.varies = False
        self._by_input_shapes: dict[tuple[tuple[int, ...], ...], tuple[int, ...]] = {}
        self._filled = self._emptied = 0

    def update(self, reference: np.ndarray, actual: np.ndarray, batch: Batch) -> None:
        if input_shapes := tuple(np.shape(array) for array in batch.inputs.values()):
            self.varies |= self._by_input_shapes.setdefault(input_shapes, reference.shape) != reference.shape
        self._filled += bool(reference.size)
        self._emptied += bool(np.size(actual) < _EMPTIED_SHARE * reference.size)

    def is_emptied(self) -> bool:
        return self._emptied >= _FEWEST_EMPTIED and self._emptied > self._filled / 2


class _OutputSums:
    """The running sums of one output."""

    def __init__(self) -> None:
        self.failure: OutputFidelity | None = None
        self._signal, self._noise, self._absolute = _Mean(), _Mean(), _Mean()
        self._kld, self._cosine, self._agreement = _Mean(), _Mean(), _Mean()
        self._moments, self._magnitudes = RunningMoments(), Magnitudes()
        self.lengths = _Lengths()
        self._channels: dict[int, ChannelErrors | None] = {}  # along axis 1 and the last, since either may hold them
        self._is_discrete = False
        self._is_distribution = True
        self._is_sequence = False  # [batch, positions, channels], as a long axis 1 suggests
        # A lone score is a probability if the reference's never leaves 0 to 1, which is known only at the end.
        self._agreement_of_probabilities = _Mean()
        self._within_unit_range = True

    def update(self, reference: np.ndarray, actual: np.ndarray, by_token: bool) -> None:
        if not reference.size or (self.failure and not self.failure.finite):
            return
        self._is_discrete = discrete = reference.dtype.kind in "iub"
        reference, actual = reference.astype(np.float64), actual.astype(np.float64)
        scores = class_rows(reference), class_rows(actual)
        if not (np.isfinite(reference).all() and np.isfinite(actual).all()):
            shared = np.isinf(reference) & (reference == actual)  # such as masked logits
            if not ((np.isfinite(reference) & np.isfinite(actual)) | shared).all():
                sound = not np.isnan(reference).any()
                problem = "it holds NaN or infinity" if sound else "the source model's holds NaN"
                self.failure = OutputFidelity(finite=False, reference_finite=sound, problem=problem)
                return
            scores = scores[0].clip(-1e30, 1e30), scores[1].clip(-1e30, 1e30)
            reference, actual = np.where(shared, 0, reference), np.where(shared, 0, actual)
        self._update_errors(reference, actual - reference, by_token)
        self._cosine.update(cosines(reference.reshape(len(reference), -1), actual.reshape(len(actual), -1)))
        self._kld.update(kl_divergences(*scores))
        self._within_unit_range &= bool(not discrete and reference.min() >= 0 and reference.max() <= 1)
        self._is_distribution &= self._within_unit_range and np.allclose(scores[0].sum(axis=-1), 1, atol=1e-2)
        self._agreement.update(reference == actual if discrete else _top_class(scores[0]) == _top_class(scores[1]))
        if self._within_unit_range:
            self._agreement_of_probabilities.update(_top_class(scores[0], True) == _top_class(scores[1], True))

    def _update_errors(self, reference: np.ndarray, error: np.ndarray, by_token: bool) -> None:
        signal, noise, absolute = reference * reference, error * error, np.abs(error)
        self._signal.update(signal)
        self._noise.update(noise)
        self._absolute.update(absolute)
        self._magnitudes.update(absolute)
        self._moments.update(error)
        self._is_sequence = reference.ndim == 3 and reference.shape[1] > reference.shape[2]
        for axis in {-1} if by_token or reference.ndim == 2 else {1, -1}:
            size = reference.shape[axis]
            channels = self._channels.setdefault(axis, ChannelErrors(axis, size))
            if channels and channels.size == size:
                channels.update(signal, noise)
            else:
                self._channels[axis] = None  # an axis whose size varies does not hold channels

    def result(self) -> OutputFidelity:
        return replace(
            self.failure or self._measures(),
            varies_in_length=self.lengths.varies,
            is_emptied=self.lengths.is_emptied(),
        )

    def _measures(self) -> OutputFidelity:
        snr = snr_db(self._signal.total, self._noise.total)
        axes = [channels for channels in self._channels.values() if channels]
        worst_channel_snr = min([snr, *(worst.snr for channels in axes if (worst := channels.worst()))])
        # The probability of an unlikely class may double, and decide nothing. One position among many is no channel.
        lost = (
            [] if self._is_distribution else [each.lost() for each in axes if each.axis != 1 or not self._is_sequence]
        )
        agreement = self._agreement_of_probabilities if self._within_unit_range else self._agreement
        return OutputFidelity(
            snr=snr,
            worst_channel_snr=worst_channel_snr,
            lost_channel=next(filter(None, lost), None),
            mse=self._noise.value(),
            mae=self._absolute.value(),
            kld=self._kld.value(),
            cosine=self._cosine.value(if_empty=1.0),
            agreement=agreement.value(if_empty=1.0),
            kurtosis=self._moments.kurtosis(),
            pctl_max=self._magnitudes.percentile(ERROR_PERCENTILE),
            max_error=self._magnitudes.largest,
            values=self._signal.count,
            is_discrete=self._is_discrete,
        )
