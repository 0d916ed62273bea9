"""Opening a language model's folder in the runtime that suits it. A graph is opened without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from np_cli.data.side_files import read_settings
from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError
from np_cli.machine.devices import CHOOSE_CPU, CPU
from np_cli.measure.sizes import checkpoint_bytes, file_bytes
from np_cli.models.language import LocalModel
from np_cli.models.loading import loading
from np_cli.models.onnx.external_data import graph_bytes

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class StoredModel:
    """A language model on disk, and how to run it."""

    folder: Path
    graph: Path | None = None  # the file in `folder`, if the model is a graph
    mix: Path | None = None  # a search's output, which acts on the checkpoint in `folder`
    device: str = CPU
    batch_size: int = 1
    trust_code: bool = False
    opener: Callable[["StoredModel"], LocalModel] | None = None  # for anything but a plain checkpoint
    runtime: str = "transformers"
    file: Path | None = None  # if the model is one file, with its tokenizer inside
    read_tokenizer: Callable[[Path], TextTokenizer] | None = None  # from that file

    def tokenizer(self) -> TextTokenizer:
        if self.file and self.read_tokenizer:
            return self.read_tokenizer(self.file)
        return TextTokenizer(self.folder, trust_code=self.trust_code)

    def open(self) -> LocalModel:
        return self.opener(self) if self.opener else self.in_transformers()

    def in_transformers(self, module: "torch.nn.Module | None" = None) -> LocalModel:
        """Runs a module that is loaded already, or else the checkpoint."""
        from np_cli.models.checkpoint.language_model import TransformersModel

        if module is None:
            module = load_checkpoint(self.folder, self.device, trust_code=self.trust_code)
        return TransformersModel(module, self.tokenizer(), self.batch_size)

    @property
    def is_emulated(self) -> bool:
        """Whether low precision is computed by float kernels, which gives its results and not its speed."""
        if self.file:
            return False
        is_quantized = self.mix or read_settings(self.folder / "config.json").get("quantization_config")
        return bool(is_quantized) and not self.graph

    @property
    def size_bytes(self) -> int:
        """The size of the weights. A mix that was not exported has only its checkpoint's."""
        if self.file:
            return file_bytes(self.file)
        if self.graph:
            return graph_bytes(self.graph)
        return (self.mix and checkpoint_bytes(self.mix)) or checkpoint_bytes(self.folder)


def load_checkpoint(folder: Path, device: str = CPU, *, trust_code: bool = False) -> "torch.nn.Module":
    """In float32 on a CPU, and as stored on a GPU. A compressed-tensors checkpoint rounds its activations too."""
    import torch

    if device != CPU and not torch.cuda.is_available():
        raise InputError(f"The installed torch cannot use {device}.", f"Install its GPU build. Or: {CHOOSE_CPU}")
    settings = read_settings(folder / "config.json").get("quantization_config") or {}
    if settings.get("quant_method") != "compressed-tensors" or not settings.get("config_groups"):
        return _from_pretrained(folder, device, trust_code)

    from compressed_tensors.quantization import QuantizationConfig

    from np_cli.measure.experts import is_readable_mixture, round_inputs
    from np_cli.models.checkpoint.compressed import decompress
    from np_cli.models.checkpoint.kv_cache import round_cache
    from np_cli.models.checkpoint.loader import dequantized_model
    from np_cli.models.checkpoint.reading import float_type

    config = QuantizationConfig.model_validate({"config_groups": settings["config_groups"]})
    if is_readable_mixture(folder):
        module = dequantized_model(
            folder, None, device, torch.float32 if device == CPU else float_type(folder), trust_code=trust_code
        )
        round_cache(module, folder)
    else:
        # `dequantize=True` would drop the activations' quantization.
        module = _from_pretrained(folder, device, trust_code)
        decompress(module, {"input_ids": torch.zeros((1, 1), dtype=torch.int64, device=device)})
    round_inputs(module, config, folder)
    return module


def _from_pretrained(folder: Path, device: str, trust_code: bool) -> "torch.nn.Module":
    import transformers

    from np_cli.models.checkpoint.skeleton import auto_class

    with loading("the language model", folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
        module, report = auto_class(config).from_pretrained(
            folder,
            dtype="float32" if device == CPU else "auto",
            trust_remote_code=trust_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers fills them with random numbers
        fix = "Use a causal language model, with all its files."
        raise InputError(f"The checkpoint has no weights for {', '.join(missing[:4])}.", fix, str(folder))
    return module.to(device).eval()
