"""The steps that run.yaml can name: one declaration here, and one adapter of the same name in np_cli.steps."""

from np_cli.config.steps.advanced_quantize import ADVANCED_QUANTIZE
from np_cli.config.steps.ffn_quantize import FFN_QUANTIZE
from np_cli.config.steps.graph_optimize import GRAPH_OPTIMIZE
from np_cli.config.steps.graph_prune import GRAPH_PRUNE
from np_cli.config.steps.graph_quantize import GRAPH_QUANTIZE
from np_cli.config.steps.kind import AnyKind
from np_cli.config.steps.mixed_precision_search import MIXED_PRECISION_SEARCH
from np_cli.config.steps.roofline import ROOFLINE

STEP_KINDS: dict[str, AnyKind] = {
    kind.name: kind
    for kind in (
        ADVANCED_QUANTIZE,
        GRAPH_OPTIMIZE,
        GRAPH_PRUNE,
        GRAPH_QUANTIZE,
        FFN_QUANTIZE,
        ROOFLINE,
        MIXED_PRECISION_SEARCH,
    )
}
