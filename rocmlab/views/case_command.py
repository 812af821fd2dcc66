"""A case as the command, or in a notebook the call, that runs it alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rocmlab.model.case import Case, format_value
from rocmlab.model.shell import rocmlab_command
from rocmlab.model.words import is_in_notebook
from rocmlab.ops import operator


def python_call(function: str, first: str, keywords: Mapping[str, Any], widest: float = math.inf) -> str:
    """Return a call of one of rocmlab's functions. If it is wider than `widest`, each argument gets a line.

    `first` is the source of its positional argument, if it has one.
    """
    arguments = [first] if first else []
    arguments += [f"{name}={value!r}" for name, value in keywords.items()]
    on_one_line = f"rocmlab.{function}({', '.join(arguments)})"
    if len(on_one_line) <= widest:
        return on_one_line
    return f"rocmlab.{function}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


def chosen_axes(case: Case) -> dict[str, Any]:
    """Return a case's axes that are not at their default."""
    defaults = {axis.name: axis.default for axis in operator(case.op).axes}
    return {name: value for name, value in case.axes.items() if value != defaults.get(name)}


def command_for(case: Case) -> str:
    """Return the command that runs a case alone, or in a notebook the call."""
    axes = {name: format_value(value) for name, value in chosen_axes(case).items()}
    env = [f"{name}=" + format_value(value).replace(",", r"\,") for name, value in case.env.items()]
    if is_in_notebook():
        return python_call("run", repr(case.op), {**axes, "env": env} if env else axes)
    words = ["run", case.op]
    for name, value in axes.items():
        words += [f"--{name.replace('_', '-')}", value]
    for setting in env:
        words += ["--env", setting]
    return rocmlab_command(*words)


def commented_commands(comment: str, cases: list[Case]) -> str:
    """Return the commands of some cases, below a comment of one line."""
    return "\n".join((f"# {' '.join(comment.split())}", *map(command_for, cases)))
