"""report.html: one file that needs no network and runs no script."""

import jinja2

from np_cli.config.resources import TEMPLATES
from np_cli.report.model import Report
from np_cli.report.trials import result_tables, verdict

PAGE_FILE = "report.html"


def render_page(report: Report) -> str:
    source = (TEMPLATES / f"{PAGE_FILE}.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    tables = sorted(result_tables(report), key=lambda table: table.title == "Steps")  # the verdict comes first
    return template.render(
        report=report, headline=verdict(report), tables=tables, environment=report.environment.model_dump()
    )
