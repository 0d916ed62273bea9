"""Exporting a generated 6 GB checkpoint from file to file: the private memory that it takes. Linux only."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks import harness
from np_cli.models.checkpoint.quantized import small_float_layers
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.writing import ShardWriter

MEMORY_LIMIT = 1e9
# Nine layers of Llama-3.1-8B, whose embedding table and head are each larger than the limit.
CONFIG = {"num_hidden_layers": 9, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
CONVERT = """
import sys
from pathlib import Path
from np_cli.search.kernels import ExportFormat
from np_cli.targets.vllm.export.writer import export_mix
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode, Partition
from np_cli.search.source import SourceCheckpoint
from np_cli.search.weights import MixWeights

mix = Mix({Partition.SELF_ATTN: Mode.PTPC_FP8, Partition.MLP: Mode.MXFP4})
export_mix(MixWeights(SourceCheckpoint(Path(sys.argv[1]))), mix, Path(sys.argv[2]), ExportFormat.QUARK)
"""


def generate(folder: Path) -> None:
    """One block of random rows, repeated: the time to convert does not depend on the values."""
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16", **CONFIG).save_pretrained(folder)
    with ShardWriter(folder) as writer:
        for name, parameter in empty_model(folder).named_parameters():
            block = (0.02 * torch.randn(256, *parameter.shape[1:])).bfloat16()
            writer.add_pieces(name, torch.bfloat16, tuple(parameter.shape), [block] * (len(parameter) // 256))


def last_layers_snr(source: Path, result: Path) -> float:
    name = f"model.layers.{CONFIG['num_hidden_layers'] - 1}.mlp.down_proj"
    weight = stored_tensors(source)[f"{name}.weight"].read().float()
    error = small_float_layers(stored_tensors(result))[name].read() - weight
    return 20 * torch.log10(weight.norm() / error.norm()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="a folder with 13 GB free")
    (work := parser.parse_args().work).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as folder:
        source, result = Path(folder, "source"), Path(folder, "result")
        generate(source)
        seconds, peak = harness.private_cost("-c", CONVERT, source, result)
        sizes = [f"{sum(path.stat().st_size for path in each.iterdir()) / 1e9:.2f}" for each in (source, result)]
        row = (*sizes, f"{peak / 1e9:.2f}", f"{seconds:.0f}", f"{last_layers_snr(source, result):.1f}")
    harness.print_machine()
    harness.print_table(("Input GB", "Output GB", "Private memory GB", "Seconds", "SNR dB of an MXFP4 weight"), [row])
    sys.exit("That is over 1 GB of private memory." if peak >= MEMORY_LIMIT else None)


if __name__ == "__main__":
    main()
