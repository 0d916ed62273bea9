"""What each layer kept, in the graph's order."""

from np_cli.models.onnx.layers import OnnxLayer
from np_cli.prune.blocks import Block
from np_cli.prune.low_rank import Factorable
from np_cli.prune.pruner import Pruner
from np_cli.prune.sites import Plan
from np_cli.summaries.graph_prune import PrunedLayer


def pruned_layers(pruner: Pruner, plan: Plan) -> list[PrunedLayer]:
    tokens, rows = pruner.token_counts(plan), list[tuple[OnnxLayer, str, int, int]]()
    gone = {layer for site, count in plan.items() if isinstance(site, Block) and not count for layer in site.nodes}
    gone |= {site.reader.head for site, count in plan.items() if isinstance(site, Block) and not count}
    for site, count in plan.items():
        if isinstance(site, Block):
            rows.append((site.reader, site.method, site.count, count))
        elif isinstance(site, Factorable):
            full = min(site.count, site.layer.fan_in)
            rows += [(site.layer, site.method, full, min(count, full))] * (site.layer.head not in gone)
        else:
            rows.append((site.attention.reader, site.method, pruner.whole[site], tokens[site]))
    rows.sort(key=lambda row: pruner.graph.layers.index(row[0]))
    return [PrunedLayer(layer.members[0].id if layer.members else None, layer.name, *rest) for layer, *rest in rows]  # type: ignore[arg-type]
