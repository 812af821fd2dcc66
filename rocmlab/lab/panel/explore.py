"""`rocmlab.explore`: the panel, which joins the widgets to the sweep and to the work of its buttons."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rocmlab.api.results import Run
from rocmlab.engine import activity
from rocmlab.engine.plan import expand
from rocmlab.engine.stop import Stop
from rocmlab.investigation.other_builds.asked import NamedBuilds, each_build
from rocmlab.investigation.other_builds.of_program import OWN_BUILD
from rocmlab.investigation.program.cases import REPEAT
from rocmlab.investigation.program.request import PathLike, Pythons, SweepRequest, refuse_options
from rocmlab.investigation.sweeps import is_operator
from rocmlab.knowledge.switches import SwitchGrid, switch_grid
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.lab.background import Background
from rocmlab.lab.panel.buttons import ButtonOutput, OtherRun, PanelButton, buttons_for
from rocmlab.lab.panel.live_sweep import Sweeper
from rocmlab.lab.panel.screen import PanelActions, PanelScreen, PanelState, run_guarded
from rocmlab.lab.panel.selection import ShrunkCase
from rocmlab.lab.panel.subjects import BUILD, ButtonPress, OperatorSubject, ProgramSubject, Subject
from rocmlab.model import defaults
from rocmlab.model.result import Result
from rocmlab.views.progress import is_unattended
from rocmlab.views.view import View

_JOB_KIND = "button"


class _ButtonRunner:
    """Does the work of a panel's buttons in the background, one at a time, and shows what it gives."""

    def __init__(self, state: PanelState, subject: Subject, sweeper: Sweeper) -> None:
        self._state, self._subject, self._sweeper = state, subject, sweeper
        self._selection = state.screen.selection
        self._case_screen = state.screen.selected_case
        self._status = self._case_screen.status

    def press(self, button: PanelButton, text: str) -> None:
        """Start a button's work on what is selected now. `text` is in the button's field."""
        selection = self._selection
        with self._state.lock:
            result, in_grid, shrunk = selection.result, selection.in_grid, selection.selected_shrunk
            if self._case_screen.is_busy or not result or not in_grid:
                return
            if button.field and not text and not button.field_is_optional:
                wanted = button.field[0].lower() + button.field[1:]
                self._status.show_problem(f"{button.name} needs {wanted}, in the field beside it")
                return
            title = button.name if button.is_about_run else f"{button.name} for {selection.name}"
            run = Run.of(selection.run)
            result_run = shrunk.run if shrunk else selection.run

            def job(stop: Stop) -> None:
                self._run(button, ButtonPress(run, result, result_run, text, stop), in_grid, title)

            selection.pin()
            self._case_screen.is_busy = True
            self._status.begin(f"{title}…")
            self._case_screen.refresh()
            self._state.background.submit(_JOB_KIND, job)

    def cancel(self) -> None:
        """Stop the present stage of the work, so that what it has found so far is still shown."""
        never_started = self._state.background.cancel(_JOB_KIND, final=False)
        if never_started:
            self._end("Cancelled")

    def _run(self, button: PanelButton, press: ButtonPress, in_grid: Result, title: str) -> None:
        def show_progress(current: activity.Activity) -> None:
            self._status.show_progress(f"{title}: {current.text}", current.done, current.total)

        def work() -> None:
            with activity.listening(show_progress):
                output = button.action(self._subject, press)
            self._show(output, button, press.result, in_grid)

        ending = run_guarded(work, self._status, press.stop)
        with self._state.lock:
            selected = self._selection.in_grid
            is_still_selected = selected is not None and selected.case == in_grid.case
            self._end(f"{button.name if is_still_selected else title}: {ending}")

    def _show(self, output: ButtonOutput, button: PanelButton, result: Result, in_grid: Result) -> None:
        screen, selection = self._state.screen, self._selection
        with self._state.lock:
            if isinstance(output, OtherRun):
                self._sweeper.stop_following()
                selection.set_run_output(None)
                screen.describe_other_run(output.title, output.python_code)
                screen.status.clear()
                screen.draw(output.run)
            elif isinstance(output, ShrunkCase):
                selection.set_shrunk(in_grid, output)
            elif button.is_about_run:
                selection.set_run_output(output)
            else:
                selection.set_case_output(result, output)
            screen.show_selection()

    def _end(self, text: str) -> None:
        with self._state.lock:
            self._case_screen.is_busy = False
            self._case_screen.refresh()
            self._status.end(text)


class Panel:
    """Toggles, the run that they ask for, and buttons that take its selected case further.

    `run` is what it shows now; `wait()` blocks until that is complete; `close()` ends its workers.
    """

    def __init__(self, subject: Subject, axes: Mapping[str, Any], env: EnvGrid) -> None:
        actions = PanelActions(  # lambdas, because the sweeper and the runner need the screen first
            follow_toggles=lambda: self._sweeper.follow_toggles(),
            run_again=lambda: self._sweeper.follow_toggles(forget=True),
            cancel_sweep=lambda: self._sweeper.cancel(),
            press_button=lambda button, text: self._button_runner.press(button, text),
            cancel_button=lambda: self._button_runner.cancel(),
            pick=self._pick,
            choose_size=self._choose_size,
            close=self.close,
        )
        self._screen = PanelScreen(subject.offer, axes, env, buttons_for(subject), actions)
        subject.ask = self._screen.status.ask
        self._state = PanelState(self._screen, Background(on_idle=subject.close))
        self._sweeper = Sweeper(self._state, subject)
        self._button_runner = _ButtonRunner(self._state, subject, self._sweeper)
        self._has_started = False
        if not is_unattended():  # nobody would see the sweep, and it would disturb other cells' timings
            self._start()

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._sweeper.follow_toggles()

    @property
    def run(self) -> Run:
        """The run that the panel shows now, which may be incomplete."""
        run = self._screen.selection.run
        return run if isinstance(run, Run) else Run.of(run)

    def wait(self, timeout: float | None = None) -> Run:
        """Wait until the sweep and any button have finished, or for `timeout` seconds, and return the run."""
        self._start()
        self._state.background.wait(timeout)
        return self.run

    def view(self) -> View:
        """Wait for the run, and return its view. So `rocmlab.gate` takes a panel as it takes a run."""
        return self.wait().view()

    def close(self) -> None:
        """Stop what is running, and end the workers. The next toggle starts them again."""
        self._state.background.close()

    def _ipython_display_(self) -> None:
        self._screen.output.display()

    def _pick(self, index: int, drawing: int) -> None:
        with self._state.lock:
            self._screen.selection.pick(index, drawing)
            self._screen.show_selection()

    def _choose_size(self, shrunk: bool) -> None:
        with self._state.lock:
            self._screen.selection.wants_shrunk = shrunk
            self._screen.show_selection()


def program_panel(request: SweepRequest, cell_values: Mapping[str, Any]) -> Panel:
    """Return the panel of a program. `cell_values` says where the toggles of a cell's own names start."""
    subject = ProgramSubject(request)
    axes = {**cell_values, **switch_grid(request.switches), "repeat": [REPEAT.parse(request.repeat)]}
    if request.builds:
        axes[BUILD] = [OWN_BUILD, *each_build(request.builds)]
    subject.cases(axes, env_grid(request.env))  # bad input is refused here, in the cell
    return Panel(subject, axes, request.env)


def explore(
    op: PathLike = "",
    *,
    env: EnvGrid = None,
    python: Pythons = None,
    device: str | None = None,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    switches: SwitchGrid = None,
    repeat: int = 1,
    fail_pattern: str | None = None,
    check: str | None = None,
    request: str | None = None,
    timeout: float | None = None,
    builds: NamedBuilds = None,
    index_url: str | None = None,
    against_eager: bool = False,
    yes: bool = False,
    **axes: Any,
) -> Panel:
    """Return the live panel of an operator or a script. The arguments of `run` set its first toggles."""
    asked = SweepRequest(
        script=op,
        module=module,
        args=args,
        cwd=cwd,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        python=python,
        env=env,
        device=device,
        timeout=defaults.TIMEOUT_S if timeout is None else timeout,
        yes=yes,
        switches=switches,
        repeat=repeat,
        builds=builds,
        index_url=index_url,
        against_eager=against_eager,
    )
    pythons = asked.pythons
    if not is_operator(op, pythons):
        refuse_options("a script", **dict.fromkeys(axes, True))
        return program_panel(asked, {})
    asked.refuse_program_options("an operator's panel", timeout=timeout)
    refuse_options("an operator's panel", **{"a second Python": pythons[1:]})
    subject = OperatorSubject(str(op), pythons[0] if pythons else None, device)
    start = axes or subject.op.panel
    expand(str(op), start, env)  # bad input is refused here, in the cell
    return Panel(subject, start, env)
