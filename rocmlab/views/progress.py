"""Progress, for whoever waits at a terminal or a notebook's cell. It leaves nothing behind."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from rocmlab.engine import activity
from rocmlab.engine.activity import Task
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


def _draw(line: LastLine, task: Task, seconds: float) -> None:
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
    with last_line() as line, activity.shown(lambda task, seconds: _draw(line, task, seconds)):
        yield


@contextmanager
def _in_cell() -> Iterator[None]:
    """No widget: the saved notebook would refer to one that is gone."""
    from html import escape

    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()  # type: ignore[no-untyped-call]
    last = ""

    def draw(task: Task, seconds: float) -> None:
        nonlocal last
        bar = f'value="{task.done}" max="{task.total}"' if task.total else ""
        html = _HTML.format(bar, _clock(seconds), escape(task.text))
        if html != last:
            (handle.update if last else handle.display)({"text/html": html}, raw=True)
        last = html

    try:
        with activity.shown(draw):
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
def working(what: str) -> Iterator[Task]:
    """Around any work that may be long, as a block or a decorator. What is said inside it refines it."""
    with activity.doing(what) as task, _screen():
        yield task


def _in_log() -> bool:
    """Where nothing is drawn, as in the log of a CI job, each new step gets a line."""
    return not (activity.is_shown() or current_kernel() or not sys.stderr or sys.stderr.isatty())


def _announce(task: Task, doing: str, lead: str) -> None:
    if doing != task.doing and _in_log():
        print(f"[{lead}] {doing}", file=sys.stderr, flush=True)
    task.doing = doing


def logged() -> AbstractContextManager[None]:
    """Inside `working`, for a search whose steps a log should show too."""
    last = ""

    def tell(task: Task, seconds: float) -> None:
        nonlocal last
        if (text := task.text) != last:
            print(f"[{_clock(seconds)}] {printable(text)}", file=sys.stderr, flush=True)
        last = text

    return activity.shown(tell) if _in_log() else nullcontext()


@contextmanager
def status_line() -> Iterator[Callable[[str, int, int], None]]:
    """Call it with what is being done, and the seconds used and allowed."""
    with working("Starting the search") as task:

        def advance(doing: str, used: int, allowed: int) -> None:
            _announce(task, doing, f"{used} of {allowed} s")
            task.detail, task.done, task.total = f"{used} of {allowed} s used", min(used, allowed), allowed

        yield advance


@contextmanager
def doing_line() -> Iterator[Callable[[str, str], None]]:
    """Call it with what is being done, and a detail that keeps changing."""
    with working("Starting") as task:

        def say(doing: str, detail: str) -> None:
            _announce(task, doing, "rocmlab")
            task.detail = detail

        yield say
