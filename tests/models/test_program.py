"""A .pt2 file as a model."""

import numpy as np
import pytest
import torch
from torch import nn

from np_cli.data.card import read_card
from np_cli.errors import StepError
from np_cli.models.onnx.session import OnnxSession
from np_cli.models.prepare import describe_model
from np_cli.models.source import ModelSource
from np_cli.optimize.handlers.catalog import PROGRAM_HANDLERS
from np_cli.optimize.handlers.program.report import read_program_report
from np_cli.optimize.rewrite import PREFIX
from tests.tiny_models import prepare_folder

DYNAMIC = torch.export.Dim.DYNAMIC


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 3)

    def forward(self, input, mask, power):
        hidden = self.table(input).relu_() * mask[..., None]
        return {"logits": self.head(hidden.sum(1)), "hidden": hidden**power}


def saved(folder, module, *args, **options):
    torch.export.save(torch.export.export(module, args, **options), folder / "net.pt2")
    return str(folder / "net.pt2")


def test_names_axes_and_outputs_are_kept(tmp_path):
    module, axes = TwoHeads().eval(), {0: DYNAMIC, 1: DYNAMIC}
    path = saved(tmp_path, module, torch.randint(50, (2, 5)), torch.ones(2, 5), 2, dynamic_shapes=(axes, axes, None))
    describe_model(ModelSource(path), tmp_path / "early")
    prepared = prepare_folder(ModelSource(path), tmp_path / "model", PROGRAM_HANDLERS)

    early, card = read_card(tmp_path / "early"), read_card(tmp_path / "model")
    assert [(port.name, port.shape) for port in card.inputs] == [(n, ("batch", "input_1")) for n in ("input", "mask")]
    assert (early.inputs, early.outputs) == (card.inputs, card.outputs)
    assert prepared.export_snr > 100
    assert read_program_report(tmp_path / "model").fired == {PREFIX + "ReplaceInplaceRelu": 1}
    ids, mask = torch.randint(50, (3, 7)), torch.rand(3, 7)
    found = OnnxSession(tmp_path / "model/model.onnx").run({"input": ids.numpy(), "mask": mask.numpy()})
    for name, expected in module(ids, mask, 2).items():
        np.testing.assert_allclose(found[name], expected.detach(), atol=1e-5)


def test_a_program_without_example_inputs_can_be_pinned(tmp_path):
    program = torch.export.export(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic_shapes=({0: DYNAMIC},))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "net.pt2")
    prepare_folder(ModelSource(str(tmp_path / "net.pt2"), shapes={"input": (8, 4)}), tmp_path / "model")
    assert read_card(tmp_path / "model").outputs[0].shape == (8, 2)


def test_a_program_in_training_mode_is_not_passed_off_as_exact(tmp_path):
    path = saved(tmp_path, nn.Sequential(nn.Linear(4, 64), nn.Dropout()), torch.ones(3, 4))
    with pytest.raises(StepError, match=r"model\.eval\(\)"):
        prepare_folder(ModelSource(path), tmp_path / "model")
