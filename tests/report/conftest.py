"""Real runs of each family on tiny models, made once. Tasks run in this process, which saves starting one for each."""

from importlib import import_module

import numpy
import pytest

from np_cli.progress import silent
from np_cli.runner import tasks
from np_cli.steps.jobs import Context
from np_cli.workspace.store import Record
from tests.experiments import RUN, copy_experiment, make_experiment, np
from tests.quantize.graph.ffn.harness import encoder

# Trial 1 misses the requirement, and trial 2 fails, since its rule matches no module.
SWEEP = """\
steps: [graph_quantize]
evaluate:
  - {target_model: OUTPUT_MODEL, metrics: [SNR, TOP1_ACCURACY], require: {SNR: 25}}
sweep:
  graph_quantize[0].mixed_precision.by_name:
    - {}
    - {hidden: {weight: {dtype: INT4}}}
    - {clasifier: null}
    - {hidden: null}
"""
SEARCH = "hardware: mi355, engine: torch, eval_metric: kld, sequence_length: 16, limit: 4, modes: [ptpc_fp8, mxfp4]"


def run_here(order, staged, resume, lock, progress):
    module, _, function = order.adapter.partition(".")
    adapter = getattr(import_module(f"np_cli.steps.{module}"), function)
    found = adapter(order.job, Context(staged / "artifacts", silent, False, resume))
    return Record(found.summary, [*found.highlights], [*found.warnings], 1.5, 10**8, [*found.unmet])


def run(folder, text, status=0, project=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.yaml").write_text(text)
    if project:
        (folder.parent / "project.yaml").write_text(f"{project}\ngpu_device: cpu\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "run_in_child", run_here)
        result = np(folder, "run")
    assert result.status == status, result.err
    return folder


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    """Experiments on ONNX files, by name."""
    root = tmp_path_factory.mktemp("graphs")
    project = make_experiment(root).parent
    _, samples = encoder(root)
    numpy.savez(root / "data.npz", x=numpy.concatenate([batch.inputs["x"] for batch in samples.batches()]))
    dynamic = RUN.replace("W8-A8", "W8-A8_dynamic").replace("profile: [INPUT_MODEL, OUTPUT_MODEL]\n", "")
    return {
        "int8": run(project / "int8", RUN + "    require: {TOP1_ACCURACY: {max_drop: 0.1}}\n"),
        "unmet": run(project / "unmet", dynamic + "    require: {SNR: 150}\n", 3),
        "sweep": run(project / "sweep", SWEEP, 1),
        "ffn": run(
            root / "projects" / "encoder" / "ffn",
            "steps: [ffn_quantize]",
            project="model: ../../float.onnx\ncalibration: ../../data.npz",
        ),
    }


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Experiments on a language model, by name."""
    from tests.tiny_language_models import save_tiny_model, tiny_text

    root = tmp_path_factory.mktemp("checkpoints")
    save_tiny_model(root / "tiny")
    (root / "text.txt").write_text(tiny_text(300))
    folder, project = root / "projects" / "tiny", "model: ../../tiny\ncalibration: ../../text.txt\ntarget: vllm"
    steps = {
        "gptq": "advanced_quantize: {algorithm: GPTQ, scheme: W4-A16}",
        "roofline": "roofline: {hardware: h100}",
        "search": f"mixed_precision_search: {{{SEARCH}, max_drop: 0.02}}",
    }
    return {name: run(folder / name, f"steps:\n  - {step}\n", project=project) for name, step in steps.items()}


@pytest.fixture
def project(graphs, tmp_path):
    """A copy of the project that holds int8, unmet and sweep."""
    return copy_experiment(graphs["int8"], tmp_path / "workspace").parent
