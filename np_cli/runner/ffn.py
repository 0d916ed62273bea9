"""The FFN quantizer on its own. It works in this process, and straight on the user's files, which may be huge."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.data.card import MODEL_FILE
from np_cli.data.descriptions import ALL_SAMPLES, DataSource
from np_cli.data.samples import Samples
from np_cli.errors import RequirementError
from np_cli.machine.devices import CPU
from np_cli.models.prepare import describe_model
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.progress import Progress
from np_cli.quantize.graph.ffn.destination import Output
from np_cli.quantize.graph.ffn.pipeline import FfnResult, quantize_ffns
from np_cli.quantize.graph.ffn.settings import FfnSettings
from np_cli.runner.one_off import one_off_builder
from np_cli.runner.space import explaining_lack_of_space
from np_cli.runner.tasks import Observer
from np_cli.steps.jobs import Data, PrepareJob
from np_cli.steps.samples import open_data
from np_cli.workspace.layout import find_workspace


@contextmanager
def graph_file(model: ModelSource, observer: Observer, trust_code: bool) -> Iterator[Path]:
    """An ONNX file as it is; any other model is exported first."""
    if model_kind(model.path) is ModelKind.ONNX and not model.shapes:
        yield Path(model.path)
        return
    with one_off_builder(find_workspace(), observer, trust_code=trust_code) as builder:
        task = builder.task("prepare_model", "prepare_model.run", PrepareJob(model, CPU))
        builder.build(task)
        yield task.output / MODEL_FILE


def quantize_file(
    graph: Path, output: Output, settings: FfnSettings, samples: Samples | None, device: str, progress: Progress
) -> FfnResult:
    with explaining_lack_of_space(), output.staged() as path:
        result = quantize_ffns(graph, path, settings, samples, device, progress)
        if result.ruined and output.is_in_place:
            fix = "Change the settings, or name another `--output` to look at the result."
            raise RequirementError(" ".join((*result.ruined, "The model is left as it was.")), fix, str(output.path))
    return result


@contextmanager
def calibration_samples(
    model: ModelSource, calibration: DataSource | None, num_samples: int, progress: Progress, trust_code: bool
) -> Iterator[Samples | None]:
    if calibration is None:
        yield None
        return
    with explaining_lack_of_space(), TemporaryDirectory(prefix="np-") as folder:
        describe_model(model, Path(folder), trust_code=trust_code)
        samples = open_data(Data(calibration), Path(folder))
        samples = samples if num_samples == ALL_SAMPLES else samples.take(num_samples)
        samples.check(progress)
        yield samples
