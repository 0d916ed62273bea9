import math
from dataclasses import replace

import pytest
import torch

from np_cli.data.descriptions import DataSource
from np_cli.data.tokens import TextTokenizer
from np_cli.data.windows import token_windows
from np_cli.models.checkpoint.language_model import TransformersModel
from np_cli.progress import silent
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.emulation.torch_engine import TorchEmulator, load_searched
from np_cli.search.mix import write_mix
from np_cli.search.modes import Mode
from np_cli.search.pipeline import SearchContext, search
from np_cli.search.results import SearchStage
from np_cli.search.samples import Text, Texts, load_samples
from np_cli.search.settings import TORCH, SearchSettings, TextMetric
from tests.devices import DEVICES
from tests.search.helpers import serving
from tests.tiny_language_models import save_tiny_model, tiny_text


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    save_tiny_model(folder / "model")
    (folder / "text.txt").write_text(tiny_text(600))
    return folder


def settings(hardware="mi300", modes=None, metric=TextMetric.KLD, kv_cache_quant=False, **others):
    usual = {"limit": 8, "sequence_length": 32, "algorithm": Algorithm.RTN}
    return SearchSettings(serving(hardware, modes, kv_cache_quant=kv_cache_quant), TORCH, metric, **usual | others)


def texts(root):
    return Texts(Text(DataSource(root / "text.txt")))


def find(root, saved, asked, device="cpu", progress=silent, model="model"):
    saved.mkdir(exist_ok=True)
    return search(root / model, asked, texts(root), SearchContext(saved, (device,), progress))


def quantized(trial):
    return {str(part): str(mode) for part, mode in trial.estimate.mix.modes.items() if mode is not Mode.NATIVE}


@pytest.mark.parametrize(
    ("hardware", "modes", "anchor"),
    [
        ("mi300", None, "ptpc_fp8"),
        ("mi355", None, "mxfp4"),
        ("b200", None, "mxfp4"),
        ("h100", [Mode.FP8], "fp8"),
        ("a100", None, "int8"),
    ],
)
def test_the_walk_starts_at_the_anchor(root, tmp_path, hardware, modes, anchor):
    [trial] = find(root, tmp_path, settings(hardware, modes, max_configs=1, limit=1)).trials
    assert quantized(trial) == {"mlp": anchor}


@pytest.mark.parametrize("device", DEVICES)
def test_the_best_is_the_fastest_pass_and_its_mix_scores_what_was_measured(root, tmp_path, device):
    asked = settings(metric=TextMetric.PPL, kv_cache_quant=True, max_drop=0.5)
    result = find(root, tmp_path / "saved", asked, device)
    assert result.best.estimate == result.candidates[0]
    write_mix(result.mix, tmp_path)
    model = load_searched(root / "model", tmp_path, device)
    windows = token_windows(DataSource(root / "text.txt"), TextTokenizer(root / "model"), 32, 8)
    tokens = torch.tensor(windows, device=device)
    assert math.exp(model(tokens, labels=tokens).loss.item()) == pytest.approx(result.best.verdict.value, rel=2e-3)


def test_when_nothing_passes_every_candidate_is_stopped_early(root, tmp_path):
    result = find(root, tmp_path, settings(modes=[Mode.PTPC_FP8], max_drop=1e-9, exhaustive=True, limit=16))
    assert (result.best, result.mix, len(result.trials)) == (None, None, 3)
    assert result.unmet.startswith("No candidate passes")
    assert all(row.stopped_early and row.is_certain for row in result.summary().evaluations)


def test_file_to_file_removes_what_calibrates_and_never_observes(root, tmp_path, monkeypatch):
    monkeypatch.delattr(TorchEmulator, "start_observing")
    result = find(root, tmp_path, settings("mi355", kv_cache_quant=True, file2file_quantization=True, max_drop=9))
    assert "fp8 or mxfp4_fp8 or kv_cache=fp8 are removed" in result.warnings[0]
    assert len(result.candidates) == 15
    assert not any(each.mix.calibrates for each in result.candidates)


def test_a_stopped_search_repeats_no_finished_work(root, tmp_path, monkeypatch):
    asked, runs, original = settings(max_drop=0.01, refine=True), [], TransformersModel.logits

    def counting(self, tokens, last=None):
        runs.append(len(tokens))
        if len(runs) == stop:
            raise KeyboardInterrupt
        return original(self, tokens, last)

    monkeypatch.setattr(TransformersModel, "logits", counting)
    stop = None
    whole, total = find(root, tmp_path / "whole", asked), len(runs)
    stop = total + total // 2
    with pytest.raises(KeyboardInterrupt):
        find(root, tmp_path / "stopped", asked)
    assert find(root, tmp_path / "stopped", asked) == whole
    assert len(runs) <= 2 * total + 16  # the piece that was cut short
    monkeypatch.delattr(TorchEmulator, "__init__")
    assert find(root, tmp_path / "stopped", asked) == whole


@pytest.mark.parametrize("device", DEVICES)
def test_refining_beats_whole_partitions_and_is_confirmed_on_other_samples(root, tmp_path, device):
    asked = settings("mi355", [Mode.PTPC_FP8, Mode.MXFP4], max_drop=0.05, refine=True)
    result = find(root, tmp_path, asked, device)
    tried = [trial for trial in result.trials if trial.stage is SearchStage.PARTITIONS and trial.verdict.passed]
    assert result.best.stage is SearchStage.CONFIRM and result.best.verdict.drop <= 0.05
    assert result.best.estimate.decode_tokens_per_second > max(t.estimate.decode_tokens_per_second for t in tried)
    samples = load_samples(asked, root / "model", texts(root), tmp_path)
    assert sorted(samples.chosen_on + samples.held_back) == list(range(16))


def test_a_model_that_cannot_be_exported_is_searched_with_a_warning_or_refused(root, tmp_path):
    save_tiny_model(root / "gpt2", "gpt2")
    asked = settings(max_configs=1, max_drop=9)
    assert "Conv1D" in find(root, tmp_path, asked, model="gpt2").warnings[0]
    with pytest.raises(Exception, match=r"No candidate is left.*Conv1D"):
        find(root, tmp_path, replace(asked, export_best_model=True), model="gpt2")


@pytest.fixture(scope="module")
def borderline(root):
    """Settings whose budget the fastest candidate only just meets on the first samples."""
    asked = settings(modes=[Mode.PTPC_FP8], max_drop=9, limit=4)
    first = find(root, root / "borderline", asked).best.verdict
    return replace(asked, max_drop=(first.drop + first.drop_interval[1]) / 2)


def test_an_uncertain_winner_gets_more_samples_until_it_is_certain(root, tmp_path, borderline):
    result = find(root, tmp_path, borderline)
    verdict = result.best.verdict
    assert result.best.estimate == result.candidates[0]
    assert verdict.samples > 4 and verdict.drop_interval[1] <= borderline.max_drop
    assert [trial.verdict.samples for trial in result.trials if trial != result.best] == [4] * (len(result.trials) - 1)


def with_text_of(root, tmp_path, windows):
    (tmp_path / "model").symlink_to(root / "model")
    (tmp_path / "text.txt").write_text((root / "text.txt").read_text()[: 32 * windows])
    return tmp_path


def test_without_more_data_an_uncertain_winner_gives_way_to_the_next_certain_one(root, tmp_path, borderline):
    result = find(with_text_of(root, tmp_path, 4), tmp_path / "saved", borderline)
    (fastest,) = (trial.verdict for trial in result.trials if trial.estimate == result.candidates[0])
    assert fastest.passed and not fastest.is_certain
    assert result.best.estimate != result.candidates[0] and result.best.verdict.is_certain_pass


@pytest.mark.parametrize(("windows", "judged", "calibrating"), [(30, 26, 4), (10, 8, 2), (8, 6, 2), (1, 1, 0)])
def test_no_window_both_calibrates_and_is_judged(root, tmp_path, windows, judged, calibrating):
    folder = with_text_of(root, tmp_path, windows)
    samples = load_samples(settings(calibration_windows=4), folder / "model", texts(folder), tmp_path)
    whole = token_windows(DataSource(folder / "text.txt"), TextTokenizer(folder / "model"), 32, -1).tolist()
    left = [window for index, window in enumerate(whole) if index not in samples.chosen_on + samples.reserve]
    assert (len(samples.chosen_on + samples.reserve), len(left)) == (judged, calibrating)
    assert left == ([] if samples.calibration is None else samples.calibration.tolist())


@pytest.mark.parametrize(("refine", "windows"), [(False, 1), (True, 3)])
def test_if_no_pass_is_certain_the_budget_is_not_met(root, tmp_path, refine, windows):
    asked = settings(modes=[Mode.PTPC_FP8], max_drop=9, limit=1, refine=refine)
    result = find(with_text_of(root, tmp_path, windows), tmp_path / "saved", asked)
    assert (result.best, result.mix) == (None, None)
    assert result.unmet.startswith("No candidate is certain")


@pytest.mark.parametrize("pattern", ["*.json", "*.npy", "*.sha256"])
def test_damaged_saved_work_is_done_again(root, tmp_path, pattern):
    asked = settings(modes=[Mode.PTPC_FP8], max_drop=9, limit=4)
    whole = find(root, tmp_path, asked)
    first, *others = sorted(tmp_path.glob(pattern))
    first.unlink()
    first.mkdir()
    for path in others:
        path.write_text("[1]")
    assert find(root, tmp_path, asked) == whole
