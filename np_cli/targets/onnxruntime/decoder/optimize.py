"""graph_optimize on a decoder graph: the usual handlers, judged in prefill and in cached decoding."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from np_cli.data.card import MODEL_FILE, copy_companions
from np_cli.errors import NpError
from np_cli.models.decoder import TOKENS
from np_cli.models.error_measures import snr_db
from np_cli.optimize.graph import OptimizeResult, optimize_graph
from np_cli.optimize.rewrite.output_check import RewriteCheck
from np_cli.progress import Progress, silent
from np_cli.summaries.graph_quantize import LogitsCheck
from np_cli.targets.onnxruntime.decoder.check import (
    ROUNDING_ERROR,
    ReferenceLogits,
    TextOrigin,
    check_logits,
    random_text,
)
from np_cli.targets.onnxruntime.decoder.running import open_decoder

_NOISE_MARGIN = 3


class DecoderCheck:
    def __init__(self, source: Path, windows: np.ndarray | None, device: str) -> None:
        session = open_decoder(source, device)
        tokens = random_text(session.vocabulary, session.context) if windows is None else windows
        self._expected = ReferenceLogits.of(
            session.logits, TextOrigin.RANDOM if windows is None else TextOrigin.CALIBRATION, tokens
        )
        # Where activations are rounded to integers, a last bit can flip a whole step. The source's own decoding
        # against its own prefill shows how much that moves the logits.
        self._tolerance = max(ROUNDING_ERROR, _NOISE_MARGIN * check_logits(self._expected, session).error)
        self._device = device
        self._latest: LogitsCheck | None = None
        self.input_shapes = [{TOKENS: list(self._expected.tokens.shape)}, {TOKENS: [len(self._expected.tokens), 1]}]

    @property
    def basis(self) -> str:
        return str(self._latest)

    def judge(self, path: Path) -> RewriteCheck:
        try:
            self._latest = check = check_logits(self._expected, open_decoder(path.parent, self._device))
        except NpError as error:
            return RewriteCheck(error.problem)
        if not check.error <= self._tolerance:
            return RewriteCheck(f"the logits changed by {check.error:.1%}")
        return RewriteCheck(None, round(snr_db(1, check.error**2), 1))


def optimize_decoder(
    source: Path,
    destination: Path,
    handlers: Collection[str],
    windows: np.ndarray | None = None,
    device: str = "cpu",
    progress: Progress = silent,
) -> OptimizeResult:
    """From one folder to another."""
    copy_companions(source, destination)
    progress("Running the source model", 0, 0)
    check = DecoderCheck(source, windows, device)
    return optimize_graph(source / MODEL_FILE, destination / MODEL_FILE, handlers, None, device, progress, check=check)
