"""Progress, for whoever waits at a terminal or a notebook's cell. It leaves nothing behind."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from rocmlab.engine import activity
from rocmlab.engine.activity import Activity
from rocmlab.engine.last_line import LastLine, last_line
from rocmlab.model.words import printable
from rocmlab.views.kernel import current_kernel

_BAR_CELLS = 16
_HTML = (
    '<div class="rl-progress tex2jax_ignore mathjax_ignore" role="status" style="display:flex;gap:1em;'
    'align-items:center"><progress {}></progress><span style="opacity:.7;font-variant-numeric:tabular-nums">'
    "{}</span><span>{}</span></div>"
)


def unattended() -> bool:
    """Whether papermill or nbconvert is running this notebook: they tell the kernel that nobody can type."""
    return not getattr(current_kernel(), "_allow_stdin", True)


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(int(seconds), 60))


def _draw(line: LastLine, task: Activity, seconds: float) -> None:
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.spinner import Spinner
    from rich.text import Text

    console = Console(file=line.terminal, force_jupyter=False)
    simple = console.legacy_windows or console.options.ascii_only
    frames = Spinner("line" if simple else "dots").frames
    text = Text.assemble((frames[int(seconds / activity.TICK_S) % len(frames)], "cyan"), " ")
    text.append(f"{_clock(seconds)} ", "dim")
    if task.total and line.width >= 4 * _BAR_CELLS and console.color_system and not simple:
        bar = ProgressBar(task.total, task.done, _BAR_CELLS, complete_style="cyan", finished_style="cyan")
        text.append_tokens((part.text, part.style) for part in console.render(bar))
        text.pad_right(1)
    text.append(printable(" ".join(task.text.split()), ascii_only=simple))
    text.truncate(line.width, overflow="crop" if simple else "ellipsis")
    with console.capture() as styled:
        console.print(text, end="", soft_wrap=True)
    line.show(text.plain if console.legacy_windows else styled.get(), text.cell_len)


@contextmanager
def _in_terminal() -> Iterator[None]:
    with last_line() as line, activity.on_each_tick(lambda task, seconds: _draw(line, task, seconds)):
        yield


@contextmanager
def _in_cell() -> Iterator[None]:
    """No widget: the saved notebook would refer to one that is gone."""
    from html import escape

    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()  # type: ignore[no-untyped-call]
    last = ""

    def draw(task: Activity, seconds: float) -> None:
        nonlocal last
        bar = f'value="{task.done}" max="{task.total}"' if task.total else ""
        html = _HTML.format(bar, _clock(seconds), escape(task.text))
        if html != last:
            (handle.update if last else handle.display)({"text/html": html}, raw=True)
        last = html

    try:
        with activity.on_each_tick(draw):
            yield
    finally:
        if last:
            handle.update({}, raw=True)


def _screen() -> AbstractContextManager[None]:
    """A widget's thread or callback has none: the output would land in whichever cell ran last."""
    if activity.is_shown() or not activity.in_main_thread():
        return nullcontext()
    if kernel := current_kernel():
        in_cell = kernel.get_parent().get("header", {}).get("msg_type") == "execute_request"
        return _in_cell() if in_cell and not unattended() else nullcontext()
    return _in_terminal() if sys.stderr and sys.stderr.isatty() else nullcontext()


@contextmanager
def working(what: str) -> Iterator[Activity]:
    """Around any work that may be long, as a block or a decorator. What is said inside it refines it."""
    with activity.doing(what) as task, _screen():
        yield task


def _in_log() -> bool:
    """Where nothing is drawn, as in the log of a CI job, each new step gets a line."""
    return not (activity.is_shown() or current_kernel() or not sys.stderr or sys.stderr.isatty())


def log_steps(lead: str = "rocmlab") -> AbstractContextManager[None]:
    """Return a context in which a log gets a line for each new step, however short.

    The line begins with `lead` in brackets, which may use the activity's `{done}` and `{total}`.
    """
    last = ""

    def log(step: Activity) -> None:
        nonlocal last
        if step.doing != last and _in_log():
            print(
                f"[{lead.format(done=step.done, total=step.total)}] {step.doing}", file=sys.stderr, flush=True
            )
        last = step.doing

    return activity.on_each_step(log)


def logged() -> AbstractContextManager[None]:
    """Inside `working`, for a search whose steps a log should show too."""
    last = ""

    def tell(task: Activity, seconds: float) -> None:
        nonlocal last
        if (text := task.text) != last:
            print(f"[{_clock(seconds)}] {printable(text)}", file=sys.stderr, flush=True)
        last = text

    return activity.on_each_tick(tell) if _in_log() else nullcontext()
