"""graph_optimize and graph_quantize on decoder graphs."""

import numpy as np
import pytest

from np_cli.errors import InputError, SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.schemes import ActivationMode, Scheme, WeightType
from np_cli.measure.metrics import Metric, Requirement
from np_cli.models.onnx import blocks
from np_cli.models.onnx.files import load_graph
from np_cli.optimize import graph as optimize
from np_cli.optimize.handlers.catalog import HANDLER_NAMES
from np_cli.optimize.rewrite.rules import Phase, RewriteRule
from np_cli.quantize.graph.precision import resolve_precision
from np_cli.quantize.graph.settings import (
    AutomaticSettings,
    Candidate,
    ErrorMetric,
    Override,
    QuantizeSettings,
    Rule,
    RuleKind,
    Techniques,
)
from np_cli.quantize.settings import ActivationSettings, WeightSettings
from np_cli.targets.onnxruntime.decoder.head import HeadInputs, RoundedLayer, round_head, round_to_nearest
from np_cli.targets.onnxruntime.decoder.optimize import optimize_decoder
from np_cli.targets.onnxruntime.decoder.running import DecoderInBlocks, open_decoder
from np_cli.targets.onnxruntime.decoder.session import DecoderSession
from np_cli.targets.onnxruntime.integers import IntegerLinear
from tests.targets.onnxruntime.decoder.harness import (
    TOKENS,
    analyze_sensitivity,
    exported,
    integers,
    list_modules,
    module_ids,
    operators,
    quantize_decoder,
    relative_error,
    round_checkpoint,
    size,
)
from tests.tiny_language_models import random_tokens, save_tiny_model, tiny_model

WINDOWS = random_tokens(16, 32, seed=1).numpy()
INT4 = integers(4, Granularity.GROUP, 32, ActivationMode.DYNAMIC, Granularity.TOKEN)
INT8 = Override(WeightSettings(WeightType.INT8))


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    root, made = tmp_path_factory.mktemp("graphs"), {}
    formats = {"int4": INT4, "int8": integers(8, Granularity.CHANNEL)}
    for name in ("llama", "gpt2", "qwen2_moe", *formats):
        checkpoint = save_tiny_model(root / name, "llama" if name in formats else name, vocab_size=1024)
        if name in formats:
            round_checkpoint(checkpoint, lambda _, name=name: formats[name])
        made[name] = exported(checkpoint)[0]
    loud = tiny_model("gpt2", vocab_size=1024)  # as in the real GPT-2, the head reads a few huge channels
    loud.transformer.ln_f.bias.data[[5, 40]] = 300
    loud.transformer.wte.weight.data[:, [5, 40]] *= 0.005
    loud.save_pretrained(root / "loud")
    return made | {"loud": exported(root / "loud")[0]}


def error(graph, source):
    return relative_error(DecoderSession(graph).logits(TOKENS), DecoderSession(source).logits(TOKENS))


def precisions(graph, settings=None):
    return {row.name: row.precision for row in list_modules(graph, settings or QuantizeSettings(), None)}


def constants(graph):
    initializers = load_graph(graph / "model.onnx").graph.initializers.values()
    return [value.const_value for value in initializers]


@pytest.mark.parametrize("name", ["gpt2", "qwen2_moe", "int4", "int8"])
def test_every_handler_keeps_a_decoder_right_and_small(graphs, tmp_path, name):
    result = optimize_decoder(graphs[name], tmp_path, HANDLER_NAMES, WINDOWS)
    assert not result.warnings and "cached decoding" in result.summary.proof
    assert error(tmp_path, graphs[name]) < 1e-4
    assert (
        sum(each.nbytes for each in constants(tmp_path)) <= sum(each.nbytes for each in constants(graphs[name])) + 999
    )
    assert DecoderSession(tmp_path).logits(TOKENS, 3).shape == (2, 3, 1024)


def test_a_handler_that_changes_the_logits_is_left_out(graphs, tmp_path, monkeypatch):
    name = HANDLER_NAMES[0]
    wrong = RewriteRule(name, Phase.FUSE, ("Sigmoid",), lambda g, node: g.op("HardSigmoid", node.inputs[0]), False)
    monkeypatch.setattr(optimize, "graph_rules", lambda handlers: [wrong] * len(handlers))
    assert optimize_decoder(graphs["llama"], tmp_path, [name]).summary.rejected_handlers == [name]
    assert operators(tmp_path)["Sigmoid"] == 2


@pytest.mark.parametrize("scheme", Scheme)
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2_moe"])
def test_each_scheme_quantizes_a_float_decoder(graphs, tmp_path, name, scheme):
    summary = quantize_decoder(graphs[name], tmp_path, QuantizeSettings(scheme), WINDOWS).summary
    assert 1e-4 < error(tmp_path, graphs[name]) < (0.35 if scheme.bits == 4 else 0.15)
    assert summary.check.decode_kld < 0.2
    assert summary.tied_weights == (None if name == "qwen2_moe" else "once")
    tables = [each for each in constants(tmp_path) if 1024 in each.shape and each.size >= 1024 * 32]
    assert [each.dtype.is_integer() for each in tables] == [True] * (2 if name == "qwen2_moe" else 1)
    in_float = {module.rpartition(".")[2] for group in summary.left_in_float for module in group.modules}
    assert in_float == ({"gate", "shared_expert_gate"} if name == "qwen2_moe" else set())


def test_a_model_that_does_not_fit_in_memory_gets_the_same_checks(graphs, tmp_path, monkeypatch):
    settings, source = QuantizeSettings(Scheme.W4_A16), graphs["qwen2_moe"]
    whole = quantize_decoder(source, tmp_path / "whole", settings, WINDOWS[:2]).summary.check
    monkeypatch.setattr(blocks, "available_memory", lambda: 500_000)
    assert isinstance(open_decoder(source), DecoderInBlocks)
    found = quantize_decoder(source, tmp_path / "blocks", settings, WINDOWS[:2]).summary.check
    assert (found.kld, found.decode_kld) == pytest.approx((whole.kld, whole.decode_kld), rel=0.02)
    assert quantize_decoder(source, tmp_path / "no text", settings).summary.check.text == "random text"
    assert optimize_decoder(source, tmp_path / "optimized", HANDLER_NAMES).summary.proof_snr_db > 80


def test_ruin_counts_on_real_text_and_on_the_models_own(tmp_path):
    sure = tiny_model("llama", tie_word_embeddings=False)
    sure.lm_head.weight.data *= 30
    sure.save_pretrained(tmp_path / "sure")
    source, coarse = exported(tmp_path / "sure")[0], QuantizeSettings(Scheme.W4_A16)
    real = quantize_decoder(source, tmp_path / "real", coarse, WINDOWS[:2])
    (sentence,) = real.ruined
    assert f"KLD {real.summary.check.kld:.2g}" in sentence and "4 bits" in sentence and "advanced_quantize" in sentence
    assert not real.warnings
    written = quantize_decoder(source, tmp_path / "written", coarse)
    assert "text that the input model wrote" in written.ruined[0]
    assert not quantize_decoder(source, tmp_path / "fine", QuantizeSettings(Scheme.W8_A16), WINDOWS[:2]).ruined


TENSOR = ActivationSettings(Granularity.TENSOR)


@pytest.mark.parametrize(
    ("choice", "by_tensor"),
    [
        ({}, 0),
        ({"activation": TENSOR}, 8),
        ({"rules": (Rule(RuleKind.BY_NAME, ".*o_proj", Override(activation=TENSOR)),)}, 2),
    ],
)
def test_dynamic_ranges_are_by_token_unless_the_tensor_is_asked_for(graphs, tmp_path, choice, by_tensor):
    quantize_decoder(graphs["llama"], tmp_path, QuantizeSettings(Scheme.W8_A8_DYNAMIC, **choice), WINDOWS[:2])
    found, session = operators(tmp_path), DecoderSession(tmp_path)
    assert (found["DynamicQuantizeMatMul"], found["MatMulNBits"]) == (by_tensor, 9 - by_tensor)
    looks_ahead = np.median(np.abs(session.logits(TOKENS)[:, :4] - session.logits(TOKENS[:, :4]))) > 1e-4
    assert looks_ahead == bool(by_tensor)


def test_what_is_quantized_already_is_kept_and_the_rest_is_taken(graphs, tmp_path):
    rules = (Rule(RuleKind.BY_NAME, "model.layers.0.mlp", None),)
    result = quantize_decoder(graphs["int4"], tmp_path, QuantizeSettings(Scheme.W8_A8_DYNAMIC, rules=rules))
    kept = {each.tobytes() for each in constants(graphs["int4"]) if each.dtype.name in ("UINT8", "BFLOAT16")}
    assert len(kept) == 16 and kept <= {each.tobytes() for each in constants(tmp_path)}
    assert result.summary.kept == {"W4-A8_dynamic": 14}
    assert result.summary.check.text == "text that the input model wrote"
    assert result.warnings == [
        "`by_name model.layers.0.mlp` cannot change 3 of its modules, which were quantized already."
    ]
    assert size(tmp_path) < size(graphs["int4"]) - 2.8 * 1024 * 64
    assert module_ids(tmp_path) == module_ids(graphs["llama"])
    found = precisions(tmp_path)
    assert (found["model.layers.1.self_attn.k_proj"], found["lm_head"]) == ("W4-A8_dynamic", "W8-A8_dynamic")


def test_calibration_makes_a_four_bit_head_more_faithful():
    generator, seen = np.random.default_rng(0), HeadInputs()
    rows, mixing = generator.normal(size=(5000, 64)).astype(np.float32), generator.normal(size=(8, 64))
    inputs = (generator.normal(size=(600, 8)) @ mixing + 3 + 0.3 * generator.normal(size=(600, 64))).astype(np.float32)
    seen.update(inputs[:300])
    weight, errors = round_to_nearest(rows, resolve_precision(QuantizeSettings(Scheme.W4_A16))), []
    nearest = RoundedLayer(IntegerLinear(weight, ActivationMode.FLOAT), np.zeros(len(rows), np.float32))
    for feedback, correction in ((False, False), (False, True), (True, True)):
        techniques = Techniques(error_feedback=feedback, bias_correction=correction, outlier_channels=False)
        head = round_head(nearest, rows, seen, techniques)
        found = inputs[300:] @ head.quantized.weight.dequantized().T + head.bias
        errors.append(relative_error(found, inputs[300:] @ rows.T))
    assert errors[2] < 0.8 * errors[1] < 0.64 * errors[0]


@pytest.mark.parametrize(("scheme", "windows"), [(Scheme.W8_A8_DYNAMIC, None), (Scheme.W4_A8_DYNAMIC, WINDOWS)])
def test_the_heads_loudest_inputs_stay_in_float(graphs, tmp_path, scheme, windows):
    source, errors = graphs["loud"], []
    for is_on in (False, True):
        rules = (Rule(RuleKind.BY_NAME, "transformer", None),)
        settings = QuantizeSettings(scheme, rules=rules, techniques=Techniques(outlier_channels=is_on))
        quantize_decoder(source, tmp_path / str(is_on), settings, windows)
        errors.append(error(tmp_path / str(is_on), source))
    assert errors[1] < errors[0] / 2
    assert precisions(tmp_path / "True")["lm_head"] == scheme
    again = quantize_decoder(tmp_path / "True", tmp_path / "again", QuantizeSettings(Scheme.W8_A8_DYNAMIC)).summary
    assert again.kept == {scheme: 1} and np.isfinite(again.check.error)


def test_the_summary_gives_each_layers_error(graphs, tmp_path):
    found = {}
    for scheme in (Scheme.W4_A16, Scheme.W8_A16):
        result = quantize_decoder(graphs["llama"], tmp_path, QuantizeSettings(scheme), WINDOWS[:2])
        found[scheme.bits] = {row.name: row.output_snr_db for row in result.summary.layers if row.shape}
    assert len(found[4]) == 16 and all(found[8][name] > snr + 15 for name, snr in found[4].items())


@pytest.mark.parametrize(
    ("rule", "expected", "stored"),
    [
        (Rule(RuleKind.BY_NAME, "model.lm_head", None), ("float", "float"), "once"),
        (Rule(RuleKind.BY_NAME, "lm_head", INT8), ("W8-A16", "W8-A16"), "once"),
        (Rule(RuleKind.BY_OPERATOR, "EMBEDDING", None), ("W4-A16", "float"), "twice"),
    ],
)
def test_the_embedding_follows_its_head_unless_a_rule_says_otherwise(graphs, tmp_path, rule, expected, stored):
    settings = QuantizeSettings(Scheme.W4_A16, rules=(rule, Rule(RuleKind.BY_NAME, r".*0\.self_attn\.k_proj", INT8)))
    found = precisions(graphs["llama"], settings)
    assert (found["lm_head"], found["model.embed_tokens"]) == expected
    assert [found[f"model.layers.0.self_attn.{each}_proj"] for each in "qkv"] == ["W4-A16", "W8-A16", "W4-A16"]
    result = quantize_decoder(graphs["llama"], tmp_path, settings)
    assert result.summary.tied_weights == stored
    assert any("saved twice" in warning for warning in result.warnings) == (stored == "twice")


@pytest.mark.parametrize(
    ("settings", "refusal", "text"),
    [
        (QuantizeSettings(Scheme.W8_A16, portable=True), SettingError, "only ONNX Runtime"),
        (QuantizeSettings(Scheme.W8_A16, techniques=Techniques(fused_attention=False)), SettingError, "fused"),
        (QuantizeSettings(automatic=AutomaticSettings(budget=(Requirement(Metric.F1, 0.9),))), SettingError, "F1"),
        (QuantizeSettings(Scheme.W8_A16, rules=(Rule(RuleKind.BY_NAME, "lm_haed", None),)), SettingError, "lm_head"),
        (QuantizeSettings(Scheme.W8_A8), InputError, "needs real samples"),
    ],
)
def test_what_cannot_be_honoured_is_refused(graphs, tmp_path, settings, refusal, text):
    with pytest.raises(refusal, match=text):
        quantize_decoder(graphs["llama"], tmp_path, settings)


def test_the_search_keeps_its_ratios_and_its_budget(graphs, tmp_path):
    halves = Candidate(Scheme.W4_A8_DYNAMIC, 0.6), Candidate(Scheme.W8_A8_DYNAMIC, 0.4)
    settings = QuantizeSettings(Scheme.W4_A8_DYNAMIC, automatic=AutomaticSettings(ErrorMetric.KLD, halves, (), 2))
    summary = quantize_decoder(graphs["llama"], tmp_path / "ratios", settings, WINDOWS).summary
    assert summary.automatic.shares == {"W4-A8_dynamic": 9, "W8-A8_dynamic": 6} and summary.tied_weights == "once"
    listed = {row.name: row.precision for row in list_modules(graphs["llama"], settings, summary.automatic.modules)}
    assert listed["model.embed_tokens"][:2] == listed["lm_head"][:2] == summary.automatic.modules["lm_head"][:2]

    limit = summary.check.kld / 2
    budget = AutomaticSettings(ErrorMetric.KLD, budget=(Requirement(Metric.KLD, limit),), num_samples=2)
    settings = QuantizeSettings(Scheme.W4_A8_DYNAMIC, automatic=budget)
    summary = quantize_decoder(graphs["llama"], tmp_path / "budget", settings, WINDOWS).summary
    assert summary.automatic.budget.met and summary.check.kld < 1.5 * limit


@pytest.mark.parametrize("windows", [WINDOWS, None], ids=["text", "no data"])
def test_sensitivity_ranks_only_what_the_step_would_quantize(graphs, windows):
    settings = QuantizeSettings(Scheme.W4_A16)
    rows = analyze_sensitivity(graphs["int4"], settings, windows, ErrorMetric.KLD, 2).modules
    assert {row.name for row in rows} == {"lm_head", "model.embed_tokens"}
    assert all(row.kld > 0 for row in rows) and np.isclose(sum(row.share for row in rows), 1)
