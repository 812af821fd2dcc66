"""A progress bar for a terminal or a live notebook. Logs and exports get none."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocmlab.engine.sweep import Progress


def _kernel() -> Any:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None)


def unattended() -> bool:
    """Whether papermill or nbconvert is running this notebook: they tell the kernel that nobody can type."""
    return not getattr(_kernel(), "_allow_stdin", True)


@contextmanager
def counter(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Call it with how many are done, and of how many."""
    if unattended() or not (_kernel() or sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from tqdm.auto import tqdm

    with tqdm(unit=unit, leave=False) as bar:

        def advance(done: int, total: int) -> None:
            if bar.total != total:
                bar.reset(total)
            bar.update(done - bar.n)

        yield advance


@contextmanager
def progress_bar() -> Iterator[Progress]:
    with counter("case") as count:
        yield lambda results, total: count(len(results), total)


@contextmanager
def status_line() -> Iterator[Callable[[str, int, int], None]]:
    """Call it with what is being done, and the seconds used and allowed. A log gets each new text."""
    if not (_kernel() or sys.stderr.isatty()):
        said = [""]

        def log(doing: str, used: int, allowed: int) -> None:
            if doing != said[0]:
                print(f"[{used} of {allowed} s] {doing}", file=sys.stderr, flush=True)
            said[0] = doing

        yield log
        return
    from tqdm.auto import tqdm

    form = "{bar}{n} of {total} s: {desc}" if _kernel() else "[{n} of {total} s] {desc}"
    with tqdm(total=1, leave=False, disable=unattended(), bar_format=form) as bar:

        def advance(doing: str, used: int, allowed: int) -> None:
            if bar.total != allowed:
                bar.reset(allowed)
            bar.n = min(used, allowed)
            bar.set_description_str(doing)

        yield advance
        bar.n = bar.total or 0  # a notebook keeps an unfinished bar, in red


@contextmanager
def doing_line() -> Iterator[Callable[[str, str], None]]:
    """Call it with what is being done, and a detail that keeps changing. A log gets each new text once."""
    said = [""]
    from tqdm.auto import tqdm

    live = not unattended() and bool(_kernel() or sys.stderr.isatty())
    with tqdm(total=1, leave=False, disable=not live, bar_format="{desc}") as bar:

        def say(doing: str, detail: str) -> None:
            if live:
                bar.set_description_str(f"{doing}: {detail}" if detail else doing)
            elif doing != said[0] and not unattended():
                print(f"[rocmlab] {doing}", file=sys.stderr, flush=True)
            said[0] = doing

        yield say
        bar.n = 1  # a notebook keeps an unfinished bar, in red
