"""A sweep that follows the panel's toggles: it runs only the cases that a toggle adds."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from rocmlab.engine.pool import Options
from rocmlab.engine.runners import Runner
from rocmlab.engine.stop import Stop
from rocmlab.engine.sweep import Job, now, sweep
from rocmlab.model.case import DEFAULT, Case
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result


def _essence(case: Case) -> Case:
    """A program is not run again merely because a toggle that stays as it was has been spelt out."""
    if not case.is_script:
        return case
    env = {name: value for name, value in case.env.items() if os.environ.get(name) != value}
    return replace(
        case, env=env, switches={name: word for name, word in case.switches.items() if word != DEFAULT}
    )


class LiveSweep:
    """`check` gives verdicts, which are what a toggle asks about, and `time` adds timings to them.

    With `each_runner` every case runs on every runner. Else the cases are split among them.
    """

    def __init__(self, each_runner: bool = False) -> None:
        self._each_runner = each_runner
        self._results: dict[tuple[Case, str], Result] = {}
        self._timed: set[Case] = set()

    def _key(self, case: Case, machine: str) -> tuple[Case, str]:
        return _essence(case), machine if self._each_runner else ""

    def _jobs(self, cases: Sequence[Case], runners: Sequence[Runner]) -> list[tuple[Job, tuple[Case, str]]]:
        tied = runners if self._each_runner and runners else [None]
        return [(Job(c, r), self._key(c, r.machine.name if r else "")) for c in cases for r in tied]

    def record(self, cases: Sequence[Case], runners: Sequence[Runner]) -> RunRecord:
        """What is known of these cases so far."""
        known = [(job, self._results.get(key)) for job, key in self._jobs(cases, runners)]
        results = tuple(replace(result, case=job.case) for job, result in known if result)
        notes = tuple(dict.fromkeys(note for runner in runners for note in runner.notes))
        machines = tuple(runner.machine for runner in runners)
        pending = tuple(job.case for job, result in known if not result)
        return RunRecord(
            machines, results, now(), notes, missing=len(pending), pending=pending, plan=tuple(cases)
        )

    def check(
        self, cases: Sequence[Case], runners: list[Runner], stop: Stop, report: Callable[[int, int], None]
    ) -> None:
        def keep(result: Result) -> None:
            self._results[self._key(result.case, result.machine)] = result
            report(next(finished), len(todo))

        todo = [job for job, key in self._jobs(cases, runners) if key not in self._results]
        finished = itertools.count(1)
        report(0, len(todo))
        sweep(todo, runners, Options(False, stop=stop), on_result=keep)

    def time(
        self, cases: Sequence[Case], runners: list[Runner], stop: Stop, report: Callable[[int, int], None]
    ) -> None:
        def keep(timed: Result) -> None:
            checked = self._results[timed.case, ""]
            # An intermittent fault stays found.
            worse = max(timed, checked, key=lambda result: (result.is_serious, result.is_finding))
            self._results[timed.case, ""] = replace(worse, latency=timed.latency, first_us=checked.first_us)
            self._timed.add(timed.case)
            report(next(finished), len(todo))

        todo = [
            r.case for r in self.record(cases, runners).results if r.first_us and r.case not in self._timed
        ]
        finished = itertools.count(1)
        report(0, len(todo))
        sweep(todo, runners, Options(True, stop=stop), on_result=keep)
