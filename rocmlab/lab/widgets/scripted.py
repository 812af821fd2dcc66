"""A widget that our own JavaScript draws.

An anywidget whose script takes 2 s to load, as it may on a busy machine, never hears from the kernel again.
So a plain box carries the state and the messages, and the anywidget in it only runs the script.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import traitlets


@cache
def _module(script: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in (script, Path(__file__).with_suffix(".js")))


class _Script(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    carrier = traitlets.Unicode().tag(sync=True)


class Scripted(widgets.Box):  # type: ignore[misc]
    script: ClassVar[Path]  # it defines `render({ model, el })`, as for anywidget

    def __init__(self, **state: Any) -> None:
        super().__init__(_dom_classes=["rl-scripted"], **state)
        self.children = [_Script(_esm=_module(self.script), carrier=self.model_id)]
