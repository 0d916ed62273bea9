"""Quantizes a checkpoint with llm-compressor or auto-round, under the protocol of llm_quantize.py.

It imports nothing of np, since the peers need an environment of their own.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}


def recipe(algorithm: str) -> list[object]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    def int4(**more: str) -> dict[str, object]:
        return {"config_groups": {"all": {"targets": ["Linear"], "weights": INT4 | more}}, "ignore": ["lm_head"]}

    return {
        "RTN": lambda: [QuantizationModifier(**int4())],
        "GPTQ": lambda: [GPTQModifier(**int4(observer="imatrix_mse"))],
        "AWQ": lambda: [AWQModifier(), QuantizationModifier(**int4())],
        "SMOOTHQUANT": lambda: [
            SmoothQuantModifier(),
            QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]),
        ],
    }[algorithm]()


def llm_compressor(model: PreTrainedModel, tokenizer: object, windows: torch.Tensor, algorithm: str, out: Path) -> None:
    from compressed_tensors.quantization import fake_quantize
    from llmcompressor import oneshot

    # It has no kernel for GPT-2's Conv1D: those layers are lent to it as Linear, and saved with its rounded values.
    transposed = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in transposed.items():
        linear = torch.nn.Linear(*module.weight.shape)
        linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
        model.set_submodule(name, linear)

    samples = torch.utils.data.DataLoader([{"input_ids": w, "attention_mask": torch.ones_like(w)} for w in windows])
    data = {} if algorithm == "RTN" else {"dataset": samples, "num_calibration_samples": len(windows)}
    oneshot(model=model, processor=tokenizer, recipe=recipe(algorithm), **data)
    if not transposed:
        model.save_pretrained(out, save_compressed=True)
        return
    plain = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float32)
    for name in transposed:
        layer = model.get_submodule(name)
        rounded = fake_quantize(layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights)
        plain.get_submodule(name).weight.data = rounded.T.contiguous()
    plain.save_pretrained(out)


def auto_round(model: PreTrainedModel, tokenizer: object, windows: torch.Tensor, iterations: int, out: Path) -> None:
    from auto_round import AutoRound

    count, length = windows.shape
    tuner = AutoRound(
        model,
        tokenizer,
        scheme="W4A16",
        group_size=INT4["group_size"],
        dataset=[window[None] for window in windows],
        nsamples=count,
        seqlen=length,
        iters=iterations,
        device_map="cpu",
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    )
    tuned, _ = tuner.quantize()
    # Its packed format needs its own kernels to load, so the rounded values are saved as floats.
    plain = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float32)
    plain.load_state_dict({name: tuned.state_dict()[name] for name in plain.state_dict()})
    plain.save_pretrained(out)


def auto_round_gguf(
    model: PreTrainedModel, tokenizer: object, windows: torch.Tensor, arguments: argparse.Namespace
) -> None:
    from auto_round import AutoRound

    scheme, (count, length) = f"gguf:{arguments.gguf.lower()}", windows.shape
    data = {"dataset": [window[None] for window in windows], "nsamples": count, "seqlen": length}
    tuner = AutoRound(
        model,
        tokenizer,
        scheme=scheme,
        iters=arguments.iterations,
        device_map="cpu",
        enable_torch_compile=False,
        **data,
    )
    tuner.quantize_and_save(str(arguments.output), format=scheme)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("algorithm")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--gguf", help="a type, for auto-round's GGUF export")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.calibration.read_text(encoding="utf-8"), verbose=False).input_ids
    windows = torch.tensor(tokens[: arguments.samples * arguments.length]).view(-1, arguments.length)
    if arguments.gguf:
        auto_round_gguf(model, tokenizer, windows, arguments)
    elif arguments.algorithm == "AUTOROUND":
        auto_round(model, tokenizer, windows, arguments.iterations, arguments.output)
    else:
        llm_compressor(model, tokenizer, windows, arguments.algorithm, arguments.output)


if __name__ == "__main__":
    main()
