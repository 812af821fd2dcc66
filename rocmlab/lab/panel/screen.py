"""The panel's widgets: toggles on top, below them the run, and below that its selected case."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from rocmlab.engine.stop import Stop, Stopped
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.lab.background import Background
from rocmlab.lab.panel.buttons import PanelButton
from rocmlab.lab.panel.selection import Selection
from rocmlab.lab.panel.toggles import ToggleOffer, Toggles
from rocmlab.lab.widgets.board import Board, Canvas, save_button, share_button
from rocmlab.lab.widgets.output import LiveOutput
from rocmlab.lab.widgets.parts import box, button, notice_html, set_class, show_if
from rocmlab.lab.widgets.status import StatusLine
from rocmlab.model.errors import message_for_user
from rocmlab.model.record import RunRecord, tally
from rocmlab.model.result import Result
from rocmlab.views.grid import run_grid
from rocmlab.views.plots.run import run_plots
from rocmlab.views.result import result_html
from rocmlab.views.run import banner_html, machine_lines, run_document
from rocmlab.views.view import Part, code


@dataclass(frozen=True)
class PanelActions:
    """What the widgets call for each thing that the user can do."""

    follow_toggles: Callable[[], None]
    run_again: Callable[[], None]
    cancel_sweep: Callable[[], None]
    press_button: Callable[[PanelButton, str], None]  # with the text of the button's field
    cancel_button: Callable[[], None]
    pick: Callable[[int, int], None]  # a case's index, and the drawing that it was clicked in
    choose_size: Callable[[bool], None]  # whether the shrunk case is wanted
    close: Callable[[], None]


def checked_count(run: RunRecord) -> str:
    """Return words such as "3 of 6 checked"."""
    return f"{len(run.results):,} of {len(run.results) + run.missing:,} checked"


def _running_banner(run: RunRecord) -> Markup:
    """Return a banner of one line, whatever is found, so that the grid below it stays where it is."""
    headline = f"{checked_count(run)} so far"
    if run.results:
        headline += f": {tally(run.results)}"
    tone = "bad" if run.serious else "plain"
    return notice_html(tone, f"{headline}.", machines=machine_lines(run))


class SelectedCaseScreen:
    """The selected case: its buttons, their progress and output, and its checks."""

    def __init__(self, selection: Selection, buttons: Sequence[PanelButton], actions: PanelActions) -> None:
        self._selection, self._offered, self._actions = selection, buttons, actions
        self._shown_result: Result | None = None
        self.is_busy = False  # a button's work is under way
        self.buttons: dict[str, Any] = {}
        self.fields: dict[str, Any] = {}
        self.status = StatusLine(actions.cancel_button)
        self.output, self.detail = Board(), Canvas()
        self._heading, self._shrunk_code = widgets.HTML(), widgets.HTML()
        self._grid_size = button("As in the grid", partial(actions.choose_size, False))
        self._shrunk_size = button("Shrunk", partial(actions.choose_size, True))
        self._save = save_button("small.jsonl", "Save the small case", self._shrunk_run)
        self._sizes = box(self._grid_size, self._shrunk_size, self._save, kind="bar")
        self.widget = box(
            self._heading,
            self._sizes,
            self._shrunk_code,
            box(*(self._make_button(entry) for entry in buttons if not entry.field), kind="buttons"),
            box(*(self._make_button(entry) for entry in buttons if entry.field), kind="buttons"),
            self.status.widget,
            self.output,
            self.detail,
            kind="selected-case",
        )

    def _make_button(self, entry: PanelButton) -> Any:
        """Return the widget for an entry of the table: its button, after its field if it has one."""
        self.buttons[entry.name] = button(entry.name, partial(self._pressed, entry), entry.about)
        if not entry.field:
            return self.buttons[entry.name]
        self.fields[entry.name] = widgets.Text(placeholder=entry.field)
        return box(self.fields[entry.name], self.buttons[entry.name], kind="pair")

    def _pressed(self, entry: PanelButton) -> None:
        text = self.fields[entry.name].value.strip() if entry.field else ""
        self._actions.press_button(entry, text)

    def _shrunk_run(self) -> RunRecord:
        shrunk = self._selection.shrunk
        return shrunk.run if shrunk else self._selection.run

    def refresh(self) -> None:
        """Bring every widget into line with the selection."""
        selection, result = self._selection, self._selection.result
        show_if(result or self.is_busy, self.widget)
        show_if(selection.shrunk, self._sizes)
        for entry in self._offered:
            applies = result is not None and (result.is_finding or not entry.needs_finding)
            self.buttons[entry.name].disabled = self.is_busy or not applies
        is_shrunk = selection.selected_shrunk is not None
        set_class(self._grid_size, "mod-active", not is_shrunk)
        set_class(self._shrunk_size, "mod-active", is_shrunk)
        self._heading.value = Markup("<h4>Selected case</h4><b>{}</b>").format(selection.name or "None")
        self.output.show(selection.output)
        if result != self._shown_result:
            self._show_result(result)

    def _show_result(self, result: Result | None) -> None:
        is_same_case = result and self._shown_result and result.case == self._shown_result.case
        if not (self.is_busy or is_same_case):
            self.status.clear()
        self._shown_result = result
        shrunk = self._selection.selected_shrunk
        self._save.reset(visible=shrunk is not None)
        self._shrunk_code.value = code(shrunk.python_code) if shrunk else ""
        if result:
            card = result_html(result, self._selection.run.machine_of(result))
            self.detail.draw([Markup('<div class="rl-card">{}</div>').format(card)])
        else:
            self.detail.draw([])


class PanelScreen:
    """The whole panel. `axes` and `env` say where its toggles start."""

    def __init__(
        self,
        offer: ToggleOffer,
        axes: Mapping[str, Any],
        env: EnvGrid,
        buttons: Sequence[PanelButton],
        actions: PanelActions,
    ) -> None:
        self._offer = offer
        self.selection = Selection()
        self.toggles = Toggles(offer, axes, env, actions.follow_toggles)
        self._file_buttons = (
            save_button("run.jsonl", "Save run", lambda: self.selection.run),
            share_button(lambda: run_document(self.selection.run).view()),
        )
        self._run_again = button(
            "Run again", actions.run_again, "Forget these results, and run every case anew."
        )
        self._back = button("Back to the toggles", actions.follow_toggles)
        self.status = StatusLine(actions.cancel_sweep, self._run_again, self._back, *self._file_buttons)
        self.selected_case = SelectedCaseScreen(self.selection, buttons, actions)
        self._canvas = Canvas(actions.pick)
        self._results = box(self._canvas, self.selected_case.widget, kind="stack")
        self._title, self.code = widgets.HTML(), widgets.HTML()
        self.output = LiveOutput(
            self._title,
            self.toggles.widget,
            self.status.widget,
            self._results,
            self.code,
            placeholder="The live panel appears here in JupyterLab.",
            on_close=actions.close,
        )
        self.describe_toggled_run("")

    def describe_toggled_run(self, python_code: str) -> None:
        """Show the toggles, and the Python that repeats their run."""
        self._describe(self._offer.title, self._offer.warning, python_code, has_toggles=True)

    def describe_other_run(self, title: str, python_code: str) -> None:
        """Hide the toggles, because they did not make the run that is shown."""
        self._describe(title, "", python_code, has_toggles=False)

    def _describe(self, title: str, warning: str, python_code: str, has_toggles: bool) -> None:
        self._title.value = Markup('<h3>{}</h3><span class="rl-dim">{}</span>').format(title, warning)
        self.code.value = Markup("<h4>The same in Python</h4>") + code(python_code) if python_code else ""
        show_if(has_toggles, self.toggles.widget)
        show_if(has_toggles, self._run_again)
        show_if(not has_toggles, self._back)

    def refuse_toggles(self, reason: str) -> None:
        """Say why the toggles make no run, and dim what is shown, which is no longer theirs."""
        self.status.end("")
        self.status.show_problem(reason)
        self.code.value = ""
        self._results.add_class("rl-stale")

    def draw(self, run: RunRecord, running: bool = False) -> None:
        """Show a run's banner, grid and plots, and its selected case."""
        selection = self.selection
        selection.set_drawn_run(run)
        top = _running_banner(run) if running and run.missing else banner_html(run)
        with self._canvas.hold_sync():
            parts: list[Part] = [top + run_grid(run, selection.index), *run_plots(run.results, run)]
            self._canvas.draw(parts, selection.drawing)
            self._canvas.selected = selection.index
        self._results.remove_class("rl-stale")
        for file_button in self._file_buttons:
            file_button.reset(visible=bool(run.results))
        self.selected_case.refresh()

    def show_selection(self) -> None:
        """Show a new selection, or a button's new output, without drawing the run again."""
        self._canvas.selected = self.selection.index
        self.selected_case.refresh()
        self.save_copy()

    def save_copy(self) -> None:
        """Put the run, and the output that is shown, into the copy that is saved with the notebook."""
        views = []
        if self.selection.run.machines:
            views.append(run_document(self.selection.run).view())
        if output := self.selection.output:
            views.append(output)
        self.output.save_copy(*views)


@dataclass(frozen=True)
class PanelState:
    """What a panel's sweep and its buttons share. They run side by side, and take turns on the device."""

    screen: PanelScreen
    background: Background
    lock: threading.RLock = field(default_factory=threading.RLock)  # held to change the screen


def run_guarded(work: Callable[[], None], status: StatusLine, stop: Stop) -> str:
    """Do a background job's work, and return how it went: "done", "cancelled" or "failed".

    A thread has no cell to raise into, so an error is shown below `status`.
    """
    try:
        work()
    except Stopped:
        pass
    except Exception as error:
        status.show_problem(message_for_user(error))
        return "failed"
    return "cancelled" if stop.requested else "done"
