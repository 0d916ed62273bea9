"""Running and measuring a contest's trials. Nothing here decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from np_cli.config.measures import INPUT_MODEL, OUTPUT_MODEL
from np_cli.report.model import ProfileReport, Report, Status, TaskReport
from np_cli.runner.contest.field import Entry
from np_cli.runner.contest.timing import Race
from np_cli.runner.results import make_report
from np_cli.runner.schedule import Attempt, Schedule
from np_cli.runner.tasks import Builder, BuildTask
from np_cli.steps.jobs import ProfileJob


@dataclass
class Measurer:
    attempts: Mapping[Entry, Attempt]
    builder: Builder
    schedule: Schedule = field(init=False)
    tasks: list[TaskReport] = field(default_factory=list)  # those that are no trial's own
    has_failed_to_race: bool = False

    def advance(self, entry: Entry, until: BuildTask | None) -> None:
        self.attempts[entry].pause_at = until
        self.schedule.carry_out([self.attempts[entry]])

    def report(self, entry: Entry) -> Report:
        """So far."""
        return make_report(self.attempts[entry], self.builder.hasher)

    def evaluated(self, entry: Entry, task: BuildTask) -> Report:
        """Its report with this task in place of its own evaluation."""
        attempt = self.attempts[entry]
        tasks = [task if each is attempt.plan.evaluate else each for each in attempt.plan.tasks]
        again = replace(attempt, plan=replace(attempt.plan, evaluate=task, tasks=tasks), done=dict(attempt.done))
        self._carry_out(again, task)
        return make_report(again, self.builder.hasher)

    def race(self, entries: Sequence[Entry], *, with_original: bool = False) -> Race:
        """Of the first entry, and those that take the same inputs on the same device."""
        attempt, jobs = self.attempts[entries[0]], {each: self._timing_job(each) for each in entries}
        models = {each: self.attempts[each].plan.experiment.project.model.source for each in entries}
        first, task = jobs[entries[0]], attempt.plan.profile
        assert task is not None
        alike = [
            each
            for each in entries
            if (jobs[each].data, jobs[each].device, models[each]) == (first.data, first.device, models[entries[0]])
        ]
        timings = [jobs[each].entries[0] for each in alike]
        timings += [replace(timings[0], model=attempt.plan.measured[0])] * with_original
        name = "finalists" if with_original else f"against_trial_{entries[-1].number}"
        race = self.builder.task(name, task.adapter, replace(first, entries=tuple(timings)), task.locate)
        racing = Attempt(replace(attempt.plan, tasks=[race]), attempt.logs, attempt.label)
        self._carry_out(racing, race)
        if racing.stop:
            self.has_failed_to_race = True
            return Race()
        results = racing.done[race.id].record.summary["entries"]
        own = dict(zip(alike, results, strict=False))
        return Race(
            {each: ProfileReport(id=name, model=OUTPUT_MODEL, **result) for each, result in own.items()},
            {each: result["turn_seconds"] for each, result in own.items()},
            ProfileReport(id=name, model=INPUT_MODEL, **results[-1]) if with_original else None,
            results[-1]["turn_seconds"] if with_original else (),
        )

    def _timing_job(self, entry: Entry) -> ProfileJob:
        """Its own, for its result alone."""
        plan = self.attempts[entry].plan
        job = plan.profile and plan.profile.job
        assert isinstance(job, ProfileJob)
        return replace(job, entries=tuple(each for each in job.entries if each.model == plan.measured[-1])[:1])

    def _carry_out(self, attempt: Attempt, task: BuildTask) -> None:
        """For a task of the contest's own, which the report lists so that the cache keeps it."""
        self.builder.claim.add([task.key])
        self.schedule.carry_out([attempt])
        if done := attempt.done.get(task.id):
            status = Status.CACHED if done.is_cached else Status.SUCCEEDED
            self.tasks.append(TaskReport(id=task.id, key=task.key, status=status, seconds=done.record.seconds))
