"""What tracing records that inference does not need."""

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from np_cli.models.program.running import operator
from np_cli.optimize.handlers.program.rules import Program, erase, require_same_layout, rule
from np_cli.optimize.rewrite.nodes import known, require

_MATH = ("add", "sub", "mul", "div")
_STRIDING = ("expand", "numpy_T", "permute", "select", "slice", "t", "transpose", "unsqueeze")


@rule(
    "RemoveGraphAssertsPass",
    *("_assert_async", "_assert_scalar", "_assert_tensor_metadata"),
    *("sym_constrain_range", "sym_constrain_range_for_size"),
)
def remove_assertion(program: Program, node: fx.Node) -> None:
    """Drops assertions and range constraints."""
    require(not node.users, "its result is read")
    erase(node)


@rule("RemoveBatchNormTracking", "add_", "add")
def remove_batch_norm_tracking(program: Program, node: fx.Node) -> None:
    """Drops the update of `num_batches_tracked`, when nothing reads the count."""
    counter = node.args[0]
    name = known(program.stored_name(counter), "not a buffer")
    require(name.rpartition(".")[2] == "num_batches_tracked" and len(counter.users) == 1, "not an unread counter")
    if node.users:  # a functional program returns the new count
        output, specs = node.graph.output_node(), program.signature.output_specs
        places = [index for index, value in enumerate(output.args[0]) if value is node]
        require(list(node.users) == [output], "the count is read")
        require([specs[index].kind for index in places] == [OutputKind.BUFFER_MUTATION], "the count is an output")
        output.args = (tuple(value for value in output.args[0] if value is not node),)
        del specs[places[0]]
    erase(node)


@rule("RemoveDisabledAutocastWrapper", "wrap_with_autocast")
def remove_disabled_autocast(program: Program, node: fx.Node) -> None:
    """Inlines an autocast region that is switched off."""
    _, _, enabled, _, holder, *arguments = node.args
    require(not enabled, "it is switched on")
    graph, owner = node.graph, node.graph.owning_module
    region = getattr(owner, holder.target)
    copies = dict(zip(region.graph.find_nodes(op="placeholder"), arguments, strict=True))
    with graph.inserting_before(node):
        results = graph.graph_copy(region.graph, copies)
    for inner in region.graph.find_nodes(op="get_attr"):  # regions inside it move out too
        copies[inner].target = f"{holder.target}_{inner.target}"
        setattr(owner, copies[inner].target, getattr(region, inner.target))
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    erase(node)
    delattr(owner, holder.target)


@rule("RemovePositive", "positive")
def remove_positive(program: Program, node: fx.Node) -> None:
    """Drops unary plus."""
    node.replace_all_uses_with(node.args[0])
    erase(node)


@rule("AdjustNonContiguousConstantMathInput", *_MATH)
def make_constant_contiguous(program: Program, node: fx.Node) -> None:
    """Makes a strided constant operand of arithmetic contiguous."""
    strided = [source for source in node.all_input_nodes if _is_strided_constant(program, source)]
    require(strided, "no operand is a strided constant")
    constant = strided[0]
    with constant.meta["val"].fake_mode:
        packed = constant.meta["val"].contiguous()
    name = program.stored_name(constant)
    readers = list(constant.users) if name else [node]
    for reader in readers:
        require(operator(reader) in _MATH, "another reader may rely on its strides")
        args, kwargs = fx.map_arg((reader.args, reader.kwargs), lambda source: packed if source is constant else source)
        require_same_layout(reader, reader.target, args, kwargs)

    if name:
        store = program.state if name in program.state else program.constants
        tensor = store[name].detach().contiguous()
        is_parameter = isinstance(store[name], torch.nn.Parameter)
        store[name] = torch.nn.Parameter(tensor, store[name].requires_grad) if is_parameter else tensor
        constant.meta["val"] = packed
        return
    with node.graph.inserting_before(node):
        copy = node.graph.call_function(torch.ops.aten.contiguous.default, (constant,))
    copy.meta = {**constant.meta, "val": packed}
    node.replace_input_with(constant, copy)


def _is_strided_constant(program: Program, node: fx.Node) -> bool:
    origin = node
    while operator(origin) in _STRIDING and len(origin.all_input_nodes) == 1:
        origin = origin.args[0]
    return program.stored_name(origin) is not None and not node.meta["val"].is_contiguous()
