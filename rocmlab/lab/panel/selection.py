"""Which case of a panel is selected, and what the buttons have made of each."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from rocmlab.model.case import Case, format_setting
from rocmlab.model.record import RunRecord, are_different_calls, settings, varying_settings
from rocmlab.model.result import Result
from rocmlab.views.view import View

REMEMBERED_DRAWINGS = 40  # a busy browser may still show an earlier one when it is clicked

ResultKey = tuple[Case, str]


def key_of(result: Result) -> ResultKey:
    """Return what identifies a result from one drawing to the next.

    A program's case has a result under each Python, while a call's may move to another GPU.
    """
    return result.case, result.machine if result.case.is_script else ""


@dataclass(frozen=True)
class ShrunkCase:
    """The smaller form of a case in the grid, which can be selected in its place."""

    run: RunRecord  # its first result is the small case's
    view: View
    python_code: str  # that runs the small case


class Selection:
    """The selected case of a run: the one that was clicked, or else the first finding."""

    def __init__(self) -> None:
        self.run = RunRecord((), ())
        self.drawing = 0  # the number of the run's present drawing
        self.index = 0  # in the run's results
        self.wants_shrunk = False  # the shrunk form of the case is selected, where it has one
        self._picked: ResultKey | None = None
        self._drawings: OrderedDict[int, RunRecord] = OrderedDict()
        self._shrunk: dict[ResultKey, ShrunkCase] = {}
        self._case_outputs: dict[ResultKey, View] = {}
        self._run_output: View | None = None  # while there is one, it is shown for every case

    def set_drawn_run(self, run: RunRecord) -> None:
        """Take `run` as the one that is now drawn, and find the selected case in it."""
        self.run = run
        self.drawing += 1
        self._drawings[self.drawing] = run
        if len(self._drawings) > REMEMBERED_DRAWINGS:
            self._drawings.popitem(last=False)
        self._find_index()

    def pick(self, index: int, drawing: int) -> None:
        """Select the case that had this index in the drawing that was clicked."""
        clicked_run = self._drawings.get(drawing)
        if clicked_run and 0 <= index < len(clicked_run.results):
            self._picked = key_of(clicked_run.results[index])
            self.wants_shrunk = False
            self._run_output = None
            self._find_index()

    def pin(self) -> None:
        """Stay on the selected case, even if a finding comes later."""
        self._picked = key_of(self.in_grid) if self.in_grid else None

    def _find_index(self) -> None:
        keys = [key_of(result) for result in self.run.results]
        if self._picked in keys:
            self.index = keys.index(self._picked)
        elif findings := self.run.findings:
            first = key_of(findings[0])
            self.index = keys.index(first) if first in keys else 0  # a script's ending has no cell
        else:
            self.index = 0

    @property
    def in_grid(self) -> Result | None:
        """The selected result as the grid has it, whether or not it has been shrunk."""
        return self.run.results[self.index] if self.run.results else None

    @property
    def shrunk(self) -> ShrunkCase | None:
        """The shrunk form of that result, if Shrink has made one."""
        return self._shrunk.get(key_of(self.in_grid)) if self.in_grid else None

    @property
    def selected_shrunk(self) -> ShrunkCase | None:
        """The shrunk form, while it is the one that is selected."""
        return self.shrunk if self.wants_shrunk else None

    @property
    def result(self) -> Result | None:
        """The result that the buttons work on."""
        shrunk = self.selected_shrunk
        return shrunk.run.results[0] if shrunk else self.in_grid

    @property
    def name(self) -> str:
        """The selected case's label, with any further settings that tell it from the others in the grid."""
        result = self.result
        if not result:
            return ""
        label = result.case.label()
        if self.selected_shrunk or are_different_calls(self.run.results):
            return label
        values = settings(result)
        phrases = [
            format_setting(name, values[name])
            for name in varying_settings(self.run.results)
            if name in values
        ]
        missing = [words for words in phrases if f" {words} " not in f" {label} "]
        return " ".join([label, *missing])

    @property
    def output(self) -> View | None:
        """What the last button made of the whole run, or else of the selected case."""
        if self._run_output or not self.result:
            return self._run_output
        return self._case_outputs.get(key_of(self.result))

    def set_run_output(self, view: View | None) -> None:
        """Remember what a button made of the whole run, or with None forget it."""
        self._run_output = view

    def set_case_output(self, result: Result, view: View) -> None:
        """Remember what a button made of one result."""
        self._run_output = None
        self._case_outputs[key_of(result)] = view

    def set_shrunk(self, in_grid: Result, shrunk: ShrunkCase) -> None:
        """Remember a case's shrunk form, and select it unless the user has moved on."""
        self._shrunk[key_of(in_grid)] = shrunk
        self.set_case_output(shrunk.run.results[0], shrunk.view)
        if self.in_grid and key_of(self.in_grid) == key_of(in_grid):
            self.wants_shrunk = True

    def forget_cases(self) -> None:
        """Forget all that the buttons made of single cases."""
        self._case_outputs.clear()
        self._shrunk.clear()
