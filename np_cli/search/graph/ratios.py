"""Giving each candidate its share of the modules."""

from collections.abc import Mapping

from np_cli.formats.precision import Precision
from np_cli.models.layers import AnyLayer
from np_cli.quantize.graph.quantizer import Mix
from np_cli.quantize.graph.trials import LayerOption


def mix_by_ratio(ratios: Mapping[Precision | None, float], errors: Mapping[LayerOption[AnyLayer], float]) -> Mix:
    """The candidate that measures most faithful goes first, and takes the modules that gain most from it."""
    waiting = list(dict.fromkeys(layer for layer, _ in errors))
    sizes = {layer: len(layer.module_names) for layer in waiting}  # joined q, k and v count as three
    *better, worst = sorted(ratios, key=lambda precision: sum(errors[layer, precision] for layer in waiting))
    modules, mix, owed = sum(sizes.values()), {}, 0.0
    for precision in better:
        owed += ratios[precision] / sum(ratios.values()) * modules
        gains = {layer: (errors[layer, worst] - errors[layer, precision]) / sizes[layer] for layer in waiting}
        for layer in sorted(waiting, key=gains.__getitem__, reverse=True):
            if sizes[layer] <= round(owed + 1e-9):
                mix[layer.key] = precision
                owed -= sizes[layer]
        waiting = [layer for layer in waiting if layer.key not in mix]
    return mix | {layer.key: worst for layer in waiting}
