"""Round to nearest. It reads the weights alone, and it finishes the layers that another algorithm leaves."""

from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.settings import RtnParameters


def quantize(block: LoadedBlock, parameters: RtnParameters | None = None) -> None:
    for linear in block.linears:
        if linear.precision and linear.levels is None:
            scales = linear.choose_scales()
            block.set(linear, linear.format.levels(linear.weight, scales), scales)
