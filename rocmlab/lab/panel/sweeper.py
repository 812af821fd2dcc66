"""The sweep that follows a panel's toggles, and its drawing."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from functools import partial

from rocmlab.engine.runners import Runner
from rocmlab.engine.stop import Stop
from rocmlab.knowledge.variables import ignored
from rocmlab.lab.panel.live_sweep import LiveSweep
from rocmlab.lab.panel.screen import checked
from rocmlab.lab.panel.state import Desk, guarded
from rocmlab.lab.panel.subjects import Bench
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError

MOST_CASES = 2000
REDRAW_S = 0.25  # a plot takes the browser about a fifth of this
KEEP_S = 3.0  # between the copies of a running sweep that the notebook holds
SWEEP = "sweep"


class Sweeper:
    def __init__(self, desk: Desk, bench: Bench) -> None:
        self._desk, self._bench = desk, bench
        self._live = LiveSweep(bench.each_runner)
        self._cases: Sequence[Case] = ()  # that the screen follows; none after bad input or a capture
        self._runners: list[Runner] = []
        self._running = self._draw_due = False
        self._drawn_at = self._kept_at = -math.inf

    def toggle(self, forget: bool = False) -> None:
        screen = self._desk.screen
        with self._desk.lock:
            try:
                axes, env = screen.controls.axes(), screen.controls.variables.env()
                cases = self._bench.cases(axes, env)
                if len(cases) > MOST_CASES:
                    raise LabError(f"that makes {len(cases):,} cases; beyond {MOST_CASES:,}, use rocmlab.run")
            except LabError as error:
                self.leave()
                screen.refuse(str(error))
                return
            if forget:
                self._live = LiveSweep(self._bench.each_runner)
            self._cases, self._running = cases, True
            screen.selection.forget(everything=forget)
            screen.describe(self._bench.code(axes, env))
            screen.status.begin("Starting torch…")
            self._desk.background.submit(SWEEP, partial(self._job, cases, self._live))
            self._draw()

    def cancel(self) -> None:
        with self._desk.lock:
            if self._desk.background.cancel(SWEEP):
                self._end(self._cases, "Cancelled")

    def leave(self) -> None:
        self._desk.background.cancel(SWEEP)
        if self._running:
            self._end(self._cases, "Cancelled")
        self._cases = ()

    def _job(self, cases: Sequence[Case], live: LiveSweep, stop: Stop) -> None:
        went = guarded(self._desk.screen.status, lambda: self._sweep(cases, live, stop))
        self._end(cases, "Failed" if not went else "Cancelled" if stop.requested else "Done")

    def _sweep(self, cases: Sequence[Case], live: LiveSweep, stop: Stop) -> None:
        self._runners = runners = self._bench.runners(cases, stop)
        machine, variables = runners[0].machine, self._desk.screen.controls.variables
        self._desk.screen.controls.mark(machine)
        for doing, stage in ("Checking", live.check), ("Timing", live.time):
            stage(cases, runners, stop, partial(self._progress, doing, cases))
            if stop.requested:
                return
        # The next toggle of a variable may need an import of its own.
        heeded = [(n, row) for n, row in list(variables.rows.items()) if not ignored(n, machine, cases[0].op)]
        self._bench.warm({**cases[0].env, name: value} for name, row in heeded for value in row.chips)

    def _progress(self, doing: str, cases: Sequence[Case], done: int, total: int) -> None:
        with self._desk.lock:
            if cases is not self._cases or not total:
                return
            if doing == "Checking":  # counted as the banner does, with the cases that were known already
                planned = len(cases) * (len(self._runners) if self._bench.each_runner else 1)
                done, total = done + planned - total, planned
            self._desk.screen.status.report(f"{doing} {min(done + 1, total)} of {total}", done, total)
            wait = self._drawn_at + REDRAW_S - time.monotonic()
            if wait <= 0 or done == total:
                self._draw()
            elif not self._draw_due:  # the next case may take minutes
                self._draw_due = True
                threading.Timer(wait, self._draw_if_due).start()

    def _draw_if_due(self) -> None:
        with self._desk.lock:
            if self._draw_due and self._cases:
                self._draw()

    def _draw(self) -> None:
        self._desk.screen.draw(self._live.record(self._cases, self._runners), self._running)
        self._drawn_at, self._draw_due = time.monotonic(), False
        if not self._running or self._drawn_at - self._kept_at > KEEP_S:
            self._kept_at = self._drawn_at
            self._desk.screen.keep()

    def _end(self, cases: Sequence[Case], how: str) -> None:
        with self._desk.lock:
            if cases is self._cases:
                self._running = False
                self._draw()
                self._desk.screen.status.end(f"{how}: {checked(self._desk.screen.selection.run)}")
