"""Sequential quantization, which every algorithm shares: load one block, quantize it, run the samples, save it.

Each finished block is a folder in the journal, sealed with a checksum, so a crash costs one block.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import torch
from safetensors.torch import load_file

from np_cli.errors import StepError
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.models.checkpoint.seals import discard, is_intact, sealing
from np_cli.models.checkpoint.writing import ShardWriter, write_json
from np_cli.models.error_measures import snr_db
from np_cli.progress import Progress
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.algorithms import rtn
from np_cli.quantize.llm.block import LoadedBlock
from np_cli.quantize.llm.blockwise import token_errors
from np_cli.quantize.llm.coupling import OutputCurvature
from np_cli.quantize.llm.curvature import Curvature
from np_cli.quantize.llm.layers import LinearLayer, Stack, embedding_name
from np_cli.quantize.llm.linears import LoadedLinear
from np_cli.quantize.llm.output_check import checksum
from np_cli.quantize.llm.settings import LlmSettings
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.static_scales import calibrate_scales
from np_cli.quantize.llm.streams import Arguments, BlockCall, BlockInputs, InputCatcher, Sample, has_images
from np_cli.quantize.llm.tables import round_table
from np_cli.quantize.llm.writer import CheckpointWriter

_PROBE_TOKENS = 24
_ROWS_AT_ONCE = 8192
_RECORD = "record.json"
_SEEN_ROWS = "seen_rows.pt"  # of a quantized embedding, dequantized
STREAMS = "streams"  # the folder of a block's outputs, which is kept until the next block is finished


@dataclass(frozen=True)
class BlockRecord:
    """What was measured in one block."""

    name: str
    output_snr_db: float | None  # the working stream against the float one
    weight_snr_db: dict[str, float]  # by layer
    checksums: dict[str, tuple[float, float]]  # of the dequantized weights, by layer
    notes: dict[str, list[str]]  # the layers that each is about


def read_record(block: Path) -> BlockRecord:
    return BlockRecord(**json.loads((block / _RECORD).read_bytes()))


@dataclass(frozen=True)
class BlockWalk(ABC):
    """Takes the samples through the blocks, one block in memory at a time."""

    source: Source
    settings: LlmSettings
    samples: Sequence[Sample]  # none for an algorithm that looks at weights alone
    journal: Path
    curvatures: Mapping[str, Curvature]  # of the embedding and the head, if they are calibrated
    output_curvatures: Path | None  # a file for each block

    @torch.no_grad()
    def run(self, progress: Progress) -> list[Path]:
        """Finishes what the journal lacks. The layers outside come first, so that blocks make up for the embedding."""
        plan = self.source.plan
        outside: dict[str, list[LinearLayer]] = defaultdict(list)
        for layer, _ in plan.quantized.values():
            if not layer.block:
                outside[layer.parameter.rpartition(".")[0]].append(layer)
        for name, layers in outside.items():
            if not is_intact(self.journal / name):
                progress(f"Quantizing {name}", 0, 0)
                self._finish(name, layers, None, outside=True)
        blocks = [name for stack in plan.stacks for name in stack.blocks]
        for number, stack in enumerate(plan.stacks):
            left = range(self._finished(stack), len(stack.blocks))
            caught = self._catch(plan.stacks[: number + 1]) if left and self.samples else None
            for index in left:
                name = stack.blocks[index]
                progress("Quantizing blocks", blocks.index(name), len(blocks))
                streams = self.journal / (stack.blocks[index - 1] if index else "inputs") / STREAMS
                inputs = self._inputs(*caught, index, streams) if caught else None
                self._finish(name, [layer for layer in plan.layers if layer.block == name], inputs)
                ranks.gathered(name)  # until every rank has finished, a new start needs this block's inputs
                discard(streams)
        progress("Quantizing blocks", len(blocks), len(blocks))
        return [self.journal / name for name in (*blocks, *outside)]

    def _finished(self, stack: Stack) -> int:
        """How many of its blocks need not be done again. The next one needs the last one's activations."""
        done = list(takewhile(is_intact, (self.journal / name for name in stack.blocks)))
        done = done[: min(ranks.gathered(len(done)))]
        is_lost = self.samples and 0 < len(done) < len(stack.blocks) and not is_intact(done[-1] / STREAMS)
        return 0 if any(ranks.gathered(bool(is_lost))) else len(done)

    def _catch(self, stacks: list[Stack]) -> tuple[list[list[Arguments]], list[BlockCall]]:
        """Saves the last stack's inputs. Returns each sample's arguments for each block, and each block's probe.

        A decoder is given the float encoder's output, so that one component's settings never change another.
        """
        model, device = self.source.model, self.source.device
        catcher = InputCatcher(
            model, [model.get_submodule(name) for name in stacks[-1].blocks], str(self.source.folder)
        )
        arguments = []
        with (
            self.source.loaded(self.source.needed_to_reach(stacks, self.samples)),
            sealing(self.journal / "inputs") as folder,
            ShardWriter(folder / STREAMS) as streams,
        ):
            for number, sample in enumerate(self.samples):
                hidden, each = catcher.catch({name: tensor.to(device) for name, tensor in sample.items()})
                streams.add(f"float.{number}", hidden)
                arguments.append(each)
            length = None if model.config.is_encoder_decoder else _PROBE_TOKENS
            first = self.samples[0]
            if has_images(first):
                first = {"input_ids": first["input_ids"][:, -_PROBE_TOKENS:]}
            hidden, probe = catcher.catch({name: each[:1, :length].to(device) for name, each in first.items()})
            if self._round_embedding():
                for number, sample in enumerate(self.samples):
                    rounded, _ = catcher.catch({name: tensor.to(device) for name, tensor in sample.items()})
                    streams.add(f"working.{number}", rounded)
        # Real tokens' few huge channels would hide a wrong fold's error.
        noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
        return arguments, [BlockCall(noise.to(device).clone, each) for each in probe]

    def _round_embedding(self) -> bool:
        """Puts the quantized rows of the samples' tokens in the loaded embedding, if it is quantized."""
        model = self.source.model
        name = embedding_name(model)
        if name not in self.source.plan.quantized:
            return False
        weight, rounded = model.get_input_embeddings().weight, torch.load(self.journal / name / _SEEN_ROWS)
        weight[self._seen_tokens()] = rounded.to(weight)
        return True

    def _seen_tokens(self) -> torch.Tensor:
        return torch.cat([sample["input_ids"].flatten() for sample in self.samples]).unique().to(self.source.device)

    def _inputs(self, samples: list[list[Arguments]], probes: list[BlockCall], index: int, saved: Path) -> BlockInputs:
        streams = stored_tensors(saved)

        def calls(stream: str) -> list[BlockCall]:
            return [
                BlockCall(partial(streams[f"{stream}.{number}"].read, self.source.device), arguments[index])
                for number, arguments in enumerate(samples)
            ]

        return BlockInputs(calls("float"), calls("working" if "working.0" in streams else "float"), probes[index])

    def _finish(self, name: str, layers: list[LinearLayer], inputs: BlockInputs | None, outside: bool = False) -> None:
        source = self.source
        with source.loaded(source.names_in(name)), sealing(self.journal / name) as folder:
            linears, cache = source.linears(name, layers), source.plan.kv_cache if inputs else None
            block = LoadedBlock(name, source.model.get_submodule(name), linears, inputs, cache)
            if self.output_curvatures and not outside:
                _load_curvatures(block, self.output_curvatures / name, source.device)
            self.quantize(block, layers, folder, outside)

    @abstractmethod
    def quantize(self, block: LoadedBlock, layers: list[LinearLayer], folder: Path, outside: bool) -> None:
        """Fills the block's folder. If there are samples, its outputs for them go in STREAMS."""


@dataclass(frozen=True)
class BlockQuantizer(BlockWalk):
    writer: CheckpointWriter

    def quantize(self, block: LoadedBlock, layers: list[LinearLayer], folder: Path, outside: bool) -> None:
        source, parameters = self.source, self.settings.parameters
        if not outside and (any(each.precision for each in block.linears) or not source.plan.quantized):
            algorithm = import_module(f"np_cli.quantize.llm.algorithms.{self.settings.algorithm.lower()}")
            algorithm.quantize(block, parameters)
        for linear in block.linears if outside and self.settings.target.quantizes_tables else ():
            round_table(block, linear, self.curvatures.get(f"{block.name}.{linear.parameter}"), parameters)
        if block.samples:
            staged = {linear for stage in block.stages for group in stage for linear in group}
            unseen = [linear for linear in block.linears if linear.precision and linear not in staged]
            block.note("Rounded to nearest, as calibration does not run them", unseen)
        rtn.quantize(block)
        calibrate_scales(block)
        output_snr = _pass_samples(block, folder / STREAMS) if block.samples else None
        with ShardWriter(folder) as shards:
            for named in self.writer.block_tensors(block, layers) if ranks.own() == 0 else ():
                shards.add(*named)
        if self.samples and block.module is source.model.get_input_embeddings():
            (table,), seen = block.linears, self._seen_tokens()
            assert table.levels is not None and table.scales is not None
            torch.save(table.format.dequantized(table.levels[seen], table.scales[seen]), folder / _SEEN_ROWS)
        write_json(folder / _RECORD, asdict(_record(block, layers, output_snr)))


def _load_curvatures(block: LoadedBlock, file: Path, device: str) -> None:
    if not file.exists():
        quantized = [linear for linear in block.linears if linear.precision]
        return block.note("Rounded without gradients, as the model's code does not pass them back", quantized)
    curvatures = load_file(file, device)
    for linear in (each for each in block.linears if each.parameter in curvatures):
        linear.output_curvature = OutputCurvature.of_neighbours(curvatures[linear.parameter])
    return None


def _pass_samples(block: LoadedBlock, folder: Path) -> float:
    """Saves both streams for the next block, and returns the output's SNR, in which all tokens weigh the same."""
    tokens, noise = 0, 0.0
    with sealing(folder), ShardWriter(folder) as streams:
        for number in range(block.samples):
            target, output = block.target(number), block.run(number)
            if not (output.isfinite().all() and target.isfinite().all()):
                raise StepError(f"The output of {block.name} is not finite.", "Check that the float model runs.")
            streams.add(f"float.{number}", target)
            streams.add(f"working.{number}", output)
            errors = token_errors(output, target)
            tokens, noise = tokens + errors.numel(), noise + float(errors.sum())
    return round(snr_db(sum(ranks.gathered(tokens)), sum(ranks.gathered(noise))), 2)


def _record(block: LoadedBlock, layers: Sequence[LinearLayer], output_snr: float | None) -> BlockRecord:
    snrs, checksums = {}, {}
    for layer, linear, levels, scales in block.quantized_rows(layers):
        parts = (each.split(_ROWS_AT_ONCE) for each in (linear.weight[layer.stored.rows], levels, scales))
        signal, noise, *sums = map(sum, zip(*map(partial(_measures, linear), *parts), strict=True))
        snrs[layer.name], checksums[layer.name] = round(snr_db(signal, noise), 2), (float(sums[0]), float(sums[1]))
    return BlockRecord(block.name, output_snr, snrs, checksums, block.notes)


def _measures(linear: LoadedLinear, weight: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor) -> list[float]:
    """Some rows' squared size, their squared error and their checksums."""
    weight, rounded = weight.float(), linear.format.dequantized(levels, scales)
    return [float(weight.norm()) ** 2, float(rounded.dist(weight)) ** 2, *checksum(rounded)]
