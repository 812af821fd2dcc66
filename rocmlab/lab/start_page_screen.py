"""The front door: the Python to test, the three tasks, and what to do next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import ipywidgets as widgets
import traitlets

from rocmlab.diagnosis.result import Diagnosis
from rocmlab.investigation.investigate.answer import Answer
from rocmlab.lab.widgets.boxes import box, button, show_if
from rocmlab.lab.widgets.scripted import Scripted
from rocmlab.views.doctor import DoctorReport
from rocmlab.views.view import TEMPLATES, View, render

if TYPE_CHECKING:
    from rocmlab.engine.installations import Installation

NO_GPU = "No GPU was checked."
_WHY_NO_GPU = (
    "What follows is about the CPU. If you have a GPU, test the Python that runs your program on it."
)
TASKS = {
    "check": ("Check my GPU", "I am not sure that PyTorch and my GPU work together."),
    "explain": ("Explain this error", "I have an error message, or a log."),
    "investigate": ("Investigate my program", "It dies, gives NaN or black images, or crawls."),
}


class GpuReport(DoctorReport):
    """Someone who asked about a GPU must not take a sound CPU for the answer."""

    def view(self) -> View:
        view = super().view()
        if not self.healthy or any(check.run and check.run[1].kind != "cpu" for check in self.checks):
            return view
        banner = render("banner.html.j2", tone="warn", headline=NO_GPU, remarks=[_WHY_NO_GPU], machines=())
        return replace(view, parts=(banner, *view.parts), caveat=NO_GPU)


class Lead(NamedTuple):
    """From one task's answer to the next."""

    text: str
    tasks: tuple[str, ...] = ()


def lead_after(outcome: DoctorReport | Diagnosis | Answer) -> Lead | None:
    if isinstance(outcome, DoctorReport):
        if not outcome.healthy:
            return Lead(
                "Mend the first problem above, then press Check again. The others often follow from it."
            )
        return Lead(
            "If your program still fails, watch it run, or paste its error.", ("investigate", "explain")
        )
    if isinstance(outcome, Diagnosis):
        if any(finding.severity == "error" for finding in outcome.findings):
            return Lead("See whether this machine has that fault, or whether a fix has worked.", ("check",))
        if outcome.symptom is None:
            return Lead(
                "The text alone does not give the cause. Running things may.", ("investigate", "check")
            )
        if outcome.symptom.asks_doctor:
            return Lead("With this symptom, check the installation first.", ("check", "investigate"))
        return Lead("With this symptom, watch the program run, to find the call.", ("investigate", "check"))
    if outcome.outcome in ("setup", "unknown"):
        return Lead("The installation may be at fault.", ("check",))
    return None


def note_on(chosen: Installation | None, found: Sequence[Installation], remembered: bool) -> str:
    notes = ["Remembered: the other notebooks here test this Python too."] if remembered else []
    rocm = [one for one in found if one.build.startswith("ROCm")]
    if chosen and chosen not in rocm and (rocm or chosen.build == "CPU"):
        other = "choose a Python that is marked ROCm" if rocm else "name the Python that has your ROCm torch"
        notes.append(f"The chosen Python cannot use an AMD GPU. If you have one, {other}.")
    return " ".join(notes)


class _Buttons(Scripted):
    """HTML in which each button has a value, for `pressed`."""

    script = TEMPLATES / "door.js"
    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, pressed: Callable[[str], None]) -> None:
        super().__init__()
        self.on_msg(lambda _, value, buffers: pressed(value))


class DoorScreen:
    def __init__(
        self, panes: Mapping[str, Any], choose: Callable[[str], None], open_task: Callable[[str], None]
    ) -> None:
        self._panes, self._choose = panes, choose
        self._pythons, self._problem = _Buttons(choose), widgets.HTML()
        self._tasks, self._lead = _Buttons(open_task), _Buttons(open_task)
        self._lead.add_class("rl-lead-on")
        hint = "Not listed? Type or paste a Python, or a folder such as ComfyUI's"
        self._typed = widgets.Text(placeholder=hint, continuous_update=False)
        self._typed.observe(lambda change: self._use_typed(), "value")
        other = box(self._typed, button("Use this", self._use_typed), kind="other")
        parts = (self._pythons, other, self._problem, self._tasks, *panes.values(), self._lead)
        self.widget = box(*parts, kind="stack").add_class("rl-door")

    def _use_typed(self) -> None:
        if self._typed.value.strip():
            self._choose(self._typed.value)

    def draw_pythons(self, found: Sequence[Installation], chosen: Installation | None, note: str) -> None:
        self._pythons.html = render("door_pythons.html.j2", found=found, chosen=chosen, note=note)

    def accept(self) -> None:
        self._typed.value = self._problem.value = ""

    def refuse(self, reason: str) -> None:
        self._problem.value = render("banner.html.j2", tone="warn", headline=reason, remarks=(), machines=())

    def draw_tasks(self, opened: str, running: Sequence[str], done: Sequence[str], lead: Lead | None) -> None:
        self._tasks.html = render(
            "door_tasks.html.j2", tasks=TASKS, opened=opened, running=running, done=done
        )
        self._lead.html = render("door_lead.html.j2", tasks=TASKS, lead=lead)
        for name, pane in self._panes.items():
            show_if(name == opened, pane)
