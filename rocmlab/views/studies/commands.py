"""A case as the command, or in a notebook the call, that runs it alone."""

from __future__ import annotations

import re
import shlex

from rocmlab.model.case import Case, show
from rocmlab.model.words import in_notebook
from rocmlab.ops import operator


def _quoted(word: str) -> str:
    """Windows' shells know only double quotes, which serve everywhere for a word that no shell expands."""
    quoted = shlex.quote(word)
    return f'"{word}"' if quoted != word and re.fullmatch(r"[\w ,.=+'()\[\]-]+", word) else quoted


def command(case: Case) -> str:
    spec = operator(case.op)
    given = {name: show(value) for name, value in case.axes.items() if value != spec.axis(name).default}
    env = {name: show(value).replace(",", r"\,") for name, value in case.env.items()}
    if in_notebook():
        arguments = [repr(case.op), *(f"{name}={value!r}" for name, value in given.items())]
        arguments += [f"env={[f'{name}={value}' for name, value in env.items()]!r}"] if env else []
        return f"rocmlab.run({', '.join(arguments)})"
    words = ["rocmlab", "run", case.op]
    for name, value in given.items():
        words += [f"--{name.replace('_', '-')}", value]
    for name, value in env.items():
        words += ["--env", f"{name}={value}"]
    return " ".join(map(_quoted, words))


def commented(comment: str, cases: list[Case]) -> str:
    return "\n".join((f"# {' '.join(comment.split())}", *map(command, cases)))
