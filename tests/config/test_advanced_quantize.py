import json
from dataclasses import fields
from itertools import permutations

import pytest
import yaml

from np_cli.config.detail_file import detail_blocks, fresh_detail
from np_cli.data.descriptions import Task
from np_cli.errors import SettingError
from np_cli.formats.schemes import Scheme
from np_cli.quantize.llm.rules import assign
from np_cli.quantize.llm.settings import PARAMETERS, Algorithm, AwqParameters
from np_cli.workspace.experiment import load_experiment
from tests.experiments import edit, np

LAYERS = [f"model.layers.{n}.{name}" for n in (0, 1, 10) for name in ("self_attn.q_proj", "mlp.down_proj")]


def experiment(root, step="algorithm: AWQ", block=None, project="calibration: text.txt"):
    """Only the model's config.json is there: none of this may need more."""
    folder = root / "projects" / "tiny" / "int4"
    (model := folder.parent / "model").mkdir(parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}))
    (folder.parent / "text.txt").write_text("Some text.")
    (folder.parent / "project.yaml").write_text(f"model: model\ngpu_device: cpu\n{project}\n")
    (folder / "run.yaml").write_text(f"steps:\n  - advanced_quantize: {{{step}}}\n")
    if block is not None:
        (folder / "run.detail.yaml").write_text(f"detail:\n  advanced_quantize[0]:\n    {block}\n")
    return folder


def resolved(folder):
    return load_experiment(folder).recipe.steps[0].resolved


def generate(folder):
    result = np(folder, "experiments", "detail")
    assert result.status == 0, result.err
    return (folder / "run.detail.yaml").read_text()


def parameters_in(text):
    return set(yaml.safe_load(text)["detail"]["advanced_quantize[0]"]["parameters"]) - {"calibration"}


def precisions(folder, layers=LAYERS, **more):
    found = assign(resolved(folder).settings, [*layers, "lm_head"], ["lm_head"], **more).precisions
    return {name: precision and precision.label for name, precision in found.items()}


def test_a_full_block_is_honoured(tmp_path):
    block = """\
weight: {granularity: GROUP, group_size: 64, calibration_method: percentile}
    activation: {granularity: TENSOR, calibration_method: MINMAX}
    parameters: {calibration: {num_samples: -1, sequence_length: 100}, clip: false}"""
    step = resolved(experiment(tmp_path, "algorithm: awq, scheme: W4-A8_dynamic", block))
    precision = step.settings.precision
    assert (precision.weights.bits, precision.weights.group_size, precision.weight_range.method) == (
        4,
        64,
        "PERCENTILE",
    )
    assert (precision.activations.granularity, precision.is_static) == ("TENSOR", False)
    assert (step.settings.parameters, step.num_samples) == (AwqParameters(clip=False), -1)
    assert step.settings.sequence_length == 100


@pytest.mark.parametrize("scheme", Scheme)
@pytest.mark.parametrize("algorithm", [Algorithm.RTN, Algorithm.GPTQ])
def test_only_rtn_without_fixed_ranges_runs_without_text(tmp_path, algorithm, scheme):
    result = np(experiment(tmp_path, f"algorithm: {algorithm}, scheme: {scheme}", project=""), "validate")
    assert (result.status == 0) == (algorithm is Algorithm.RTN and scheme is not Scheme.W8_A8), result.err


def test_smoothquant_alone_takes_a_null_scheme(tmp_path):
    assert resolved(experiment(tmp_path, "algorithm: SMOOTHQUANT")).settings.precision.scheme is Scheme.W8_A8_DYNAMIC
    assert resolved(experiment(tmp_path, "algorithm: SMOOTHQUANT, scheme: null")).settings.precision is None


def test_scales_are_positive_for_vllm_unless_asked(tmp_path):
    def signed(target, block=None):
        folder = experiment(tmp_path, "algorithm: RTN", block, f"target: {target}")
        return resolved(folder).settings.precision.weights.signed_scales

    assert [signed("onnxruntime"), signed("vllm"), signed("vllm", "weight: {signed_scales: true}")] == [1, 0, 1]


@pytest.mark.parametrize(
    ("step", "block", "message"),
    [
        ("algorithm: GPTQ, scheme: null", None, "Only SMOOTHQUANT"),
        ("algorithm: GTPQ", None, "Did you mean `GPTQ`"),
        ("algorithm: GPTQ", "parameters: {clip: true}", "of AWQ, not of GPTQ"),
        ("algorithm: SMOOTHQUANT", "parameters: {alpha: 1.5}", "less than or equal to 1"),
        ("algorithm: AUTOROUND", "parameters: {iterations: 0}", "greater than or equal to 1"),
        ("algorithm: SMOOTHQUANT, scheme: null", "weight: {group_size: 32}", "stay in float"),
        ("algorithm: SMOOTHQUANT, scheme: null", "mixed_precision: {by_name: {a: null}}", "quantizes nothing"),
        ("scheme: W4-A16", "activation: {granularity: TOKEN}", "W4-A8_dynamic"),
        ("scheme: W8-A8", "activation: {granularity: TOKEN}", "only at run time"),
        ("scheme: W4-A16", "weight: {group_size: 48}", "32, 64, 128"),
        ("scheme: W4-A16", "weight: {granularity: CHANNEL, group_size: 32}", "no meaning"),
        ("scheme: W4-A16", "mixed_precision: {by_name: {'*.mlp': null}}", "not a regular expression"),
        ("scheme: W4-A16", "mixed_precision: {by_module: {'4': null}}", "takes `by_name`"),
        ("scheme: W4-A16", "components: {encoder: {scheme: FLOAT, weight: {group_size: 32}}}", "stay in float"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(tmp_path, step, block, message):
    result = np(experiment(tmp_path, step, block), "validate")
    assert result.status == 2
    assert message in " ".join(result.err.split())
    assert ("run.detail.yaml:3" if block else "run.yaml:2") in result.err


def test_an_untouched_file_suits_every_algorithm_and_follows_it(tmp_path):
    for before, after in permutations(Algorithm, 2):
        folder = experiment(tmp_path / f"{before}-{after}", f"algorithm: {after}")
        expected = resolved(folder)
        edit(folder / "run.yaml", after, before)
        generate(folder)
        edit(folder / "run.yaml", before, after)
        assert resolved(folder) == expected
        assert parameters_in(generate(folder)) == {each.name for each in fields(PARAMETERS[after])}
        assert resolved(folder) == expected


def test_changing_the_algorithm_keeps_the_users_other_values(tmp_path):
    folder = experiment(tmp_path)
    generate(folder)
    edit(folder / "run.detail.yaml", "clip: default", "clip: false")
    edit(folder / "run.detail.yaml", "num_samples: 32", "num_samples: 8  # enough")
    edit(folder / "run.yaml", "AWQ", "SMOOTHQUANT")
    text = generate(folder)
    assert parameters_in(text) == {"alpha"}
    assert "# clip: false" in text
    assert "num_samples: 8  # enough" in text
    assert generate(folder) == text


@pytest.mark.parametrize(
    "block",
    [
        "parameters: {clip: false, calibration: {num_samples: 8}}  # mine",
        "{parameters: {calibration: {num_samples: 8}, clip: true}}  # mine",
        "parameters:  # mine\n      calibration: {num_samples: 8}",
    ],
)
def test_parameters_written_by_hand_are_replaced(tmp_path, block):
    folder = experiment(tmp_path, "algorithm: SMOOTHQUANT", block)
    text = generate(folder)
    assert (parameters_in(text), resolved(folder).num_samples) == ({"alpha"}, 8)
    assert "# mine" in text


def test_the_block_of_components_changes_nothing_until_it_is_filled(tmp_path):
    folder = experiment(tmp_path)
    expected, recipe = resolved(folder), load_experiment(folder).recipe
    text = fresh_detail(detail_blocks(recipe, "onnxruntime", "cpu", Task.TEXT_TO_TEXT, ("encoder", "decoder")))
    (folder / "run.detail.yaml").write_text(text)
    assert list(yaml.safe_load(text)["detail"]["advanced_quantize[0]"]["components"]) == ["encoder", "decoder"]
    assert "sequence_length" not in text
    assert resolved(folder) == expected


def test_the_last_rule_wins_and_the_head_is_found(tmp_path):
    rules = """{
        "model.layers.1.*": {weight: {dtype: INT4}}, "model.lm_head": {weight: {group_size: 64}},
        "model.layers.10.mlp": null}"""
    found = precisions(experiment(tmp_path, "scheme: W8-A8", f"mixed_precision: {{by_name: {rules}}}"))
    int8, int4 = "W8-A8, by channel", "W4-A8_dynamic, groups of 32"
    assert list(found.values()) == [int8, int8, int4, int4, int4, None, "W8-A8, groups of 64"]


def test_a_rule_for_the_body_does_not_reach_the_head(tmp_path):
    folder = experiment(tmp_path, block="mixed_precision: {by_name: {model.*: {weight: {dtype: INT8}}}}")
    assert precisions(folder) == dict.fromkeys(LAYERS, "W8-A16, by channel") | {"lm_head": None}


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [("down_proj", "`.*down_proj` finds"), ("model.layer.0.mlp", "model.layers.0.mlp.down_proj"), ("qproj", "q_proj")],
)
def test_a_rule_that_matches_nothing_gets_a_suggestion(tmp_path, pattern, hint):
    with pytest.raises(SettingError) as refusal:
        precisions(experiment(tmp_path, block=f"mixed_precision: {{by_name: {{{pattern}: null}}}}"))
    assert hint in refusal.value.fix
    assert refusal.value.key == ("mixed_precision", "by_name", pattern)


def test_a_component_has_its_own_settings_under_the_steps_rules(tmp_path):
    block = """\
mixed_precision: {by_name: {.*a$: {weight: {dtype: INT8}}}}
    components:
      encoder: {scheme: FLOAT}
      decoder: {weight: {group_size: 64}, mixed_precision: {by_name: {.*c$: null}}}"""
    parts = {part: [f"{part}.{name}" for name in "abc"] for part in ("encoder", "decoder")}
    folder, layers = experiment(tmp_path, block=block), parts["encoder"] + parts["decoder"]
    found = list(precisions(folder, layers, components=parts).values())
    assert found == [None, None, None, "W8-A16, groups of 64", "W4-A16, groups of 64", None, None]
    with pytest.raises(SettingError, match="no component `encoder`"):
        precisions(folder, layers)


def test_a_second_rounding_is_refused_before_the_first_runs(tmp_path):
    folder = experiment(tmp_path, "algorithm: SMOOTHQUANT, scheme: null}\n  - advanced_quantize: {algorithm: GPTQ")
    assert np(folder, "validate").status == 0
    edit(folder / "run.yaml", "null", "W8-A8")
    result = np(folder, "validate")
    assert (result.status, "run.yaml:3" in result.err, "rounded twice" in result.err) == (2, True, True)


@pytest.mark.parametrize(
    ("step", "rule", "expected"),
    [
        ("scheme: w4a16", "{weight: {dtype: INT8}}", ("W4-A16, groups of 128", "W8-A16, by channel")),
        ("scheme: W8A8", "{weight: {dtype: INT4}}", ("W8-A8_dynamic, by channel", "W4-A8_dynamic, groups of 32")),
        ("scheme: W4A16_ASYM", "{weight: {group_size: 64}}", ("W4A16_ASYM, groups of 128", "W4A16_ASYM, groups of 64")),
        ("scheme: nvfp4, kv_cache: fp8", "{scheme: FP8_BLOCK}", ("NVFP4", "FP8_BLOCK")),
    ],
)
def test_compressed_tensors_names_mean_what_they_mean_there(tmp_path, step, rule, expected):
    found = precisions(experiment(tmp_path, step, f"mixed_precision: {{by_name: {{'.*down_proj': {rule}}}}}"))
    assert (found[LAYERS[0]], found[LAYERS[1]]) == expected


@pytest.mark.parametrize(
    ("step", "block", "project", "words"),
    [
        ("scheme: NVFP4", "weight: {group_size: 32}", None, "fixes `group_size`"),
        ("scheme: FP8", "weight: {calibration_method: HISTOGRAM}", None, "fixes `calibration_method`"),
        ("scheme: W4A16_ASYM", "weight: {signed_scales: true}", None, "zero points"),
        ("scheme: MXFP4}\n  - graph_optimize: {", None, None, "No later step can take MXFP4"),
        ("kv_cache: FP8}\n  - graph_optimize: {", None, None, "holds scales for the KV cache"),
        ("kv_cache: FP8", None, "calibration: text.txt\ntarget: llamacpp", "holds scales for the KV cache"),
        ("algorithm: RTN, scheme: FP8_DYNAMIC, kv_cache: FP8", None, "", "remove `kv_cache`"),
    ],
)
def test_what_a_float_scheme_or_the_cache_cannot_honour_is_refused(tmp_path, step, block, project, words):
    result = np(experiment(tmp_path, step, block, *[project] * (project is not None)), "validate")
    assert result.status == 2 and words in " ".join(result.err.split()), result.err
