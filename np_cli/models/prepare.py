"""Any model as a model folder: model.onnx, its card, and its tokenizer or processor."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from np_cli.data.card import MODEL_FILE, ModelCard, write_card
from np_cli.data.descriptions import Task
from np_cli.data.reader import ports_of
from np_cli.errors import InputError
from np_cli.machine.devices import CPU
from np_cli.models.describe import describe_graph, describe_pretrained
from np_cli.models.onnx.files import input_specs, load_graph, output_specs, save_graph
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.padding import measure_padding
from np_cli.models.program.conversion import Conversion
from np_cli.models.shapes import pin_graph
from np_cli.models.source import LocatedModel, ModelKind, ModelSource, locate_model
from np_cli.progress import Progress, silent
from np_cli.summaries.prepare_model import PreparedModel


@dataclass(frozen=True)
class Prepared:
    task: Task | None
    export_snr: float | None = None
    device: str = CPU
    warnings: tuple[str, ...] = ()

    def summary(self, integer_layers: int | None = None) -> PreparedModel:
        return PreparedModel(self.task, self.export_snr, self.device, integer_layers=integer_layers)


def describe_model(source: ModelSource, folder: Path, *, trust_code: bool = False) -> None:
    """Writes all but model.onnx, so that data can be checked before a long export."""
    located = _locate(source, folder, trust_code)
    if located.kind is ModelKind.HUGGING_FACE:
        write_card(describe_pretrained(source, located, folder, trust_code), folder)
    elif located.kind is ModelKind.PROGRAM:
        from np_cli.models.program.archive import load_program
        from np_cli.models.program.export import program_card  # these import PyTorch

        bare = program_card(load_program(located.path, trust_code=trust_code))
        write_card(describe_graph(bare, source, located, folder, trust_code), folder)
    else:
        write_card(_read_graph(located.path, source, located, folder, trust_code)[1], folder)


def prepare_model(
    source: ModelSource,
    folder: Path,
    convert: Conversion,
    *,
    device: str = CPU,
    trust_code: bool = False,
    progress: Progress = silent,
) -> Prepared:
    located, path = _locate(source, folder, trust_code), folder / MODEL_FILE
    if located.kind is ModelKind.HUGGING_FACE:
        from np_cli.models.export import export_pretrained  # it imports PyTorch

        card = describe_pretrained(source, located, folder, trust_code)
        check = export_pretrained(located.path, card, path, convert, device, trust_code, progress)
        warnings = []
        if check.torch_device != device:
            warnings.append(f"This PyTorch has no GPU support, so its side of the export's check ran on the {CPU}.")
        prepared = Prepared(card.task, check.snr, check.device, tuple(warnings))
    else:
        graph, snr = located.path, None
        if located.kind is ModelKind.PROGRAM:
            from np_cli.models.program.archive import load_program
            from np_cli.models.program.export import export_program

            progress("Converting to ONNX", 0, 0)
            graph, snr = path, export_program(load_program(located.path, trust_code=trust_code), convert, path)
        progress("Reading the model", 0, 0)
        model, card = _read_graph(graph, source, located, folder, trust_code)
        if source.shapes:
            pin_graph(model, (*card.inputs, *card.outputs))
        save_graph(model, path)
        del model
        prepared = Prepared(card.task, snr)

    try:
        session = OnnxSession(path, device)
    except InputError as error:
        raise InputError(error.problem, error.fix, source.path) from error
    if located.kind is ModelKind.HUGGING_FACE:
        card = replace(card, inputs=ports_of(session.inputs), outputs=ports_of(session.outputs))
    write_card(measure_padding(card, folder, session), folder)
    return prepared


def _locate(source: ModelSource, folder: Path, trust_code: bool) -> LocatedModel:
    located = locate_model(source, trust_code=trust_code)
    if folder.resolve() == located.folder.resolve():
        raise InputError("np does not write into the model's own folder.", "Choose another.", str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    return located


def _read_graph(
    path: Path, source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool
) -> tuple[ir.Model, ModelCard]:
    model = load_graph(path)
    bare = ModelCard(ports_of(input_specs(model)), ports_of(output_specs(model)))
    return model, describe_graph(bare, source, located, folder, trust_code)
