"""Makes the files beside it by running np 0.1 (commit 1875016) on tiny generated models.

    git worktree add ../np-0.1 1875016
    python -m tests.released.make ../np-0.1

They stand for what users have on disk, so they are never made again with a later np. The one edit is that the host's
name and the temporary folder's path are replaced.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.experiments import RUN, edit, make_experiment
from tests.tiny_language_models import save_tiny_model, tiny_text
from tests.tiny_models import write_bert

HERE = Path(__file__).parent
SEARCH = "{hardware: mi300, engine: torch, eval_metric: kld, sequence_length: 16, limit: 4, modes: [fp8], max_drop: 9}"
GRAPH_STEPS = "steps: [graph_optimize, graph_quantize]"
LLAMA = "model: ../../llama\ncalibration: ../../text.txt"
BERT = "model: ../../bert\ncalibration: ../../text.txt"

# Each gives reports/<name>.json: its project.yaml, and its run.yaml.
EXPERIMENTS = {
    "ffn_quantize": (BERT, "steps: [ffn_quantize: {list_only: true}, ffn_quantize]"),
    "automatic": (BERT, "steps: [graph_quantize]\nsweep: {'graph_quantize[0].automatic_mixed_precision': [GREEDY]}"),
    "xnnpack": (BERT + "\ntarget: xnnpack", GRAPH_STEPS + "\nprofile: [INPUT_MODEL, OUTPUT_MODEL]"),
    "decoder": (LLAMA, GRAPH_STEPS + "\nevaluate: [OUTPUT_MODEL]"),
    "components": ("model: ../../t5\ncalibration: ../../text.txt", GRAPH_STEPS),
    "advanced_quantize": (LLAMA + "\ntarget: vllm", "steps: [advanced_quantize: {algorithm: GPTQ, scheme: W4-A16}]"),
    "roofline": (LLAMA + "\ntarget: vllm", "steps: [roofline: {hardware: h100}]"),
    "mixed_precision_search": (LLAMA + "\ntarget: vllm", f"steps: [mixed_precision_search: {SEARCH}]"),
}


def write_experiments(root):
    """Their folders, by name."""
    save_tiny_model(root / "llama", num_hidden_layers=1)
    save_tiny_model(root / "t5", "t5", num_layers=1)
    write_bert(root / "bert")
    (root / "text.txt").write_text(tiny_text(120))
    for name, (project, run) in EXPERIMENTS.items():
        (folder := root / "projects" / name / "first").mkdir(parents=True)
        (folder.parent / "project.yaml").write_text(f"{project}\ngpu_device: cpu\n")
        (folder / "run.yaml").write_text(f"{run}\n")
    return {name: root / "projects" / name / "first" for name in EXPERIMENTS}


def make(released, root):
    def np(folder, *arguments):
        environment = os.environ | {"PYTHONPATH": str(released)}
        subprocess.run([sys.executable, "-P", "-m", "np_cli", *arguments], cwd=folder, env=environment, check=True)

    def keep(file, name):
        content = Path(file).read_bytes()
        if Path(file).suffix in (".json", ".txt"):
            content = content.replace(bytes(root), b"/home/user").replace(f'"{platform.node()}"'.encode(), b'"host"')
        (HERE / name).parent.mkdir(parents=True, exist_ok=True)
        (HERE / name).write_bytes(content)

    experiment = make_experiment(root / "workspace", RUN + "    require: {TOP1_ACCURACY: {max_drop: 0.1}}\n")
    np(experiment, "experiments", "detail")
    edit(experiment / "run.detail.yaml", "instruction_set: default", "instruction_set: AVX2")  # 0.1 took the machine's
    np(experiment, "run")
    np(experiment, "export", "--output", str(root / "export"))
    # np makes these again, and git would obey the .gitignore.
    remade = shutil.ignore_patterns(".gitignore", "schemas", "locks", "logs", "digests-1.json", "pictures-1", "*.html")
    for name in ("workspace", "export"):
        shutil.copytree(root / name, HERE / name, symlinks=True, ignore=remade, copy_function=keep)

    for name, folder in write_experiments(root / "others").items():
        np(folder, "run")
        keep(folder / "report.json", f"reports/{name}.json")
    for name in ("mix.json", "search.json"):
        keep(folder / "01_mixed_precision_search" / "artifacts" / name, f"search/{name}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        make(Path(sys.argv[1]).resolve(), Path(temporary))
