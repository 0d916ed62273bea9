"""Reading each step's summary from report.json as the type that np_cli.summaries declares for its kind."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema

from np_cli.report.model import Report, TaskReport
from np_cli.summaries.advanced_quantize import AdvancedQuantizeSummary
from np_cli.summaries.ffn_quantize import FfnListing, FfnSummary
from np_cli.summaries.graph_optimize import OptimizedComponents, OptimizedProgram, OptimizeSummary
from np_cli.summaries.graph_prune import PruneSummary
from np_cli.summaries.graph_quantize import ComponentsSummary, DecoderExport, LoweringSummary, QuantizeSummary
from np_cli.summaries.prepare_model import PreparedModel
from np_cli.summaries.roofline import RooflineSummary
from np_cli.summaries.search import SearchSummary
from np_cli.summaries.stored import SUMMARY_VERSION

S = TypeVar("S")

_TYPES: dict[str, Any] = {
    "advanced_quantize": AdvancedQuantizeSummary,
    "ffn_quantize": FfnSummary | FfnListing,
    "graph_optimize": OptimizeSummary | OptimizedProgram | OptimizedComponents,
    "graph_prune": PruneSummary,
    "graph_quantize": QuantizeSummary | ComponentsSummary,
    "mixed_precision_search": SearchSummary,
    "roofline": RooflineSummary,
    "prepare_model": PreparedModel | DecoderExport | LoweringSummary,
}


def read_summary(task: TaskReport) -> object | None:
    """None if the task did not finish, if a newer np wrote it, or if it is not of a declared type.

    The page still lists the keys and values of such a summary.
    """
    kind = "prepare_model" if task.id.startswith("export_") else task.id.partition("[")[0]
    if kind not in _TYPES or task.summary_version > SUMMARY_VERSION:
        return None
    try:
        return _validator(kind).validate_python(task.summary)
    except ValidationError:
        return None


def step_summaries(report: Report, kind: type[S]) -> Iterator[S]:
    return (summary for step in report.steps if isinstance(summary := read_summary(step), kind))


@cache
def _validator(kind: str) -> SchemaValidator:
    return SchemaValidator(_with_null_as_nan(TypeAdapter(_TYPES[kind]).core_schema))


def _with_null_as_nan(schema: Any) -> Any:
    """JSON has no NaN or infinity, so report.json holds null in their place."""
    if isinstance(schema, list):
        return list(map(_with_null_as_nan, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "float":
        return core_schema.no_info_before_validator_function(lambda value: math.nan if value is None else value, schema)
    return {key: _with_null_as_nan(item) for key, item in schema.items()}
