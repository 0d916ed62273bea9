"""A report in words and rows of text, which the terminal and the page both show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.errors import first_names
from np_cli.measure.metrics import Metric
from np_cli.models.quality import describe_kld, describe_snr
from np_cli.report.estimates import best_mix, show_drop, show_drop_interval
from np_cli.report.model import MetricReport, ProfileReport, Report, Status, TaskReport, target_of
from np_cli.report.step_summaries import read_summary, step_summaries
from np_cli.report.text import counted
from np_cli.summaries.graph_quantize import LoweringSummary, QuantizeSummary
from np_cli.summaries.profile import ComponentProfile
from np_cli.summaries.roofline import Costs, RooflineCandidate
from np_cli.summaries.search import SearchCandidate, SearchSummary, stage_label

EMULATED = (
    "transformers runs a quantized Hugging Face model on float kernels, so its timings and memory are not a server's. "
    "Serve it in vLLM, or add graph steps to time it in ONNX Runtime."
)
_RANDOM = "on random inputs"
_MOST_OUTPUTS = 8  # more are left to report.json


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    ends_in_prose: bool = False  # if so, a narrow terminal puts the last cell under its row

    def without_empty_columns(self) -> "Table":
        used = [index for index in range(len(self.columns)) if any(row[index] for row in self.rows)]
        return Table(self.title, [self.columns[i] for i in used], [[row[i] for i in used] for row in self.rows])


def show_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def show_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"


def show_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 100 else f"{milliseconds:.0f} ms"


def show_ratio(before: float, after: float, less: str, more: str) -> str:
    ratio = max(before, after) / max(min(before, after), 1e-12)
    return "the same" if ratio < 1.005 else f"{ratio:.2f}x {less if after < before else more}"


def slowdown(before: ProfileReport, after: ProfileReport) -> str | None:
    old, new = before.latency_ms, after.latency_ms
    if after.emulated:
        return EMULATED
    if new.median <= old.median:
        return None
    spread = " That is within the spread of the input's own timings." if new.median <= old.p90 else ""
    times = f"{show_milliseconds(new.median)} against {show_milliseconds(old.median)}"
    return f"The result is slower than its input: {times} on {after.device}.{spread}"


def headline(report: Report) -> str:
    if report.status in (Status.FAILED, Status.CANCELLED):
        return f"The run {'failed' if report.status is Status.FAILED else 'was cancelled'}; `np run` resumes it."
    parts = [f"Size: {show_ratio(*sizes, 'smaller', 'larger')}."] if (sizes := report.sizes()) else []
    if (pair := report.before_and_after()) and not pair[1].emulated:
        parts.append(f"Speed: {show_ratio(pair[0].latency_ms.median, pair[1].latency_ms.median, 'faster', 'slower')}.")
    parts += _estimates(report, has_sizes=bool(sizes))
    if report.ruined():
        parts.append("The result is ruined.")
    elif any(step.summary.get("no_gain") for step in report.steps):
        parts.append("Quantizing gained nothing.")
    elif report.unmet():
        parts.append(f"A {'budget' if any(step.unmet for step in report.steps) else 'requirement'} is not met.")
    elif any(entry.requirements for entry in report.evaluate):
        parts.append("Every requirement is met.")
    return " ".join(parts) or "Done."


def _estimates(report: Report, *, has_sizes: bool) -> Iterator[str]:
    """The estimated speeds of a search, or of a run that has only a roofline step."""
    if not (mix := best_mix(report)):
        return
    native, best = mix.native, mix.estimate
    if not has_sizes:
        yield f"Weights: {show_ratio(native.weight_bytes, best.weight_bytes, 'smaller', 'larger')}."
    speed = show_ratio(1 / native.decode_tokens_per_second, 1 / best.decode_tokens_per_second, "faster", "slower")
    yield f"Estimated decoding: {speed}{'' if mix.can_serve else ', if it fit in memory'}."
    if (search := mix.search) and search.best:
        yield f"Drop in {search.metric}: {show_drop(search, search.best.drop)}."


def report_tables(report: Report) -> list[Table]:
    """The tables of a run's steps, searches and measurements, less those with no rows."""
    searches = map(search_table, step_summaries(report, SearchSummary))
    tables = (_task_table(report.main_tasks()), *searches, *measurement_tables(report))
    return [table for table in tables if table.rows]


def measurement_tables(report: Report) -> list[Table]:
    """The tables of a run's measurements, less those with no rows. None repeats what `Result` shows."""
    metrics, overall = [metric for entry in report.evaluate for metric in entry.metrics], report.overall_metrics()
    only_the_pair = report.before_and_after() and len(report.profile) == 2
    verdicts = [
        (entry.id, verdict.target_model, "yes" if verdict.met else "NO", verdict.message)
        for entry in report.evaluate
        for verdict in entry.requirements
    ]
    tables = [
        _undelegated_table(report),
        profile_table([] if only_the_pair else report.profile),
        metric_table([metric for metric in metrics if metric not in overall]),
        Table("Result", ("", INPUT_MODEL, OUTPUT_MODEL, "Change"), list(_result_rows(report, overall))),
        Table("Requirements", ("Entry", "Model", "Met", "Verdict"), verdicts),
    ]
    return [table for table in tables if table.rows]


def profile_table(entries: Sequence[ProfileReport]) -> Table:
    decodes = any(entry.time_to_first_token_ms for entry in entries)
    columns = ("Model", "Size", "Median", "Mean", "p90", *("First token", "Decode") * decodes, "Peak memory", "Runs")
    rows: list[Sequence[str]] = []
    for entry in entries:
        decoding = _decoding(entry) if decodes else ()
        peak = show_bytes(entry.peak_memory_bytes)
        rows.append((entry.model, show_bytes(entry.size_bytes), *_times(entry), *decoding, peak, _runs(entry)))
        rows += [
            (f"  {name}", show_bytes(part.size_bytes), *_times(part), *[""] * len(decoding), "", f"{part.runs} in each")
            for name, part in entry.components.items()
        ]
    return Table("Profile", columns, rows)


def metric_table(metrics: Sequence[MetricReport]) -> Table:
    rows = [
        (*(("", "") if index else (metric.source_model, metric.target_model)), *row)
        for metric in metrics
        for index, row in enumerate(_metric_rows(metric))
    ]
    return Table("Evaluation", ("Source", "Target", "Metric", "Source's", "Target's", "Change"), rows)


def search_table(search: SearchSummary) -> Table:
    rows = [
        (
            str(number),
            stage_label(each.stage),
            each.label,
            f"{each.decode_tokens_per_second / search.baseline.decode_tokens_per_second:.3f}x",
            show_bytes(each.weight_bytes),
            *(f"{value:.5g}" if math.isfinite(value) else "undefined" for value in (each.value, each.baseline_value)),
            show_drop(search, each.drop),
            show_drop_interval(search, each),
            str(each.samples),
            ("pass" if each.passed else "fail") + ("" if each.is_certain else ", uncertain"),
        )
        for number, each in enumerate(search.evaluations, 1)
    ]
    measured = (search.metric, "Baseline", "Drop", "95% interval", "Samples", "Verdict")
    return Table("Search", ("", "Stage", "Mix", "Est. decode", "Weights", *measured), rows)


def candidate_table(native: Costs, candidates: Sequence[RooflineCandidate | SearchCandidate]) -> Table:
    """The Roofline's ranking. A search does not keep the prefill rate of its candidates."""
    partitions = list(dict.fromkeys(name for each in candidates for name in each.modes))

    def speeds(mix: Costs) -> tuple[str, ...]:
        shown = (
            f"{mix.decode_tokens_per_second:,.0f}",
            f"{mix.decode_tokens_per_second / native.decode_tokens_per_second:.2f}x" if native.batch != 0 else "",
            f"{mix.prefill_tokens_per_second:,.0f}" if isinstance(mix, RooflineCandidate) else "",
            show_milliseconds(mix.time_to_first_token_ms) if mix.time_to_first_token_ms else "",
            show_milliseconds(mix.predicted_ms_per_token),
        )
        return ("",) * len(shown) if mix.batch == 0 else shown

    rows = [
        (
            str(rank),
            *(each.modes.get(name, "") for name in partitions),
            _room(each),
            *speeds(each),
            show_bytes(each.weight_bytes),
            show_bytes(each.cache_bytes) if each.cache_bytes and each.batch else "",
            " ".join(each.emulated or ()),
        )
        for rank, each in enumerate(candidates, 1)
    ]
    columns = ("Batch", "Decode tok/s", "Gain", "Prefill tok/s", "First token", "Per token", "Weights", "Cache")
    return Table("", ("Rank", *partitions, *columns, "Emulated"), rows).without_empty_columns()


def _room(mix: Costs) -> str:
    """A summary that does not say has its figures for the whole batch, whether that fits or not."""
    if mix.batch is None:
        return "all" if mix.fits else "too large"
    return str(mix.batch or "no room")


def costs_table(estimates: Mapping[str, Mapping[str, float]]) -> Table:
    """What a dry run expects of each step."""

    def row(step: str, costs: Mapping[str, float]) -> tuple[str, ...]:
        seconds, sizes = costs["seconds"], ("memory_bytes", "disk_bytes", "result_bytes")
        time = f"{seconds / 3600:,.1f} h" if seconds > 5400 else f"{max(1, round(seconds / 60))} min"
        tried = (
            f"up to {costs['evaluations']:,}, of {costs['candidates']:,} candidates" if "candidates" in costs else ""
        )
        return step, tried, time, *(show_bytes(round(costs[key])) for key in sizes)

    columns = ("Step", "Evaluations", "Time", "Memory a device", "Disk", "Result")
    return Table("Rough estimates", columns, [row(*each) for each in estimates.items()]).without_empty_columns()


def _undelegated_table(report: Report) -> Table:
    """The operators that the delegate did not take, in the last model that was lowered for one."""
    summaries = map(read_summary, (*report.tasks, *report.steps))
    lowered = [each for each in summaries if isinstance(each, QuantizeSummary | LoweringSummary)]
    left = (lowered and lowered[-1].not_delegated) or ()
    rows = [(each.operator, str(each.count), first_names(each.modules)) for each in left]
    title = f"Not delegated to {target.title}" if (target := target_of(report)) else "Not delegated"
    return Table(title, ("Operator", "Count", "Modules"), rows).without_empty_columns()


def show_samples(metrics: Sequence[MetricReport], separator: str = ", ") -> str:
    """What the metrics were measured on, each kind once."""

    def show(metric: MetricReport) -> str:
        if metric.task:
            return f"{counted(metric.samples, 'question')} of {metric.task}"
        if metric.sequence_length:
            return f"{counted(metric.samples, 'window')} of {metric.sequence_length} tokens"
        return counted(metric.samples, "sample") + " of random inputs" * metric.random_inputs

    return separator.join(dict.fromkeys(map(show, metrics)))


def show_metric(metric: MetricReport, value: float | None) -> str:
    if value is None:
        return "undefined"
    if metric.name.endswith("SNR"):
        return f"{value:.1f} dB"
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.3g}"


def in_plain_words(metric: MetricReport) -> str:
    """A grade for an SNR or a KLD, such as "good"; empty for any other metric."""
    if metric.value is None or metric.random_inputs or metric.note:
        return ""
    if metric.name == Metric.SNR:
        return describe_snr(metric.value)
    return describe_kld(metric.value) if metric.name == Metric.KLD and metric.sequence_length else ""


def _task_table(tasks: Sequence[TaskReport]) -> Table:
    def row(task: TaskReport) -> Sequence[str]:
        if not task.peak_memory_bytes:
            return task.id, task.status, "", "", ""
        cost = show_seconds(task.seconds), show_bytes(task.peak_memory_bytes)
        return task.id, task.status, *cost, "\n".join(task.highlights)

    return Table("Steps", ("Step", "Status", "Time", "Peak memory", ""), list(map(row, tasks)), ends_in_prose=True)


def _result_rows(report: Report, metrics: Sequence[MetricReport]) -> Iterator[Sequence[str]]:
    if sizes := report.sizes():
        yield "Size", *map(show_bytes, sizes), show_ratio(*sizes, "smaller", "larger")
    if pair := report.before_and_after():
        yield from _timing_rows(*pair)
    for rows in dict.fromkeys(map(_metric_rows, metrics)):
        yield from rows
    if any(metric.task or metric.sequence_length for metric in metrics):
        yield "Samples", "", "", show_samples(metrics, "\n")
    elif metrics:
        yield "Samples", *[str(metrics[0].samples)] * 2, ""


def _timing_rows(before: ProfileReport, after: ProfileReport) -> Iterator[Sequence[str]]:
    def change(old: float, new: float, less: str = "faster", more: str = "slower") -> str:
        return "emulated" if after.emulated else show_ratio(old, new, less, more)

    def times(label: str, old: float, new: float) -> Sequence[str]:
        return label, show_milliseconds(old), show_milliseconds(new), change(old, new)

    yield times("Latency, median", before.latency_ms.median, after.latency_ms.median)
    for name, part in after.components.items():
        if name in before.components:
            yield times(f"  {name}", before.components[name].latency_ms.median, part.latency_ms.median)
    yield times("Latency, p90", before.latency_ms.p90, after.latency_ms.p90)
    if before.time_to_first_token_ms and after.time_to_first_token_ms:
        yield times("First token", before.time_to_first_token_ms.median, after.time_to_first_token_ms.median)
    if (old := before.decode_tokens_per_second) and (new := after.decode_tokens_per_second):
        yield "Decode", _decoding(before)[1], _decoding(after)[1], change(1 / old, 1 / new)
    peaks = before.peak_memory_bytes, after.peak_memory_bytes
    yield "Peak memory", *map(show_bytes, peaks), change(*peaks, "less", "more")
    yield "Timed runs", _runs(before), _runs(after), _RANDOM * before.random_inputs


def _times(entry: ProfileReport | ComponentProfile) -> Iterator[str]:
    return map(show_milliseconds, (entry.latency_ms.median, entry.latency_ms.mean, entry.latency_ms.p90))


def _decoding(entry: ProfileReport) -> tuple[str, str]:
    first, rate = entry.time_to_first_token_ms, entry.decode_tokens_per_second
    return show_milliseconds(first.median) if first else "", f"{rate:.1f} tokens/s" if rate else ""


def _runs(entry: ProfileReport) -> str:
    return f"{entry.executions} on {entry.device}{', timed out' * entry.timed_out}"


def _signed(difference: float, decimals: int) -> str:
    return f"{difference:+.{decimals}f}" if abs(difference) < 1000 else f"{difference:+.3g}"


def show_change(metric: MetricReport) -> str:
    """Of a metric for which both models have a value."""
    change = _signed((metric.value or 0) - (metric.source_value or 0), 4)
    interval = metric.difference_interval
    return f"{change} (95%: {_signed(interval[0], 3)} to {_signed(interval[1], 3)})" if interval else change


def show_interval(metric: MetricReport, ends: tuple[float, float]) -> str:
    return f"(95%: {' to '.join(show_metric(metric, end) for end in ends)})"


def _metric_rows(metric: MetricReport) -> tuple[tuple[str, str, str, str], ...]:
    """Its own row, then one for each output if there are several, and one for each component."""
    source, change = "", _RANDOM * metric.random_inputs
    if metric.source_value is not None and metric.value is not None:
        source, change = show_metric(metric, metric.source_value), show_change(metric)
    elif metric.value_interval:
        change = f"{show_interval(metric, metric.value_interval)} {change}".rstrip()
    change = " ".join(filter(None, (change, in_plain_words(metric))))
    outputs = metric.outputs if 1 < len(metric.outputs) <= _MOST_OUTPUTS and not metric.task else {}
    parts = [*outputs.items(), *(metric.components or {}).items()]
    return (
        (metric.label, source, show_metric(metric, metric.value), " ".join(filter(None, (change, metric.note)))),
        *((f"  {name}", "", show_metric(metric, value), "") for name, value in parts),
    )
