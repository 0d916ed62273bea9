"""Which type each tensor gets, by a scheme, a size or a budget."""

import ctypes
import itertools
import random
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from np_cli.errors import SettingError
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.plan import plan_layers
from np_cli.quantize.llm.settings import PARAMETERS, Algorithm, GptqParameters, NameRule
from np_cli.quantize.llm.source import Source
from np_cli.search.tensor_errors import estimate_errors
from np_cli.search.tensor_types import Offers, allocate, quantize_by_scheme, quantize_within
from np_cli.targets.llamacpp.target import MIXES, TYPES
from np_cli.targets.llamacpp.tensors import file_tensors
from tests.targets.llamacpp.harness import SAMPLES, WIDE, convert, needs_llama_cpp, settings, types_in
from tests.tiny_language_models import save_tiny_model


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", WIDE | {"num_hidden_layers": 3, "tie_word_embeddings": False}),
        ("llama", {"intermediate_size": 256, "num_hidden_layers": 17}),
        ("mixtral", WIDE | {"num_local_experts": 8}),
    ],
    ids=["wide", "narrow", "eight experts"],
)
def test_a_mix_has_the_types_that_llama_cpp_gives_it(tmp_path, family, config):
    import llama_cpp

    source = save_tiny_model(tmp_path / "float", family, **config)
    in_float, _ = convert(source)
    for mix in MIXES:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}"), 1
        assert not llama_cpp.llama_model_quantize(bytes(in_float), bytes(tmp_path / "theirs"), ctypes.byref(options))
        theirs = {name: kind.replace("Q4_0", "IQ4_NL") for name, kind in types_in(tmp_path / "theirs").items()}
        plan = plan_layers(source, settings(mix))
        labels = {layer.parameter: each.label for layer, each in plan.quantized.values()}
        assert {each.name: labels.get(each.parameter, "F32") for each in file_tensors(plan.model)} == theirs, mix


def test_a_rule_gives_exactly_its_type_or_is_refused(tmp_path):
    source = save_tiny_model(tmp_path / "float", intermediate_size=256)
    rules = NameRule("model.embed", TYPES["Q5_0"]), NameRule(".*down_proj", TYPES["Q2_K"]), NameRule(".*o_proj", None)
    quantize_checkpoint(source, tmp_path / "out", settings("Q4_K", rules=rules))
    found = types_in(tmp_path / "out" / "model.gguf")
    names = ("token_embd", "blk.0.ffn_down", "blk.0.attn_output", "blk.0.ffn_up")
    assert [found[f"{name}.weight"] for name in names] == ["Q5_0", "Q2_K", "F32", "Q5_0"]
    with pytest.raises(SettingError, match="256 do not divide the 64 inputs"):
        plan_layers(source, settings("Q4_0", rules=(NameRule(".*up_proj", TYPES["Q4_K"]),)))


@pytest.mark.parametrize("scheme", ["IQ4_XS", "Q4_K"])
def test_every_algorithm_rounds_on_the_types_grid(tmp_path, scheme):
    """The output check has read each tensor back, with the `gguf` package."""
    source, klds = save_tiny_model(tmp_path / "float", **WIDE), {}
    for algorithm, kind in PARAMETERS.items():
        parameters = replace(kind(), iterations=10) if algorithm is Algorithm.AUTOROUND else kind()
        klds[algorithm] = convert(source, scheme, parameters, algorithm)[1].summary.proof.kld
    nearest = klds.pop(Algorithm.RTN)
    assert klds.pop(Algorithm.SMOOTHQUANT) < 1.2 * nearest
    assert max(klds.values()) < nearest, (klds, nearest)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_the_estimates_are_near_what_rounding_those_tensors_costs(tmp_path, family):
    source = save_tiny_model(tmp_path / "float", family)
    plan = plan_layers(source, settings("Q4_0"))
    options = {layer.parameter: [TYPES["Q4_0"]] for layer in plan.layers}
    errors, *_ = estimate_errors(Source(plan, "cpu"), settings("Q4_0"), options, SAMPLES, tmp_path, lambda *_: None)
    for number, part in enumerate(("embed|wte", "attn", "mlp")):
        rules = NameRule(".*", None), NameRule(f".*({part})", TYPES["Q4_0"])
        result = quantize_checkpoint(source, tmp_path / str(number), settings("Q4_0", rules=rules), SAMPLES)
        chosen = {layer.parameter for layer, _ in plan_layers(source, settings("Q4_0", rules=rules)).quantized.values()}
        assert 0.5 < sum(errors[name][TYPES["Q4_0"]] for name in chosen) / result.summary.proof.kld < 2, part


@pytest.mark.parametrize("seed", range(10))
def test_the_allocation_fits_and_is_near_the_best_of_all(seed):
    chosen, types = random.Random(seed), [TYPES[name] for name in ("Q3_K", "Q4_K", "Q5_K", "Q8_0")]
    rows = {str(at): chosen.choice([1, 2, 3]) for at in range(5)} | {"table": 12}
    sizes = {name: {each: each.weights.size_bytes(count, 256) for each in types} for name, count in rows.items()}
    weights = {name: chosen.lognormvariate(0, 1) * count for name, count in rows.items()}
    errors = {name: {each: weight / 4**each.weights.bits for each in types} for name, weight in weights.items()}
    offers = Offers(None, sizes, 100)
    room = chosen.uniform(*(offers.size_of(offers.extreme(each)) for each in (min, max)))
    every = (dict(zip(rows, choice, strict=True)) for choice in itertools.product(types, repeat=len(rows)))
    totals = [sum(errors[name][each[name]] for name in rows) for each in every if offers.size_of(each) <= room]
    found = allocate(offers, errors, room)
    assert offers.size_of(found) <= room
    assert sum(errors[name][found[name]] for name in rows) <= 1.2 * min(totals)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_size_is_filled_and_beats_the_scheme_of_that_size(tmp_path, family):
    source = save_tiny_model(tmp_path / "float", family, **WIDE)
    _, uniform = convert(source, "Q4_0", GptqParameters())
    room = uniform.summary.size_bytes
    found, _ = quantize_within(source, tmp_path / "sized", settings("Q4_0", GptqParameters(), max_bytes=room), SAMPLES)
    assert 0.97 * room < (tmp_path / "sized" / "model.gguf").stat().st_size <= room
    assert found.summary.proof.kld < uniform.summary.proof.kld


def test_a_budget_is_met_on_held_back_windows_or_said_to_be_missed(tmp_path):
    source, sizes = save_tiny_model(tmp_path / "float", **WIDE), []
    for budget in (0.1, 0.01):
        found, unmet = quantize_within(source, tmp_path / str(budget), settings("Q4_0", max_kld=budget), SAMPLES)
        (own,) = {each for each in found.summary.trials if each.size_bytes == found.summary.size_bytes}
        assert not unmet and 0.3 * budget < own.kld < own.kld_at_most <= budget
        assert found.summary.calibration_samples == 12
        assert sorted(file.name for file in (tmp_path / str(budget)).iterdir()) == ["Modelfile", "model.gguf"]
        sizes.append(own.size_bytes)
    assert sizes[0] < sizes[1]
    assert (
        "must be at most 1e-09"
        in quantize_within(source, tmp_path / "no", settings("Q4_0", max_kld=1e-9), SAMPLES)[1][0]
    )
    with pytest.raises(SettingError, match="takes 16 windows"):
        quantize_within(source, tmp_path / "few", settings("Q4_0", max_kld=0.1), SAMPLES[:2])


@pytest.mark.parametrize(("outlier", "expected"), [(1, "Q6_K"), (1000, "Q5_1")])
def test_a_head_with_a_huge_input_gets_a_type_whose_inputs_are_in_small_groups(tmp_path, outlier, expected):
    source = save_tiny_model(tmp_path / "float", "qwen2", hidden_size=256, num_hidden_layers=1)
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"][0] *= outlier
    weights["lm_head.weight"][:, 0] = 0
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    options = {"device": "cpu", "trust_code": False, "progress": lambda *_: None}
    result = quantize_by_scheme(source, tmp_path / "output", settings("Q4_0", GptqParameters()), SAMPLES, **options)
    assert result.summary.modules[-1].precision == expected
    assert any("in place of Q6_K" in each for each in result.highlights) == (outlier > 1)


def test_a_size_with_room_for_it_leaves_the_head_in_16_bits(tmp_path):
    source = save_tiny_model(tmp_path / "float", num_hidden_layers=1)
    roomy = settings("Q4_0", GptqParameters(), max_bytes=10**6)
    quantize_within(source, tmp_path / "output", roomy, SAMPLES)
    assert types_in(tmp_path / "output" / "model.gguf")["token_embd.weight"] == "F16"
