"""Quantizing a checkpoint from end to end: plan its layers, quantize its blocks, write the files, and check them."""

import hashlib
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch

from np_cli.errors import InputError
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.models.checkpoint.seals import is_intact, sealing
from np_cli.models.components.decoding import read_generation
from np_cli.models.components.torch_model import decoder_tokens
from np_cli.progress import Progress, silent
from np_cli.quantize.llm import ranks
from np_cli.quantize.llm.curvature import Curvature, curvatures, wants_outputs
from np_cli.quantize.llm.output_check import COMPARED_WINDOWS, check_output
from np_cli.quantize.llm.plan import LayerPlan, plan_layers
from np_cli.quantize.llm.processes import on_ranks
from np_cli.quantize.llm.sequential import BlockQuantizer, BlockWalk, read_record
from np_cli.quantize.llm.settings import Algorithm, LlmSettings
from np_cli.quantize.llm.source import Source
from np_cli.quantize.llm.streams import Sample
from np_cli.quantize.llm.summary import QuantizedCheckpoint, summarize
from np_cli.quantize.llm.writer import CheckpointWriter


@dataclass(frozen=True)
class ChosenTypes:
    """What a search has found out before it quantizes."""

    plan: LayerPlan
    tables: Mapping[str, Curvature]
    output_curvatures: Path | None


@dataclass(frozen=True)
class BlockWork:
    """The part that several devices can share."""

    folder: Path
    settings: LlmSettings
    samples: Sequence[Sample]
    journal: Path
    scratch: Path
    chosen: ChosenTypes | None

    def run_alone(self, tensor_parallel: int, trust_code: bool, device: str, progress: Progress) -> list[Path]:
        """In a rank's own process."""
        source = Source(plan_layers(self.folder, self.settings, tensor_parallel, trust_code), device)
        return self.run(resolve_name(self.settings.target.writer)(source), progress)

    def run(self, writer: CheckpointWriter, progress: Progress) -> list[Path]:
        return self.walk(partial(BlockQuantizer, writer=writer), writer.source, progress)

    def walk(self, make: Callable[..., BlockWalk], source: Source, progress: Progress) -> list[Path]:
        journal = self.journal / f"rank-{ranks.own()}" if ranks.own() else self.journal
        found = (self.chosen.tables, self.chosen.output_curvatures) if self.chosen else self._weigh(source, progress)
        return make(source, self.settings, ranks.share(self.samples), journal, *found).run(progress)

    def _weigh(self, source: Source, progress: Progress) -> tuple[Mapping[str, Curvature], Path | None]:
        """The tables' curvatures, and the folder of the layers' outputs'. That is in the journal, to resume from."""
        of_tables = self.settings.target.quantizes_tables and self.settings.algorithm is not Algorithm.RTN
        outputs = self.journal / "curvatures" if wants_outputs(source, self.settings) else None
        missing = None if not outputs or all(ranks.gathered(is_intact(outputs))) else outputs
        if not (source.plan.quantized and (of_tables or missing)):
            return {}, outputs
        (scratch := self.scratch / f"gradients-{ranks.own()}").mkdir()
        try:
            with sealing(missing) if missing and ranks.own() == 0 else nullcontext():
                found = curvatures(
                    source, ranks.share(self.samples), scratch, progress, of_tables=of_tables, outputs=missing
                )
                tables = dict(found)
        except (RuntimeError, TypeError, ValueError) as error:  # a model's own code need not allow a backward pass
            if of_tables or isinstance(error, torch.OutOfMemoryError):
                raise
            traceback.print_exc()  # into the step's log; the blocks that got no curvature say so
            tables = {}
        ranks.gathered("The first rank has saved them.")
        return tables, outputs


def quantize_checkpoint(
    folder: Path,
    destination: Path,
    settings: LlmSettings,
    samples: Sequence[Sample] = (),
    *,
    held_out: Sequence[Sample] = (),
    device: str = "cpu",
    devices: Sequence[str] = (),
    resume: Path | None = None,
    trust_code: bool = False,
    progress: Progress = silent,
    chosen: ChosenTypes | None = None,
) -> QuantizedCheckpoint:
    """`samples` are `input_ids`, or an encoder's arguments. Finished blocks are kept in `resume`, and found there.

    Several `devices` share the samples, and the result must then suit tensor parallelism over as many. The result is
    checked on the `held_out` samples, if there are any.
    """
    tensor_parallel = len(devices) or 1
    if settings.needs_calibration and not samples:
        raise InputError(f"{settings.algorithm} needs calibration data here.", "Give the project a `calibration` set.")
    source = Source(chosen.plan if chosen else plan_layers(folder, settings, tensor_parallel, trust_code), device)
    writer: CheckpointWriter = resolve_name(settings.target.writer)(source)
    if not settings.needs_calibration:
        samples = samples[:COMPARED_WINDOWS]  # for the output check
    if source.model.config.is_encoder_decoder and samples:
        samples = _with_generated_tokens(source, samples, trust_code, progress)
    calibration = samples if settings.needs_calibration else ()

    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        journal = (resume or Path(scratch)) / _fingerprint(source, settings, calibration, devices)
        if journal.is_file():
            journal.unlink()
        work = BlockWork(source.folder, settings, calibration, journal, Path(scratch), chosen)
        if len(devices := devices[: len(calibration) // 2]) > 1:  # each needs a sample to fit on, and one to hold out
            blocks = on_ranks(partial(work.run_alone, tensor_parallel, trust_code), devices, Path(scratch), progress)
        else:
            blocks = work.run(writer, progress)
        progress("Writing the checkpoint", 0, 0)
        size = writer.write(destination, blocks)
        records = list(map(read_record, blocks))

    progress("Checking the checkpoint", 0, 0)
    checksums = {name: sums for record in records for name, sums in record.checksums.items()}
    check = check_output(destination, writer, checksums, samples, held_out)
    return summarize(writer, settings, calibration, records, size, check)


@torch.no_grad()
def _with_generated_tokens(
    source: Source, samples: Sequence[Sample], trust_code: bool, progress: Progress
) -> list[Sample]:
    """The samples, with generated tokens as the decoder's inputs. Generating needs the whole model in memory."""
    model = dequantized_model(source.folder, trust_code=trust_code).to(source.device)
    rules = read_generation(source.folder)
    completed: list[Sample] = []
    for done, sample in enumerate(samples):
        progress("Generating for the decoder", done, len(samples))
        tokens = decoder_tokens(model, {name: each.to(source.device) for name, each in sample.items()}, rules)
        completed.append({**sample, "decoder_input_ids": tokens.cpu()})
    return completed


def _fingerprint(source: Source, settings: LlmSettings, samples: Sequence[Sample], devices: Sequence[str]) -> str:
    """The name of the journal, so that blocks are reused only for the same model, settings and samples."""
    files = sorted({tensor.path for tensor in source.stored.values()})
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    digest = hashlib.sha256(repr((states, settings, source.plan.assignment, source.device, devices)).encode())
    for sample in samples:
        for name, tensor in sample.items():
            digest.update(f"{name} {tensor.shape}".encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
