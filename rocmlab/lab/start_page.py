"""`rocmlab.start`: the start page. The user picks an application, or a Python and one of three tasks."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as widgets
import traitlets
from markupsafe import Markup

from rocmlab.api.doctor import check_build, check_installation, doctor
from rocmlab.api.investigate import Investigation
from rocmlab.diagnosis.diagnose import Diagnosis
from rocmlab.engine.installations import Installation, describe_installation, find_installations
from rocmlab.engine.interpreter import PYTHON_VARIABLE, find_python, lab_folder, remember_python, unquoted
from rocmlab.engine.pool import parse_device
from rocmlab.engine.stop import Stop
from rocmlab.investigation.applications import FoundApplication, find_applications
from rocmlab.investigation.investigate.answer import Answer
from rocmlab.investigation.investigate.request import InvestigateRequest
from rocmlab.investigation.other_builds.consent import DownloadConsent
from rocmlab.investigation.program.request import PathLike
from rocmlab.knowledge.builds import Build
from rocmlab.lab.investigation_form import InvestigationForm
from rocmlab.lab.paste_box import PasteBox
from rocmlab.lab.task_pane import TaskPane, TaskScreen
from rocmlab.lab.widgets.output import LiveOutput
from rocmlab.lab.widgets.parts import (
    JavaScriptWidget,
    box,
    button,
    macros,
    notice_html,
    problem_html,
    show_if,
)
from rocmlab.model import defaults
from rocmlab.model.errors import LabError
from rocmlab.views.diagnosis import LogDiagnosis
from rocmlab.views.doctor import DoctorReport
from rocmlab.views.progress import is_unattended
from rocmlab.views.view import View

TASK_LABELS = {  # each task's title, and when to choose it
    "check": ("Check my GPU", "I am not sure that PyTorch and my GPU work together."),
    "explain": ("Explain this error", "I have an error message, or a log."),
    "investigate": ("Investigate my program", "It dies, gives NaN, black images or nonsense, or crawls."),
}
_NO_GPU = "No GPU was checked."
_WHY_NO_GPU = (
    "What follows is about the CPU. If you have a GPU, test the Python that runs your program on it."
)
_TEMPLATE = Path(__file__).with_suffix(".html.j2")


class GpuReport(DoctorReport):
    """The doctor's report for someone who asked about a GPU, and must not take a sound CPU for the answer."""

    def view(self) -> View:
        view = super().view()
        has_checked_a_gpu = any(check.run and check.run[1].kind != "cpu" for check in self.checks)
        if has_checked_a_gpu or not self.healthy:
            return view
        warning = notice_html("warn", _NO_GPU, remarks=(_WHY_NO_GPU,))
        return replace(view, parts=(warning, *view.parts), caveat=_NO_GPU)


class _GpuCheck(TaskPane[DoctorReport]):
    """The task that runs the doctor under `python`."""

    def __init__(self, device: str | None, on_change: Callable[[], None]) -> None:
        self.python = ""
        self._device = device
        self._untried: list[Build] = []  # the other builds for this machine, the best first
        screen = TaskScreen(
            on_stop=self.stop, start=("Check again", self.start), on_build=self.try_another_build
        )
        super().__init__(screen, on_change)

    def start(self) -> None:
        if not self.running:
            self._begin("Starting", partial(self._check, self.python))

    def _check(self, python: str, stop: Stop) -> GpuReport:
        report = check_installation(python, self._device, defaults.TIMEOUT_S, stop)
        self._untried = [build for build in report.builds if not build.env]  # no override, which can hang
        return GpuReport(**vars(report))

    def _offers_build(self, answer: DoctorReport) -> bool:
        return bool(self._untried)

    def try_another_build(self) -> None:
        """Check the best build that has not been tried, in a side environment."""
        if not self.running and self._untried:
            self._begin("Starting", partial(self._check_build, find_python(self.python), self._untried[0]))

    def _check_build(self, python: str, build: Build, stop: Stop) -> GpuReport:
        consent = DownloadConsent(self.screen.status.ask, stop)
        report = check_build(python, build.packages, consent, self._device, defaults.TIMEOUT_S)
        self._untried = [other for other in self._untried if other is not build]
        return GpuReport(**vars(report))


class NextTaskAdvice(NamedTuple):
    """What to do after a task's answer, with a button for each of `tasks`."""

    text: str
    tasks: tuple[str, ...] = ()


def _advice_after_diagnosis(diagnosis: Diagnosis) -> NextTaskAdvice:
    if any(finding.severity == "error" for finding in diagnosis.findings):
        text = "See whether this machine has that fault, or whether a fix has worked."
        return NextTaskAdvice(text, ("check",))
    if diagnosis.symptom is None:
        text = "The text alone does not give the cause. Running things may."
        return NextTaskAdvice(text, ("investigate", "check"))
    if diagnosis.symptom.asks_doctor:
        return NextTaskAdvice("With this symptom, check the installation first.", ("check", "investigate"))
    text = "With this symptom, watch the program run, to find the call."
    return NextTaskAdvice(text, ("investigate", "check"))


def advice_after(answer: DoctorReport | Diagnosis | Answer) -> NextTaskAdvice | None:
    """Return where a task's answer leads, or None if it says all that there is to do."""
    if isinstance(answer, Diagnosis):
        return _advice_after_diagnosis(answer)
    if isinstance(answer, DoctorReport):
        if answer.healthy:
            text = "If your program still fails, watch it run, or paste its error."
            return NextTaskAdvice(text, ("investigate", "explain"))
        text = "Mend the first problem above, then press Check again. The others often follow from it."
        if answer.builds:
            text += " Or press Try another build, which leaves yours as it is."
        return NextTaskAdvice(text)
    tasks = ("check",) if answer.outcome in ("setup", "unknown") else ()
    sentences = ["The installation may be at fault."] if tasks else []
    if answer.build_offer:
        sentences.append("Try another build, beside the Investigate button, leaves yours as it is.")
    return NextTaskAdvice(" ".join(sentences), tasks) if sentences else None


def _has_rocm(installation: Installation | None) -> bool:
    return bool(installation and installation.build.startswith("ROCm"))


def _note_on_choice(chosen: Installation | None, listed: Sequence[Installation], is_remembered: bool) -> str:
    """Return the line below the list of Pythons, which may be empty."""
    notes = []
    if is_remembered:
        notes.append("Remembered: the other notebooks here test this Python too.")
    with_rocm = list(filter(_has_rocm, listed))
    if chosen and chosen not in with_rocm:
        no_amd_gpu = "The chosen Python cannot use an AMD GPU. If you have one"
        if with_rocm:
            notes.append(f"{no_amd_gpu}, choose a Python that is marked ROCm.")
        elif chosen.build == "CPU":
            notes.append(f"{no_amd_gpu}, name the Python that has your ROCm torch.")
    return " ".join(notes)


def _python_at(typed: str) -> str:
    """Return the Python that a typed path or folder names. Raise LabError if it names none."""
    try:
        python = find_python(typed)
    except LabError:
        name = unquoted(typed)
        raise LabError(f"There is no Python at {name}, and no venv, .venv or python_embeded in it.") from None
    if not re.match(r"(python|pypy)", Path(python).name, re.IGNORECASE):
        raise LabError(f"{python} is not a Python. Name python.exe, python, or the folder that holds it.")
    return python


class _HtmlWithButtons(JavaScriptWidget):
    """HTML in which each button has a value, which `on_press` gets."""

    script = Path(__file__).with_suffix(".js")
    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_press: Callable[[str], None]) -> None:
        super().__init__()
        self.on_msg(lambda _, value, buffers: on_press(value))


class _StartPageScreen:
    """The applications, the list of Pythons, the tabs of the tasks, the open task's pane, and the advice."""

    def __init__(
        self,
        panes: Mapping[str, Any],
        on_application: Callable[[str], None],
        on_choose: Callable[[str], None],
        on_open: Callable[[str], None],
    ) -> None:
        self._panes, self._on_choose = panes, on_choose
        self._applications = _HtmlWithButtons(on_application)
        self._pythons = _HtmlWithButtons(on_choose)
        self._tabs = _HtmlWithButtons(on_open)
        self._advice = _HtmlWithButtons(on_open).add_class("rl-next-holder")
        self.problem = widgets.HTML()
        hint = "Not listed? Type or paste a Python, or a folder such as ComfyUI's"
        self.typed = widgets.Text(placeholder=hint, continuous_update=False)
        self.typed.observe(lambda change: self._choose_typed(), "value")
        other_python = box(self.typed, button("Use this", self._choose_typed), kind="other")
        choices = (self._applications, self._pythons, other_python, self.problem, self._tabs)
        self.widget = box(*choices, *panes.values(), self._advice, kind="stack").add_class("rl-start-page")

    def _choose_typed(self) -> None:
        if self.typed.value.strip():
            self._on_choose(self.typed.value)

    def accept_python(self) -> None:
        self.typed.value = self.problem.value = ""

    def refuse_python(self, reason: str) -> None:
        self.problem.value = problem_html(reason)

    def draw_applications(self, found: Sequence[FoundApplication], is_busy: bool) -> None:
        by_folder: dict[Path, list[tuple[int, FoundApplication]]] = {}
        for number, application in enumerate(found):
            by_folder.setdefault(application.folder, []).append((number, application))
        folders = sorted(by_folder.values(), key=lambda ways: not _has_rocm(ways[0][1].installation))
        self._applications.html = macros(_TEMPLATE).applications(folders, is_busy)

    def draw_pythons(self, listed: Sequence[Installation], chosen: Installation | None, note: str) -> None:
        self._pythons.html = macros(_TEMPLATE).pythons(listed, chosen, note)

    def draw_tasks(
        self, opened: str, running: Sequence[str], answered: Sequence[str], advice: NextTaskAdvice | None
    ) -> None:
        self._tabs.html = macros(_TEMPLATE).tabs(TASK_LABELS, opened, running, answered)
        self._advice.html = macros(_TEMPLATE).next_task(TASK_LABELS, advice)
        for name, pane in self._panes.items():
            show_if(name == opened, pane)


class StartPage:
    """The start page. `checkup`, `diagnosis` and `investigation` are its tasks' last answers, or None."""

    def __init__(self, python: PathLike | None, device: str | None) -> None:
        self._check = _GpuCheck(device, partial(self._task_changed, "check"))
        self._box = PasteBox(on_change=partial(self._task_changed, "explain"))
        self._form = InvestigationForm(
            InvestigateRequest(device=device), partial(self._task_changed, "investigate")
        )
        self._tasks: dict[str, TaskPane[Any]] = {
            "check": self._check,
            "explain": self._box,
            "investigate": self._form,
        }
        self._lock = threading.RLock()
        self._open_task = ""
        self._answer_views: dict[str, View] = {}  # by their task, the newest first
        labs_own = describe_installation(sys.executable, "rocmlab's own")
        self._listed = {labs_own.python: labs_own}
        self._applications: list[FoundApplication] = []
        self._chosen_python = ""
        self._is_remembered = False
        panes = {name: task.screen.widget for name, task in self._tasks.items()}
        self._screen = _StartPageScreen(panes, self._investigate_application, self._choose_python, self._open)
        self._output = LiveOutput(
            self._screen.widget, placeholder="The start page appears here in JupyterLab.", on_close=self.close
        )
        try:
            self._use_python(find_python(python), "the lab's choice")
        except LabError as error:  # each task then fails in the same way, and does not test another Python
            self._check.python = str(python or "")
            self._form.use_python(str(python or ""))
            self._screen.refuse_python(str(error))
        self._draw()
        threading.Thread(target=self._look_around, daemon=True).start()

    @property
    def checkup(self) -> DoctorReport | None:
        """The answer of "Check my GPU"."""
        return self._check.answer

    @property
    def diagnosis(self) -> LogDiagnosis | None:
        """The answer of "Explain this error"."""
        return self._box.answer

    @property
    def investigation(self) -> Investigation | None:
        """The answer of "Investigate my program"."""
        return self._form.answer

    def _look_around(self) -> None:
        """Add each application and each Python on this machine to its list, as it is found."""
        for application in find_applications():
            with self._lock:
                self._applications.append(application)
                self._suggest_application()
                self._draw()
        for installation in find_installations():
            with self._lock:
                self._listed[installation.python] = installation
                self._draw()

    def _use_python(self, python: str, origin: str) -> None:
        """Have the tasks test `python`. `origin` is its name in the list, unless it has one there already."""
        with self._lock:
            if python in self._listed:
                origin = self._listed[python].origin
            self._listed[python] = describe_installation(python, origin)
            self._chosen_python = python
        self._form.use_python(python)
        self._suggest_application()
        if python != self._check.python:  # the check's answer was about the other one
            self._check.python = python
            self._check.clear()
            if self._open_task == "check":
                self._check.start()

    def _suggest_application(self) -> None:
        """Have the form name the application that the chosen Python belongs to."""
        with self._lock:
            chosen = self._chosen_python
            own = (it for it in self._applications if it.installation and it.installation.python == chosen)
            self._form.suggest(next(own, None))

    def _investigate_application(self, number: str) -> None:
        """Investigate the application whose button was pressed, with its own Python if it has one."""
        if self._form.running:
            return
        found, self._open_task = self._applications[int(number)], "investigate"
        if found.installation:
            self._use_python(found.installation.python, found.title)
            self._is_remembered = False
        self._form.investigate_application(found)

    def _choose_python(self, typed: str) -> None:
        """Use the Python that the user has clicked or typed, and remember it for the folder's notebooks."""
        try:
            python = _python_at(typed)
            self._screen.accept_python()
            self._use_python(python, "typed")
            self._is_remembered = False
            remember_python(lab_folder() or Path.cwd(), python)
            os.environ.pop(PYTHON_VARIABLE, None)  # it would outrank the choice in this kernel
            self._is_remembered = True
        except LabError as error:
            self._screen.refuse_python(str(error))
        self._draw()

    def _open(self, name: str) -> None:
        self._open_task = name
        if name == "check" and not self.checkup:
            self._check.start()
        self._draw()

    def _task_changed(self, name: str) -> None:
        """Bring the saved copy and the tabs into line with a task that has started or ended."""
        with self._lock:
            view = self._tasks[name].answer_view
            if view or name in self._answer_views:
                others = {task: other for task, other in self._answer_views.items() if task != name}
                self._answer_views = {name: view, **others} if view else others
                self._output.save_copy(*self._answer_views.values())
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            self._screen.draw_applications(self._applications, self._form.running)
            listed, chosen = list(self._listed.values()), self._listed.get(self._chosen_python)
            self._screen.draw_pythons(listed, chosen, _note_on_choice(chosen, listed, self._is_remembered))
            running = [name for name, task in self._tasks.items() if task.running]
            answer = self._tasks[self._open_task].answer if self._open_task in self._tasks else None
            advice = advice_after(answer) if answer else None
            self._screen.draw_tasks(self._open_task, running, list(self._answer_views), advice)

    def view(self) -> View:
        """Return the worst of its answers, for `rocmlab.gate`. With none, it is incomplete."""
        if not self._answer_views:
            nothing = "Nothing has been checked yet."
            return View(nothing, (Markup("<p>{}</p>").format(nothing),), gaps=("nothing has been checked",))

        def severity(view: View) -> tuple[bool, ...]:
            return view.finding and not view.minor, view.finding, bool(view.gaps)

        return max(self._answer_views.values(), key=severity)

    def close(self) -> None:
        """End whatever its tasks are running."""
        for task in self._tasks.values():
            task.close()

    def _ipython_display_(self) -> None:
        self._output.display()


def start(*, python: PathLike | None = None, device: str | None = None) -> StartPage | DoctorReport:
    """Return the start page: choose a Python; then check the GPU, explain an error or investigate a program.

    An application that it finds, such as ComfyUI, is investigated with one click.
    A Python that is chosen there is remembered for the other notebooks of the folder. Under papermill nobody
    can choose, so this checks the GPU, as `rocmlab.doctor` does.
    """
    parse_device(device)
    if is_unattended():
        return GpuReport(**vars(doctor(python=python, device=device)))
    return StartPage(python, device)
