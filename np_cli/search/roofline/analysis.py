"""The Roofline of one model on one GPU: every candidate's estimate, and what a reader should know about them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

from np_cli.data.side_files import read_settings
from np_cli.errors import InputError
from np_cli.models.checkpoint.storage import read_storage
from np_cli.search.discovery import check_model, layout_of, read_layout, text_settings
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.roofline.candidates import list_candidates, with_format
from np_cli.search.roofline.caveats import caveats
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.summaries.roofline import Prediction, RooflineCandidate, RooflineSummary

_USUAL_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "moe_intermediate_size", "num_experts_per_tok")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Analysis:
    layout: ModelLayout
    settings: RooflineSettings
    estimates: list[Estimate]  # fastest first
    baseline: Estimate
    warnings: list[str]

    def summary(self) -> RooflineSummary:
        layout = self.layout
        by_partition = {
            partition.value: sum(group.parameters for group in layout.groups if group.partition is partition)
            for partition in layout.partitions
        }
        candidates = [
            RooflineCandidate(
                **each.figures(Prediction), modes=each.mix.named_modes, needs_calibration=each.mix.calibrates
            )
            for each in self.estimates
        ]
        return RooflineSummary(
            **vars(self.settings.serving()),
            model_type=layout.model_type,
            parameters=layout.parameters,
            parameters_by_partition=by_partition,
            method="aggregate_memory" if layout.unknown else "per_operator",
            basis=self.basis(),
            candidates=candidates,
        )

    def basis(self) -> str:
        gpu, server = self.settings.hardware, self.settings.server
        basis = (
            f"Estimates, not measurements, for {server.table.title} 0.{server.version} and the {server.format} format"
        )
        if gpu.borrowed_from:
            return f"{basis}. {gpu.name} has none to fit to, and borrows from {gpu.borrowed_from}."
        return f"{basis}, from the constants of {gpu.name}."

    def highlights(self) -> list[str]:
        def line(title: str, estimate: Estimate) -> str:
            speed = (
                f"{estimate.decode_tokens_per_second:,.0f} tokens/s, {estimate.predicted_ms_per_token:.1f} ms a token"
            )
            room = (
                "" if estimate.fits else f"; fits a batch of {estimate.batch}" if estimate.batch else "; does not fit"
            )
            return f"{title}: {speed}, {estimate.weight_bytes / 1e9:.2f} GB{room}."

        best = self.estimates[0]
        title = f"Fastest of {len(self.estimates)} candidates, {best.mix.label}"
        return [line("Native", self.baseline), line(title, best), self.basis()]


def analyze(folder: Path, settings: RooflineSettings, trust_code: bool = False) -> Analysis:
    check_model(folder)
    layout = _assumed_layout(folder, trust_code) or read_layout(folder, trust_code)
    settings = with_format(layout, settings)
    (mixes, warnings), roofline = list_candidates(layout, settings), Roofline(layout, settings)
    native = Mix(dict.fromkeys(mixes[0].modes if mixes else (), Mode.NATIVE))
    estimates = roofline.rank([native, *(mix for mix in mixes if mix.used_modes)])
    if layout.unknown:
        fallback = "so decoding is scored by aggregate memory traffic, without compute ceilings"
        warnings.append(f"np does not know {layout.unknown}, {fallback}.")
    baseline = next(each for each in estimates if each.mix is native)
    return Analysis(layout, settings, estimates, baseline, [*warnings, *caveats(layout, settings, estimates)])


def _assumed_layout(folder: Path, trust_code: bool) -> ModelLayout | None:
    """For an architecture that transformers cannot build: a plain decoder of the sizes in config.json."""
    storage, path = read_storage(folder), folder / "config.json"
    config = read_settings(path)
    model_type = str(config.get("model_type"))
    if model_type in transformers.CONFIG_MAPPING or (trust_code and "auto_map" in config):
        return None
    config = text_settings(config)
    counts = {key: value for key, value in config.items() if type(value) is int and value > 0}
    if missing := [key for key in _USUAL_SIZES if key not in counts]:
        fix = "Upgrade transformers, or pass --trust-code if the model brings its own code."
        raise InputError(f"The model type `{model_type}` is unknown, and there is no `{missing[0]}`.", fix, str(path))
    sizes = {key: counts[key] for key in (*_USUAL_SIZES, *_OPTIONAL_SIZES) if key in counts}
    plain = transformers.Qwen3MoeConfig(
        **{
            "num_key_value_heads": sizes["num_attention_heads"],
            "moe_intermediate_size": sizes["intermediate_size"],
            "num_experts": next((counts[key] for key in _EXPERT_COUNTS if key in counts), 0),
            "tie_word_embeddings": config.get("tie_word_embeddings") is True,
        }
        | sizes
    )
    with torch.device("meta"):
        layout = layout_of(transformers.AutoModelForCausalLM.from_config(plain), storage)
    return replace(layout, model_type=model_type, unknown=f"`{model_type}`, and assumes a plain decoder of its sizes")
