import onnx_ir as ir
import pytest
import torch
from torch import nn

from np_cli.models.onnx import modules
from np_cli.models.program.to_onnx import capture, convert
from np_cli.optimize.graph import rewrite_graph
from np_cli.optimize.handlers.catalog import GRAPH_HANDLERS
from np_cli.targets.lookup import graph_support
from tests.optimize.handlers.graphs import parse, rewrite


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.norm = nn.Linear(4, 6), nn.Linear(4, 6, bias=False), nn.LayerNorm(4)

    def forward(self, x):
        x = self.norm(x)
        return self.query(x) + self.key(x).transpose(0, 1).reshape(2, 2, 6) + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(9, 4), nn.ModuleList([Block()])

    def forward(self, ids):
        return self.blocks[0](self.table(ids))


@pytest.fixture(scope="module")
def exported():
    return ir.to_proto(convert(capture(Net().eval(), {"ids": torch.ones(2, 2, dtype=torch.int64)})))


def labelled(proto):
    model = ir.from_proto(proto.__deepcopy__())
    modules.label_modules(model)
    return model


def everyone(model):
    return sorted({member for node in model.graph.all_nodes() for member in modules.members(node)})


def test_names_are_pytorch_module_paths_and_plumbing_has_none(exported):
    model = labelled(exported)
    names = ["table", "blocks.0.norm", "blocks.0.query", "blocks.0.key", "blocks.0.add", "blocks.0.add_1"]
    assert everyone(model) == list(enumerate(names))
    query = [node.op_type for node in model.graph if modules.members(node) == ((2, "blocks.0.query"),)]
    assert query == ["MatMul", "Add"]
    assert not any(modules.members(node) for node in model.graph if node.op_type in ("Transpose", "Reshape"))


@pytest.mark.parametrize(
    "handlers", [[], graph_support("onnxruntime").default_handlers, GRAPH_HANDLERS], ids=["none", "default", "all"]
)
def test_ids_and_names_survive_rewriting(exported, handlers):
    assert everyone(rewrite_graph(ir.from_proto(exported.__deepcopy__()), handlers).model) == everyone(
        labelled(exported)
    )


def test_a_joined_layer_says_whose_columns_are_whose(exported):
    model = rewrite_graph(ir.from_proto(exported.__deepcopy__()), GRAPH_HANDLERS).model
    (joined,) = (node for node in model.graph if node.op_type == "MatMul")
    assert modules.parts(joined) == ((6, ((2, "blocks.0.query"),)), (6, ((3, "blocks.0.key"),)))


def test_torchscript_node_names_become_paths():
    model = ir.from_proto(
        parse("(float[1,1,2,2] x, float[1,1,1,1] W) => (y) {c = Conv(x, W) a = Add(c, x) y = Tanh(a)}")
    )
    for node, name in zip(model.graph, ["/layer1/layer1.0/conv1/Conv", "/layer1/layer1.0/Add", "head"], strict=True):
        node.name = name
    modules.label_modules(model)
    assert [name for _, name in everyone(model)] == ["layer1.0.conv1", "layer1.0.add", "head"]


def test_branches_that_absorb_one_norm_stay_separate_modules():
    before = parse("""(float[n,2,3,3] x, float[2,2,1,1] P, float[2,2,1,1] Q, float[2] V) => (y)
        {a = Conv(x, P) b = Conv(x, Q) j = Add(a, b) y = BatchNormalization(j, V, V, V, V)}""")
    model = ir.from_proto(rewrite(before, "CommuteBNBeforeJoinOp")[0])
    assert [[id for id, _ in modules.members(node)] for node in model.graph] == [[0], [1], [2, 3]]
