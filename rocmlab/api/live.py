"""The live panel: it joins the widgets to the workers."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rocmlab.api.benches import Bench
from rocmlab.api.run import Run
from rocmlab.api.steps import Captured, Chosen, Outcome, Shrunk, Step
from rocmlab.engine.runners import Runner
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.variables import EnvGrid, ignored
from rocmlab.investigation.background import Background
from rocmlab.investigation.live import LiveSweep
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.views.panel.screen import Screen, checked
from rocmlab.views.panel.status import Status
from rocmlab.views.progress import unattended

MOST_CASES = 2000
REDRAW_S = 0.25  # a plot takes the browser about a fifth of this
KEEP_S = 3.0  # between the copies of a running sweep that the notebook holds
SWEEP, STEP = "sweep", "step"


class Panel:
    """`run` is what it shows now; `wait()` blocks until that is complete; `close()` ends its workers."""

    def __init__(self, bench: Bench, start: Mapping[str, Any], env: EnvGrid, steps: Sequence[Step]) -> None:
        self._session = _Session(bench, start, env, steps)
        self._started = not unattended()  # nobody would see it, and it would disturb other cells' timings
        if self._started:
            self._session.toggle()

    @property
    def run(self) -> Run:
        return Run.of(self._session.screen.selection.run)

    def wait(self, timeout: float | None = None) -> Run:
        if not self._started:
            self._started = True
            self._session.toggle()
        self._session.background.wait(timeout)
        return self.run

    def close(self) -> None:
        self._session.close()

    def _ipython_display_(self) -> None:
        self._session.screen.output.display()


def _guarded(status: Status, work: Callable[[], None]) -> bool:
    """A thread has no cell to raise into. Returns whether there was no error."""
    try:
        work()
    except Stopped:
        pass
    except Exception as error:
        status.refuse(str(error) if isinstance(error, (LabError, OSError)) else f"internal error: {error!r}")
        return False
    return True


class _Session:
    """A sweep and a step run side by side, and their cases take turns on the device."""

    def __init__(self, bench: Bench, start: Mapping[str, Any], env: EnvGrid, steps: Sequence[Step]) -> None:
        self._bench, self.background = bench, Background(bench.close)
        self._lock = threading.RLock()  # of the screen, and of all below
        self._live = LiveSweep(bench.each_runner)
        self._cases: Sequence[Case] = ()  # that the screen follows; none after bad input or a capture
        self._runners: list[Runner] = []
        self._running = self._draw_due = False
        self._drawn_at = self._kept_at = -math.inf
        self.screen = Screen(bench.toggles, start, env, bench.code_of, self)
        for step in steps:
            self.screen.steps.add(
                step.name, step.about, partial(self._take, step), step.needs_finding, step.asks
            )

    def close(self) -> None:
        self.background.close()

    def pick(self, index: int, drawing: int) -> None:
        with self._lock:
            self.screen.selection.pick(index, drawing)
            self.screen.show_selection()

    def resize(self, small: bool) -> None:
        with self._lock:
            self.screen.selection.wants_small = small
            self.screen.show_selection()

    def run_again(self) -> None:
        self.toggle(forget=True)

    def toggle(self, forget: bool = False) -> None:
        screen = self.screen
        with self._lock:
            try:
                axes, env = screen.controls.axes(), screen.controls.variables.env()
                cases = self._bench.cases(axes, env)
                if len(cases) > MOST_CASES:
                    raise LabError(f"that makes {len(cases):,} cases; beyond {MOST_CASES:,}, use rocmlab.run")
            except LabError as error:
                self._leave_sweep()
                screen.refuse(str(error))
                return
            if forget:
                self._live = LiveSweep(self._bench.each_runner)
            self._cases, self._running = cases, True
            screen.selection.forget(everything=forget)
            screen.describe(self._bench.code(axes, env))
            screen.status.begin("Starting torch…")
            self.background.submit(SWEEP, partial(self._sweep_job, cases, self._live))
            self._draw()

    def cancel_sweep(self) -> None:
        with self._lock:
            if self.background.cancel(SWEEP):
                self._end_sweep(self._cases, "Cancelled")

    def _leave_sweep(self) -> None:
        self.background.cancel(SWEEP)
        if self._running:
            self._end_sweep(self._cases, "Cancelled")
        self._cases = ()

    def _sweep_job(self, cases: Sequence[Case], live: LiveSweep, stop: Stop) -> None:
        went = _guarded(self.screen.status, lambda: self._sweep(cases, live, stop))
        self._end_sweep(cases, "Failed" if not went else "Cancelled" if stop.requested else "Done")

    def _sweep(self, cases: Sequence[Case], live: LiveSweep, stop: Stop) -> None:
        self._runners = runners = self._bench.runners(cases, stop)
        machine, variables = runners[0].machine, self.screen.controls.variables
        self.screen.controls.mark(machine)
        for doing, stage in ("Checking", live.check), ("Timing", live.time):
            stage(cases, runners, stop, partial(self._progress, doing, cases))
            if stop.requested:
                return
        # The next toggle of a variable may need an import of its own.
        heeded = [(n, row) for n, row in list(variables.rows.items()) if not ignored(n, machine, cases[0].op)]
        self._bench.warm({**cases[0].env, name: value} for name, row in heeded for value in row.chips)

    def _progress(self, doing: str, cases: Sequence[Case], done: int, total: int) -> None:
        with self._lock:
            if cases is not self._cases or not total:
                return
            if doing == "Checking":  # counted as the banner does, with the cases that were known already
                planned = len(cases) * (len(self._runners) if self._bench.each_runner else 1)
                done, total = done + planned - total, planned
            self.screen.status.report(f"{doing} {min(done + 1, total)} of {total}", done, total)
            wait = self._drawn_at + REDRAW_S - time.monotonic()
            if wait <= 0 or done == total:
                self._draw()
            elif not self._draw_due:  # the next case may take minutes
                self._draw_due = True
                threading.Timer(wait, self._draw_if_due).start()

    def _draw_if_due(self) -> None:
        with self._lock:
            if self._draw_due and self._cases:
                self._draw()

    def _draw(self) -> None:
        self.screen.draw(self._live.record(self._cases, self._runners), self._running)
        self._drawn_at, self._draw_due = time.monotonic(), False
        if not self._running or self._drawn_at - self._kept_at > KEEP_S:
            self._kept_at = self._drawn_at
            self.screen.keep()

    def _end_sweep(self, cases: Sequence[Case], how: str) -> None:
        with self._lock:
            if cases is self._cases:
                self._running = False
                self._draw()
                self.screen.status.end(f"{how}: {checked(self.screen.selection.run)}")

    def _take(self, step: Step, text: str) -> None:
        steps, selection = self.screen.steps, self.screen.selection
        with self._lock:
            result, swept = selection.result, selection.swept
            if steps.busy or not result or not swept:
                return
            if step.asks and not text and not step.optional:
                wanted = step.asks[0].lower() + step.asks[1:]
                steps.status.refuse(f"{step.name} needs {wanted}, in the field beside it")
                return
            doing = step.name if step.of_run else f"{step.name} for {result.case.label()}"
            own = selection.small if selection.small and selection.is_small else selection.run
            chosen = Chosen(
                Run.of(selection.run),
                result,
                swept,
                own,
                lambda text, *amount: steps.status.report(f"{doing}: {text}", *amount),
            )
            selection.hold()
            steps.busy = True
            steps.status.begin(f"{doing}…")
            steps.refresh()
            self.background.submit(STEP, partial(self._step_job, step, chosen, text, doing))

    def cancel_step(self) -> None:
        if self.background.cancel(STEP, final=False):
            self._end_step("Cancelled")

    def _step_job(self, step: Step, chosen: Chosen, text: str, doing: str, stop: Stop) -> None:
        went = _guarded(
            self.screen.steps.status, lambda: self._show(step, chosen, step.take(chosen, text, stop))
        )
        self._end_step(f"{doing}: {'failed' if not went else 'cancelled' if stop.requested else 'done'}")

    def _show(self, step: Step, chosen: Chosen, outcome: Outcome) -> None:
        screen, selection = self.screen, self.screen.selection
        with self._lock:
            if isinstance(outcome, Captured):
                self._leave_sweep()
                selection.forget(everything=False)
                screen.describe(outcome.code, instead=outcome.title)
                screen.status.refuse("")
                screen.status.end("")
                screen.draw(outcome.run)
            elif isinstance(outcome, Shrunk):
                selection.shrank(chosen.swept, outcome.run, outcome.view)
            else:
                selection.file(None if step.of_run else chosen.result, outcome)
            screen.show_selection()

    def _end_step(self, said: str) -> None:
        with self._lock:
            self.screen.steps.busy = False
            self.screen.steps.refresh()
            self.screen.steps.status.end(said)
