"""GPTQ to several formats in one pass, so that a search can give any layer any of them.

The Hessians are the float model's, and serve every format. Nothing is folded into a neighbour, and no layer makes up
for an earlier one, since either would tie a layer to the formats of others.
"""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from np_cli.formats.floats import FP8_CHANNEL
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.compressed import Compression
from np_cli.models.checkpoint.reading import StoredTensor, tensors_in
from np_cli.models.checkpoint.seals import sealing
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.writing import ShardWriter
from np_cli.progress import Progress
from np_cli.quantize.llm.algorithms.gptq import solve_layers
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.estimate import Estimate, estimate_costs
from np_cli.quantize.llm.hessians import Hessians, stage_hessians
from np_cli.quantize.llm.layers import LinearLayer, layers_of, stacks_of
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.pipeline import BlockWork
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.processes import on_ranks
from np_cli.quantize.llm.rules import PrecisionMap
from np_cli.quantize.llm.sequential import STREAMS, BlockWalk
from np_cli.quantize.llm.settings import GptqParameters, LlmSettings
from np_cli.quantize.llm.solver import factorize
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample

PARAMETERS = GptqParameters(channel_scaling=False, refit=False, gradients=True)
_STAND_IN = Precision(FP8_CHANNEL)  # it marks a layer as one to observe
SETTINGS = LlmSettings(PARAMETERS, _STAND_IN)


@dataclass(frozen=True)
class Alternative:
    name: str
    precision: Precision  # of the weights alone
    parameters: Collection[str]  # the weights in memory that may take it


def round_alternatives(
    folder: Path,
    layers: Sequence[LinearLayer],
    alternatives: Sequence[Alternative],
    samples: Sequence[Sample],
    journal: Path,
    devices: Sequence[str],
    trust_code: bool,
    progress: Progress,
) -> dict[str, dict[str, StoredTensor]]:
    """Each alternative's layers, packed as in compressed-tensors. One that no token reached is left out.

    They lie in `journal`, from which a second call goes on.
    """
    journal.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=journal) as scratch:
        work = BlockWork(folder, SETTINGS, samples, journal, Path(scratch), None)
        run = partial(_run, work, layers, alternatives, trust_code)
        if len(sharing := devices[: len(samples)]) > 1:
            on_ranks(run, sharing, Path(scratch), progress)
        else:
            run(devices[0], progress)
    torch.cuda.empty_cache()
    files = {each.name: sorted(journal.rglob(f"{each.name}-*.safetensors")) for each in alternatives}
    return {name: {key: each for file in own for key, each in tensors_in(file).items()} for name, own in files.items()}


def estimate_alternatives(
    folder: Path, formats: float, windows: int, length: int, devices: Sequence[str], trust_code: bool
) -> Estimate:
    """For all the blocks' layers. It reads only config.json."""
    return estimate_costs(_plan(folder, None, trust_code), SETTINGS, windows, length, devices, formats)


def _plan(folder: Path, layers: Sequence[LinearLayer] | None, trust_code: bool) -> LayerPlan:
    model = empty_model(folder, trust_code=trust_code)
    stacks = stacks_of(model, str(folder))
    layers = layers or [layer for layer in layers_of(model, stacks) if layer.block]
    observed = PrecisionMap(dict.fromkeys((layer.name for layer in layers), _STAND_IN), ())
    return LayerPlan(folder, model, stacks, list(layers), observed)


def _run(
    work: BlockWork,
    layers: Sequence[LinearLayer],
    alternatives: Sequence[Alternative],
    trust_code: bool,
    device: str,
    progress: Progress,
) -> None:
    plan = _plan(work.folder, layers, trust_code)
    work.walk(partial(_AlternativesWalk, alternatives=alternatives), Source(plan, device), progress)


@dataclass(frozen=True)
class _AlternativesWalk(BlockWalk):
    alternatives: Sequence[Alternative]

    def quantize(self, block: LoadedBlock, layers: list[LinearLayer], folder: Path, outside: bool) -> None:
        parts: dict[tuple[str, int | None], list[LinearLayer]] = {}
        for layer in layers:
            parts.setdefault((layer.parameter.removeprefix(f"{block.name}."), layer.stored.expert), []).append(layer)
        with ExitStack() as stack:
            files = {each.name: stack.enter_context(ShardWriter(folder / each.name)) for each in self.alternatives}
            for sums in (sums for stage in block.stages for sums in stage_hessians(block, stage, False)):
                for name, linear, levels, scales in self._solved(block, sums):
                    assert linear.precision is not None
                    packing, scales = Compression(linear.precision, is_packed=True), linear.format.pack_scales(scales)
                    for stored in (layer.stored for layer in parts[linear.parameter, linear.expert]):
                        for named in packing.tensors(stored.name, levels[stored.rows], scales[stored.rows]).items():
                            files[name].add(*named)
        for name in files:  # only a folder's own files are sealed
            for file in (folder / name).glob("*.safetensors"):
                file.rename(folder / f"{name}-{file.name}")
        with sealing(folder / STREAMS) as outputs, ShardWriter(outputs) as streams:
            for number in range(block.samples):
                streams.add(f"float.{number}", block.target(number))

    def _solved(
        self, block: LoadedBlock, sums: Hessians
    ) -> Iterator[tuple[str, LoadedLinear, torch.Tensor, torch.Tensor]]:
        able = {
            alternative.name: [
                replace(linear, precision=alternative.precision)
                for linear in sums.linears
                if f"{block.name}.{linear.parameter}" in alternative.parameters
            ]
            for alternative in self.alternatives
        }
        precisions = [linear.precision for linears in able.values() for linear in linears]
        problem = factorize(sums.hessian, sums.tokens, PARAMETERS, None, precisions) if sums.hessian.any() else None
        for name, linears in able.items():
            if problem and linears:
                weights = torch.cat([linear.weight for linear in linears]).T.contiguous()
                for solved in solve_layers(linears, weights, problem, PARAMETERS.sweeps):
                    yield name, *solved
