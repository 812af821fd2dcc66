"""What tells the failing cases of a run from the passing ones."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rocmlab.model.case import DEFAULT
from rocmlab.model.record import settings, varying
from rocmlab.model.result import FILES_DIFFER, Result

MOST_AXES = 3  # in one explanation; more is a list of cases, not a cause
MOST_RULES = 3
_DECIDE = ("One thing decides", "Two things decide", "Three things decide")
_RAN_ON = "the backend that ran"
_INPUTS = {  # the usual `values`, after "the inputs are"
    "normal": "normally distributed",
    "uniform": "evenly distributed",
    "offset": "far from zero",
    "constant": "constant in each channel",
    "huge": "huge",
    "nan": "spoilt by a NaN",
}
_LIBRARIES = {"miopen": "MIOpen", "cudnn": "cuDNN", "onednn": "oneDNN", "mkldnn": "oneDNN"}

Rule = dict[str, list[str]]
_Box = tuple[tuple[str, ...], ...]  # the values of each axis


def _join(words: Sequence[str], last: str) -> str:
    shown = [*words[:4], f"{len(words) - 4} more"] if len(words) > 5 else list(words)
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else shown[0]


def _library(results: Sequence[Result]) -> str:
    """What `vendor` switches, as far as the backends tell."""
    named = (name for word, name in _LIBRARIES.items() for result in results if word in result.backend)
    return next(named, "MIOpen (or cuDNN, or oneDNN)")


def _condition(name: str, values: Sequence[str], library: str) -> str:
    if name == "values":
        kinds = [_INPUTS.get(value, f'of the kind "{value}"') for value in values]
        return f"the inputs are {_join(kinds, 'or')}"
    if name == _RAN_ON:
        kernels = ["torch's own kernels" if one == "native" else _LIBRARIES.get(one, one) for one in values]
        return f"it runs on {_join(kernels, 'or')}"
    if name == "vendor":
        return f"{library} is {_join(['left on' if value == DEFAULT else value for value in values], 'or')}"
    return f"{name} is {_join(values, 'or')}"


def _nouns(names: Iterable[str], library: str, last: str) -> str:
    plain = {"values": "the kind of input", "vendor": f"the use of {library}"}
    return _join([plain.get(name, name) for name in names], last)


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
    if any(result.details.get(FILES_DIFFER) for result in results):
        return "The runs did not all start from the same files, so no setting can be blamed."
    judged = [result for result in results if result.verdict != "unsupported"]
    axes = varying(judged)
    serious = any(result.is_serious for result in judged)
    rows = [({**settings(r), _RAN_ON: r.backend}, r.is_serious if serious else r.is_finding) for r in judged]
    failing, passing = ([row for row, failed in rows if failed == side] for side in (True, False))
    library = _library(judged)
    if not failing or not passing:
        return f"Changing {_nouns(axes, library, 'or')} does not avoid it." if failing and axes else ""
    backends = list(dict.fromkeys(result.backend for result in judged))
    if all(backends) and len(backends) > 1:  # no axis, but often the simplest explanation
        axes[_RAN_ON] = backends
    for size in range(1, MOST_AXES + 1):
        found = []
        for names in itertools.combinations(axes, size):
            bad = {tuple(row.get(name, "-") for name in names) for row in failing}
            if all(tuple(row.get(name, "-") for name in names) not in bad for row in passing):
                found.append(_rules(names, bad))
        if found:
            rules = min(found, key=lambda rules: sum(len(v) for rule in rules for v in rule.values()))
            if len(rules) > MOST_RULES:
                return f"{_DECIDE[size - 1]}: {_nouns(rules[0], library, 'and')}."
            conditions = (
                " and ".join(_condition(n, v, library) for n, v in rule.items() if len(v) < len(axes[n]))
                for rule in rules
            )
            return f"{_DECIDE[size - 1]}: it fails when {', or when '.join(conditions)}."
    shared = [
        _condition(name, [failing[0][name]], library)
        for name in axes
        if {r.get(name) for r in failing} == {failing[0].get(name, "")}
    ]
    return f"In all of them, {_join(shared, 'and')}." if shared else "No simple rule tells which fail."
