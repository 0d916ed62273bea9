"""The FFN quantizer on its own. It works in this process, and straight on the user's files, which may be huge."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from np_cli.config.values import ALL_SAMPLES
from np_cli.data.card import MODEL_FILE
from np_cli.data.descriptions import DataSource
from np_cli.engines.graph.ffn.pipeline import FfnResult, quantize_ffns
from np_cli.engines.graph.ffn.settings import FfnSettings
from np_cli.engines.models.prepare import describe_model
from np_cli.engines.models.source import ModelKind, ModelSource, model_kind
from np_cli.runner.one_off import one_off_builder
from np_cli.runner.tasks import Observer
from np_cli.runtimes.devices import CPU
from np_cli.steps.jobs import Data, PrepareJob
from np_cli.steps.samples import open_data
from np_cli.workspace.layout import Workspace


@contextmanager
def graph_file(model: ModelSource, workspace: Workspace | None, observer: Observer, trust_code: bool) -> Iterator[Path]:
    """An ONNX file as it is; any other model is exported first."""
    if model_kind(model.path) is ModelKind.ONNX and not model.shapes:
        yield Path(model.path)
        return
    with one_off_builder(workspace, observer, trust_code=trust_code) as builder:
        task = builder.task("prepare_model", "prepare_model.run", PrepareJob(model, CPU))
        builder.build(task)
        yield task.output / MODEL_FILE


def quantize_file(
    model: ModelSource,
    graph: Path,
    output: Path,
    settings: FfnSettings,
    calibration: DataSource | None,
    num_samples: int,
    device: str,
    observer: Observer,
    trust_code: bool,
) -> FfnResult:
    progress = partial(observer.progressed, "ffn_quantize")
    if calibration is None:
        return quantize_ffns(graph, output, settings, None, device, progress)
    with TemporaryDirectory(prefix="np-") as folder:
        describe_model(model, Path(folder), trust_code=trust_code)
        samples = open_data(Data(calibration), Path(folder))
        samples = samples if num_samples == ALL_SAMPLES else samples.take(num_samples)
        samples.check(progress)
        return quantize_ffns(graph, output, settings, samples, device, progress)
