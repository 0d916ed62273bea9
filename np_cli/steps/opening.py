"""Chooses what opens a language model's folder: a target's runtime, the search's emulation, or transformers."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from np_cli.data.side_files import CONFIG_FILE, read_settings
from np_cli.measure.loading import StoredModel
from np_cli.models.language import LocalModel
from np_cli.targets.lookup import decoder_backend, target_of_file
from np_cli.targets.table import SERVER_MIXES, TARGETS


def with_opener(model: StoredModel) -> StoredModel:
    if model.graph:
        return replace(model, opener=_open_graph, runtime=target_of_file(model.graph).name)
    if model.mix:
        return replace(model, opener=_open_mix)
    method = not model.file and (read_settings(model.folder / CONFIG_FILE).get("quantization_config") or {}).get(
        "quant_method"
    )
    if method in SERVER_MIXES.loaders:
        return replace(model, opener=partial(_open_with, SERVER_MIXES.loaders[str(method)]))
    for target in TARGETS.values():
        support = target.checkpoints
        if not (support and support.opener and support.file):
            continue
        own = model.file or model.folder / support.file
        if own.exists() and own.suffix.lower() == Path(support.file).suffix:
            model = replace(model, opener=resolve_name(support.opener), runtime=target.name)
            return (
                replace(model, file=own, read_tokenizer=resolve_name(support.tokenizer)) if support.tokenizer else model
            )
    return model


def _open_graph(model: StoredModel) -> LocalModel:
    return decoder_backend(model.runtime).open(model.folder, model.device, model.batch_size)


def _open_with(loader: str, model: StoredModel) -> LocalModel:
    return model.in_transformers(resolve_name(loader)(model.folder, model.device, model.trust_code))


def _open_mix(model: StoredModel) -> LocalModel:
    from np_cli.search.emulation.torch_engine import load_searched

    assert model.mix is not None
    return model.in_transformers(load_searched(model.folder, model.mix, model.device, model.trust_code))
