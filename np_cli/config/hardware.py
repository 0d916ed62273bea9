"""A GPU that the Roofline's table lacks, described in a user's YAML or JSON file."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, WithJsonSchema

from np_cli.config.declaration import FORMAT_VERSION, OneOf, Refusal, Section, Version
from np_cli.config.document import Value, load_document
from np_cli.config.parsing import describe, parse
from np_cli.config.problems import Problems, suggest
from np_cli.search.hardware import HARDWARE, Hardware, rate_keys, with_modes
from np_cli.search.kernels import Architecture
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.summaries.roofline import Constants

_MODES = OneOf(Mode, "mode")
_MODES_SCHEMA = {"type": ["array", "string"], "items": {"enum": list(map(str, Mode))}}
_RATES = {"bf16_tflops", "fp8_tflops", "fp6_tflops", "fp4_tflops", "int8_tops"}
_FIRST_WITH = {
    "fp6_tflops": Architecture.CDNA4,
    "fp4_tflops": Architecture.BLACKWELL,
    "fp8_tflops": Architecture.HOPPER,
}
_DEFAULT_LIKE = "h200"  # it has the most measurements


def _read_modes(value: Value) -> tuple[Mode, ...]:
    items = value if isinstance(value, list) else [value]
    words = [word for item in items if isinstance(item, str) for word in item.replace(",", " ").split()]
    if not words or not all(isinstance(item, str) for item in items):
        raise Refusal(f"The modes cannot be {describe(value or None)}.", f"List some of {', '.join(Mode)}.")
    chosen = set(map(_MODES.match, words))
    return tuple(mode for mode in Mode if mode in chosen)


def _name_or_file(text: str, info: ValidationInfo) -> str:
    """A name in the table, or the absolute path of a file."""
    for name, gpu in HARDWARE.items():
        if text.casefold() in (name, gpu.description.split()[1].casefold()):
            return name
    path = Path((info.context or {}).get("folder", "")) / Path(text).expanduser()
    if not path.is_file():
        raise Refusal(f"`{text}` is neither a GPU that np knows nor a file.", suggest(text, HARDWARE))
    return str(path.resolve())


Modes = Annotated[tuple[Mode, ...], PlainValidator(_read_modes), WithJsonSchema(_MODES_SCHEMA)]
HardwareName = Annotated[str, AfterValidator(_name_or_file)]
# The upper bounds catch figures in another unit, such as GB/s or FLOPS.
Tflops = Annotated[float, Field(ge=0.01, le=1e6)]
Microseconds = Annotated[float, Field(ge=0, le=1e4)]


class HardwareFile(Section):
    version: Version = FORMAT_VERSION
    name: str | None = Field(default=None, description="By default the file's name.")
    like: Annotated[str, OneOf(HARDWARE, "GPU")] = Field(
        default=_DEFAULT_LIKE, description="The GPU whose fitted constants it borrows."
    )
    bf16_tflops: Tflops = Field(description="The dense peak in 16 bits, in TFLOPS.")
    fp8_tflops: Tflops | None = None
    fp6_tflops: Tflops | None = None
    fp4_tflops: Tflops | None = None
    int8_tops: Tflops | None = None
    architecture: Annotated[Architecture, OneOf(Architecture, "architecture")] | None = Field(
        default=None, description="Whose kernels vLLM runs on it. By default those of `like`, if its rates are alike."
    )
    memory_tb_per_second: float = Field(ge=0.001, le=100, description="The memory's peak bandwidth, in TB/s.")
    memory_gb: float = Field(gt=0, le=1e5, description="One GPU's memory, in GB.")
    link_gb_per_second: float | None = Field(default=None, ge=0.01, le=1e5, description="One link's, one way.")
    links: int = Field(default=1, ge=1, le=1000, description="1 to a switch, or one to each peer in a mesh.")
    modes: Modes | None = Field(default=None, description="By default all that its rates allow.")
    memory_efficiency: float | None = Field(default=None, ge=0.001, le=1)
    launch_microseconds: Microseconds | None = None
    all_reduce_microseconds: Microseconds | None = None
    all_reduce_gb_per_second: float | None = Field(default=None, ge=0.01, le=1e5)


def find_hardware(name: str) -> Hardware:
    """The GPU that a `HardwareName` stands for: a row of the table, or what a file describes."""
    if name in HARDWARE:
        return HARDWARE[name]
    path, problems = Path(name), Problems()
    place = load_document(path, problems).at()
    given = problems.checked(parse(HardwareFile, place, problems))
    own = {each.name: value for each in fields(Constants) if (value := getattr(given, each.name)) is not None}
    similar = HARDWARE[given.like]
    gpu = Hardware(
        name=given.name or path.stem,
        description=given.name or path.stem,
        links=given.links if given.link_gb_per_second else 0,
        link_gb_per_second=given.link_gb_per_second or 0,
        modes=(),
        architecture=given.architecture or _architecture(given, similar),
        constants=replace(similar.constants, **own),
        borrowed_from=None if len(own) == len(fields(Constants)) else similar.borrowed_from or similar.name,
        **given.model_dump(include={*_RATES, "memory_tb_per_second", "memory_gb"}),
    )
    for mode in given.modes or ():
        for key in (key for key in rate_keys(PRECISIONS.get(mode)) if getattr(given, key) is None):
            raise place.at("modes").error(f"`{mode}` needs `{key}`.", "Add the rate, or remove the mode.")
    return replace(gpu, modes=tuple(dict.fromkeys((Mode.NATIVE, *given.modes)))) if given.modes else with_modes(gpu)


def _architecture(given: HardwareFile, similar: Hardware) -> Architecture:
    if all(bool(getattr(given, key)) == bool(getattr(similar, key)) for key in _FIRST_WITH):
        return similar.architecture
    return next((first for key, first in _FIRST_WITH.items() if getattr(given, key)), Architecture.AMPERE)
