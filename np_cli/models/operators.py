"""The kinds of layer. Nothing heavy is imported."""

from enum import StrEnum


class Operator(StrEnum):
    """The kinds of module that can be quantized, as `by_operator` names them."""

    LINEAR = "LINEAR"
    CONV = "CONV"
    CONV_TRANSPOSE = "CONV_TRANSPOSE"
    EMBEDDING = "EMBEDDING"
    RECURRENT = "RECURRENT"
    MATMUL = "MATMUL"
    ADD = "ADD"
    MUL = "MUL"
    CONCAT = "CONCAT"
    POOL = "POOL"
    ACTIVATION = "ACTIVATION"
