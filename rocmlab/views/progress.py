"""Showing `engine.activity` to whoever waits: at a terminal, in a notebook's cell, or over a log.

In a terminal or a cell it leaves nothing behind.
"""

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


def is_unattended() -> bool:
    """Return whether papermill or nbconvert runs this notebook. They tell the kernel that nobody can type."""
    return not getattr(current_kernel(), "_allow_stdin", True)


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(int(seconds), 60))


def _draw_line(line: LastLine, current: Activity, seconds: float) -> None:
    """Draw a spinner, the time, a bar if there is room for one, and the activity's text."""
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.spinner import Spinner
    from rich.text import Text

    console = Console(file=line.terminal, force_jupyter=False)
    ascii_only = console.legacy_windows or console.options.ascii_only
    frames = Spinner("line" if ascii_only else "dots").frames
    text = Text.assemble((frames[int(seconds / activity.TICK_S) % len(frames)], "cyan"), " ")
    text.append(f"{_clock(seconds)} ", "dim")
    if current.total and line.width >= 4 * _BAR_CELLS and console.color_system and not ascii_only:
        bar = ProgressBar(
            current.total, current.done, _BAR_CELLS, complete_style="cyan", finished_style="cyan"
        )
        text.append_tokens((part.text, part.style) for part in console.render(bar))
        text.pad_right(1)
    text.append(printable(" ".join(current.text.split()), ascii_only=ascii_only))
    text.truncate(line.width, overflow="crop" if ascii_only else "ellipsis")
    with console.capture() as styled:
        console.print(text, end="", soft_wrap=True)
    line.show(text.plain if console.legacy_windows else styled.get(), text.cell_len)


@contextmanager
def _shown_in_terminal() -> Iterator[None]:
    with (
        last_line() as line,
        activity.on_each_tick(lambda current, seconds: _draw_line(line, current, seconds)),
    ):
        yield


@contextmanager
def _shown_in_cell() -> Iterator[None]:
    """Show it as plain HTML and not as a widget, since the saved notebook would refer to one that is gone."""
    from html import escape

    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()  # type: ignore[no-untyped-call]
    last = ""

    def draw(current: Activity, seconds: float) -> None:
        nonlocal last
        bar = f'value="{current.done}" max="{current.total}"' if current.total else ""
        html = _HTML.format(bar, _clock(seconds), escape(current.text))
        if not last:
            handle.display({"text/html": html}, raw=True)
        elif html != last:
            handle.update({"text/html": html}, raw=True)
        last = html

    try:
        with activity.on_each_tick(draw):
            yield
    finally:
        if last:
            handle.update({}, raw=True)


def _shown_where_user_waits() -> AbstractContextManager[None]:
    """Return a context that draws this thread's activity, unless it is drawn already or there is no place.

    A widget's thread or callback has no place: the output would land in whichever cell ran last.
    """
    if activity.is_shown() or not activity.in_main_thread():
        return nullcontext()
    if kernel := current_kernel():
        in_cell = kernel.get_parent().get("header", {}).get("msg_type") == "execute_request"
        return _shown_in_cell() if in_cell and not is_unattended() else nullcontext()
    return _shown_in_terminal() if sys.stderr and sys.stderr.isatty() else nullcontext()


@contextmanager
def working(what: str) -> Iterator[Activity]:
    """Do as `activity.doing` does, and show it. It goes round a public function, as a block or a decorator.

    Whatever the work says of itself inside takes its place for a while.
    """
    with activity.doing(what) as current, _shown_where_user_waits():
        yield current


def _is_log() -> bool:
    """Return whether nothing draws the progress, and standard error goes to a log such as a CI job's."""
    return not (activity.is_shown() or current_kernel() or not sys.stderr or sys.stderr.isatty())


def log_steps(lead: str = "rocmlab") -> AbstractContextManager[None]:
    """Return a context in which a log gets a line for each new step, however short.

    The line begins with `lead` in brackets, which may use the activity's `{done}` and `{total}`.
    """
    last = ""

    def log(step: Activity) -> None:
        nonlocal last
        if step.doing != last and _is_log():
            label = lead.format(done=step.done, total=step.total)
            print(f"[{label}] {step.doing}", file=sys.stderr, flush=True)
        last = step.doing

    return activity.on_each_step(log)


def log_ticks() -> AbstractContextManager[None]:
    """Return a context in which a log gets a line, with the time, for each activity that lasts a moment."""
    last = ""

    def log(current: Activity, seconds: float) -> None:
        nonlocal last
        text = current.text
        if text != last:
            print(f"[{_clock(seconds)}] {printable(text)}", file=sys.stderr, flush=True)
        last = text

    return activity.on_each_tick(log) if _is_log() else nullcontext()
