"""Reading a program's operators, and running it on its example inputs."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree


def operator(node: Any) -> str | None:
    """`add_` for `aten.add_.Tensor`; a higher-order operator's own name; None for anything else."""
    if not isinstance(node, fx.Node) or getattr(node.target, "namespace", None) not in ("aten", "higher_order"):
        return None
    return node.target.__name__.partition(".")[0]


def run_program(program: ExportedProgram) -> list[Any]:
    """The outputs on the program's example inputs, leaving its buffers and the random state as they are."""
    examples, stored = iter(example_inputs(program)), {**program.state_dict, **program.constants}
    arguments = []
    for spec in program.graph_signature.input_specs:
        value = next(examples) if spec.kind is InputKind.USER_INPUT else stored[spec.target]
        may_change = isinstance(value, torch.Tensor) and spec.kind is not InputKind.PARAMETER
        arguments.append(value.clone() if may_change else value)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outputs = fx.Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
    specs = program.graph_signature.output_specs
    return [value for value, spec in zip(outputs, specs, strict=True) if spec.kind is OutputKind.USER_OUTPUT]


def example_inputs(program: ExportedProgram) -> list[Any]:
    """One for each of the user's inputs. A program saved without any gets ones, at its traced sizes."""
    if program.example_inputs:
        return _pytree.tree_leaves(program.example_inputs)
    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    traced = [node.meta["val"] for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.ones(list(map(concrete, value.shape)), dtype=value.dtype)
        return value.node.hint if isinstance(value, torch.SymInt) else value

    return list(map(concrete, traced))
