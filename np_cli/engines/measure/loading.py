"""Opening a language model's folder in the runtime that suits it. A graph is opened without torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from np_cli.engines.models.processors import loading
from np_cli.errors import InputError
from np_cli.runtimes.devices import CPU

if TYPE_CHECKING:
    import torch


def load_checkpoint(folder: Path, device: str = CPU, *, trust_code: bool = False) -> "torch.nn.Module":
    """In float32 on a CPU, and as stored on a GPU. A compressed-tensors checkpoint rounds its activations too."""
    import torch
    import transformers

    with loading("the language model", folder):
        # `dequantize=True` would drop the activations' quantization, so the weights are unpacked by the first run.
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32 if device == CPU else "auto",
            trust_remote_code=trust_code,
            use_safetensors=None if trust_code else True,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):  # transformers fills them with random numbers
            fix = "Use a causal language model, with all its files."
            raise InputError(f"The checkpoint has no weights for {', '.join(missing[:4])}.", fix, str(folder))
        module.to(device).eval()
        with torch.no_grad():
            module(torch.zeros((1, 1), dtype=torch.int64, device=device), use_cache=False)
    return module
