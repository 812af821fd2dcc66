"""A progress bar for a terminal or a live notebook. Logs and exports get none."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rocmlab.model.result import Result

if TYPE_CHECKING:
    from rocmlab.engine.sweep import Progress


def _kernel() -> Any:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None)


def unattended() -> bool:
    """Whether papermill or nbconvert is running this notebook: they tell the kernel that nobody can type."""
    return not getattr(_kernel(), "_allow_stdin", True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if unattended() or not (_kernel() or sys.stderr.isatty()):
        yield lambda results, total: None
        return
    from tqdm.auto import tqdm

    with tqdm(unit="case", leave=False) as bar:

        def advance(results: Sequence[Result], total: int) -> None:
            if bar.total != total:
                bar.reset(total)
            bar.update(len(results) - bar.n)

        yield advance
