"""Running a sweep's trials one by one, as far as each can still win, and then confirming the best."""

import time
from collections.abc import Sequence

from np_cli.config.measures import OUTPUT_MODEL
from np_cli.config.run_files import Cost, Winner
from np_cli.config.winner import PRUNING_STEP
from np_cli.errors import InputError
from np_cli.report.model import Report, WinnerReport
from np_cli.report.tables import show_bytes, show_milliseconds, show_seconds
from np_cli.report.text import counted
from np_cli.report.trials import LATENCY, objectives
from np_cli.runner.contest.confirmation import Confirmations
from np_cli.runner.contest.field import Entry, Standing, entry_of, next_entry, reason_to_pass_over, unmixed
from np_cli.runner.contest.judging import doubts, error_of, faults, is_unlucky, lack_of_samples, misses_by_one_sample
from np_cli.runner.contest.measuring import Measurer
from np_cli.runner.contest.timing import FAR_BEHIND, Race
from np_cli.runner.results import Verdicts
from np_cli.runner.schedule import Attempt, OutOfTime, Schedule
from np_cli.runner.tasks import Builder, BuildTask
from np_cli.workspace.experiment import ExperimentSpec

_NO_RACE = "Some trials could not be timed in turns, so their own timings were compared."
_NO_GAIN = "The input model is faster than this one, so keep it unless size matters."


class Contest:
    def __init__(
        self, trials: Sequence[ExperimentSpec], planned: Sequence[Attempt | InputError], builder: Builder
    ) -> None:
        assert trials[0].recipe.winner is not None
        self._rules: Winner = trials[0].recipe.winner
        self._builder = builder
        self._entries = [entry_of(number, trial, self._rules.by) for number, trial in enumerate(trials)]
        self._attempts: dict[Entry, Attempt] = {}
        for entry, each in zip(self._entries, planned, strict=True):
            if isinstance(each, Attempt):
                self._attempts[entry] = each
            else:
                entry.standing, entry.lost = Standing.FAILED, f"It cannot run: {each.problem}"
        self._measurer = Measurer(self._attempts, builder)
        self._confirmations = Confirmations(self._measurer)
        self._notes: list[str] = []
        self._winner: WinnerReport | None = None

    def hold(self, schedule: Schedule) -> None:
        self._measurer.schedule, limit = schedule, self._rules.time_limit
        deadline = time.monotonic() + limit if limit else None
        while self._winner is None:
            while entry := next_entry(self._entries, self._rules.by):
                schedule.deadline = None
                if entry.keep < 1 and self._loses_its_fallback():
                    continue
                has_result = any(each.standing in (Standing.ELIGIBLE, Standing.MISSED) for each in self._entries)
                is_runner_up = entry.cost is not None and not self._eligible()  # it is built and timed already
                schedule.deadline = deadline if has_result and not is_runner_up else None
                try:
                    self._try(entry)
                except OutOfTime:
                    entry.standing = Standing.LATE
                    entry.lost = f"Not finished within the time limit of {show_seconds(limit or 0)}."
            schedule.deadline = None
            if not (finalists := self._eligible() or self._last_resort()):
                return
            self._decide(finalists)

    def verdicts(self) -> Verdicts:
        """As far as the contest has come."""
        others = [each for each in self._entries if not self._winner or each.number != self._winner.trial]

        def lost(entry: Entry) -> str:
            is_waiting = entry.standing is Standing.WAITING
            passed_over = is_waiting and reason_to_pass_over(entry, self._entries, self._rules.by)
            return entry.lost or passed_over or "The run ended before the winner was chosen."

        missed = {each.number for each in others if each.standing in (Standing.MISSED, Standing.TOO_LARGE)}
        late = sum(each.standing is Standing.LATE for each in others)
        notes = [f"The time limit left {counted(late, 'trial')} untried, which might have won."] * bool(late)
        notes += [_NO_RACE] * self._measurer.has_failed_to_race
        reasons = {each.number: lost(each) for each in others}
        has_results = any(
            attempt.is_finished or entry.standing in (Standing.TOO_LARGE, Standing.OUT)
            for entry, attempt in self._attempts.items()
        )
        notes += dict.fromkeys(self._notes)
        return Verdicts(self._winner, reasons, missed, notes, self._measurer.tasks, has_results)

    def _loses_its_fallback(self) -> bool:
        """Pruning may take all the time that is left, so the best unpruned trial is confirmed before it starts."""
        fallback = min((each for each in self._eligible() if each.keep == 1), key=_cost, default=None)
        return fallback is not None and not self._survives_confirmation(fallback)

    def _last_resort(self) -> list[Entry]:
        """The most faithful trial, if only an estimate speaks against it. Were a better one to miss, this is luck."""
        judged = [
            each for each in self._entries if each.standing is Standing.MISSED and self._attempts[each].is_finished
        ]
        best = min(judged, key=self._error, default=None)
        if (
            best
            and not best.is_doubted
            and (advice := lack_of_samples(self._confirmations.rejections.get(best) or self._measurer.report(best)))
        ):
            self._notes.append(f"Trial {best.number} is the most faithful. {advice}")
        return [best] if best and best.is_doubted else []

    def _try(self, entry: Entry) -> None:
        """Builds it, times it and evaluates it, and stops at the first sign that it cannot win."""
        plan, largest = self._attempts[entry].plan, self._rules.max_size
        # A trial that is back in has been timed already.
        once_built = plan.profile if plan.profile and entry.cost is None else plan.evaluate
        if self._is_needless_mix(entry) or not (report := self._advance(entry, once_built)):
            return
        size = report.checkpoints[OUTPUT_MODEL].size_bytes
        if largest and size > largest:
            self._lose(entry, Standing.TOO_LARGE, f"It is too large: {show_bytes(size)} against {show_bytes(largest)}.")
            return
        if not (report := self._advance(entry, plan.evaluate)):
            return
        entry.cost = size if self._rules.by is Cost.SIZE else objectives(report)[LATENCY].cost
        if entry.cost is None:
            self._lose(entry, Standing.OUT, "Its kernels are emulated here, so it can only win `by: size`.")
            return
        if self._falls_behind(entry) or not (report := self._advance(entry, None)):
            return
        # One borderline sample must not hand the win to a slower and less faithful trial. The confirmation decides.
        if report.unmet() and not (plan.confirm and is_unlucky(report) and misses_by_one_sample(report)):
            self._lose(entry, Standing.MISSED, faults(report))
        elif doubt := next(doubts(plan.experiment.recipe, report), None):
            self._lose(entry, Standing.MISSED, doubt)
            entry.is_doubted = True
        else:
            entry.standing = Standing.ELIGIBLE

    def _advance(self, entry: Entry, until: BuildTask | None) -> Report | None:
        """Its report so far, or None if it failed."""
        attempt = self._attempts[entry]
        self._measurer.advance(entry, until)
        if attempt.stop:
            # Pruning that fails, as it does past what the model can lose, would fail further on too.
            failed = next(task for task in attempt.plan.tasks if task.id not in attempt.done)
            is_pruning = entry.keep < 1 and failed.id == PRUNING_STEP
            standing = Standing.MISSED if is_pruning else Standing.FAILED
            self._lose(entry, standing, f"It failed: {getattr(attempt.stop, 'problem', '')}")
            return None
        return self._measurer.report(entry)

    def _error(self, entry: Entry) -> float:
        return error_of(self._measurer.report(entry))

    def _falls_behind(self, entry: Entry) -> bool:
        leader = self._leader()
        if leader is None or _cost(entry) <= _cost(leader):
            return False
        reason = self._behind(entry, leader)
        if self._rules.by is Cost.LATENCY and _cost(entry) < FAR_BEHIND * _cost(leader):
            race = self._measurer.race([leader, entry])
            if entry not in race.timings or entry in race.level_with_the_fastest():
                return False
            reason = race.why_behind(entry)
        self._lose(entry, Standing.BEHIND, f"{reason} So it was not evaluated.")
        entry.leader = leader
        return True

    def _is_needless_mix(self, entry: Entry) -> bool:
        """Whether the leader is as fast as its scheme alone. That is far quicker to find out than the mix is."""
        plain, leader = unmixed(entry, self._entries), self._leader()
        if not (entry.is_mix and plain and plain.cost and leader):
            return False
        race = self._measurer.race([leader, plain])
        if plain not in race.timings or leader not in race.level_with_the_fastest():
            return False
        reason = f"Not run: trial {plain.number}, which is its scheme alone, is no faster than trial {leader.number}."
        self._lose(entry, Standing.BEHIND, reason)
        entry.leader = leader
        return True

    def _decide(self, eligible: Sequence[Entry]) -> None:
        """Names the winner, or else strikes out the best trial."""
        eligible = sorted(eligible, key=_cost)
        is_timed = self._rules.by is Cost.LATENCY
        finalists = [each for each in eligible if _cost(each) <= (FAR_BEHIND if is_timed else 1) * _cost(eligible[0])]
        race = self._measurer.race(finalists, with_original=True) if is_timed else Race()
        level = race.level_with_the_fastest() if race.timings else finalists[:1] if is_timed else finalists
        best = min(level, key=self._error)
        is_no_gain = race.is_behind_the_original(best)
        if is_no_gain and best.is_doubted:
            best.is_doubted = False
            self._lose(best, Standing.MISSED, f"{best.lost} It is also slower than the input model.")
            self._notes.append(f"Trial {best.number} is the most faithful. {best.lost} Give more data.")
            return

        if not self._survives_confirmation(best):
            return
        for each in (each for each in eligible if each is not best):
            tie = f"It is as {'fast' if is_timed else 'small'} as trial {best.number}{', within the noise' * is_timed}"
            if each in level:
                each.lost = f"{tie}, and no more faithful."
            else:
                each.lost = race.why_behind(each) if each in race.turns else self._behind(each, eligible[0])
        profile = [race.original, race.timings[best]] if race.original else []
        confirmation, notes = self._confirmations.reports[best], list(self._confirmations.caveats(best))
        doubt = [
            f"No trial is sure to meet the requirements, and this is the most faithful. {best.lost}"
        ] * best.is_doubted
        doubt += [_NO_GAIN] * is_no_gain + self._better_with_more_data(best)
        evaluate = (confirmation or self._measurer.report(best)).evaluate
        self._winner = WinnerReport(
            trial=best.number, profile=profile, evaluate=evaluate, confirmed=not notes, notes=[*notes, *doubt]
        )

    def _better_with_more_data(self, best: Entry) -> list[str]:
        rejected = (each for each in self._confirmations.rejections if _cost(each) < _cost(best))
        better = min((each for each in rejected if self._error(each) < self._error(best)), key=_cost, default=None)
        advice = better and lack_of_samples(self._confirmations.rejections[better])
        less = "faster" if self._rules.by is Cost.LATENCY else "smaller"
        return [f"Trial {better.number} seemed both {less} and more faithful. {advice}"] if better and advice else []

    def _survives_confirmation(self, entry: Entry) -> bool:
        """If not, it is out, and the trials that had fallen behind it are back in."""
        if not (objection := self._confirmations.objection(entry)):
            return True
        entry.is_doubted = False
        self._lose(entry, Standing.MISSED if entry in self._confirmations.rejections else Standing.FAILED, objection)
        for each in (each for each in self._entries if each.leader is entry):
            each.standing, each.lost, each.leader = Standing.WAITING, None, None
        return False

    def _behind(self, entry: Entry, leader: Entry) -> str:
        more, show = ("larger", show_bytes) if self._rules.by is Cost.SIZE else ("slower", show_milliseconds)
        return f"It is {more} than trial {leader.number}: {show(_cost(entry))} against {show(_cost(leader))}."

    def _leader(self) -> Entry | None:
        return min(self._eligible(), key=_cost, default=None)

    def _eligible(self) -> list[Entry]:
        return [each for each in self._entries if each.standing is Standing.ELIGIBLE]

    def _lose(self, entry: Entry, standing: Standing, reason: str) -> None:
        entry.standing, entry.lost = standing, reason
        if not self._attempts[entry].stop:  # which has been told already
            self._builder.observer.noted(f"Trial {entry.number} is out. {reason}")


def _cost(entry: Entry) -> float:
    assert entry.cost is not None
    return entry.cost
