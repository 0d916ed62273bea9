"""Any tool's model against the float one. Results are kept in the work folder, so a rerun only repeats the timing."""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import open_model
from np_cli.data.dataset import DataSet
from np_cli.data.samples import Tensors
from np_cli.measure.evaluate import Meter
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.models.onnx.external_data import weights_beside
from np_cli.models.onnx.session import OnnxSession, ort
from np_cli.workspace.digests import file_digest


def score(model: Path, original: Path, samples: DataSet, metrics: Sequence[Metric]) -> dict[Metric, MetricResult]:
    kept = _kept(original, samples, _digest(model), *metrics)
    if not kept.exists():
        meter, session = Meter(metrics, samples.card.labels), open_model(model)
        for batch, expected in zip(samples.batches(), _outputs(original, samples), strict=True):
            meter.update(expected, session.run(batch.inputs), batch)
        kept.write_bytes(pickle.dumps(dict(zip(metrics, meter.results(len(samples), seed=0), strict=True))))
    return pickle.loads(kept.read_bytes())


def _outputs(model: Path, samples: DataSet) -> Iterator[Tensors]:
    kept = _kept(model, samples)
    if not kept.exists():
        session, partial = OnnxSession(model), kept.with_suffix(".partial")
        with partial.open("wb") as file:
            for batch in samples.batches():
                pickle.dump(session.run(batch.inputs), file)
        partial.rename(kept)
    with kept.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _kept(model: Path, samples: DataSet, *more: object) -> Path:
    key = repr((_digest(model), ort.__version__, samples.path, list(samples.indices), more))
    return model.with_name(f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.kept")


def _digest(model: Path) -> str:
    return "".join(map(file_digest, (model, *weights_beside(model))))
