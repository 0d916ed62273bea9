"""Why a result is ruined, as far as its data can tell. Each function returns sentences for the user, or None."""

from collections import defaultdict

import numpy as np

from np_cli.data.samples import Samples

_COMPARED_SAMPLES = 32
_MOST_SAMPLES = 1024
_UNLIKE_RATIO = 2.0
_OUTLIER_RATIO = 20.0


def unlike_sets(calibration: Samples, evaluation: Samples) -> str | None:
    """Names an input whose scale differs between the two sets, so that its calibrated range is too wide or clips."""
    seen, met = _extremes(calibration.take(_COMPARED_SAMPLES)), _extremes(evaluation.take(_COMPARED_SAMPLES))
    for name in seen.keys() & met.keys():
        # Medians, so that one odd sample is not taken for the whole set.
        (seen_low, seen_high), (met_low, met_high) = np.median(seen[name], axis=0), np.median(met[name], axis=0)
        seen_width, met_width = seen_high - seen_low, met_high - met_low
        if min(seen_width, met_width) <= 0:
            continue
        if seen_width / met_width > _UNLIKE_RATIO:
            difference = f"calibration values of '{name}' are {seen_width / met_width:.3g} times the evaluation's"
        elif met_width / seen_width > _UNLIKE_RATIO:
            difference = f"evaluation values of '{name}' are {met_width / seen_width:.3g} times the calibration's"
        elif max(seen_low - met_low, met_high - seen_high) > seen_width / _UNLIKE_RATIO:
            difference = f"evaluation values of '{name}' lie outside the calibration's"
        else:
            continue
        return (
            f"The likely cause: the {difference}. A typical calibration sample runs from {seen_low:.3g} to "
            f"{seen_high:.3g}, and an evaluation sample from {met_low:.3g} to {met_high:.3g}. Scale both sets as the "
            "model expects."
        )
    return None


def outlier_sample(calibration: Samples) -> str | None:
    """Names an input with one sample of huge values, which widens every calibrated range."""
    for name, extremes in _extremes(calibration.take(_MOST_SAMPLES)).items():
        peaks = np.abs(extremes).max(axis=1)
        if peaks.max() > _OUTLIER_RATIO * np.median(peaks) > 0:
            return (
                f"The likely cause: a calibration sample of '{name}' reaches {peaks.max():.3g}, and a typical one "
                f"{np.median(peaks):.3g}. Remove or rescale such samples, or use a dynamic scheme."
            )
    return None


def _extremes(samples: Samples) -> dict[str, np.ndarray]:
    """For each float input, [samples, 2]: the lowest and the highest value of each sample."""
    found: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for batch in samples.batches():
        for name, array in batch.inputs.items():
            if array.dtype.kind == "f" and array.size:
                rows = array[: batch.size] if array.ndim > 1 else [array]
                found[name] += [(float(row.min()), float(row.max())) for row in rows]
    return {name: np.array(pairs) for name, pairs in found.items()}
