"""Toggles on top, and below them a run and its selected case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.knowledge.variables import EnvGrid
from rocmlab.lab.panel.controls import Controls, Toggles
from rocmlab.lab.panel.selected_case import Steps
from rocmlab.lab.panel.selection import Selection
from rocmlab.lab.widgets.board import Canvas
from rocmlab.lab.widgets.boxes import box, button, show_if
from rocmlab.lab.widgets.files import save_button, share_button
from rocmlab.lab.widgets.output import LiveOutput
from rocmlab.lab.widgets.status import Status
from rocmlab.model.record import RunRecord, tally
from rocmlab.model.result import Result
from rocmlab.views.grid import run_grid
from rocmlab.views.plots.run import run_plots
from rocmlab.views.run import banner, machine_lines, run_view
from rocmlab.views.view import Part, code, render


@dataclass(frozen=True)
class Actions:
    """What the user can do."""

    toggle: Callable[[], None]
    run_again: Callable[[], None]
    cancel_sweep: Callable[[], None]
    cancel_step: Callable[[], None]
    pick: Callable[[int, int], None]  # a case's index, and the drawing that it was clicked in
    resize: Callable[[bool], None]  # whether the shrunk case is wanted
    close: Callable[[], None]


def checked(run: RunRecord) -> str:
    return f"{len(run.results):,} of {len(run.results) + run.missing:,} checked"


def _so_far(run: RunRecord) -> Markup:
    """One line, whatever is found, so that the grid below it stays where it is."""
    said = f"{checked(run)} so far: {tally(run.results)}." if run.results else f"{checked(run)} so far."
    tone = "bad" if run.serious else "plain"
    return render("banner.html.j2", tone=tone, headline=said, remarks=(), machines=machine_lines(run))


class Screen:
    def __init__(
        self,
        toggles: Toggles,
        axes: Mapping[str, Any],
        env: EnvGrid,
        code_of: Callable[[Result], str],
        user: Actions,
    ) -> None:
        self.selection = selection = Selection()
        self._files = (
            save_button("run.jsonl", "Save run", lambda: selection.run),
            share_button(lambda: run_view(selection.run)),
        )
        self._again = button("Run again", user.run_again, "Forget these results, and run every case anew.")
        self.back = button("Back to the toggles", user.toggle)
        self.status = Status(user.cancel_sweep, self._again, self.back, *self._files)
        self.controls = Controls(toggles, axes, env, user.toggle)
        self.steps = Steps(selection, code_of, user.resize, user.cancel_step)
        self._canvas, self._title, self.code = Canvas(user.pick), widgets.HTML(), widgets.HTML()
        self._toggles, self._results = toggles, box(self._canvas, self.steps.widget, kind="stack")
        self.output = LiveOutput(
            self._title,
            *(self.controls.widget, self.status.widget, self._results, self.code),
            absent="The live panel appears here in JupyterLab.",
            on_close=user.close,
        )
        self.describe("")

    def describe(self, python: str, instead: str = "") -> None:
        """`python` repeats the run. `instead` is the title of one that the toggles did not make."""
        warning = "" if instead else self._toggles.warning
        self._title.value = Markup('<h3>{}</h3><span class="rl-dim">{}</span>').format(
            instead or self._toggles.title, warning
        )
        self.code.value = python and Markup("<h4>The same in Python</h4>") + code(python)
        for widget in (self.controls.widget, self._again):
            show_if(not instead, widget)
        show_if(instead, self.back)

    def refuse(self, reason: str) -> None:
        """The toggles make no run, so what is shown is no longer theirs."""
        self.status.end("")
        self.status.refuse(reason)
        self.code.value = ""
        self._results.add_class("rl-stale")

    def draw(self, run: RunRecord, running: bool = False) -> None:
        selection = self.selection
        selection.drew(run)
        top = _so_far(run) if running and run.missing else banner(run)
        with self._canvas.hold_sync():
            parts: list[Part] = [top + run_grid(run, selection.index), *run_plots(run.results, run)]
            self._canvas.draw(parts, selection.drawing)
            self._canvas.selected = selection.index
        self._results.remove_class("rl-stale")
        for file in self._files:
            file.renew(run.results)
        self.steps.refresh()

    def show_selection(self) -> None:
        self._canvas.selected = self.selection.index
        self.steps.refresh()
        self.keep()

    def keep(self) -> None:
        run, made = self.selection.run, self.selection.made
        self.output.keep(*([run_view(run)] if run.machines else []), *([made] if made else []))
