"""gpt-oss's experts: stacks of [experts, inputs, outputs] with biases, in which gate and up rows alternate.

Quantized, each expert is a layer of its own, `experts.N.gate_up_proj` or `experts.N.down_proj`, as in the quark format.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from np_cli.models.checkpoint.names import Readable
from np_cli.models.checkpoint.reading import StoredTensor, read_config, stored_tensors

MODEL_TYPE = "gpt_oss"
_PUBLISHED = re.compile(r"(.*\.experts)\.(\w+)_(blocks|scales)")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_up_proj|down_proj)\.(weight|bias)")


@dataclass(frozen=True)
class ExpertStack:
    experts: tuple[Readable, ...]  # each one's weight of [outputs, inputs], or its bias

    def read(self) -> torch.Tensor:
        return torch.stack([each.read().t() for each in self.experts])


def tensors_by_expert(folder: Path) -> dict[str, StoredTensor]:
    """A checkpoint's tensors, with OpenAI's stacks of MXFP4 blocks and scales as one layer for each expert."""
    tensors = {}
    for key, stack in stored_tensors(folder).items():
        if not (found := _PUBLISHED.fullmatch(key)):
            tensors[key] = stack
            continue
        flat = replace(stack, shape=(*stack.shape[:2], math.prod(stack.shape[2:])))
        part = "weight" if found[3] == "blocks" else "weight_scale"
        tensors |= {f"{found[1]}.{expert}.{found[2]}.{part}": flat.at(expert) for expert in range(stack.shape[0])}
    return tensors


def restacked(folder: Path, tensors: Mapping[str, Readable]) -> dict[str, Readable]:
    """The tensors, with any experts of this kind under the names that transformers loads."""
    if read_config(folder).get("model_type") != MODEL_TYPE:
        return dict(tensors)
    others, stacks = {}, defaultdict[str, dict[int, Readable]](dict)
    for key, tensor in tensors.items():
        if found := _ONE_EXPERT.fullmatch(key):
            stacks[f"{found[1]}.{found[3]}{'_bias' * (found[4] == 'bias')}"][int(found[2])] = tensor
        else:
            others[key] = tensor
    return others | {key: ExpertStack(tuple(each[number] for number in sorted(each))) for key, each in stacks.items()}
