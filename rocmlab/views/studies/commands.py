"""A case as the command that runs it alone."""

from __future__ import annotations

import shlex

from rocmlab.model.case import Case, show
from rocmlab.ops import operator


def command(case: Case) -> str:
    spec, words = operator(case.op), ["rocmlab", "run", case.op]
    for name, value in case.axes.items():
        if value != spec.axis(name).default:
            words += [f"--{name.replace('_', '-')}", show(value)]
    for name, value in case.env.items():
        words += ["--env", f"{name}=" + show(value).replace(",", r"\,")]
    return shlex.join(words)


def commented(comment: str, cases: list[Case]) -> str:
    return "\n".join((f"# {' '.join(comment.split())}", *map(command, cases)))
