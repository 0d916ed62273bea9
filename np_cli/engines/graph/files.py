"""Reading and writing ONNX files."""

from pathlib import Path

import onnx_ir as ir

EXTERNAL_DATA_THRESHOLD = int(0.9 * 2**31)  # 90% of protobuf's limit


def load_graph(path: Path) -> ir.Model:
    return ir.load(path)


def save_graph(model: ir.Model, path: Path, *, external_data: bool | None = None) -> None:
    """Writes one file, or the weights beside it in `<name>.data` when asked or when one file cannot hold them."""
    if external_data is None:
        external_data = weight_bytes(model) >= EXTERNAL_DATA_THRESHOLD
    if not external_data:
        ir.external_data.load_to_model(model)
    ir.save(model, path, external_data=f"{path.name}.data" if external_data else None)


def weight_bytes(model: ir.Model) -> int:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)
