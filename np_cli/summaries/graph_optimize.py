"""The summary of graph_optimize, for each kind of model."""

from dataclasses import dataclass

from np_cli.summaries.stored import optional


@dataclass(frozen=True)
class OptimizeSummary:
    """The summary of optimizing one ONNX graph."""

    nodes_before: int
    nodes_after: int
    fired: dict[str, int]  # how many rewrites each handler made
    rejected_handlers: list[str]
    not_applicable: list[str]  # chosen handlers that act on a PyTorch program, when the input is already ONNX
    program_nodes: list[int] | None  # of the PyTorch program, before and after its handlers
    proof: str  # what the output check compared
    proof_snr_db: float | None
    proof_input_shapes: list[dict[str, list[int]]]

    def highlight(self) -> str:
        return f"{self.nodes_before} nodes became {self.nodes_after}; {self.proof}"


@dataclass(frozen=True)
class OptimizedProgram:
    """The summary of optimizing a PyTorch program. The optional fields are absent if no handler could act."""

    fired: dict[str, int]
    not_applicable: list[str]
    nodes_before: int | None = optional()
    nodes_after: int | None = optional()
    rejected_handlers: list[str] | None = optional()
    proof: str | None = optional()


@dataclass(frozen=True)
class OptimizedComponents:
    """The summary of optimizing a model of several graphs."""

    components: dict[str, OptimizeSummary]
