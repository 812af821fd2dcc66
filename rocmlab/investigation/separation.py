"""What tells the failing cases of a run from the passing ones."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from rocmlab.model.case import phrase
from rocmlab.model.record import settings, varying
from rocmlab.model.result import Result

MOST_AXES = 3  # in one explanation; more is a list of cases, not a cause
MOST_RULES = 3

Rule = dict[str, list[str]]
_Box = tuple[tuple[str, ...], ...]  # the values of each axis


def _join(words: Sequence[str], last: str) -> str:
    shown = [*words[:4], f"{len(words) - 4} more"] if len(words) > 5 else list(words)
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else shown[0]


def _rules(names: Sequence[str], failing: set[tuple[str, ...]]) -> list[Rule]:
    """Merge the failing combinations into as few products of values as is easy."""
    boxes: set[_Box] = {tuple((value,) for value in combination) for combination in failing}
    for axis in range(len(names)):
        merged: defaultdict[tuple[_Box, _Box], list[str]] = defaultdict(list)
        for box in sorted(boxes):
            merged[box[:axis], box[axis + 1 :]] += box[axis]
        boxes = {(*before, tuple(values), *after) for (before, after), values in merged.items()}
    return [dict(zip(names, map(list, box))) for box in sorted(boxes)]


def separation(results: Sequence[Result]) -> str:
    """The fewest axes whose values tell every serious finding from the other cases.

    Where none is serious, it is the minor findings that are told from the rest.
    """
    judged = [result for result in results if result.verdict != "unsupported"]
    axes = varying(judged)
    serious = any(result.is_serious for result in judged)
    backend = "the backend that ran" if any("backend" in r.case.axes for r in judged) else "backend"
    rows = [({**settings(r), backend: r.backend}, r.is_serious if serious else r.is_finding) for r in judged]
    failing, passing = ([row for row, failed in rows if failed == side] for side in (True, False))
    if not failing or not passing:
        return f"No value of {_join(list(axes), 'or')} avoids it." if failing and axes else ""
    backends = list(dict.fromkeys(result.backend for result in judged))
    if all(backends) and len(backends) > 1:  # no axis, but often the simplest explanation
        axes[backend] = backends
    for size in range(1, MOST_AXES + 1):
        found = []
        for names in itertools.combinations(axes, size):
            bad = {tuple(row.get(name, "-") for name in names) for row in failing}
            if all(tuple(row.get(name, "-") for name in names) not in bad for row in passing):
                found.append(_rules(names, bad))
        if found:
            rules = min(found, key=lambda rules: sum(len(v) for rule in rules for v in rule.values()))
            which = _join(list(rules[0]), "and")
            subject = f"The axis {which} separates" if size == 1 else f"The axes {which} separate"
            if len(rules) > MOST_RULES:
                return f"{subject} them."
            conditions = (
                " and ".join(
                    f"{name} is {_join(v, 'or')}" for name, v in rule.items() if len(v) < len(axes[name])
                )
                for rule in rules
            )
            return f"{subject} them: it fails when {', or when '.join(conditions)}."
    shared = [
        phrase(name, failing[0][name])
        for name in axes
        if {r.get(name) for r in failing} == {failing[0].get(name, "")}
    ]
    return f"All of them have {_join(shared, 'and')}." if shared else "No few axes separate them."
