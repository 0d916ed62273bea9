"""Whisper-tiny's encoder as an ONNX file, with sentences spoken by espeak-ng as its samples."""

import subprocess
import wave
from pathlib import Path

import numpy as np

MODEL = "openai/whisper-tiny"
SAMPLES = 16  # for calibration, and as many again for evaluation
RATE = 16_000
VOICES = ("en-us", "en-gb+f3", "en-gb-scotland", "en-us+f2")


def whisper_encoder(sentences: Path, folder: Path) -> tuple[Path, Path, Path]:
    """The model, the calibration set and the evaluation set."""
    model, calibration, evaluation = (folder.resolve() / name for name in ("encoder.onnx", "seen.npz", "unseen.npz"))
    if not model.exists():
        import torch
        from transformers import WhisperFeatureExtractor, WhisperModel

        folder.mkdir(parents=True, exist_ok=True)
        lines = [line.split("\t")[0] for line in sentences.read_text().splitlines()[1 : 2 * SAMPLES + 1]]
        sounds = [_spoken(line, VOICES[index % len(VOICES)], folder / "spoken.wav") for index, line in enumerate(lines)]
        features = WhisperFeatureExtractor.from_pretrained(MODEL)(sounds, sampling_rate=RATE, return_tensors="np")
        spectra = features["input_features"]
        np.savez(calibration, input_features=spectra[:SAMPLES])
        np.savez(evaluation, input_features=spectra[SAMPLES:])
        encoder = WhisperModel.from_pretrained(MODEL).encoder.eval()
        torch.onnx.export(
            encoder, (torch.from_numpy(spectra[:1]),), model, optimize=False, external_data=False, verbose=False
        )
    return model, calibration, evaluation


def _spoken(text: str, voice: str, path: Path) -> np.ndarray:
    subprocess.run(["espeak-ng", "-v", voice, "-w", str(path), "--stdin"], input=text, text=True, check=True)
    with wave.open(str(path)) as file:
        rate, sound = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    return np.interp(np.arange(0, len(sound), rate / RATE), np.arange(len(sound)), sound).astype(np.float32)
