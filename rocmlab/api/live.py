"""The live panel: it joins the widgets to the workers."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rocmlab.api.benches import Bench
from rocmlab.api.run import Run
from rocmlab.engine.runners import Runner
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.variables import EnvGrid, ignored
from rocmlab.investigation.background import Background, Job
from rocmlab.investigation.live import LiveSweep
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.views.panel.screen import Screen
from rocmlab.views.progress import unattended
from rocmlab.views.view import View

MOST_CASES = 2000
REDRAW_S = 0.25  # a plot takes the browser about a fifth of this


@dataclass(frozen=True)
class Selection:
    run: Run
    result: Result
    report: Callable[[str, int, int], None]  # a step's progress

    @property
    def machine(self) -> Machine:
        return self.run.machine_of(self.result)


@dataclass(frozen=True)
class Step:
    """`take` gets the selection, the field's text and a stop. A run that it returns fills the grid."""

    name: str
    about: str
    take: Callable[[Selection, str, Stop], View | Run]
    needs_finding: bool = False
    asks: str = ""  # what its field wants, if it has one
    optional: bool = False  # the field may stay empty


class Panel:
    """`run` is what it shows now; `wait()` blocks until that is complete; `close()` ends its workers."""

    def __init__(self, bench: Bench, start: Mapping[str, Any], env: EnvGrid, steps: Sequence[Step]) -> None:
        self._bench = bench
        self._background = Background(bench.close)
        self._live = LiveSweep(bench.each_runner)
        self._started = False
        self._drawn_at = -math.inf
        self.run = Run((), ())
        again, cancel = partial(self._changed, forget=True), partial(self._background.cancel, final=False)
        self._screen = Screen(bench.toggles, start, env, self._changed, again, cancel)
        for step in steps:
            self._screen.steps.add(
                step.name, step.about, partial(self._take, step), step.needs_finding, step.asks
            )
        if not unattended():  # nobody would see it, and it would disturb the timings of other cells
            self._changed()

    def wait(self, timeout: float | None = None) -> Run:
        if not self._started:
            self._changed()
        self._background.wait(timeout)
        return self.run

    def close(self) -> None:
        self._background.close()

    def _ipython_display_(self) -> None:
        self._screen.display()

    def _changed(self, forget: bool = False) -> None:
        screen = self._screen
        screen.dim()
        try:
            axes, env = screen.controls.axes(), screen.controls.env(os.environ)
            cases = self._bench.cases(axes, env)
            if len(cases) > MOST_CASES:
                raise LabError(f"that makes {len(cases):,} cases; beyond {MOST_CASES:,}, use rocmlab.run")
        except LabError as error:
            self._background.cancel()
            screen.refuse(str(error))
            return
        screen.show_code(self._bench.code(axes, env))
        self._started = True
        self._submit("Starting torch…", lambda stop: self._sweep(cases, forget, stop))

    def _submit(self, doing: str, job: Job) -> None:
        def guarded(stop: Stop) -> None:
            self._screen.begin(doing)
            try:
                job(stop)
            except Stopped:
                pass
            except Exception as error:  # a thread has no cell to raise into
                said = str(error) if isinstance(error, LabError) else f"internal error: {error!r}"
                self._screen.refuse(said)
            self._screen.end(cancelled=stop.requested)

        self._background.submit(guarded)

    def _sweep(self, cases: Sequence[Case], forget: bool, stop: Stop) -> None:
        if forget:
            self._live = LiveSweep(self._bench.each_runner)
        runners = self._bench.runners(cases, stop)
        machine, controls = runners[0].machine, self._screen.controls
        controls.mark(machine)
        for doing, stage in ("Checking", self._live.check), ("Timing", self._live.time):
            stage(cases, runners, stop, partial(self._progress, doing, cases, runners))
            record = self._live.record(cases, runners)
            if record.results or stop.requested:
                self._draw(Run.of(record))
            if stop.requested:
                return
        # The next toggle of a variable may need an import of its own.
        heeded = {n: row for n, row in controls.variables.items() if not ignored(n, machine, cases[0].op)}
        self._bench.warm({**cases[0].env, name: value} for name, row in heeded.items() for value in row.chips)

    def _progress(
        self, doing: str, cases: Sequence[Case], runners: list[Runner], done: int, total: int
    ) -> None:
        self._screen.report(f"{doing} {min(done + 1, total)} of {total}", done, total)
        if 0 < done < total and time.monotonic() - self._drawn_at > REDRAW_S:
            self._draw(Run.of(self._live.record(cases, runners)))

    def _take(self, step: Step, text: str) -> None:
        run, result = self.run, self._screen.selected

        def job(stop: Stop) -> None:
            assert result  # the buttons are disabled without one
            if step.asks and not text and not step.optional:
                wanted = step.asks[0].lower() + step.asks[1:]
                raise LabError(f"{step.name} needs {wanted}, in the field beside it")
            outcome = step.take(Selection(run, result, self._screen.report), text, stop)
            if isinstance(outcome, Run):
                self._draw(outcome)
            else:
                self._screen.steps.show(outcome)

        self._submit(f"{step.name}…", job)

    def _draw(self, run: Run) -> None:
        self.run = run
        self._screen.draw(run)
        self._drawn_at = time.monotonic()
