"""Toggles on top, and below them a run and its selected case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine.variables import EnvGrid
from rocmlab.model.case import Case
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.views.grid import verdict_grid
from rocmlab.views.panel.board import Board
from rocmlab.views.panel.controls import Controls, Toggles, box
from rocmlab.views.panel.steps import Steps
from rocmlab.views.progress import unattended
from rocmlab.views.result import result_html
from rocmlab.views.run import banner
from rocmlab.views.run_plots import run_plots
from rocmlab.views.view import View, render, style


def _cell(result: Result) -> tuple[Case, str]:
    """A program's case has a result under each Python, while a call's may move to another GPU."""
    return result.case, result.machine if result.case.is_script else ""


class Screen:
    """It calls `changed` when a toggle moves, and `again` and `cancel` for the buttons of those names."""

    def __init__(
        self,
        op: Toggles,
        axes: Mapping[str, Any],
        env: EnvGrid,
        changed: Callable[[], None],
        again: Callable[[], None],
        cancel: Callable[[], None],
    ) -> None:
        self._run = RunRecord((), ())
        self._picked: tuple[Case, str] | None = None
        self._drawing = False
        self.controls, self.steps = Controls(op, axes, env, changed, self.refuse), Steps()
        self._board = Board()
        self._board.observe(self._clicked, "selected")
        self._problem, self._status, self._detail, self._code = (widgets.HTML() for _ in range(4))
        self._progress = widgets.IntProgress()
        self._cancel, rerun = widgets.Button(description="Cancel"), widgets.Button(description="Run again")
        self._cancel.on_click(lambda button: cancel())
        rerun.on_click(lambda button: again())
        warning = op.warning and Markup('<span class="rl-dim">{}</span>').format(op.warning)
        title = widgets.HTML(style() + Markup("<h3>{}</h3>").format(op.title) + warning)
        bar = box(title, self._status, self._progress, self._cancel, rerun, kind="bar")
        below = (self._board, self.steps.widget, self._detail, self._code)
        self._widget = box(bar, self.controls.widget, self._problem, *below, kind="panel")
        for name in ("rl", "tex2jax_ignore", "mathjax_ignore"):
            self._widget.add_class(name)

    def display(self) -> None:
        from IPython.display import display

        note = Markup('<p class="rl-dim">The live panel appears here in JupyterLab.</p>')
        display(View("", (note,)) if unattended() else self._widget)  # type: ignore[no-untyped-call]

    def refuse(self, reason: str) -> None:
        self._problem.value = reason and render(
            "banner.html.j2", tone="warn", headline=reason, remarks=(), machines=()
        )

    def dim(self) -> None:
        """Until the next drawing."""
        self._board.stale = True

    def show_code(self, code: str) -> None:
        self._code.value = code and Markup("<h4>The same in Python</h4><pre>{}</pre>").format(code)

    def begin(self, doing: str) -> None:
        self.refuse("")
        self.steps.show(None)
        self.report(doing)
        self._cancel.disabled = False

    def report(self, text: str, done: int = 0, total: int = 1) -> None:
        self._status.value = Markup('<span class="rl-dim rl-status">{}</span>').format(text)
        self._progress.max, self._progress.value = max(1, total), done

    def end(self, cancelled: bool) -> None:
        self.report("Cancelled" if cancelled else "Done", 0 if cancelled else 1)
        self._cancel.disabled = True

    def draw(self, run: RunRecord) -> None:
        """The selection stays on the case that was clicked, or else goes to the first finding."""
        self._run, cases = run, [_cell(result) for result in run.results]
        first = _cell(run.findings[0]) if run.findings else None
        index = next((cases.index(case) for case in (self._picked, first) if case in cases), 0)
        self._drawing = True
        with self._board.hold_sync():
            html = banner(run) + verdict_grid(run.results, index)
            self._board.content = {"html": str(html), "figures": run_plots(run.results)}
            self._board.selected, self._board.stale = index, False
        self._drawing = False
        self._show_selection()

    @property
    def selected(self) -> Result | None:
        results, index = self._run.results, self._board.selected
        return results[index] if 0 <= index < len(results) else None

    def _clicked(self, change: Any) -> None:
        if not self._drawing:
            result = self.selected
            self._picked = _cell(result) if result else None
            self._show_selection()

    def _show_selection(self) -> None:
        result = self.selected
        card = Markup('<h4>Selected case</h4><div class="rl-card">{}</div>')
        self._detail.value = card.format(result_html(result, self._run.machine_of(result))) if result else ""
        self.steps.offer(result)
