"""Why quantizing ruined a model on its own calibration samples."""

from np_cli.data.samples import Samples
from np_cli.measure.causes import outlier_sample
from np_cli.models.layers import AnyLayer
from np_cli.progress import Progress
from np_cli.quantize.graph.check import CURE
from np_cli.quantize.graph.quantizer import Mix, Quantizer
from np_cli.quantize.graph.sensitivity import NothingQuantized, layer_errors

_TRIED_SAMPLES = 4  # each runs once for every layer
_MOST_NAMED = 3
_MOST_OF_THE_ERROR = 0.8


def likely_cause(quantizer: Quantizer[AnyLayer], mix: Mix, samples: Samples, progress: Progress) -> str:
    if cause := outlier_sample(samples):
        return cause
    try:
        errors = layer_errors(quantizer, mix, samples.take(_TRIED_SAMPLES), progress)
    except NothingQuantized:
        return CURE
    ranked = sorted(((error.noise, layer) for (layer, _), error in errors.items()), key=lambda each: -each[0])
    total = sum(noise for noise, _ in ranked)
    for count in range(1, _MOST_NAMED + 1):
        share = sum(noise for noise, _ in ranked[:count]) / (total or 1.0)
        layers = [layer for _, layer in ranked[:count]]
        if share >= _MOST_OF_THE_ERROR and all(layer.members for layer in layers):
            names = ", ".join(name for layer in layers for name in layer.module_names)
            rules = ", ".join(f'"{layer.members[0].id}": null' for layer in layers)
            return (
                f"The likely cause: {share:.0%} of the error comes from {names}. To leave that in float, write "
                f"`mixed_precision: {{by_module: {{{rules}}}}}` in this step's block of run.detail.yaml."
            )
    return f"The error is spread over many layers. {CURE}"
