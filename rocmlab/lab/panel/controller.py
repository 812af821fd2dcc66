"""The live panel: it joins the widgets to the workers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rocmlab.api.run import Run
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.lab.background import Background
from rocmlab.lab.panel.buttons import Step
from rocmlab.lab.panel.screen import Actions, Screen
from rocmlab.lab.panel.state import Desk
from rocmlab.lab.panel.stepper import Stepper
from rocmlab.lab.panel.subjects import Bench
from rocmlab.lab.panel.sweeper import Sweeper
from rocmlab.lab.widgets.status import asker_with_buttons
from rocmlab.views.progress import unattended


class Panel:
    """`run` is what it shows now; `wait()` blocks until that is complete; `close()` ends its workers."""

    def __init__(self, bench: Bench, start: Mapping[str, Any], env: EnvGrid, steps: Sequence[Step]) -> None:
        user = Actions(
            toggle=lambda: self._sweeper.toggle(),
            run_again=lambda: self._sweeper.toggle(forget=True),
            cancel_sweep=lambda: self._sweeper.cancel(),
            cancel_step=lambda: self._stepper.cancel(),
            pick=self._pick,
            resize=self._resize,
            close=self.close,
        )
        self._screen = Screen(bench.toggles, start, env, bench.code_of, user)
        bench.ask = asker_with_buttons(self._screen.status)
        self._desk = Desk(self._screen, Background(bench.close))
        self._sweeper = Sweeper(self._desk, bench)
        self._stepper = Stepper(self._desk, self._sweeper.leave)
        for step in steps:
            take = partial(self._stepper.take, step)
            self._screen.steps.add(step.name, step.about, take, step.needs_finding, step.asks)
        self._started = not unattended()  # nobody would see it, and it would disturb other cells' timings
        if self._started:
            self._sweeper.toggle()

    @property
    def run(self) -> Run:
        run = self._screen.selection.run
        return run if isinstance(run, Run) else Run.of(run)

    def wait(self, timeout: float | None = None) -> Run:
        if not self._started:
            self._started = True
            self._sweeper.toggle()
        self._desk.background.wait(timeout)
        return self.run

    def close(self) -> None:
        self._desk.background.close()

    def _ipython_display_(self) -> None:
        self._screen.output.display()

    def _pick(self, index: int, drawing: int) -> None:
        with self._desk.lock:
            self._screen.selection.pick(index, drawing)
            self._screen.show_selection()

    def _resize(self, small: bool) -> None:
        with self._desk.lock:
            self._screen.selection.wants_small = small
            self._screen.show_selection()
