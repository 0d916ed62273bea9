"""Reports that would be slow or awkward to get from a run, made by editing real ones."""

import json
from pathlib import Path

from np_cli.report.model import Report
from np_cli.report.step_summaries import read_summary
from np_cli.summaries.stored import as_stored

RELEASED = Path(__file__).parents[1] / "released"
HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$ \"'`|*\x1b 模型"


def stored(folder):
    return json.loads((folder / "report.json").read_text())


def with_hostile_names(folder):
    fields = stored(folder)
    fields |= {"experiment": HOSTILE, "notes": [HOSTILE], "warnings": [f"</style></svg>`{HOSTILE}"]}
    step = fields["steps"][-1]
    step |= {"id": f"graph_quantize[{HOSTILE}]", "highlights": [HOSTILE]}
    step["summary"][HOSTILE] = [{HOSTILE: HOSTILE}]
    for layer in step["summary"]["layers"]:
        layer |= {"name": HOSTILE, "precision": "<b>$\\frac{$"}
    for entry in fields["profile"]:
        entry["operators"][0]["operator"] = "_$x^$ <i>\x00模型"
    return Report.model_validate(fields)


def with_many_modules(folder, count):
    """A mixture of experts whose module 4321 is ruined."""
    fields = stored(folder)
    fields["steps"][-1]["summary"]["layers"] = [
        {
            "id": index,
            "name": f"model.layers.{index // 600}.mlp.experts.{index // 3 % 200}.{('gate', 'up', 'down')[index % 3]}",
            "operator": "LINEAR",
            "chosen_by": "scheme",
            "shape": [512, 256],
            "precision": "W8-A8" if index % 7 else "W4-A16",
            "output_snr_db": 2 if index == 4321 else 40 - index / 1000,
        }
        for index in range(count)
    ]
    return Report.model_validate(fields)


def ended_early(folder, status, error=None):
    fields = stored(folder) | {"status": status, "error": error, "profile": [], "evaluate": []}
    fields["steps"][-1] = {"id": "graph_quantize[0]", "key": "k", "status": status}
    fields["checkpoints"] = {"INPUT_MODEL": fields["checkpoints"]["INPUT_MODEL"]}
    return Report.model_validate(fields)


def released(name):
    return Report.model_validate_json((RELEASED / "reports" / f"{name}.json").read_bytes())


def assert_declared(report):
    """Each step's summary is of its declared type, which holds every key of it."""
    for step in (step for run in report.trials or [report] for step in run.steps):
        assert as_stored(read_summary(step)) == step.summary, step.id
    for task in report.tasks:
        if task.id.startswith(("prepare_model", "export_")) and task.summary:
            assert as_stored(read_summary(task)) == task.summary, task.id
