"""Running the step of a panel's button on the selected case, one at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rocmlab.api.run import Run
from rocmlab.engine.stop import Stop
from rocmlab.lab.panel.buttons import Captured, Chosen, Outcome, Shrunk, Step
from rocmlab.lab.panel.state import Desk, guarded

STEP = "step"


class Stepper:
    """`leave_sweep` is called before another run takes the place of the toggles' own."""

    def __init__(self, desk: Desk, leave_sweep: Callable[[], None]) -> None:
        self._desk, self._leave_sweep = desk, leave_sweep

    def take(self, step: Step, text: str) -> None:
        steps, selection = self._desk.screen.steps, self._desk.screen.selection
        with self._desk.lock:
            result, swept = selection.result, selection.swept
            if steps.busy or not result or not swept:
                return
            if step.asks and not text and not step.optional:
                wanted = step.asks[0].lower() + step.asks[1:]
                steps.status.refuse(f"{step.name} needs {wanted}, in the field beside it")
                return
            doing = step.name if step.of_run else f"{step.name} for {selection.name}"
            own = selection.small if selection.small and selection.is_small else selection.run
            chosen = Chosen(
                Run.of(selection.run),
                result,
                swept,
                own,
                lambda text, *amount: steps.status.report(f"{doing}: {text}", *amount),
            )
            selection.hold()
            steps.busy = True
            steps.status.begin(f"{doing}…")
            steps.refresh()
            self._desk.background.submit(STEP, partial(self._job, step, chosen, text, doing))

    def cancel(self) -> None:
        if self._desk.background.cancel(STEP, final=False):
            self._end("Cancelled")

    def _job(self, step: Step, chosen: Chosen, text: str, doing: str, stop: Stop) -> None:
        went = guarded(
            self._desk.screen.steps.status, lambda: self._show(step, chosen, step.take(chosen, text, stop))
        )
        how = "failed" if not went else "cancelled" if stop.requested else "done"
        with self._desk.lock:
            now = self._desk.screen.selection.swept
            self._end(f"{step.name if now and now.case == chosen.swept.case else doing}: {how}")

    def _show(self, step: Step, chosen: Chosen, outcome: Outcome) -> None:
        screen, selection = self._desk.screen, self._desk.screen.selection
        with self._desk.lock:
            if isinstance(outcome, Captured):
                self._leave_sweep()
                selection.forget(everything=False)
                screen.describe(outcome.code, instead=outcome.title)
                screen.status.refuse("")
                screen.status.end("")
                screen.draw(outcome.run)
            elif isinstance(outcome, Shrunk):
                selection.shrank(chosen.swept, outcome.run, outcome.view)
            else:
                selection.file(None if step.of_run else chosen.result, outcome)
            screen.show_selection()

    def _end(self, said: str) -> None:
        with self._desk.lock:
            self._desk.screen.steps.busy = False
            self._desk.screen.steps.refresh()
            self._desk.screen.steps.status.end(said)
