"""What a target consists of. It is plain data, which `np validate` reads without importing anything heavy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from keyword import iskeyword
from pathlib import Path

from np_cli.quantize.llm.settings import CheckpointSupport
from np_cli.search.kernels import KernelTable
from np_cli.search.settings import Engine
from np_cli.targets.graphs import GraphSupport


@dataclass(frozen=True)
class MixSupport:
    """What a server says about the search's mixes. Code is named as `module:name`, and is loaded when it is needed."""

    kernels: KernelTable
    exporter: str  # writes a mix as a checkpoint
    command: str  # gives the ServeCommand of a mix
    timer: str  # serves a checkpoint in a fresh engine, and gives its Speed
    loaders: Mapping[str, str]  # of the formats that transformers cannot load, by `quant_method`


@dataclass(frozen=True)
class Target:
    name: str
    title: str  # as messages name its runtime
    library: str  # the Python package of that runtime
    usual_steps: str  # of a new experiment
    graphs: GraphSupport | None = None  # None if it takes no graph step
    extra: str | None = None  # np's extra that installs the library
    checkpoints: CheckpointSupport | None = None  # None if it runs no checkpoint itself
    engine: Engine | None = None  # if the mixed-precision search can evaluate in its runtime
    package: str | None = None  # what pip calls the library, if that is another name
    loading: Callable[[Path], str] | None = None  # the code or command that loads an export, given its folder
    language_cases: tuple[
        Mapping[str, object], ...
    ] = ()  # what `np optimize` tries for a language model, likeliest first
    is_timed_here: bool = True  # if not, its speed on this machine says little, and `np optimize` tries it only by name

    @property
    def is_installed(self) -> bool:
        return not self.extra or find_spec(self.library) is not None

    @property
    def installed_version(self) -> str | None:
        return next((each.version for each in distributions(name=self.package or self.library)), None)

    @property
    def runs_checkpoints_alone(self) -> bool:
        """Whether nothing else can measure what advanced_quantize makes for it."""
        return bool(self.checkpoints and self.checkpoints.is_one_file)


def variable_for(file: Path) -> str:
    """What a target's `loading` calls the model of a file."""
    return file.stem if file.stem.isidentifier() and not iskeyword(file.stem) else "model"
