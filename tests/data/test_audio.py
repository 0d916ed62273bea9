import os

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from np_cli.data.card import ModelCard, Port, write_card
from np_cli.data.dataset import open_samples
from np_cli.data.descriptions import AudioPreprocess, DataSource, LogMel
from np_cli.data.formats import list_files
from np_cli.data.sound import count_windows, load_sound, load_windows, log_mel, resample
from np_cli.errors import InputError

RECIPE = LogMel(bins=20, window=400, hop=160, samples=16_000)


def chord(rate, hertz=(440, 3100), seconds=0.6):
    time = np.arange(round(rate * seconds)) / rate
    return (sum(np.sin(2 * np.pi * each * time) for each in hertz) * np.sin(np.pi * time / seconds) ** 2 / 4).astype(
        "f"
    )


@pytest.fixture
def model(tmp_path):
    card = ModelCard(
        (Port("input_features", "float32", ("batch", 20, 100)),), (), audio=AudioPreprocess(16_000, RECIPE)
    )
    write_card(card, tmp_path)
    return tmp_path


@pytest.mark.parametrize("rate", [8_000, 11_025, 22_050, 44_100, 48_000, 44_101])
def test_resampling_gives_the_same_tones_at_the_new_rate(rate):
    found, expected = resample(chord(rate), rate, 16_000), chord(16_000)
    assert abs(len(found) - len(expected)) <= 1
    np.testing.assert_allclose(found[: len(expected)], expected, atol=2e-4)


def test_resampling_removes_what_would_alias_and_agrees_with_scipy():
    assert np.abs(resample(chord(48_000, [9_000, 15_000]), 48_000, 16_000)).max() < 1e-4
    sound = chord(44_100, np.random.default_rng(0).uniform(50, 5_000, 6))
    np.testing.assert_allclose(resample(sound, 44_100, 16_000), resample_poly(sound, 160, 441), atol=5e-3)


@pytest.mark.parametrize("seconds", [0.3, 1.4])
def test_the_spectrogram_is_whispers(seconds):
    from transformers import WhisperFeatureExtractor

    sound = chord(16_000, seconds=seconds) + np.random.default_rng(0).normal(0, 0.01, round(16_000 * seconds))
    expected = WhisperFeatureExtractor(feature_size=20, chunk_length=1)(sound, sampling_rate=16_000)
    np.testing.assert_allclose(log_mel(sound, 16_000, RECIPE), expected["input_features"][0], atol=1e-4)


def test_formats_rates_and_channels_give_the_same_sample(model, tmp_path):
    folder = tmp_path / "sounds" / "speaker"
    folder.mkdir(parents=True)
    stereo = np.stack([chord(44_100) * 1.5, chord(44_100) * 0.5], axis=1)
    soundfile.write(folder / "a.wav", chord(16_000), 16_000, "FLOAT")
    soundfile.write(folder / "b.FLAC", stereo, 44_100, "PCM_24", format="FLAC")
    soundfile.write(folder / "c.wav", chord(8_000), 8_000, "PCM_32")
    (folder / "transcripts.txt").write_text("a tone")
    (batch,) = open_samples(DataSource(folder.parent), model, batch_size=3).batches()
    first, *others = batch.inputs["input_features"]
    np.testing.assert_allclose(others, [first, first], atol=0.02)


@pytest.mark.parametrize(("seconds", "count"), [(1.0, 1), (1.01, 2), (7.3, 8)])
def test_windows_hold_every_sample_of_a_sound_once(tmp_path, seconds, count):
    sound = np.random.default_rng(0).uniform(-1, 1, round(16_000 * seconds)).astype("f")
    soundfile.write(path := tmp_path / "long.wav", sound, 16_000, "FLOAT")
    assert count_windows(path, 1) == count
    windows = list(load_windows(path, 16_000, 1, range(count)))
    assert np.array_equal(np.concatenate(windows), sound)
    assert all(7_000 < len(window) <= 16_000 for window in windows)
    assert np.array_equal(next(load_windows(path, 16_000, 1, [count - 1])), windows[-1])


def test_a_long_sound_is_cut_in_a_pause_and_each_window_is_a_sample(model, tmp_path):
    noise = np.random.default_rng(0).uniform(-1, 1, 24_000).astype("f")
    noise[12_300:12_420] = 0
    soundfile.write(path := tmp_path / "long.wav", noise, 16_000, "FLOAT")
    cut = len(next(load_windows(path, 16_000, 1, [0])))
    assert 12_300 < cut < 12_420
    (batch,) = open_samples(DataSource(path), model, batch_size=2).batches()
    expected = [log_mel(part, 16_000, RECIPE) for part in np.split(noise, [cut])]
    np.testing.assert_array_equal(batch.inputs["input_features"], expected)


def test_an_extractor_of_transformers_that_would_cut_a_sound_is_given_windows(tmp_path):
    from transformers import ASTFeatureExtractor

    ASTFeatureExtractor(num_mel_bins=16, max_length=100).save_pretrained(tmp_path)
    ports = (Port("input_values", "float32", ("batch", 100, 16)),)
    write_card(ModelCard(ports, (), audio=AudioPreprocess(16_000)), tmp_path)
    soundfile.write(tmp_path / "a.wav", chord(16_000, seconds=2.5), 16_000)
    assert len(list(open_samples(DataSource(tmp_path / "a.wav"), tmp_path).batches())) == 3


def test_a_model_that_hears_a_sound_whole_is_not_given_an_endless_one(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(700 * 100, "int16"), 100)
    with pytest.raises(InputError, match="lasts 700 s"):
        load_sound(tmp_path / "long.wav", 16_000)


@pytest.mark.parametrize(("sound", "message"), [(None, "Cannot read"), ([], "empty"), ([0, np.nan], "NaN")])
def test_a_bad_sound_is_named(model, tmp_path, sound, message):
    path = tmp_path / "bad.wav"
    path.write_text("no sound") if sound is None else soundfile.write(path, np.array(sound, "f"), 16_000, "FLOAT")
    with pytest.raises(InputError, match=message) as refusal:
        open_samples(DataSource(path), model).check()
    assert refusal.value.where == str(path)


def test_a_telephone_recording_with_a_name_that_is_not_utf8_is_read(tmp_path):
    soundfile.write(tmp_path / "a.wav", chord(8_000, [440]), 8_000, "GSM610")  # a codec that cannot seek
    path, expected = (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"caf\xe9.wav")), chord(16_000, [440])
    assert np.corrcoef(load_sound(path, 16_000)[: len(expected)], expected)[0, 1] > 0.95


def test_a_damaged_flac_is_refused_with_the_cause(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", chord(16_000), 16_000)
    whole = path.read_bytes()
    without_length = whole[:22] + bytes(4) + whole[26:]
    for content, cause in ((whole[:-900], "Cannot read"), (b"", "Cannot read"), (without_length, "how long it is")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            load_sound(path, 16_000)
    with pytest.raises(InputError, match="No such file"):
        load_sound(tmp_path / "gone.flac", 16_000)


@pytest.mark.parametrize(("names", "kind"), [("a.AIFF b.wav cover.jpg", "audio"), ("a.jpg b.jpg memo.mp3", "images")])
def test_a_stray_file_does_not_decide_a_folders_format(tmp_path, names, kind):
    for name in names.split():
        (tmp_path / name).touch()
    assert list_files(tmp_path) == (kind, [tmp_path / name for name in names.split()[:2]])


def test_a_model_that_does_not_hear_is_not_given_sounds(tmp_path):
    write_card(ModelCard((Port("x", "float32", ("batch", 4)),), ()), tmp_path)
    soundfile.write(tmp_path / "a.wav", chord(16_000), 16_000)
    with pytest.raises(InputError, match="how a sound becomes"):
        open_samples(DataSource(tmp_path / "a.wav"), tmp_path)
