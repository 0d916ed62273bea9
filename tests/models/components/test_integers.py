"""A checkpoint that advanced_quantize made, through the export and the graph steps."""

import numpy as np
import pytest

from np_cli.formats.schemes import Scheme
from np_cli.models.checkpoint.compressed import integer_layers
from np_cli.models.onnx.files import load_graph
from np_cli.models.onnx.modules import members
from np_cli.models.source import ModelSource
from np_cli.optimize.settings import OptimizeSettings
from np_cli.quantize.llm.pipeline import quantize_checkpoint
from np_cli.quantize.llm.precision import Choices, precision_of
from np_cli.quantize.llm.settings import LlmSettings, RtnParameters
from np_cli.steps import components
from np_cli.steps.jobs import ExportJob, ModulesJob, StepJob
from np_cli.targets.lookup import graph_support
from tests.models.components.harness import context, quantized, resolved, save_checkpoint


def four_bit_layers(folder):
    """As the runtime's documentation of MatMulNBits lays them out: two to a byte, the low half first, offset by 8."""
    found = {}
    for node in (node for file in folder.glob("*.onnx") for node in load_graph(file).graph):
        if node.op_type == "MatMulNBits":
            packed = node.inputs[1].const_value.numpy()
            levels = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).astype(np.int8) - 8
            found[members(node)[0].name] = levels[:, : node.attributes.get_int("K")]
    return found


@pytest.mark.parametrize(
    ("family", "scheme"), [("whisper", "W4-A8_dynamic"), pytest.param("t5", "W4-A16", marks=pytest.mark.slow)]
)
def test_the_graphs_hold_the_checkpoints_very_integers(tmp_path, family, scheme):
    save_checkpoint(tmp_path / "float", family)
    settings = LlmSettings(RtnParameters(), precision_of(Choices(Scheme(scheme))))
    quantize_checkpoint(tmp_path / "float", tmp_path / "integer", settings)
    job = ExportJob(tmp_path / "integer", ModelSource(str(tmp_path / "float")), "cpu")
    outcome = components.export(job, context(tmp_path / "graphs"))
    assert not outcome.warnings and outcome.summary["export_snr"] > (80 if scheme == "W4-A16" else 20)

    handlers = OptimizeSettings(tuple(graph_support("onnxruntime").default_handlers))
    optimized = components.optimize(StepJob(tmp_path / "graphs", handlers, None, -1, "cpu"), context(tmp_path / "go"))
    assert not optimized.warnings
    step = {"scheme": "W8-A8_dynamic", "mixed_precision": {"by_name": {".*(fc2|wo)": None}}}
    result = quantized(tmp_path / "go", None, tmp_path / "gq", **step)
    stored, found = integer_layers(tmp_path / "integer"), four_bit_layers(tmp_path / "gq")
    assert found.keys() == stored.keys() and len(stored) == outcome.summary["integer_layers"] >= 16
    for name, layer in stored.items():
        np.testing.assert_array_equal(found[name], layer.levels().numpy())

    parts = result.summary["components"].values()
    assert sum(part["modules"][f"kept as {scheme}"] for part in parts) == len(stored)
    assert not stored.keys() & {name for part in parts for each in part["left_in_float"] for name in each["modules"]}
    assert "which were quantized already" in " ".join(result.warnings)
    rows = components.modules(ModulesJob(tmp_path / "go", resolved(**step).settings, None), None).summary["modules"]
    assert {row["name"] for row in rows if row["precision"] == scheme} == stored.keys()
