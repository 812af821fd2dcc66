"""A case as the command that runs it alone."""

from __future__ import annotations

import re
import shlex

from rocmlab.model.case import Case, show
from rocmlab.ops import operator


def _quoted(word: str) -> str:
    """Windows' shells know only double quotes, which serve everywhere for a word that no shell expands."""
    quoted = shlex.quote(word)
    return f'"{word}"' if quoted != word and re.fullmatch(r"[\w ,.=+'()\[\]-]+", word) else quoted


def command(case: Case) -> str:
    spec, words = operator(case.op), ["rocmlab", "run", case.op]
    for name, value in case.axes.items():
        if value != spec.axis(name).default:
            words += [f"--{name.replace('_', '-')}", show(value)]
    for name, value in case.env.items():
        words += ["--env", f"{name}=" + show(value).replace(",", r"\,")]
    return " ".join(map(_quoted, words))


def commented(comment: str, cases: list[Case]) -> str:
    return "\n".join((f"# {' '.join(comment.split())}", *map(command, cases)))
