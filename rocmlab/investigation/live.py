"""A sweep that follows the panel's toggles: it runs only the cases that a toggle adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from rocmlab.engine.pool import Options
from rocmlab.engine.stop import Stop
from rocmlab.engine.sweep import Runner, now, sweep
from rocmlab.model.case import Case
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result


class LiveSweep:
    """`check` gives verdicts, which are what a toggle asks about, and `time` adds timings to them."""

    def __init__(self) -> None:
        self._results: dict[Case, Result] = {}
        self._timed: set[Case] = set()

    def record(self, cases: Sequence[Case], runners: Sequence[Runner]) -> RunRecord:
        """What is known of these cases so far."""
        results = tuple(self._results[case] for case in cases if case in self._results)
        return RunRecord(tuple(runner.machine for runner in runners), results, now())

    def check(
        self, cases: Sequence[Case], runners: list[Runner], stop: Stop, report: Callable[[int, int], None]
    ) -> None:
        def progress(results: Sequence[Result], total: int) -> None:
            for result in results[-1:]:
                self._results[result.case] = result
            report(len(results), total)

        todo = [case for case in cases if case not in self._results]
        sweep(todo, runners, Options(False, stop=stop), progress=progress)

    def time(
        self, cases: Sequence[Case], runners: list[Runner], stop: Stop, report: Callable[[int, int], None]
    ) -> None:
        def progress(results: Sequence[Result], total: int) -> None:
            for timed in results[-1:]:
                checked = self._results[timed.case]
                # An intermittent fault stays found.
                worse = max(timed, checked, key=lambda result: (result.is_serious, result.is_finding))
                self._results[timed.case] = replace(worse, latency=timed.latency, first_us=checked.first_us)
                self._timed.add(timed.case)
            report(len(results), total)

        todo = [case for case in cases if self._results[case].first_us and case not in self._timed]
        sweep(todo, runners, Options(True, stop=stop), progress=progress)
