"""How verdicts and cases are named and marked. A verdict never relies on its colour alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rocmlab.model.case import phrase
from rocmlab.model.machine import Machine
from rocmlab.model.record import settings, unlike, varying
from rocmlab.model.result import Result
from rocmlab.model.state import standing_of
from rocmlab.ops.core.remedies import vendor_library
from rocmlab.views.blocks import Badge


class Mark(NamedTuple):
    symbol: str
    tone: str  # a class of base.css
    colour: str  # readable on white and on black
    marker: str  # plotly's


MARKS = {  # for each `Result.shown`
    "pass": Mark("✓", "good", "#1b9e77", "circle"),
    "wrong": Mark("✗", "bad", "#e5484d", "x"),
    "error": Mark("!", "warn", "#d98a00", "triangle-up"),
    "crash": Mark("✸", "odd", "#9d5fe0", "star"),
    "timeout": Mark("◷", "warn", "#d98a00", "hourglass"),
    "minor": Mark("≈", "minor", "#4a90d9", "diamond"),
    "unsupported": Mark("∅", "plain", "#838b98", "circle-open"),
    "not judged": Mark("?", "plain", "#838b98", "square-open"),
}


def verdict_badge(result: Result) -> Badge:
    """Return a result's verdict with its symbol and tone."""
    mark = MARKS[result.shown]
    return Badge(result.shown, mark.tone, mark.symbol)


def library_of(machine: Machine) -> str:
    """What the setting `vendor` turns on and off."""
    return machine.vendor_library.partition(" ")[0] or vendor_library(machine)


def tone_of(results: Sequence[Result]) -> str:
    """The tone of some results together. It is good only if every one passed."""
    own = any(result.is_own_error for result in results)
    return standing_of(results).tone if own or any(not r.is_unjudged for r in results) else "plain"


def urgency(result: Result) -> tuple[bool, ...]:
    """A sort key: serious findings, rocmlab's own errors, minor findings, what was not checked, passes."""
    return not result.is_serious, not result.is_own_error, not result.is_minor, result.verdict == "pass"


def _telling(results: Sequence[Result], short: Mapping[str, str]) -> list[str]:
    """Each by the fewest settings that tell it from the others."""
    rows = [settings(result) for result in results]
    names: list[str] = []
    distinct = 1
    for name in varying(results):  # a setting that only follows the earlier ones adds nothing
        now = len({tuple(row.get(n) for n in (*names, name)) for row in rows})
        if now > distinct:
            names.append(name)
            distinct = now
    return [" · ".join(phrase(short.get(n, n), row[n]) for n in names if n in row) for row in rows]


def short_labels(results: Sequence[Result], short: Mapping[str, str] | None = None) -> list[str]:
    """Name each result by what tells it from the others. `short` has other names for settings."""
    if not unlike(results):
        return [told or result.case.label() for told, result in zip(_telling(results, short or {}), results)]
    labels = [result.case.label() for result in results]
    alike = defaultdict(list)
    for index, label in enumerate(labels):
        alike[label].append(index)
    for indices in (some for some in alike.values() if some[1:]):
        for index, told in zip(indices, _telling([results[index] for index in indices], short or {})):
            labels[index] += told and f" · {told}"
    return labels
