"""The output check: a quantized model's outputs beside its source's."""

from np_cli.errors import StepError
from np_cli.models.fidelity import Fidelity
from np_cli.models.quality import describe_snr
from np_cli.summaries.graph_quantize import OutputCheck, OutputFigures

CHECKED_SAMPLES = 8
MOST_JUDGING_SAMPLES = 256  # of a budget: for its search, and as many again for its confirmation
CURE = "Try a gentler scheme or calibration method, or leave the last layers in float under `mixed_precision`."


def output_figures(fidelity: Fidelity, random_inputs: bool, cure: str = CURE) -> dict[str, OutputFigures]:
    """The figures of the outputs that can be compared. Raises StepError for one that is no longer finite."""
    outputs = fidelity.results()
    for name, output in outputs.items():
        if not output.finite and output.reference_finite:
            inputs = " on random inputs" if random_inputs else ""
            raise StepError(f"The result was discarded: its output '{name}' is not finite{inputs}.", cure)
    compared = {name: each for name, each in outputs.items() if not each.problem}
    return {name: OutputFigures(o.snr, o.worst_channel_snr, o.agreement) for name, o in compared.items()}


def describe_check(check: OutputCheck) -> list[str]:
    """A highlight for the worst output, if any could be compared."""
    if not check.outputs:
        return []
    graded = [name for name in check.outputs if name not in (check.ungraded or {})]
    snr, name = min((check.outputs[name].snr or 0.0, name) for name in graded or check.outputs)
    figure = f"SNR of {name}: {snr:.1f} dB on {check.samples} {'random inputs' if check.random_inputs else 'samples'}"
    return [f"{figure} ({describe_snr(snr)})" if graded and not check.random_inputs else figure]
