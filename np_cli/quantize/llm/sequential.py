"""Sequential quantization, which every algorithm shares: load one block, quantize it, run the samples, save it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch

from np_cli.errors import StepError
from np_cli.models.checkpoint.reading import StoredTensor
from np_cli.models.error_measures import snr_db
from np_cli.progress import Progress
from np_cli.quantize.llm.algorithms import rtn
from np_cli.quantize.llm.block import Block
from np_cli.quantize.llm.blockwise import token_errors
from np_cli.quantize.llm.journal import BlockRecord, Journal, JournalEntry
from np_cli.quantize.llm.layers import LinearLayer, Stack
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Arguments, BlockCall, BlockInputs, InputCatcher, Sample
from np_cli.quantize.llm.writer import CheckpointWriter, checksum, quantized_rows

_PROBE_TOKENS = 24


@dataclass(frozen=True)
class _CaughtArguments:
    """For each sample, and for the probe, each block's arguments."""

    samples: list[list[Arguments]]
    probe: list[Arguments]
    probe_hidden: torch.Tensor


@dataclass(frozen=True)
class BlockQuantizer:
    source: Source
    writer: CheckpointWriter
    algorithm: Callable[[Block], None]
    samples: Sequence[Sample]  # none for an algorithm that looks at weights alone
    journal: Journal

    @torch.no_grad()
    def run(self, progress: Progress) -> list[JournalEntry]:
        """Finishes the blocks that the journal lacks, then the layers outside the blocks that a rule quantizes."""
        stacks = self.source.plan.stacks
        layers: dict[str, list[LinearLayer]] = defaultdict(list)
        for layer in self.source.plan.layers:
            if layer.block or self.source.plan.assignment.precisions[layer.name]:
                layers[layer.block or layer.parameter.rpartition(".")[0]].append(layer)
        blocks = [name for stack in stacks for name in stack.blocks]
        outside = [name for name in layers if name not in blocks]
        for number, stack in enumerate(stacks):
            left = range(self._finished(stack), len(stack.blocks))
            caught = self._catch(stacks[: number + 1]) if left and self.samples else None
            for index in left:
                name = stack.blocks[index]
                progress("Quantizing blocks", blocks.index(name), len(blocks))
                before = self.journal.entry(stack.blocks[index - 1] if index else "inputs")
                self._finish(name, layers[name], self._inputs(caught, index, before) if caught else None)
                before.drop_streams()
        for name in outside:
            if name not in self.journal:
                self._finish(name, layers[name], None, outside=True)
        progress("Quantizing blocks", len(blocks), len(blocks))
        return [self.journal.entry(name) for name in blocks + outside]

    def _finished(self, stack: Stack) -> int:
        """How many of its blocks need not be done again. The next one needs the last one's activations."""
        count = len(list(takewhile(self.journal.__contains__, stack.blocks)))
        if self.samples and 0 < count < len(stack.blocks):
            return count if self.journal.entry(stack.blocks[count - 1]).has_streams() else 0
        return count

    def _catch(self, stacks: list[Stack]) -> _CaughtArguments:
        """A decoder is given the float encoder's output, so that one component's settings never change another."""
        model, device = self.source.model, self.source.device
        catcher = InputCatcher(
            model, [model.get_submodule(name) for name in stacks[-1].blocks], str(self.source.folder)
        )
        arguments = []
        with (
            self.source.loaded(self.source.needed_to_reach(stacks)),
            self.journal.writing("inputs") as entry,
            entry.streams_writer() as streams,
        ):
            for number, sample in enumerate(self.samples):
                hidden, each = catcher.catch({name: tensor.to(device) for name, tensor in sample.items()})
                streams.add(f"float.{number}", hidden)
                arguments.append(each)
            length = None if model.config.is_encoder_decoder else _PROBE_TOKENS
            hidden, probe = catcher.catch(
                {name: each[:1, :length].to(device) for name, each in self.samples[0].items()}
            )
        # Real tokens' few huge channels would hide a wrong fold's error.
        noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
        return _CaughtArguments(arguments, probe, noise.to(device))

    def _inputs(self, caught: _CaughtArguments, index: int, before: JournalEntry) -> BlockInputs:
        streams = before.streams()

        def calls(stream: str) -> list[BlockCall]:
            return [
                BlockCall(partial(_read, streams[f"{stream}.{number}"], self.source.device), arguments[index])
                for number, arguments in enumerate(caught.samples)
            ]

        probe = BlockCall(caught.probe_hidden.clone, caught.probe[index])
        return BlockInputs(calls("float"), calls("working" if index else "float"), probe)

    def _finish(self, name: str, layers: list[LinearLayer], inputs: BlockInputs | None, outside: bool = False) -> None:
        source = self.source
        with source.loaded(source.names_in(name)), self.journal.writing(name) as entry:
            block = Block(name, source.model.get_submodule(name), source.linears(name, layers), inputs)
            if not outside and (any(each.precision for each in block.linears) or not source.plan.quantized):
                self.algorithm(block)
            if inputs:
                staged = {linear for stage in block.stages for group in stage for linear in group}
                unseen = [linear for linear in block.linears if linear.precision and linear not in staged]
                block.note("Rounded to nearest, as calibration does not run them", unseen)
            rtn.quantize(block)
            _calibrate_input_scales(block)
            output_snr = _pass_samples(block, entry) if inputs else None
            entry.write_tensors(self.writer.block_tensors(block, layers))
            entry.write_record(_record(block, layers, output_snr))


def _read(tensor: StoredTensor, device: str) -> torch.Tensor:
    return tensor.read().to(device)


def _calibrate_input_scales(block: Block) -> None:
    """A stage's layers share one scale, since a runtime may join them. That also covers experts that got no token."""
    static = [linear for linear in block.linears if linear.precision and linear.precision.is_static]
    amax = dict.fromkeys(static, 0.0)
    for seen in block.observe(static) if static else ():
        for linear, inputs in seen.inputs.items():
            amax[linear] = max(amax[linear], float(inputs.abs().max()))
    for stage in block.stages:
        members = [linear for group in stage for linear in group if linear in amax]
        amax |= dict.fromkeys(members, max(map(amax.__getitem__, members), default=0.0))
    for linear in static:
        widest = torch.tensor([amax[linear] or max(amax.values())], device=linear.weight.device)
        assert linear.precision and linear.precision.activations
        block.set_input_scale(linear, linear.precision.activations.for_dtype(linear.dtype).scale_for(widest))


def _pass_samples(block: Block, entry: JournalEntry) -> float:
    """Writes both streams for the next block. Tokens count alike in the SNR, or attention sinks would decide it."""
    tokens, noise = 0, 0.0
    with entry.streams_writer() as streams:
        for number in range(block.samples):
            target, output = block.target(number), block.run(number)
            if not (output.isfinite().all() and target.isfinite().all()):
                raise StepError(f"The output of {block.name} is not finite.", "Check that the float model runs.")
            streams.add(f"float.{number}", target)
            streams.add(f"working.{number}", output)
            errors = token_errors(output, target)
            tokens, noise = tokens + errors.numel(), noise + float(errors.sum())
    return round(snr_db(tokens, noise), 2)


def _record(block: Block, layers: Sequence[LinearLayer], output_snr: float | None) -> BlockRecord:
    snrs, checksums = {}, {}
    for layer, linear, levels, scales in quantized_rows(block, layers):
        weight, rounded = linear.weight[layer.stored.rows], linear.format.dequantized(levels, scales)
        snrs[layer.name] = round(snr_db(float(weight.norm()) ** 2, float(rounded.dist(weight)) ** 2), 2)
        checksums[layer.name] = checksum(rounded)
    notes: Mapping[str, list[str]] = defaultdict(list)
    for note in block.notes:
        notes[note.text].extend(note.layers)
    return BlockRecord(block.name, output_snr, snrs, checksums, dict(notes))
