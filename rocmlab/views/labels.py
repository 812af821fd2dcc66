"""How verdicts and cases are named and marked. A verdict never relies on its colour alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rocmlab.model.case import format_setting
from rocmlab.model.machine import Machine
from rocmlab.model.record import are_different_calls, settings, varying_settings
from rocmlab.model.result import Result
from rocmlab.model.status import status_of
from rocmlab.ops.core.remedies import vendor_library
from rocmlab.views.blocks import Badge


class Mark(NamedTuple):
    """How a verdict is drawn."""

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
STATUS_BADGES = {  # for each status of a doctor's check or a probe; the words fit a narrow column
    "pass": Badge("pass", "good"),
    "fail": Badge("FAIL", "bad"),
    "minor": Badge("minor", "minor"),
    "warn": Badge("warn", "warn"),
    "blocked": Badge("not run", "odd", "?"),
    "skip": Badge("n/a", "plain", "–"),
}


def verdict_badge(result: Result) -> Badge:
    """Return a result's verdict with its symbol and tone."""
    mark = MARKS[result.shown]
    return Badge(result.shown, mark.tone, mark.symbol)


def library_of(machine: Machine) -> str:
    """Return the name of the library that the setting `vendor` turns on and off."""
    return machine.vendor_library.partition(" ")[0] or vendor_library(machine)


def tone_of(results: Sequence[Result]) -> str:
    """Return the tone of some results together. It is good only if every one passed."""
    if all(result.is_unjudged and not result.is_own_error for result in results):
        return "plain"
    return status_of(results).tone


def urgency(result: Result) -> tuple[bool, ...]:
    """Return a sort key: serious findings, rocmlab's own errors, minor findings, the unchecked, passes."""
    return not result.is_serious, not result.is_own_error, not result.is_minor, result.verdict == "pass"


def short_labels(results: Sequence[Result], short: Mapping[str, str] | None = None) -> list[str]:
    """Name each result by what tells it from the others. `short` has other names for settings."""
    labels = [result.case.label() for result in results]
    if not are_different_calls(results):
        return [
            differences or label for differences, label in zip(_differences(results, short or {}), labels)
        ]
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_label[label].append(index)
    for indices in indices_by_label.values():
        if len(indices) > 1:
            namesakes = [results[index] for index in indices]
            for index, differences in zip(indices, _differences(namesakes, short or {})):
                if differences:
                    labels[index] += f" · {differences}"
    return labels


def _differences(results: Sequence[Result], short: Mapping[str, str]) -> list[str]:
    """Describe each result by the fewest settings that tell it from the others."""
    rows = [settings(result) for result in results]
    names: list[str] = []
    distinct = 1
    for candidate in varying_settings(results):
        distinct_with_it = len({tuple(row.get(name) for name in (*names, candidate)) for row in rows})
        if distinct_with_it > distinct:  # a setting that only follows the earlier ones adds nothing
            names.append(candidate)
            distinct = distinct_with_it
    return [
        " · ".join(format_setting(short.get(name, name), row[name]) for name in names if name in row)
        for row in rows
    ]
