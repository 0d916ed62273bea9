"""A decoder graph's KV cache: a past input and a present output for each attention's keys, and for its values."""

import onnx_ir as ir

from np_cli.models.decoder import PAST, PRESENT

ATTENTION = "GroupQueryAttention"
_KINDS = ("key", "value")
_PAST_KEY = 3  # the operator's inputs; the past value follows


def attention_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.op_type == ATTENTION]


def attach_cache(model: ir.Model) -> None:
    for layer, node in enumerate(attention_nodes(model)):
        for index, (kind, present) in enumerate(zip(_KINDS, node.outputs[1:], strict=True)):
            assert present.shape is not None
            _, heads, _, size = present.shape
            past_shape = ir.Shape(["batch", heads, "past_sequence", size])
            past = ir.val(f"{PAST}.{layer}.{kind}", ir.DataType.FLOAT, past_shape)
            node.replace_input_with(_PAST_KEY + index, past)
            present.name, present.shape = (
                f"{PRESENT}.{layer}.{kind}",
                ir.Shape(["batch", heads, "cache_sequence", size]),
            )
            model.graph.inputs.append(past)
            model.graph.outputs.append(present)
