"""A launcher as users hold it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocmlab.investigation.program import fixed_py as launcher
from rocmlab.model.errors import LabError
from rocmlab.views import program_search as mending_view
from rocmlab.views.view import Displayed, View


class Launcher(launcher.LauncherFile, Displayed):
    """`path`, `source`, and the `lines` that start it from a `bat` or an `sh` file."""

    def view(self) -> View:
        return mending_view.launcher_view(self)

    def __repr__(self) -> str:
        return mending_view.launcher_terminal(self)


def numbered(offered: Sequence[Any], number: int) -> Any:
    if not offered:
        raise LabError("there is no workaround to write a launcher for")
    if number not in range(1, len(offered) + 1):
        raise LabError(f"there is no workaround {number!r}: they are numbered 1 to {len(offered)}")
    return offered[number - 1]
