"""The live panel: it joins the widgets to the workers."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rocmlab.api.run import Run
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.sweep import Runner, local_runners
from rocmlab.engine.variables import EnvGrid, ignored
from rocmlab.investigation.background import Background, Job
from rocmlab.investigation.live import LiveSweep
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.views.panel.screen import Screen
from rocmlab.views.progress import unattended
from rocmlab.views.view import View

MOST_CASES = 2000
REDRAW_S = 0.25  # a plot takes the browser about a fifth of this


@dataclass(frozen=True)
class Selection:
    pool: Pool
    run: Run
    result: Result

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


class Panel:
    """`run` is what it shows now; `wait()` blocks until that is complete; `close()` ends its workers."""

    def __init__(
        self,
        op: str,
        axes: Mapping[str, Any],
        env: EnvGrid,
        python: str | os.PathLike[str] | None,
        device: str | None,
        steps: Sequence[Step],
    ) -> None:
        self._op = operator(op)
        start = axes or self._op.panel
        expand(op, start, env)  # bad input is refused here, in the cell
        self._pool, self._device = Pool(python), device
        self._where = {
            name: os.fspath(value) for name, value in (("python", python), ("device", device)) if value
        }
        self._background = Background(self._pool.close)
        self._live = LiveSweep()
        self._started = False
        self._drawn_at = -math.inf
        self.run = Run((), ())
        again = partial(self._changed, forget=True)
        self._screen = Screen(self._op, start, env, self._changed, again, self._background.cancel)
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
            cases = expand(self._op.name, axes, env)
            if len(cases) > MOST_CASES:
                raise LabError(f"that makes {len(cases):,} cases; beyond {MOST_CASES:,}, use rocmlab.run")
        except LabError as error:
            self._background.cancel()
            screen.refuse(str(error))
            return
        screen.show_code(axes, env, self._where)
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
            self._live = LiveSweep()
        runners = local_runners(self._pool, cases, self._device, stop)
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
        heeded = {n: row for n, row in controls.variables.items() if not ignored(n, machine, self._op.name)}
        self._pool.warm({**cases[0].env, name: value} for name, row in heeded.items() for value in row.chips)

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
            if step.asks and not text:
                wanted = step.asks[0].lower() + step.asks[1:]
                raise LabError(f"{step.name} needs {wanted}, in the field beside it")
            outcome = step.take(Selection(self._pool, run, result), text, stop)
            if isinstance(outcome, Run):
                self._draw(outcome)
            else:
                self._screen.steps.show(outcome)

        self._submit(f"{step.name}…", job)

    def _draw(self, run: Run) -> None:
        self.run = run
        self._screen.draw(run)
        self._drawn_at = time.monotonic()
