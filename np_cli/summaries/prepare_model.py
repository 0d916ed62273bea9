"""The summary of the task that makes a model's graphs."""

from dataclasses import dataclass

from np_cli.summaries.stored import optional


@dataclass(frozen=True)
class PreparedModel:
    task: str | None
    export_snr: float | None  # against the PyTorch model; None when there was nothing to export
    device: str  # where that check really ran
    integer_layers: int | None = optional()  # those that kept a quantized checkpoint's integers
