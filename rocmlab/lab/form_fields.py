"""The text fields of a form, each of which stands for a field of a request."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

import ipywidgets as widgets

from rocmlab.engine.interpreter import unquoted
from rocmlab.investigation.applications import env_settings
from rocmlab.investigation.program.request import ProgramRequest
from rocmlab.model.errors import unknown_name

RequestType = TypeVar("RequestType", bound=ProgramRequest)

PROGRAM_FIELDS = {  # for each field of the request, its label and its hint
    "script": ("Script", "the path of a .py, .bat, .sh or .ipynb file, or a command"),
    "args": ("Arguments", "optional, as on a command line"),
    "python": ("Python", "the one that runs it; empty for the lab's"),
    "cwd": ("Run in (cwd)", "a folder; empty for this notebook's"),
    "fail_pattern": ("Fails if it prints", "optional, such as: loss nan"),
    "env": ("Variables", "optional, such as: MIOPEN_FIND_MODE=FAST HIP_VISIBLE_DEVICES=1"),
    "request": ("Request command", "optional: it sends a server its request in your place, to ROCMLAB_URL"),
    "out": ("Write to", "a folder for the answer's files; empty for a new one here"),
}
_PATH_FIELDS = ("script", "python", "cwd", "out", "against")  # a pasted path may come in quotes


def as_typed(request: ProgramRequest, name: str) -> str:
    """Return one of a request's values as it would be typed into its field."""
    value = getattr(request, name)
    if name == "env":
        return " ".join(env_settings(value))
    if isinstance(value, (list, tuple)):
        return shlex.join(map(str, value))
    return os.fspath(value or "")


def text_fields(labels: Mapping[str, tuple[str, str]], request: ProgramRequest) -> dict[str, Any]:
    """Return a field for each label and hint, filled in from a request, by the name that it sets there."""
    return {
        name: widgets.Text(as_typed(request, name), description=label, placeholder=hint)
        for name, (label, hint) in labels.items()
    }


def fill_in(inputs: Mapping[str, Any], request: ProgramRequest, names: Iterable[str]) -> None:
    """Put a request's values into the text fields with these names."""
    for name in names:
        inputs[name].value = as_typed(request, name)


def typed_values(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a form's inputs hold, by their names."""
    return {
        name: unquoted(field.value) if name in _PATH_FIELDS else field.value for name, field in inputs.items()
    }


def request_from(kind: type[RequestType], script: str, options: Mapping[str, Any]) -> RequestType:
    """Return the request that fills a form in. An argument that it lacks is refused."""
    known = [field.name for field in fields(kind)]
    for name in options:
        if name not in known:
            raise unknown_name("argument", name, known)
    return kind(script=script, **options)
