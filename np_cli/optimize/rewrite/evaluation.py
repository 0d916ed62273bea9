"""Running one node on constants. The runtime does it, so that a folded value is the one that it would compute."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import onnx
import onnx_ir as ir

from np_cli.errors import NpError
from np_cli.models.onnx.session import OnnxSession
from np_cli.optimize.rewrite.nodes import Refused

_IR_VERSION = 10


def evaluate(node: ir.Node, arrays: Sequence[np.ndarray | None], opset: int) -> list[np.ndarray]:
    names = ["" if array is None else f"in{index}" for index, array in enumerate(arrays)]
    feeds = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
    proto = onnx.helper.make_node(node.op_type, names, [f"out{index}" for index in range(len(node.outputs))])
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    inputs = [
        onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), None)
        for name, array in feeds.items()
    ]
    graph = onnx.helper.make_graph([proto], "fold", inputs, [onnx.ValueInfoProto(name=name) for name in proto.output])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=_IR_VERSION)
    try:
        return list(_session(model.SerializeToString()).run(feeds).values())
    except NpError as error:
        raise Refused(f"the runtime cannot evaluate it: {error}") from error


@lru_cache(maxsize=256)
def _session(model: bytes) -> OnnxSession:
    return OnnxSession(model, optimize=False, threads=1)
