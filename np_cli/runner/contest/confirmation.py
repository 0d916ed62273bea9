"""Checking a would-be winner on the samples that played no part in choosing it."""

from collections.abc import Iterator

from np_cli.report.model import Report
from np_cli.report.text import counted
from np_cli.runner.contest.field import Entry
from np_cli.runner.contest.judging import faults, is_unlucky
from np_cli.runner.contest.measuring import Measurer

_CHANCE = "Its KLD there says that this was chance, but check it on more data."


class Confirmations:
    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self.reports: dict[Entry, Report | None] = {}  # None where there are no samples for one
        self._near_misses: dict[Entry, Report] = {}  # which both halves together overruled

    @property
    def rejections(self) -> dict[Entry, Report]:
        return {entry: report for entry, report in self.reports.items() if report and report.unmet()}

    def objection(self, entry: Entry) -> str | None:
        """Why it is out, if it is."""
        if entry not in self.reports:
            self.reports[entry] = self._measure(entry)
        if not (report := self.reports[entry]) or not report.problems():
            return None
        return f"On the confirmation samples: {report.error or faults(report)}"

    def caveats(self, winner: Entry) -> Iterator[str]:
        """Each is a reason for which it does not count as confirmed."""
        if self.reports[winner] is None:
            yield "There were no other samples to confirm it on."
            return
        evaluations = self._measurer.attempts[winner].plan.experiment.recipe.evaluations
        if any(request.task for each in evaluations for request in each.metrics or ()):
            yield "An lm-eval task asks the same questions each time, so none was unseen."
        if missed := self._near_misses.get(winner):
            yield f"Half of these samples chose it. On the other half alone it missed: {faults(missed)} {_CHANCE}"
        if (own := self._measurer.report(winner)).unmet():
            yield f"On the other samples, which chose it, it missed: {faults(own)} {_CHANCE}"
        if count := len(self.rejections):
            yield f"The same samples had ruled out {counted(count, 'trial')} before it, so check it on others too."

    def _measure(self, entry: Entry) -> Report | None:
        """A miss that is likely bad luck is judged again, on both halves of the samples."""
        plan = self._measurer.attempts[entry].plan
        if plan.confirm is None or plan.pooled is None:
            return None
        report = self._measurer.evaluated(entry, plan.confirm)
        if report.error or not is_unlucky(report) or self._measurer.report(entry).unmet():
            return report
        pooled = self._measurer.evaluated(entry, plan.pooled)
        if pooled.problems():
            return report
        self._near_misses[entry] = report
        return pooled
