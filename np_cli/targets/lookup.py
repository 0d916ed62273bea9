"""Which target's graphs an experiment makes, and which runtime opens a file. Nothing heavy is imported."""

from collections.abc import Sequence
from pathlib import Path

from np_cli.errors import first_names
from np_cli.targets.graphs import DecoderBackend, GraphSupport
from np_cli.targets.table import DEFAULT_TARGET, TARGETS, find_target
from np_cli.targets.target import Target

_MOST_NAMED = 5


def graph_target(name: str) -> Target:
    """The target itself, or the default one if it takes no graphs, since some checkpoints are measured as graphs."""
    target = find_target(name)
    return target if target.graphs else find_target(DEFAULT_TARGET)


def graph_support(name: str) -> GraphSupport:
    graphs = graph_target(name).graphs
    assert graphs is not None
    return graphs


def graph_suffixes() -> list[str]:
    """The suffix of each target's graph file."""
    return [Path(target.graphs.file).suffix for target in TARGETS.values() if target.graphs]


def model_suffixes() -> list[str]:
    """Those, and the suffix of each file that holds a whole language model."""
    whole = (target.checkpoints for target in TARGETS.values() if target.checkpoints)
    return graph_suffixes() + [Path(each.file).suffix for each in whole if each.file and each.is_one_file]


def decoder_backend(name: str) -> DecoderBackend:
    decoders = graph_support(name).decoders
    assert decoders is not None  # `check_target` has refused the model otherwise
    return decoders


def target_of_file(path: Path) -> Target:
    """The target whose graph files have this suffix, or else the default one."""
    suffix = path.suffix.lower()
    own = (target for target in TARGETS.values() if target.graphs and Path(target.graphs.file).suffix == suffix)
    return next(own, find_target(DEFAULT_TARGET))


def graph_file(folder: Path) -> Path | None:
    """The file of the model that a task stored in a folder, if that is one graph."""
    files = (folder / target.graphs.file for target in TARGETS.values() if target.graphs)
    return next(filter(Path.exists, files), None)


def in_any_form(graph: Path) -> Path:
    """An ONNX file's path, or that of the runtime's own file which stands in its place."""
    return next(filter(Path.exists, map(graph.with_suffix, graph_suffixes())), graph)


def unreachable_handlers(handlers: Sequence[str], target: str) -> list[str]:
    """A warning that names the handlers which cannot reach the target, if there are any."""
    listed = [name for name in handlers if name not in graph_support(target).handlers]
    if not listed:
        return []
    names = first_names(listed, _MOST_NAMED)
    problem = f"{names} cannot reach the target {target}, which lowers the PyTorch program and never sees ONNX."
    return [f"{problem} Remove {'them' if listed[1:] else 'it'} from `pattern_handlers`."]
