"""Toggles on top, and below them a run that follows the toggles."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine.plan import expand
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.sweep import Runner, local_runners, now, sweep
from rocmlab.engine.variables import EnvGrid, ignored
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.views.grid import verdict_grid
from rocmlab.views.panel.background import Background, Job
from rocmlab.views.panel.board import Board
from rocmlab.views.panel.controls import Controls, box
from rocmlab.views.panel.steps import Selection, Step, Steps, required
from rocmlab.views.plots import run_plots
from rocmlab.views.progress import unattended
from rocmlab.views.result import result_html
from rocmlab.views.run import Run, banner
from rocmlab.views.view import View, render, style

MOST_CASES = 2000
REDRAW_S = 0.25  # a plot takes the browser about a fifth of this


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
        self._known: dict[Case, Result] = {}  # so that a toggle runs only the cases that it adds
        self._timed: set[Case] = set()
        self._picked: Case | None = None
        self._drawing = False
        self._drawn_at = -math.inf
        self.run = Run((), ())

        self._controls = Controls(self._op, start, env, self._changed, self._refuse)
        self._board = Board()
        self._board.observe(self._selected, "selected")
        self._problem, self._status, self._detail, self._code = (widgets.HTML() for _ in range(4))
        self._progress = widgets.IntProgress()
        self._cancel, again = widgets.Button(description="Cancel"), widgets.Button(description="Run again")
        self._cancel.on_click(lambda button: self._background.cancel())
        again.on_click(lambda button: self._changed(forget=True))
        self._steps = Steps(steps, self._take)
        title = widgets.HTML(style() + Markup("<h3>{}</h3>").format(self._op.title))
        bar = box(title, self._status, self._progress, self._cancel, again, kind="bar")
        below = (self._board, self._steps.widget, self._detail, self._code)
        self._widget = box(bar, self._controls.widget, self._problem, *below, kind="panel")
        for name in ("rl", "tex2jax_ignore", "mathjax_ignore"):
            self._widget.add_class(name)
        if not unattended():  # nobody would see it, and it would disturb the timings of other cells
            self._changed()

    def wait(self, timeout: float | None = None) -> Run:
        if not self._code.value:
            self._changed()
        self._background.wait(timeout)
        return self.run

    def close(self) -> None:
        self._background.close()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        note = Markup('<p class="rl-dim">The live panel appears here in JupyterLab.</p>')
        display(View("", (note,)) if unattended() else self._widget)  # type: ignore[no-untyped-call]

    def _refuse(self, reason: str) -> None:
        self._problem.value = reason and render(
            "banner.html.j2", tone="warn", headline=reason, remarks=(), machines=()
        )

    def _changed(self, forget: bool = False) -> None:
        self._board.stale = True
        try:
            axes, env = self._controls.axes(), self._controls.env(os.environ)
            cases = expand(self._op.name, axes, env)
            if len(cases) > MOST_CASES:
                raise LabError(f"that makes {len(cases):,} cases; beyond {MOST_CASES:,}, use rocmlab.run")
        except LabError as error:
            self._background.cancel()
            self._refuse(str(error))
            return
        given = {
            **{name: v[0] if len(v) == 1 else v for name, v in axes.items()},
            **({"env": env} if env else {}),
        }
        arguments = "".join(f"    {name}={value!r},\n" for name, value in {**given, **self._where}.items())
        code = f"rocmlab.run(\n    {self._op.name!r},\n{arguments})"
        self._code.value = Markup("<h4>The same in Python</h4><pre>{}</pre>").format(code)
        self._submit("Starting torch…", lambda stop: self._sweep(cases, forget, stop))

    def _submit(self, doing: str, job: Job) -> None:
        def guarded(stop: Stop) -> None:
            self._refuse("")
            self._report(doing)
            self._cancel.disabled = False
            try:
                job(stop)
            except Stopped:
                pass
            except Exception as error:  # a thread has no cell to raise into
                self._refuse(str(error) if isinstance(error, LabError) else f"internal error: {error!r}")
            self._report("Cancelled" if stop.requested else "Done", 0 if stop.requested else 1)
            self._cancel.disabled = True

        self._background.submit(guarded)

    def _report(self, text: str, done: int = 0, total: int = 1) -> None:
        self._status.value = Markup('<span class="rl-dim rl-status">{}</span>').format(text)
        self._progress.max, self._progress.value = max(1, total), done

    def _sweep(self, cases: Sequence[Case], forget: bool, stop: Stop) -> None:
        self._steps.show(None)
        if forget:
            self._known.clear()
            self._timed.clear()
        lanes = local_runners(self._pool, cases, self._device, stop)
        self._controls.mark(lanes[0].machine)
        # Verdicts first, since they are what a toggle asks about. Timings follow.
        self._pass(
            "Checking",
            cases,
            [case for case in cases if case not in self._known],
            lanes,
            Options(False, stop=stop),
        )
        if not stop.requested:
            ran = [case for case in cases if self._known[case].first_us and case not in self._timed]
            self._pass("Timing", cases, ran, lanes, Options(True, stop=stop))
        if not stop.requested:  # the next toggle of a variable may need an import of its own
            machine, rows = lanes[0].machine, self._controls.variables
            heeded = [name for name in rows if not ignored(name, machine, self._op.name)]
            self._pool.warm({**cases[0].env, name: value} for name in heeded for value in rows[name].chips)

    def _pass(
        self, doing: str, cases: Sequence[Case], todo: list[Case], lanes: list[Runner], options: Options
    ) -> None:
        def draw() -> None:
            results = tuple(self._known[case] for case in cases if case in self._known)
            if results or options.stop.requested:
                self._draw(Run(tuple(lane.machine for lane in lanes), results, now()))

        def progress(results: Sequence[Result], total: int) -> None:
            for result in results[-1:]:
                if options.timing:
                    checked = self._known[result.case]
                    keep = checked.is_finding and not result.is_finding  # an intermittent fault stays found
                    result = replace(
                        checked if keep else result, latency=result.latency, first_us=checked.first_us
                    )
                    self._timed.add(result.case)
                self._known[result.case] = result
            self._report(f"{doing} {min(len(results) + 1, total)} of {total}", len(results), total)
            if 0 < len(results) < total and time.monotonic() - self._drawn_at > REDRAW_S:
                draw()

        sweep(todo, lanes, options, progress=progress)
        draw()

    def _take(self, step: Step, text: str) -> None:
        run, result = self._selection()

        def job(stop: Stop) -> None:
            self._steps.show(None)
            assert result  # the buttons are disabled without one
            outcome = step.take(Selection(self._pool, run, result), required(step, text), stop)
            if isinstance(outcome, Run):
                self._draw(outcome)
            else:
                self._steps.show(outcome)

        self._submit(f"{step.name}…", job)

    def _draw(self, run: Run) -> None:
        self.run, cases = run, [result.case for result in run.results]
        first = run.findings[0].case if run.findings else None
        index = next((cases.index(case) for case in (self._picked, first) if case in cases), 0)
        self._drawing = True
        with self._board.hold_sync():
            html = banner(run) + verdict_grid(run.results, index)
            self._board.content = {"html": str(html), "figures": run_plots(run.results)}
            self._board.selected, self._board.stale = index, False
        self._drawing = False
        self._drawn_at = time.monotonic()
        self._show_selection()

    def _selected(self, change: Any) -> None:
        if not self._drawing:
            result = self._selection()[1]
            self._picked = result.case if result else None
            self._show_selection()

    def _selection(self) -> tuple[Run, Result | None]:
        run, index = self.run, self._board.selected
        return run, run.results[index] if 0 <= index < len(run.results) else None

    def _show_selection(self) -> None:
        run, result = self._selection()
        card = Markup('<h4>Selected case</h4><div class="rl-card">{}</div>')
        self._detail.value = card.format(result_html(result, run.machine_of(result))) if result else ""
        self._steps.offer(result)
