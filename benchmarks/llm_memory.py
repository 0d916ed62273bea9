"""Quantizing a generated 6.4 GB checkpoint, shaped like Llama 3.2 3B: the private memory that it takes. Linux only."""

import argparse
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks import harness

MEMORY_LIMIT = 3e9
CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
WINDOWS, WINDOW_TOKENS = 4, 256
QUANTIZE = "import sys; from benchmarks.llm_memory import quantize; quantize(*sys.argv[1:])"


class EnoughBlocks(Exception):
    pass


def generate(folder: Path) -> None:
    import torch
    import transformers

    from np_cli.models.checkpoint.skeleton import empty_model
    from np_cli.models.checkpoint.writing import ShardWriter

    transformers.LlamaConfig(**CONFIG).save_pretrained(folder)
    shapes = {name: parameter.shape for name, parameter in empty_model(folder).named_parameters()}
    # Drawing billions of numbers is slow, so each tensor is another stretch of one pool.
    pool = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16).normal_(std=0.02)
    with ShardWriter(folder) as writer:
        for name, shape in shapes.items():
            start = int(torch.randint(len(pool) - shape.numel() + 1, ()))
            writer.add(name, pool[start : start + shape.numel()].view(shape) + (len(shape) == 1))


def quantize(folder: str, algorithm: str, blocks: str) -> None:
    import torch

    from np_cli.formats.schemes import Scheme
    from np_cli.quantize.llm.pipeline import quantize_checkpoint
    from np_cli.quantize.llm.precision import Choices, precision_of
    from np_cli.quantize.llm.settings import PARAMETERS, Algorithm, LlmSettings

    def stop_early(activity: str, done: int, total: int) -> None:
        if int(blocks) <= done < total:
            raise EnoughBlocks

    precision = precision_of(Choices(Scheme.W4_A16))
    samples = [{"input_ids": torch.randint(CONFIG["vocab_size"], (1, WINDOW_TOKENS))} for _ in range(WINDOWS)]
    settings = LlmSettings(PARAMETERS[Algorithm(algorithm)](), precision)
    with suppress(EnoughBlocks):
        quantize_checkpoint(Path(folder, "float"), Path(folder, algorithm), settings, samples, progress=stop_early)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="a folder with 15 GB free")
    parser.add_argument("--algorithms", nargs="+", default=["RTN", "GPTQ"])
    parser.add_argument("--blocks", type=int, default=2, help="how many a calibrated algorithm does; RTN does all")
    options = parser.parse_args()
    folder = options.work.resolve() / "llm-large"
    rows, peaks = [], []
    try:
        generate(folder / "float")
        size = sum(path.stat().st_size for path in (folder / "float").iterdir())
        for algorithm in options.algorithms:
            blocks = CONFIG["num_hidden_layers"] if algorithm == "RTN" else options.blocks
            seconds, peak = harness.private_cost("-c", QUANTIZE, folder, algorithm, blocks)
            rows.append((algorithm, f"{size / 1e9:.2f}", str(blocks), f"{peak / 1e9:.2f}", f"{seconds:.0f}"))
            peaks.append(peak)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    harness.print_machine()
    harness.print_table(("Algorithm", "Input GB", "Blocks", "Private memory GB", "Seconds"), rows)
    sys.exit("That is over 3 GB of private memory." if max(peaks) >= MEMORY_LIMIT else None)


if __name__ == "__main__":
    main()
