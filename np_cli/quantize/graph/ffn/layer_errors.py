"""Each linear layer of a result, with its precision and its error."""

from functools import partial
from pathlib import Path

from np_cli.data.samples import Samples
from np_cli.models.onnx.files import load_graph
from np_cli.models.onnx.modules import members
from np_cli.progress import Progress
from np_cli.quantize.graph.ffn.layers import find_matmuls
from np_cli.quantize.graph.layer_errors import output_snrs
from np_cli.quantize.graph.observe import Tap, observing
from np_cli.summaries.graph_quantize import LayerRow


def layer_rows(source: Path, result: Path, samples: Samples | None, device: str, progress: Progress) -> list[LayerRow]:
    """Without samples there are no errors, and neither model is run."""
    before, after = load_graph(source), load_graph(result)
    layers = find_matmuls(after).layers
    known = {value.name for node in before.graph for value in node.outputs}
    taps = {
        layer: Tap(str(layer.output.name), -1)
        for layer in layers
        if layer.output.name in known and layer.is_observable_in(after)
    }
    models = [partial(observing, each, device=device, progress=progress) for each in (before, after)]
    snrs = output_snrs(models[0], models[1], list(taps.values()), samples) if samples else {}
    return [
        LayerRow(
            next((member.id for member in members(layer.head)), -1),
            layer.name,
            "LINEAR",
            layer.shape,
            layer.weight.parameter.precision,
            "" if layer.bias else "it has no bias, so it is not an FFN",
            snrs.get(taps[layer]) if layer in taps else None,
        )
        for layer in layers
    ]
