"""A model of several graphs as a model folder: `<component>.onnx` each, and one card."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import onnx_ir as ir

from np_cli.data.card import ModelCard, write_card
from np_cli.data.side_files import read_settings
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.models.components.decoding import GENERATION_FILE
from np_cli.models.components.describe import describe_components
from np_cli.models.components.pipeline import qualified
from np_cli.models.onnx.files import load_graph, save_graph
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.prepare import Prepared
from np_cli.models.program.conversion import Conversion
from np_cli.models.shapes import pin_graph
from np_cli.models.source import ModelSource, locate_model
from np_cli.progress import Progress, silent

if TYPE_CHECKING:
    from transformers import PreTrainedModel

KeepIntegers = Callable[[ir.Model, Path, bool], list[str]]
"""A target's way to put a checkpoint's integers into a graph, given `trust_code`. It names the modules."""


def prepare_components(
    source: ModelSource,
    folder: Path,
    convert: Conversion,
    *,
    keep_integers: KeepIntegers,
    device: str = CPU,
    trust_code: bool = False,
    progress: Progress = silent,
) -> Prepared:
    progress("Reading the model", 0, 0)
    checkpoint = locate_model(source, trust_code=trust_code).path
    if not source.components and "quantization_config" in read_settings(checkpoint / "config.json"):
        local = replace(source, path=str(checkpoint), revision=None)
        return export_checkpoint(local, folder, convert, keep_integers, device, trust_code, progress)[0]
    card = describe_components(source, folder, trust_code=trust_code)
    if source.components:
        _copy_graphs(source, card, folder, device)
        return Prepared(card.task)
    from np_cli.models.components.export import export_encoder_decoder  # these import PyTorch
    from np_cli.models.pretrained import load_weights

    assert card.task
    model = load_weights(checkpoint, card.task, trust_code)
    card, prepared = export_encoder_decoder(model, card, folder, convert, device, progress)
    write_card(card, folder)
    return prepared


def export_checkpoint(
    source: ModelSource,
    folder: Path,
    convert: Conversion,
    keep_integers: KeepIntegers,
    device: str,
    trust_code: bool,
    progress: Progress,
) -> tuple[Prepared, int]:
    """A checkpoint that may hold integer layers, which reach the graphs as they are. Also says how many did."""
    from transformers import GenerationConfig

    from np_cli.models.checkpoint.compressed import integer_layers
    from np_cli.models.checkpoint.loader import dequantized_model
    from np_cli.models.components.export import export_encoder_decoder

    checkpoint, kept = Path(source.path), set[str]()
    progress("Reading the model", 0, 0)
    card = describe_components(source, folder, trust_code=trust_code)
    model = cast("PreTrainedModel", dequantized_model(checkpoint, trust_code=trust_code))
    model.set_attn_implementation("eager")
    if (checkpoint / GENERATION_FILE).is_file():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint)

    def put_integers(graph: ir.Model) -> None:
        kept.update(keep_integers(graph, checkpoint, trust_code))

    stored = integer_layers(checkpoint)
    card, prepared = export_encoder_decoder(
        model, card, folder, convert, device, progress, put_integers if stored else None
    )
    write_card(card, folder)
    if len(kept) < len(stored):
        warning = (
            f"Only {len(kept)} of {len(stored)} integer layers are linear layers of the graphs. "
            f"The others, such as {min(stored.keys() - kept)}, hold the same numbers in float."
        )
        prepared = replace(prepared, warnings=(*prepared.warnings, warning))
    return prepared, len(kept)


def _copy_graphs(source: ModelSource, card: ModelCard, folder: Path, device: str) -> None:
    for component in card.components:
        path = source.components[component.name]
        model = load_graph(Path(path))
        if source.shapes and component.inputs and not (card.generation and component is card.components[-1]):
            own = qualified(component.name, "")
            pin_graph(model, [replace(port, name=port.name.removeprefix(own)) for port in card.inputs])
        save_graph(model, folder / component.file)
        try:
            OnnxSession(folder / component.file, device)
        except InputError as error:
            raise InputError(error.problem, error.fix, str(path)) from error
