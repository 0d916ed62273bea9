"""Quantizes a checkpoint with llm-compressor or auto-round, under the protocol of llm_quantize.py.

It imports nothing of np, since the peers need an environment of their own.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D

INT4 = "W4-A16"  # in groups of 32; the other schemes are the peers' own


def recipe(algorithm: str, scheme: str) -> list[object]:
    """`algorithm` lists its stages, such as `AWQ+GPTQ`."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    group, stages = preset_name_to_scheme("W4A16" if scheme == INT4 else scheme, ["Linear"]), algorithm.split("+")
    if scheme == INT4:
        group.weights.group_size = 32
    if "GPTQ" in stages and "MINMAX" not in stages:
        group.weights.observer = "nvfp4_expanded_imatrix" if scheme.startswith("NVFP4") else "imatrix_mse"
    first = [each() for name, each in (("AWQ", AWQModifier), ("SMOOTHQUANT", SmoothQuantModifier)) if name in stages]
    last = GPTQModifier if "GPTQ" in stages else QuantizationModifier
    return [*first, last(config_groups={"all": group}, ignore=["lm_head"])]


def llm_compressor(model: PreTrainedModel, tokenizer: object, windows: torch.Tensor, asked: argparse.Namespace) -> None:
    from compressed_tensors.quantization import fake_quantize
    from llmcompressor import oneshot

    # It has no kernel for GPT-2's Conv1D: those layers are lent to it as Linear, and saved with its rounded values.
    transposed = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in transposed.items():
        linear = torch.nn.Linear(*module.weight.shape)
        linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
        model.set_submodule(name, linear)

    rows = [{"input_ids": window, "attention_mask": torch.ones_like(window)} for window in windows]
    data = {"dataset": torch.utils.data.DataLoader(rows, asked.batch_size), "num_calibration_samples": len(windows)}
    needs_data = asked.algorithm != "RTN" or asked.scheme in ("FP8", "NVFP4")
    scheme = "W8A8" if asked.algorithm == "SMOOTHQUANT" and asked.scheme == INT4 else asked.scheme
    oneshot(model=model, processor=tokenizer, recipe=recipe(asked.algorithm, scheme), **data if needs_data else {})
    if not transposed:
        model.save_pretrained(asked.output, save_compressed=True)
        return
    plain = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float32)
    for name in transposed:
        layer = model.get_submodule(name)
        rounded = fake_quantize(layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights)
        plain.get_submodule(name).weight.data = rounded.T.contiguous()
    plain.save_pretrained(asked.output)


def auto_round(model: PreTrainedModel, tokenizer: object, windows: torch.Tensor, asked: argparse.Namespace) -> None:
    from auto_round import AutoRound

    schemes = {
        INT4: {"scheme": "W4A16", "group_size": 32},
        "FP8": {"scheme": "FP8_STATIC", "group_size": 0},  # one scale for a tensor
        "NVFP4A16": {"scheme": "NVFP4", "act_bits": 16, "act_data_type": "float"},
        "MXFP4A16": {"scheme": "MXFP4", "act_bits": 16, "act_data_type": "float"},
    }
    tuner = AutoRound(
        model,
        tokenizer,
        **schemes.get(asked.scheme, {"scheme": asked.scheme}),
        dataset=[window[None] for window in windows],
        nsamples=len(windows),
        seqlen=windows.shape[1],
        iters=asked.iterations,
        device_map=asked.device,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    )
    if asked.scheme.startswith("gguf:"):
        tuner.quantize_and_save(str(asked.output), format=asked.scheme)
    elif asked.scheme == INT4 or asked.scheme.endswith("A16"):
        # Its own files for these need its kernels to load, so the rounded values are saved as floats.
        tuned, _ = tuner.quantize()
        plain = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float32)
        plain.load_state_dict({name: tuned.state_dict()[name] for name in plain.state_dict()})
        plain.save_pretrained(asked.output)
    else:
        tuner.quantize_and_save(str(made := asked.output.with_suffix(".part")), format="llm_compressor")
        next(made.rglob("config.json")).parent.rename(asked.output)
        # Its FP8 config claims a tied head, which it leaves in float.
        config = json.loads((file := asked.output / "config.json").read_text())
        config["quantization_config"]["ignore"] = ["lm_head"]
        file.write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("algorithm")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--scheme", default=INT4, help="or `gguf:q4_0`, for auto-round")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=1, help="llm-compressor's")
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--device", default="cpu", help="auto-round's; llm-compressor takes a GPU if it finds one")
    asked = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(asked.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(asked.model)
    tokens = tokenizer(asked.calibration.read_text(encoding="utf-8"), verbose=False).input_ids
    windows = torch.tensor(tokens[: asked.samples * asked.length]).view(-1, asked.length)
    (auto_round if asked.algorithm == "AUTOROUND" else llm_compressor)(model, tokenizer, windows, asked)


if __name__ == "__main__":
    main()
