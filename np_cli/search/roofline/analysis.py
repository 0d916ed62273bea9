"""The Roofline of one model on one GPU: every candidate's estimate, and what a reader should know about them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

from np_cli.data.side_files import read_settings
from np_cli.errors import InputError
from np_cli.models.checkpoint.storage import read_storage
from np_cli.search.candidates import list_candidates
from np_cli.search.discovery import check_model, layout_of, read_layout, text_settings
from np_cli.search.layout import ModelLayout
from np_cli.search.modes import FP6_WARNING, Mode
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.summaries.roofline import Prediction, RooflineCandidate, RooflineSummary

_GPUS_IN_A_NODE = 8
_USUAL_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "moe_intermediate_size", "num_experts_per_tok")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Analysis:
    layout: ModelLayout
    settings: RooflineSettings
    estimates: list[Estimate]  # fastest first
    warnings: list[str]

    @property
    def baseline(self) -> Estimate:
        return next(each for each in self.estimates if not each.mix.used_modes)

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
            **vars(self.settings),
            model_type=layout.model_type,
            parameters=layout.parameters,
            parameters_by_partition=by_partition,
            method="aggregate_memory" if layout.unknown else "per_operator",
            basis=self.basis(),
            candidates=candidates,
        )

    def basis(self) -> str:
        gpu = self.settings.hardware
        if gpu.borrowed_from:
            return f"Estimates, not measurements. {gpu.name} has none to fit to, and borrows from {gpu.borrowed_from}."
        return f"Estimates, not measurements, from the constants of {gpu.name}."

    def highlights(self) -> list[str]:
        def line(title: str, estimate: Estimate) -> str:
            speed = (
                f"{estimate.decode_tokens_per_second:,.0f} tokens/s, {estimate.predicted_ms_per_token:.1f} ms a token"
            )
            return f"{title}: {speed}, {estimate.weight_bytes / 1e9:.2f} GB{'' if estimate.fits else '; does not fit'}."

        best = next((each for each in self.estimates if each.fits), self.estimates[0])
        title = f"Fastest of {len(self.estimates)} candidates, {best.mix.label}"
        return [line("Native", self.baseline), line(title, best), self.basis()]


def analyze(folder: Path, settings: RooflineSettings, trust_code: bool = False) -> Analysis:
    check_model(folder)
    layout = _assumed_layout(folder, trust_code) or read_layout(folder, trust_code)
    mixes, warnings = list_candidates(layout, settings.modes, settings.tensor_parallel_size, settings.kv_cache_quant)
    estimates = Roofline(layout, settings).rank(mixes)
    if layout.unknown:
        fallback = "so decoding is scored by aggregate memory traffic, without compute ceilings"
        warnings.append(f"np does not know {layout.unknown}, {fallback}.")
    if not any(each.fits for each in estimates):
        largest = max(each.largest_batch for each in estimates)
        room = f"there is room for a batch of {largest} at most" if largest else "there is no room for one request"
        warnings.append(f"No candidate fits on {settings.tensor_parallel_size} x {settings.hardware.name}: {room}.")
    if Mode.MXFP6_E2M3 in next((each for each in estimates if each.fits), estimates[0]).mix.used_modes:
        warnings.append(FP6_WARNING)
    if settings.tensor_parallel_size > _GPUS_IN_A_NODE:
        warnings.append("The estimates take all GPUs to be linked as in one node. Across nodes, all-reduce is slower.")
    return Analysis(layout, settings, estimates, warnings)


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
