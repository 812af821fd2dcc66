"""What tells the failing cases of a run from the passing ones."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized

from rocmlab.model.case import DEFAULT
from rocmlab.model.record import settings, varying_settings
from rocmlab.model.result import FILES_DIFFER, Result
from rocmlab.model.words import join_words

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

_ValuesByAxis = dict[str, list[str]]
_Settings = dict[str, str]  # of one result
_Box = tuple[tuple[str, ...], ...]  # the values of each axis


def _join(words: Sequence[str], last: str) -> str:
    """Return the first few words as a list in a sentence, with `last` before the final one."""
    if len(words) > 5:
        words = [*words[:4], f"{len(words) - 4} more"]
    return join_words(words, last)


def _library(results: Sequence[Result]) -> str:
    """Return the name of the library that `vendor` switches, as far as the backends tell."""
    named = (name for word, name in _LIBRARIES.items() for result in results if word in result.backend)
    return next(named, "MIOpen (or cuDNN, or oneDNN)")


def _condition(name: str, values: Sequence[str], library: str) -> str:
    """Return a clause which says that an axis has one of these values."""
    if name == "values":
        kinds = [_INPUTS.get(value, f'of the kind "{value}"') for value in values]
        return f"the inputs are {_join(kinds, 'or')}"
    if name == _RAN_ON:
        kernels = [
            "torch's own kernels" if backend == "native" else _LIBRARIES.get(backend, backend)
            for backend in values
        ]
        return f"it runs on {_join(kernels, 'or')}"
    if name == "vendor":
        return f"{library} is {_join(['left on' if value == DEFAULT else value for value in values], 'or')}"
    return f"{name} is {_join(values, 'or')}"


def _nouns(names: Iterable[str], library: str, last: str) -> str:
    """Return the names of some axes as a list in a sentence."""
    plain = {"values": "the kind of input", "vendor": f"the use of {library}"}
    return _join([plain.get(name, name) for name in names], last)


def _rules(names: Sequence[str], failing: set[tuple[str, ...]]) -> list[_ValuesByAxis]:
    """Merge the failing combinations into as few products of values as is easy."""
    boxes: set[_Box] = {tuple((value,) for value in combination) for combination in failing}
    for axis in range(len(names)):
        merged: defaultdict[tuple[_Box, _Box], list[str]] = defaultdict(list)
        for box in sorted(boxes):
            merged[box[:axis], box[axis + 1 :]] += box[axis]
        boxes = {(*before, tuple(values), *after) for (before, after), values in merged.items()}
    return [dict(zip(names, map(list, box))) for box in sorted(boxes)]


def _simplest_rules(
    axes: Iterable[str], failing: Sequence[_Settings], passing: Sequence[_Settings]
) -> list[_ValuesByAxis]:
    """Return the rules, over as few axes as will do, that hold for each failing case and no passing one."""
    for size in range(1, MOST_AXES + 1):
        explanations = []
        for names in itertools.combinations(axes, size):
            bad = {tuple(case.get(name, "-") for name in names) for case in failing}
            if all(tuple(case.get(name, "-") for name in names) not in bad for case in passing):
                explanations.append(_rules(names, bad))
        if explanations:
            return min(explanations, key=_count_values)
    return []


def _count_values(rules: Sequence[_ValuesByAxis]) -> int:
    return sum(len(values) for rule in rules for values in rule.values())


def _rules_in_words(rules: Sequence[_ValuesByAxis], axes: Mapping[str, Sized], library: str) -> str:
    """Return rules as a sentence. A condition that holds for every value of its axis is left out."""
    decide = _DECIDE[len(rules[0]) - 1]
    if len(rules) > MOST_RULES:
        return f"{decide}: {_nouns(rules[0], library, 'and')}."
    clauses = []
    for rule in rules:
        narrowed = {name: values for name, values in rule.items() if len(values) < len(axes[name])}
        clauses.append(" and ".join(_condition(name, values, library) for name, values in narrowed.items()))
    return f"{decide}: it fails when {', or when '.join(clauses)}."


def what_decides(results: Sequence[Result]) -> str:
    """Return a sentence on the fewest axes whose values tell every serious finding from the other cases.

    Where none is serious, it is the minor findings that are told from the rest.
    """
    if any(result.details.get(FILES_DIFFER) for result in results):
        return "The runs did not all start from the same files, so no setting can be blamed."
    judged = [result for result in results if result.verdict != "unsupported"]
    axes, library = varying_settings(judged), _library(judged)
    any_serious = any(result.is_serious for result in judged)
    failing: list[_Settings] = []
    passing: list[_Settings] = []
    for result in judged:
        fails = result.is_serious if any_serious else result.is_finding
        (failing if fails else passing).append({**settings(result), _RAN_ON: result.backend})
    if not failing:
        return ""
    if not passing:
        return f"Changing {_nouns(axes, library, 'or')} does not avoid it." if axes else ""
    backends = list(dict.fromkeys(result.backend for result in judged))
    if all(backends) and len(backends) > 1:  # no axis, but often the simplest explanation
        axes[_RAN_ON] = backends
    if rules := _simplest_rules(axes, failing, passing):
        return _rules_in_words(rules, axes, library)
    shared = [
        _condition(name, [failing[0][name]], library)
        for name in axes
        if {case.get(name) for case in failing} == {failing[0].get(name, "")}
    ]
    return f"In all of them, {_join(shared, 'and')}." if shared else "No simple rule tells which fail."
