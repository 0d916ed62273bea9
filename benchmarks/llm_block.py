"""The time and memory that GPTQ takes for one generated block of a large model's shape."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

from np_cli.formats.presets import FLOAT_PRESETS
from np_cli.formats.schemes import Scheme
from np_cli.quantize.llm.estimate import estimate_costs
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.plan import plan_layers
from np_cli.quantize.llm.precision import Choices, precision_of, scheme_name
from np_cli.quantize.llm.settings import DEFAULT_SAMPLES, DEFAULT_SEQUENCE_LENGTH, GptqParameters, LlmSettings

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
SCHEMES = {scheme_name(each): each for each in (*Scheme, *FLOAT_PRESETS)}
VOCABULARY = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=["W4-A16", "NVFP4"])
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths")
    options = parser.parse_args()
    shape = {key: max(1, value // options.shrink) for key, value in LLAMA_70B.items()}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=1, vocab_size=VOCABULARY)
    tokens = torch.randint(VOCABULARY, (DEFAULT_SAMPLES, DEFAULT_SEQUENCE_LENGTH))
    with tempfile.TemporaryDirectory() as work:
        with torch.device(options.device):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                Path(work, "float")
            )
        for name in options.schemes:
            settings, starts = LlmSettings(GptqParameters(), precision_of(Choices(SCHEMES[name]))), dict[str, float]()

            def progress(stage: str, *_: int, starts: dict[str, float] = starts) -> None:
                starts.setdefault(stage, time.perf_counter())

            estimate = estimate_costs(
                plan_layers(Path(work, "float"), settings), settings, *tokens.shape, [options.device]
            )
            samples = [{"input_ids": window} for window in tokens.split(1)]
            quantize_checkpoint(
                Path(work, "float"), Path(work, name), settings, samples, device=options.device, progress=progress
            )
            ends = [*list(starts.values())[1:], time.perf_counter()]
            print(
                name,
                *(f"{stage}: {end - start:.1f} s." for (stage, start), end in zip(starts.items(), ends, strict=True)),
                f"Estimated: {estimate.seconds:.0f} s, {estimate.memory_bytes / 2**30:.1f} GiB.",
            )
    if options.device != "cpu":
        print(f"{torch.cuda.get_device_name()}: at most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB.")


if __name__ == "__main__":
    main()
