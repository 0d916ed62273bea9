"""Small PyTorch models as program folders."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from np_cli.data.dataset import DataSet, open_samples
from np_cli.data.descriptions import DataSource
from np_cli.formats.schemes import Scheme
from np_cli.models.source import ModelSource
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.progress import silent
from np_cli.quantize.graph import driver
from np_cli.quantize.graph.settings import QuantizeSettings
from np_cli.search.graph.automatic import MixSearch
from np_cli.targets.xnnpack.capture import capture_model
from np_cli.targets.xnnpack.quantizer import ProgramQuantizer
from np_cli.targets.xnnpack.session import PteSession
from np_cli.targets.xnnpack.target import KERNELS


class Model(torch.nn.Module):
    """`compute(model, x)`, over the named layers."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.compute(self, x)


def settings(scheme=Scheme.W8_A8, **others):
    return QuantizeSettings(Scheme(scheme), kernels=KERNELS, **others)


def snr(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-30))


@dataclass(frozen=True)
class Subject:
    module: torch.nn.Module
    folder: Path
    samples: DataSet
    unseen: np.ndarray

    def outputs(self, session):
        return np.concatenate([session.run({"x": x[None]})["output"] for x in self.unseen])

    def snr(self, session):
        """Against the PyTorch module itself, on samples that calibration never saw."""
        with torch.no_grad():
            return snr(self.module(torch.from_numpy(self.unseen)).numpy(), self.outputs(session))

    def quantized(self, *scheme, **others):
        file = self.folder.parent / "model.pte"
        return driver.quantize(self.quantizer(*scheme, **others), file, self.samples, MixSearch()), PteSession(file)

    def emulated(self, *scheme, **others):
        return self.quantizer(*scheme, **others).calibrated([{}], self.samples, silent).open_mix({})

    def quantizer(self, *scheme, **others):
        return ProgramQuantizer.open(self.folder, settings(*scheme, **others))


def subject(root, module, inputs):
    """The last eight inputs are kept out of calibration."""
    folder = root / "program"
    folder.mkdir(parents=True)
    torch.export.save(torch.export.export(module.eval(), (torch.from_numpy(inputs[:1].copy()),)), root / "model.pt2")
    capture_model(ModelSource(str(root / "model.pt2")), folder, PROGRAM_HANDLERS)
    np.savez(root / "data.npz", x=inputs[:-8])
    return Subject(module, folder, open_samples(DataSource(root / "data.npz"), folder), inputs[-8:])


def normal(*shape, count=56):
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32)
