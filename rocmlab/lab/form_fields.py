"""The fields of the form that starts an investigation."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets

from rocmlab.lab.widgets.boxes import box

_FIELDS = {
    "script": ("Script", "the full path of train.py, or a command such as torchrun"),
    "args": ("Arguments", "optional, as on a command line"),
    "python": ("Python", "the one that runs it; empty for the lab's"),
    "cwd": ("Run in (cwd)", "a folder; empty for this notebook's"),
    "fail_pattern": ("Fails if it prints", "optional, such as: loss nan"),
    "out": ("Write to", "a folder for the answer's files; empty for a new one here"),
}
_ADVICE = (
    "Your program runs several times, and your files are put back after each run. For a server such as "
    "ComfyUI: wait until it is up, make it do what failed, and press Stop. Each time it restarts, make it "
    "do that again."
)


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return shlex.join(map(str, value))
    return os.fspath(value or "")


class FormFields:
    """At the front door the Python is chosen above the form, and a script runs in its own folder."""

    def __init__(self, values: Mapping[str, Any], at_door: bool) -> None:
        self.fields = {
            name: widgets.Text(_text(values.get(name)), description=label, placeholder=hint)
            for name, (label, hint) in _FIELDS.items()
            if not (at_door and name == "python")
        }
        if at_door:
            self.fields["cwd"].placeholder = "a folder; empty for the script's own"
        self.fields["slow"] = widgets.Checkbox(bool(values.get("slow")), description="It works, but is slow")
        advice = widgets.HTML(f'<p class="rl-dim">{_ADVICE}</p>')
        self.widget = box(*self.fields.values(), advice, kind="form")

    @property
    def values(self) -> dict[str, Any]:
        return {name: field.value for name, field in self.fields.items()}
