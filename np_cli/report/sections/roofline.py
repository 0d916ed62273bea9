"""The Roofline, and the mixes that a search evaluated."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from np_cli.report.charts import Axis, Colour, Mark, Plot, Point, Series
from np_cli.report.estimates import can_serve, fastest_mix, show_drop, show_gpus
from np_cli.report.model import Report
from np_cli.report.sections.blocks import Beside, Block, Figure, Heading, Paragraph, long_table
from np_cli.report.step_summaries import read_summary
from np_cli.report.tables import Table, candidate_table, search_table
from np_cli.report.text import counted
from np_cli.summaries.roofline import Costs, RooflineSummary, Serving
from np_cli.summaries.search import EvaluatedMix, SearchSummary

_INTENSITY, _SPEED = "Arithmetic intensity, FLOPs a byte", "Estimated decoding, tokens/s"
_SHOWN_CANDIDATES = 8
_MOST_BUDGETS = 8  # a ruined mix would flatten the plot of drops, so it ends at so many times the budget


def roofline_blocks(report: Report) -> Iterator[Block]:
    for step in report.steps:
        summary = read_summary(step)
        if isinstance(summary, RooflineSummary):
            mix = fastest_mix(summary)
            yield Heading(step.id)
            yield Paragraph(f"{_workload(summary)} {summary.basis}")
            fastest = Series("Fastest", Mark.RING, Colour.BLUE, _points([mix.estimate]))
            yield from _figures(summary, mix.native, summary.candidates, [fastest])
            yield from _candidate_blocks(candidate_table(mix.native, summary.candidates), _SHOWN_CANDIDATES)
        elif isinstance(summary, SearchSummary):
            yield Heading(step.id)
            yield from _search_blocks(summary)


def _search_blocks(search: SearchSummary) -> Iterator[Block]:
    yield Paragraph(f"{_workload(search.roofline)} Speeds are estimates; drops are measured.")
    yield from _figures(search.roofline, search.baseline, search.candidates, _evaluated_series(search))
    if search.evaluations:
        yield Figure(_drops(search), "What each evaluation lost against the unquantized model, with its 95% interval.")
        table = replace(search_table(search), title="")
        yield from long_table(counted(len(search.evaluations), "evaluation"), table, shown_open=30)
    yield from _candidate_blocks(candidate_table(search.baseline, search.candidates), 0)


def _workload(serving: Serving) -> str:
    requests = f"up to {counted(serving.batch, 'request')}"
    return f"{show_gpus(serving)}, serving {requests} at once, each of {serving.isl} tokens in and {serving.osl} out."


def _points(estimates: Sequence[Costs]) -> list[Point]:
    return [
        Point(each.decode_flops / each.decode_bytes, each.decode_tokens_per_second)
        for each in estimates
        if each.decode_flops and each.decode_bytes
    ]


def _figures(serving: Serving, native: Costs, candidates: Sequence[Costs], marked: Sequence[Series]) -> Iterator[Block]:
    if not (start := _points([native])):
        return
    series = [
        Series("Candidate", Mark.SPECK, Colour.GREY, _points([each for each in candidates if can_serve(each)])),
        Series(
            "Does not fit", Mark.SPECK, Colour.ORANGE, _points([each for each in candidates if not can_serve(each)])
        ),
        Series("Native", Mark.SQUARE, Colour.INK, start),
        *marked,
    ]
    bare = [
        replace(each, label="", points=[replace(point, note="") for point in each.points])
        for each in series
        if each.mark not in (Mark.ARROWS, Mark.RING)
    ]
    roofs = _roofs(serving, native, [point.x for each in series for point in each.points])
    whole = Plot(Axis(_INTENSITY, is_log=True), Axis(_SPEED, is_log=True), [*roofs, *bare])
    about = (
        "A decode step under the data sheet's limits. Fewer bytes move a mix right, and up. "
        "The gap to the roof is lost bandwidth, kernel launches and all-reduce."
    )
    closer = "The same points, closer." + " Numbers give the order of evaluation." * (len(marked) > 1)
    yield Beside([Figure(whole, about), Figure(Plot(Axis(_INTENSITY), Axis(_SPEED), series), closer)])


def _roofs(serving: Serving, native: Costs, intensities: Sequence[float]) -> list[Series]:
    gpu, tokens_a_teraflop = serving.hardware, (native.batch or serving.batch) * 1e12 / native.decode_flops
    bandwidth = gpu.memory_tb_per_second
    rates = {"BF16": gpu.bf16_tflops, "FP8": gpu.fp8_tflops, "FP4": gpu.fp4_tflops}
    peaks = {name: rate for name, rate in rates.items() if rate}
    ridge = max(peaks.values()) / bandwidth
    left, right = min(*intensities, gpu.bf16_tflops / bandwidth) / 2, max(*intensities, ridge) * 3
    slope = [Point(x, x * bandwidth * tokens_a_teraflop) for x in (left, ridge)]
    roofs = [Series(f"Memory, {bandwidth:g} TB/s", Mark.LINE, Colour.BLUE, slope)]
    for number, (name, rate) in enumerate(peaks.items()):
        flat = [Point(rate / bandwidth, rate * tokens_a_teraflop), Point(right, rate * tokens_a_teraflop, name)]
        roofs.append(Series("" if number else "Peak arithmetic", Mark.DASHES, Colour.PURPLE, flat))
    return roofs


def _evaluated_series(search: SearchSummary) -> list[Series]:
    places = [(number, each, point) for number, each in enumerate(search.evaluations, 1) for point in _points([each])]
    visits: defaultdict[Point, list[str]] = defaultdict(list)
    for number, _, point in places:
        visits[point].append(str(number))
    noted = {point: replace(point, note=", ".join(numbers)) for point, numbers in visits.items()}
    return [
        Series("", Mark.ARROWS, Colour.MUTED, [noted.pop(point, point) for _, _, point in places]),
        Series("Passed", Mark.DOT, Colour.GREEN, [point for _, each, point in places if each.passed]),
        Series("Failed", Mark.CROSS, Colour.RED, [point for _, each, point in places if not each.passed]),
        Series("Chosen", Mark.RING, Colour.BLUE, _points([search.best] if search.best else [])),
    ]


def _drops(search: SearchSummary) -> Plot:
    scale = 100 if search.drop_is_relative else 1
    budget = search.max_drop * scale
    finite = [each.drop * scale for each in search.evaluations if math.isfinite(each.drop)]
    top = max(_MOST_BUDGETS * budget, 2 * min(finite, default=0)) if budget else max(finite, default=1)

    def point(number: int, each: EvaluatedMix) -> Point:
        if not math.isfinite(each.drop) or each.drop * scale > top:
            return Point(number, top, f"↑ {show_drop(search, each.drop)}")
        low, high = each.drop_interval
        span = (max(low * scale, -top), min(high * scale, top)) if math.isfinite(high - low) else None
        return Point(number, each.drop * scale, span=span)

    points = [(each.passed, point(number, each)) for number, each in enumerate(search.evaluations, 1)]
    ends = (0.6, len(points) + 0.4)
    budget_label = f"Budget, {show_drop(search, search.max_drop)}"
    series = [
        Series("", Mark.LINE, Colour.GREY, [Point(x, 0) for x in ends]),
        Series(budget_label, Mark.DASHES, Colour.ORANGE, [Point(x, budget) for x in ends]),
        Series("Passed", Mark.DOT, Colour.GREEN, [each for passed, each in points if passed]),
        Series("Failed", Mark.CROSS, Colour.RED, [each for passed, each in points if not passed]),
    ]
    y = Axis(f"Drop in {search.metric}, {'%' if search.drop_is_relative else 'nats'}")
    return Plot(Axis("Evaluation", is_count=True, limits=ends), y, series, is_wide=True)


def _candidate_blocks(table: Table, shown: int) -> Iterator[Block]:
    if shown:
        yield replace(table, rows=table.rows[:shown])
    if len(table.rows) > shown:
        yield from long_table(f"All {counted(len(table.rows), 'candidate')}", table, shown_open=0)
