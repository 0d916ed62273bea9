"""The text of a new project.yaml, run.yaml or registration."""

import re
import sys
from collections.abc import Mapping, Sequence

import jinja2
import yaml

from np_cli.config.declaration import FORMAT_VERSION
from np_cli.config.detail_file import generated_comment
from np_cli.config.document import Value
from np_cli.config.problems import suggest
from np_cli.config.project import ProjectOptions
from np_cli.config.resources import TEMPLATES
from np_cli.config.steps import STEP_KINDS
from np_cli.config.steps.kind import AnyKind, Form, order_error
from np_cli.data.descriptions import Task
from np_cli.errors import InputError
from np_cli.measure.metrics import default_metrics, suitable_metrics
from np_cli.targets.target import Target


class _Dumper(yaml.SafeDumper):
    """Documents hold numbers as text, so only what would read back as null needs quotes."""

    yaml_implicit_resolvers = {}  # noqa: RUF012


_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))


def dump(entries: Mapping[str, Value]) -> str:
    return yaml.dump(dict(entries), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize).rstrip()


def project_text(entries: Mapping[str, Value]) -> str:
    options = {name: entries.get(name) or field.default for name, field in ProjectOptions.model_fields.items()}
    return render_template("project.yaml", entries=entries, options=options)


def run_text(steps: Sequence[AnyKind], task: Task | None, target: Target, *, has_data: bool, has_labels: bool) -> str:
    metrics = default_metrics(task, has_labels)
    is_decoder = task is Task.TEXT_GENERATION and any(kind.takes is Form.GRAPH for kind in steps)

    def body(kind: AnyKind) -> list[tuple[str, str, str]]:
        chosen = {**kind.first_choices(has_data, target.name), **(kind.decoder_choices if is_decoder else {})}
        listed = {key: f"Available: {', '.join(values)}" for key, values in kind.offered(target.name).items()}
        return [
            (key, value, listed.get(key) or generated_comment(kind.choices, (key,))) for key, value in chosen.items()
        ]

    labelled = next((metric for metric in metrics if metric.needs_labels), None)
    return render_template(
        "run.yaml",
        steps=[(kind, body(kind)) for kind in steps],
        # A model that is only scored or searched may be far too large to load outside vLLM.
        is_measured=not (steps[-1].is_last or all(kind.passes_on for kind in steps)),
        missing_extra=target.extra if target.runs_checkpoints_alone and not target.is_installed else None,
        chooses_types=bool(target.checkpoints and target.checkpoints.tensor_types),
        metrics=metrics,
        labelled=labelled,
        gains_accuracy=default_metrics(task, True) != metrics,
        is_language=task is Task.TEXT_GENERATION,
        every_metric=suitable_metrics(task),
    )


def steps_named(names: str, target: str) -> list[AnyKind]:
    """The steps of a list such as `go,gq`."""
    kinds = {name: kind for kind in STEP_KINDS.values() for name in (kind.short_name, kind.name)}
    steps: list[AnyKind] = []
    for name in names.lower().replace(",", " ").split():
        if name not in kinds:
            raise InputError(f"There is no step `{name}`.", suggest(name, kinds), "--steps")
        if error := order_error(kinds[name], steps, target):
            raise InputError(error.problem, error.fix, "--steps")
        steps.append(kinds[name])
    if not steps:
        raise InputError("No step is named.", "Write a list such as `go,gq`.", "--steps")
    return steps


def render_template(name: str, **values: object) -> str:
    template = jinja2.Template(
        (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(version=FORMAT_VERSION, dump=dump, **values)
