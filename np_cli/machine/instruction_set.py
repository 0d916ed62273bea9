"""Which integer instructions a processor has. It decides how large a weight may safely be."""

import platform
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path


class InstructionSet(StrEnum):
    AVX2 = "AVX2"  # any x86 without VNNI
    VNNI = "VNNI"
    ARM = "ARM"

    @property
    def saturates(self) -> bool:
        """Whether u8 by s8 kernels add neighbouring products in 16 bits, which can overflow."""
        return self is InstructionSet.AVX2

    @property
    def safe_on(self) -> tuple["InstructionSet", ...]:
        """The instruction sets on which weights that were quantized for this one give correct results."""
        return tuple(each for each in InstructionSet if self.saturates or not each.saturates)


DEFAULT_INSTRUCTION_SET = InstructionSet.AVX2
"""Weights that cannot overflow its kernels are right on every processor, whichever one made them."""


def required_instruction_set(parts: Iterable[str]) -> InstructionSet:
    """What a model needs whose steps or components were quantized for these: any full-range weights decide it."""
    return next((each for each in map(InstructionSet, parts) if not each.saturates), DEFAULT_INSTRUCTION_SET)


def this_instruction_set() -> InstructionSet:
    """This machine's. An x86 whose flags cannot be read counts as AVX2, which is safe everywhere."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return InstructionSet.ARM
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return InstructionSet.VNNI if flags & {"avx512_vnni", "avx_vnni"} else InstructionSet.AVX2
