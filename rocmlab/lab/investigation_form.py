"""`rocmlab.investigation_form`: `investigate` with a form, live progress and Stop."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from rocmlab.api.investigate import Investigation, run_investigation
from rocmlab.engine.installations import describe_installation
from rocmlab.engine.outputs import expand_home
from rocmlab.engine.stop import Stop
from rocmlab.investigation.applications import FoundApplication
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from rocmlab.lab.form_fields import PROGRAM_FIELDS, as_typed, fill_in, request_from, text_fields, typed_values
from rocmlab.lab.task_pane import TaskPane, TaskScreen
from rocmlab.lab.widgets.parts import box, close_all, macros

_ADVICE = (
    "Your program runs several times, and your files are put back after each run. With a server such as "
    "ComfyUI, do what fails once: rocmlab notices the failure, and repeats your request by itself. Press "
    "Stop only if nothing fails, or if the fault is one that rocmlab does not notice."
)
_RARE_FIELDS = ("fail_pattern", "env", "request", "against", "out")
_AGAINST = ("Compare with", "optional: the layers.json.gz from a machine where it is right; or cpu")
_START_FIELDS = ("script", "args", "cwd", "env")  # those that say how an application starts
_TEMPLATE = Path(__file__).with_suffix(".html.j2")


def _make_fields(request: InvestigateRequest, on_start_page: bool) -> dict[str, Any]:
    """Return the form's inputs, filled in from a request, by the name of the field that each one sets."""
    inputs = text_fields({**PROGRAM_FIELDS, "against": _AGAINST}, request)
    if on_start_page:
        close_all(inputs.pop("python"))
        inputs["cwd"].placeholder = "a folder; empty for the script's own"
    ticks = {
        "wrong": "It runs, but the result is wrong",
        "slow": "It works, but is slow",
        "builds": "Also try other builds of torch; it asks before it downloads",
        "share_pictures": "Show my pictures, before and after the fix, on the page that I share",
    }
    for name, label in ticks.items():
        inputs[name] = widgets.Checkbox(bool(getattr(request, name)), description=label)
    return inputs


def _is_scripts_choice(python: str) -> bool:
    """Return whether a start script means this Python. The PATH's, if it has no torch, is not meant.

    Whoever runs such a script has activated an environment first.
    """
    if python in map(shutil.which, ("python", "python3")):
        return bool(describe_installation(python, "").torch)
    return bool(python)


def _with_page_defaults(request: InvestigateRequest) -> InvestigateRequest:
    """Return a request of the start page. A script runs in its own folder, unless another is named.

    A start script says itself where it runs. The page's Python is for one that names none.
    """
    script = expand_home(request.script or "")
    if not script.is_file():
        return request
    without_python = replace(request, python=None)
    if start_script := without_python.program().start_script:
        return without_python if _is_scripts_choice(start_script.start.python) else request
    return replace(request, cwd=request.cwd or script.absolute().parent)


class InvestigationForm(TaskPane[Investigation]):
    """A form whose button starts an investigation. `request` fills it in, and gives what has no field.

    With `on_change` it is a part of the start page. There the Python is chosen above the form, and a script
    runs in its own folder.
    """

    placeholder = "The form appears here in JupyterLab."

    def __init__(self, request: InvestigateRequest, on_change: Callable[[], None] | None = None) -> None:
        self._request = request
        self._on_start_page = on_change is not None
        self._inputs = _make_fields(request, self._on_start_page)
        self._front_end = FrontEnd()
        self._suggestion: FoundApplication | None = None
        self._filled_in = self._how_it_starts()  # the last values that the user has not typed
        usual = [field for name, field in self._inputs.items() if name not in _RARE_FIELDS]
        rare = box(*(self._inputs[name] for name in _RARE_FIELDS), kind="form")
        self._more = widgets.Accordion([rare], titles=["More options"])
        self._unfold_if_used()
        form = box(*usual, self._more, widgets.HTML(f'<p class="rl-dim">{_ADVICE}</p>'), kind="form")
        screen = TaskScreen(
            form, on_stop=self.stop, start=("Investigate", self.start), on_build=self.try_another_build
        )
        super().__init__(screen, on_change)
        self._inputs["share_pictures"].observe(lambda change: self._amend_answer(self._as_ticked), "value")
        self._inputs["wrong"].observe(lambda change: self._untick("slow", change["new"]), "value")
        self._inputs["slow"].observe(lambda change: self._untick("wrong", change["new"]), "value")

    def _untick(self, name: str, other_is_ticked: bool) -> None:
        """Keep to one of two questions that take different runs."""
        if other_is_ticked:
            self._inputs[name].value = False

    def _as_ticked(self, answer: Investigation) -> Investigation:
        """Return an answer whose Share button heeds the tick. The user may want to see the pictures first."""
        return replace(answer, shares_pictures=self._inputs["share_pictures"].value)

    def _unfold_if_used(self) -> None:
        if any(self._inputs[name].value for name in _RARE_FIELDS):
            self._more.selected_index = 0

    @property
    def investigation(self) -> Investigation | None:
        """The last investigation that the form has made."""
        return self.answer

    def use_python(self, python: str) -> None:
        """Run the next investigation under the Python that was chosen on the start page."""
        self._request = replace(self._request, python=python)

    def _how_it_starts(self) -> list[str]:
        return [self._inputs[name].value for name in _START_FIELDS]

    def suggest(self, found: FoundApplication | None) -> None:
        """Fill in how an application starts, or with None take that out, unless the user has typed there."""
        if found != self._suggestion and self._how_it_starts() == self._filled_in:
            self._fill_in(found)
        self._suggestion = found

    def _fill_in(self, found: FoundApplication | None) -> None:
        request = InvestigateRequest()
        if found:
            request = replace(
                request, script=found.program, args=found.args, cwd=found.cwd, env=found.variables
            )
        fill_in(self._inputs, request, _START_FIELDS)
        self._filled_in = self._how_it_starts()
        self._unfold_if_used()

    def investigate_application(self, found: FoundApplication) -> None:
        """Fill in how an application starts, and investigate it."""
        self._fill_in(found)
        self.start()

    def _show_address(self, address: str) -> None:
        self.screen.show_notice(macros(_TEMPLATE).waiting(address) if address else "")

    def _typed_request(self) -> InvestigateRequest:
        typed = typed_values(self._inputs)
        typed["builds"] = typed["builds"] and (self._request.builds or True)  # the caller may have named some
        if self._inputs["against"].value == as_typed(self._request, "against"):  # or several of these
            del typed["against"]
        return replace(self._request, **typed)

    def _offers_build(self, answer: Investigation) -> bool:
        return answer.build_offer is not None

    def try_another_build(self) -> None:
        """Investigate again, and this time try other builds."""
        self._inputs["builds"].value, self._inputs["slow"].value = True, False
        self.start()

    def start(self) -> None:
        """Investigate what the fields name, in the background."""
        if self.running:
            return
        request = self._typed_request()
        if not (request.script or request.module):
            self.clear(problem="Put the path of your script in the first field.")
            return
        self._front_end = front_end = FrontEnd(
            self.screen.add_printed, self.screen.status.ask, show_address=self._show_address
        )

        def work(stop: Stop) -> Investigation:
            early_stop, front_end.stop = front_end.stop, stop
            early_stop.check()  # Stop may have been pressed before this thread had started
            whole = _with_page_defaults(request) if self._on_start_page else request
            return self._as_ticked(run_investigation(whole, front_end))

        self._begin("Starting", work)

    def stop(self) -> None:
        """End the program if it is running, and else the investigation. What is known by then is shown."""
        self._front_end.press_stop()


def investigation_form(script: str = "", **options: Any) -> InvestigationForm:
    """Return a form that starts `rocmlab.investigate`. That function's arguments fill it in."""
    return InvestigationForm(request_from(InvestigateRequest, script, options))
