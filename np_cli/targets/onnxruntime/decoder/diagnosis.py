"""Why quantizing has ruined a decoder, as far as its precisions and its layers' errors show."""

from collections.abc import Mapping

from np_cli.formats.format import Granularity
from np_cli.formats.schemes import CalibrationMethod
from np_cli.models.quality import RUINED_BELOW_DB
from np_cli.quantize.graph.kernels import PER_TENSOR_MATMULS, Assignments

_CLIPPING = (CalibrationMethod.PERCENTILE, CalibrationMethod.MOVING_AVERAGE_MINMAX)


def likely_cause(assigned: Assignments, snrs: Mapping[str, float | None]) -> str:
    """Sentences that give the cause, and what to try. `snrs` are of the layers' outputs, by name and in order."""
    harmed = next(((name, snr) for name, snr in snrs.items() if snr is not None and snr < RUINED_BELOW_DB), None)
    if harmed is None:
        return _of_precisions(assigned)
    name, snr = harmed
    where = f"The first ruined layer is {name}, at {snr:.1f} dB: `mixed_precision` can leave it in float."
    return f"{_of_precisions(assigned)} {where}"


def _of_precisions(assigned: Assignments) -> str:
    precisions = [each.precision for each in assigned.values() if each.precision]
    methods = {method.method for each in precisions for method in (each.weight_range, each.activation_range) if method}
    if clipping := next((method for method in _CLIPPING if method in methods), None):
        return f"The likely cause is {clipping}, which clips the largest values. Try `calibration_method: MINMAX`."
    if any(each.kernel in PER_TENSOR_MATMULS for each in assigned.values()):
        return (
            "The likely cause is one activation range for all tokens, which a few huge values stretch. "
            "Try W8-A8_dynamic with TOKEN activations."
        )
    if any(each.weights.bits == 4 for each in precisions):
        return (
            "The likely cause is rounding each weight to the nearest level of 4 bits. "
            "Quantize the blocks with `advanced_quantize` first, or try W8-A8_dynamic."
        )
    if any(each.weights.granularity is Granularity.TENSOR for each in precisions):
        return "The likely cause is one scale for a whole weight. Try `granularity: CHANNEL`."
    return "The likely cause is a few very sensitive layers, which `np analyze sensitivity` ranks. Leave them in float."
