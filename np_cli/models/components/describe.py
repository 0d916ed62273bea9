"""The card of a model of several graphs, and its tokenizer or feature extractor, without touching its weights."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from np_cli.data.card import Component, ModelCard, Port, read_card, write_card
from np_cli.data.dataset import DataSet, open_samples
from np_cli.data.descriptions import ENCODER_DECODER_TASKS, DataSource, ImagePreprocess, Task
from np_cli.data.reader import ports_of
from np_cli.data.side_files import CARD_FILE
from np_cli.errors import InputError
from np_cli.models.components.decoding import GENERATION_FILE, read_generation
from np_cli.models.components.wiring import wire
from np_cli.models.describe import describe_graph, pinned, pretrained_for_images, tokenizing, with_edits
from np_cli.models.onnx.files import input_specs, load_graph, output_specs
from np_cli.models.processors import save_feature_extractor, save_tokenizer
from np_cli.models.source import LocatedModel, ModelSource, locate_model, task_of


def _onnx_component(name: str, path: Path) -> Component:
    model = load_graph(path)
    return Component(name, ports_of(input_specs(model)), ports_of(output_specs(model)))


def describe_components(
    source: ModelSource,
    folder: Path,
    *,
    trust_code: bool = False,
    read: Callable[[str, Path], Component] = _onnx_component,
) -> ModelCard:
    """Writes all but the graphs, so that data can be checked before a long export."""
    located = locate_model(source, trust_code=trust_code)
    folder.mkdir(parents=True, exist_ok=True)
    if components := [read(name, Path(path)) for name, path in source.components.items()]:
        card = _describe_files(components, source, located, folder, trust_code)
    else:
        card = _describe_encoder_decoder(source, located, folder, trust_code)
    write_card(card, folder)
    return card


def encoder_samples(checkpoint: Path, data: DataSource, scratch: Path, *, trust_code: bool = False) -> DataSet:
    """Batches of one sample, whose inputs are the keyword arguments of the checkpoint's encoder."""
    describe_components(ModelSource(str(checkpoint)), scratch, trust_code=trust_code)
    return open_samples(data, scratch)


def _describe_encoder_decoder(source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool) -> ModelCard:
    task = source.task or task_of(located.folder)
    for name in ("config.json", GENERATION_FILE):
        if (located.folder / name).is_file():
            shutil.copyfile(located.folder / name, folder / name)
    card = ModelCard((), (), task, generation=read_generation(located.folder))
    if task is Task.SPEECH_TO_TEXT:
        if source.preprocess:
            raise InputError(
                "`preprocess` describes images or text, and the model takes audio.", "Remove it.", source.path
            )
        save_tokenizer(located.folder, folder, trust_code)
        audio, inputs = save_feature_extractor(located.folder, folder, trust_code)
        return pinned(replace(card, inputs=inputs, audio=audio), source)
    if task is Task.IMAGE_TO_TEXT:
        save_tokenizer(located.folder, folder, trust_code)
        return pinned(pretrained_for_images(card, source, located, folder, trust_code), source)
    if isinstance(source.preprocess, ImagePreprocess):
        raise InputError("`preprocess` describes images, and the model reads text.", "Remove it.", source.path)
    inputs = tuple(Port(name, "int64", ("batch", "sequence")) for name in ("input_ids", "attention_mask"))
    return pinned(replace(card, inputs=inputs, text=tokenizing(source, located, folder, trust_code)[0]), source)


def _describe_files(
    components: Sequence[Component], source: ModelSource, located: LocatedModel, folder: Path, trust_code: bool
) -> ModelCard:
    own = read_card(located.folder) if CARD_FILE in located.files else None
    if own and own.generation and port_names(own.components) == port_names(components) and not source.preprocess:
        edited = with_edits(own, source, located, folder, trust_code)  # np's own export, given back to it
        if (located.folder / GENERATION_FILE).is_file():
            edited = replace(edited, generation=read_generation(located.folder))
        return pinned(edited, source)
    if source.task in ENCODER_DECODER_TASKS:
        fix = "Give the Hugging Face model instead. Or remove `task`: each graph then runs once, fed by names."
        raise InputError("np generates only with the encoder and decoder that it exported itself.", fix, source.path)
    wired = wire(components)
    return replace(describe_graph(wired, source, located, folder, trust_code), components=wired.components)


def port_names(components: Sequence[Component]) -> dict[str, list[str]]:
    return {each.name: [port.name for port in (*each.inputs, *each.outputs)] for each in components}
