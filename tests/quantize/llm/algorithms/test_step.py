"""The step's adapter, called in this process."""

from dataclasses import replace

import pytest

from np_cli.data.descriptions import DataSource
from np_cli.errors import SettingError
from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.compressed import integer_layers
from np_cli.progress import silent
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import (
    AutoRoundParameters,
    AwqParameters,
    ComponentPrecision,
    LlmSettings,
    NameRule,
    RtnParameters,
    SmoothQuantParameters,
)
from np_cli.steps import advanced_quantize
from np_cli.steps.jobs import CheckpointJob, Context, Data
from tests.tiny_language_models import tiny_text

INT4, INT8 = (precision_of(Choices(scheme)) for scheme in (Scheme.W4_A16, Scheme.W8_A16))


@pytest.fixture
def context(tmp_path):
    for name in ("output", "resume"):
        (tmp_path / name).mkdir()
    return Context(tmp_path / "output", silent, False, tmp_path / "resume")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny_text(130))
    return Data(DataSource(tmp_path / "text.txt"), batch_size=4)


@pytest.mark.parametrize("num_samples", [3, -1])
def test_it_calibrates_on_the_windows_asked_for_and_reports_each_rule(bench, context, text, num_samples):
    settings = LlmSettings(AwqParameters(grid_points=2), INT4, (NameRule(".*0.mlp", INT8),), sequence_length=50)
    outcome = advanced_quantize.run(CheckpointJob(bench.saved("llama"), settings, text, num_samples, "cpu"), context)
    assert outcome.summary["calibration_samples"] == (3 if num_samples > 0 else text.source.path.stat().st_size // 50)
    assert outcome.summary["proof"]["inputs"] == ("held-out samples" if num_samples > 0 else "calibration samples")
    assert "by_name .*0.mlp matched 3" in outcome.highlights
    assert "Calibration saw only" in outcome.warnings[0]
    assert sum(layer.format.bits == 8 for layer in integer_layers(context.output).values()) == 3


def test_a_window_that_the_model_cannot_read_is_refused(bench, context, text):
    settings = LlmSettings(AwqParameters(), INT4, sequence_length=513)
    with pytest.raises(SettingError, match="at most 512"):
        advanced_quantize.run(CheckpointJob(bench.saved("llama"), settings, text, 2, "cpu"), context)


def test_modules_say_what_chose_their_precision(bench, context):
    job = CheckpointJob(
        bench.saved("qwen2"), LlmSettings(RtnParameters(), INT4, (NameRule(".*q_", None),)), None, 1, "cpu"
    )
    rows = advanced_quantize.modules(job, context).summary["modules"]
    assert {(row["precision"], row["chosen_by"]) for row in rows} == {
        ("W4-A16, groups of 32", "scheme"),
        ("float", "by_name .*q_"),
        ("float", "it is outside the blocks"),
    }
    with pytest.raises(SettingError, match="matches no"):
        advanced_quantize.check(replace(job, settings=replace(job.settings, rules=(NameRule("q_", None),))), context)


@pytest.mark.parametrize("parameters", [AwqParameters(grid_points=2), SmoothQuantParameters(), AutoRoundParameters(2)])
def test_an_encoder_decoder_models_components_get_their_own_precisions(bench, context, tmp_path, parameters):
    (tmp_path / "texts.csv").write_text("text\na small model\nevery layer runs\nthe token\n")
    settings = LlmSettings(parameters, INT4, components=(ComponentPrecision("encoder", INT8),))
    job = CheckpointJob(bench.saved("t5"), settings, Data(DataSource(tmp_path / "texts.csv")), 2, "cpu")
    assert advanced_quantize.run(job, context).summary["calibration_samples"] == 2
    bits = {name: layer.format.bits for name, layer in integer_layers(context.output).items()}
    assert {bits[name] for name in bits if name.startswith("encoder")} == {8}
    assert {bits[name] for name in bits if name.startswith("decoder") and "EncDec" not in name} == {4}
