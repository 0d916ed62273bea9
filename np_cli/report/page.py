"""report.html: one file that needs no network and runs no script."""

import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from np_cli.config.resources import TEMPLATES
from np_cli.report.cards import verdict_cards
from np_cli.report.model import Report
from np_cli.report.pictures import Pictures
from np_cli.report.sections.blocks import Block, PageSection
from np_cli.report.sections.layers import error_blocks, precision_blocks
from np_cli.report.sections.operators import operator_blocks
from np_cli.report.sections.pruning import pruning_blocks
from np_cli.report.sections.roofline import roofline_blocks
from np_cli.report.sections.steps import environment_blocks, step_blocks
from np_cli.report.sections.sweep import front_blocks, trial_blocks, winner_blocks
from np_cli.report.tables import Table, measurement_tables
from np_cli.report.text import printable
from np_cli.report.trials import verdict

PAGE_FILE = "report.html"
_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]\d+)?( ?(%|x|dB|nats|ms|s|[kMG]B|tokens/s))?|undefined|")
_JOINT = re.compile(r"(?<=[./])(?=[A-Za-z_])|(?<=[A-Z\d]_)(?=[A-Z])")


def render_page(report: Report, pictures_file: Path | None = None) -> str:
    """`pictures_file` keeps the plots, so that the next page draws only those that have changed."""
    report = type(report).model_validate_json(report.model_dump_json())  # as stored: what is not finite is None
    pictures = Pictures(pictures_file)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "svg": lambda chart: Markup(pictures.svg(chart)),
        "breakable": _breakable,
        "numeric_columns": _numeric_columns,
    }
    page = environment.get_template(f"{PAGE_FILE}.jinja").render(
        report=report, headline=verdict(report), cards=verdict_cards(report), sections=_sections(report)
    )
    pictures.save()
    return printable(page)


def _sections(report: Report) -> list[PageSection]:
    def results(report: Report) -> Iterator[Block]:
        yield from sorted(measurement_tables(report), key=lambda table: table.title not in ("Result", "Requirements"))

    makers = {
        "winner": ("The winner", winner_blocks),
        "front": ("Pareto front", front_blocks),
        "trials": ("Trials", trial_blocks),
        "measurements": ("Measurements", results),
        "steps": ("Steps", step_blocks),
        "pruning": ("Pruning", pruning_blocks),
        "error": ("Error by layer", error_blocks),
        "precision": ("Precision of each module", precision_blocks),
        "operators": ("Time by operator", operator_blocks),
        "roofline": ("Roofline", roofline_blocks),
        "environment": ("Environment", environment_blocks),
    }
    sections = (PageSection(anchor, title, list(make(report))) for anchor, (title, make) in makers.items())
    return [section for section in sections if section.blocks]


def _breakable(text: str) -> Markup:
    """A long name may wrap after its dots, and one in capitals after its underscores."""
    return Markup("<wbr>").join(_JOINT.split(text))


def _numeric_columns(table: Table) -> list[bool]:
    return [all(map(_NUMBER.fullmatch, column)) for column in zip(*table.rows, strict=True)]
