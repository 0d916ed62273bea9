"""Values of a map type, such as a scikit-learn classifier's probabilities. onnx-ir has no such type, so in memory
these values have none, and their metadata holds it."""

import onnx
import onnx_ir as ir

_TYPE_KEY = "np.map_type"


def hide_map_types(proto: onnx.ModelProto) -> onnx.ModelProto:
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if _holds_map(value.type):
            value.metadata_props.add(key=_TYPE_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return proto


def has_map_types(model: ir.Model) -> bool:
    return any(_TYPE_KEY in value.metadata_props for value in (*model.graph.inputs, *model.graph.outputs))


def restore_map_types(proto: onnx.ModelProto) -> onnx.ModelProto:
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _TYPE_KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return proto


def _holds_map(type: onnx.TypeProto) -> bool:
    kind = type.WhichOneof("value")
    return (
        _holds_map(getattr(type, kind).elem_type) if kind in ("sequence_type", "optional_type") else kind == "map_type"
    )
