"""A case as the command, or in a notebook the call, that runs it alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rocmlab.model.case import Case, show
from rocmlab.model.shell import rocmlab_command
from rocmlab.model.words import in_notebook
from rocmlab.ops import operator


def python_call(function: str, first: str, keywords: Mapping[str, Any], widest: float = math.inf) -> str:
    lines = (*filter(None, [first]), *(f"{name}={value!r}" for name, value in keywords.items()))
    if len(one_line := f"rocmlab.{function}({', '.join(lines)})") <= widest:
        return one_line
    return f"rocmlab.{function}(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def chosen_axes(case: Case) -> dict[str, Any]:
    """Those that are not at their default."""
    usual = {axis.name: axis.default for axis in operator(case.op).axes}
    return {name: value for name, value in case.axes.items() if value != usual.get(name)}


def command(case: Case) -> str:
    given = {name: show(value) for name, value in chosen_axes(case).items()}
    env = [f"{name}=" + show(value).replace(",", r"\,") for name, value in case.env.items()]
    if in_notebook():
        return python_call("run", repr(case.op), {**given, "env": env} if env else given)
    words = ["run", case.op]
    for name, value in given.items():
        words += [f"--{name.replace('_', '-')}", value]
    for setting in env:
        words += ["--env", setting]
    return rocmlab_command(*words)


def commented(comment: str, cases: list[Case]) -> str:
    return "\n".join((f"# {' '.join(comment.split())}", *map(command, cases)))
