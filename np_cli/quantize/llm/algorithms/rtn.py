"""Round to nearest. It reads the weights alone, and it finishes the layers that another algorithm leaves."""

from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.settings import RtnParameters


def quantize(block: Block, parameters: RtnParameters | None = None) -> None:
    for linear in block.linears:
        if linear.precision and linear.integers is None:
            scales = linear.grid.scales(linear.weight)
            block.set(linear, linear.grid.integers(linear.weight, scales), scales)
