"""Findings grouped by likely cause, so that one fault is not listed a hundred times.

The findings of a known fault are one group. The others, of one operator, backend, symptom and impact, are
split by their first suspect. A suspect is cleared if the case fails alike without it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rocmlab.model.case import Case, format_setting
from rocmlab.model.record import RunRecord, are_different_calls, name_of, settings
from rocmlab.model.result import Known, Result
from rocmlab.ops import operators
from rocmlab.ops.core.simplify import CHANNELS_LAST, UnusualFeature, axis_feature, mixed_layouts

MOST_TRAITS, LONGEST_TRAIT = 4, 60
USUAL = 0.6  # a setting that this share of the other cases has too says nothing about a group
RISK = 2  # where no case differs only in the suspect, it must make the symptom this many times as frequent
_GRADIENTS, _FORWARD = "wrong gradients", "wrong values"

_ANY = UnusualFeature("", lambda case: True, {})
_HALF = axis_feature("16-bit data", "dtype", ("float16", "bfloat16"), "float32")
# The rarer a thing is in real models, the earlier it stands. An operator's own go between these two lists.
_RAREST = (
    axis_feature("NaN input", "values", ("nan",), "normal"),
    axis_feature("huge values", "values", ("huge",), "normal"),
)
_RARE = (
    UnusualFeature("unusual strides", lambda case: bool(case.get("strides")), {"strides": None}),
    _HALF._replace(gradients_only=True),
    mixed_layouts("grad_layout"),
    axis_feature("strided input", "layout", ("strided",), "contiguous"),
    CHANNELS_LAST,
    _HALF,
    axis_feature("inputs that barely vary around their mean", "values", ("offset", "constant"), "normal"),
)


@dataclass(frozen=True)
class Group:
    """Findings with one likely cause."""

    title: str
    results: tuple[Result, ...]  # the serious ones first

    @property
    def is_serious(self) -> bool:
        """Whether any of its findings is serious."""
        return self.results[0].is_serious

    @property
    def known(self) -> Known | None:
        """The known fault that its findings are, if they are one."""
        return self.results[0].known


class _FailureKind(NamedTuple):
    """How a result failed, in words that leave out its numbers."""

    words: str
    minor: bool = False


def _suspects(op: str) -> list[UnusualFeature]:
    """Return the suspects for an operator's findings, the rarest in real models first."""
    spec = operators().get(op)  # a run file may name any
    operators_own = {suspect.words: suspect for suspect in spec.unusual_features} if spec else {}
    generic = {suspect.words for suspect in (*_RAREST, *_RARE)}
    added = [suspect for words, suspect in operators_own.items() if words not in generic]
    return [operators_own.get(suspect.words, suspect) for suspect in (*_RAREST, *added, *_RARE)]


def _failure_kind(result: Result) -> _FailureKind:
    if not result.is_finding:
        return _FailureKind("")
    if result.verdict == "error":
        return _FailureKind(re.sub(r"(?<![\w.])\d+(?![\dx])", "N", result.message))
    if result.verdict != "wrong":
        return _FailureKind(result.message)
    first = (*result.failed_checks, "result")[0]
    if first == "upstream":
        words = f"upstream's comparison fails, and the side at fault is: {result.details.get('guilty')}"
    elif first.startswith("grad_"):
        words = _GRADIENTS
    elif first == "layout":
        words = "wrong layout"
    else:  # the output and the statistics go wrong together, and which is over its budget first is chance
        words = _FORWARD
    return _FailureKind(words, result.is_minor)


class _SuspectFinder:
    """Tells from the results of one operator on one backend what in a case makes it fail."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.kinds = {result.case: _failure_kind(result) for result in results}
        self._suspects = _suspects(results[0].case.op)
        self._risky: dict[tuple[str, str, _FailureKind], bool] = {}

    def _share_with(self, kind: _FailureKind, cases: Sequence[Case]) -> float:
        """Return the share of these cases that fail in this way."""
        return sum(self.kinds[case] == kind for case in cases) / max(1, len(cases))

    def _raises_risk(self, suspect: UnusualFeature, among: UnusualFeature, kind: _FailureKind) -> bool:
        """Return whether `suspect` makes this failure more frequent in the cases that have `among`."""
        key = suspect.words, among.words, kind
        if key not in self._risky:
            cases = list(filter(among.is_present, self.kinds))
            with_it = [case for case in cases if suspect.is_present(case)]
            without = [case for case in cases if not suspect.is_present(case)]
            if without:
                self._risky[key] = self._share_with(kind, with_it) >= RISK * self._share_with(kind, without)
            else:  # another suspect then clears nobody, and a trait of every case is no suspect
                self._risky[key] = among is not _ANY
        return self._risky[key]

    def first_suspect(self, case: Case) -> str:
        """Return the words of the first suspect in a failing case that the other results do not clear."""
        kind = self.kinds[case]
        for suspect in self._suspects:
            if (suspect.gradients_only and kind.words != _GRADIENTS) or not suspect.is_present(case):
                continue
            axes = {name: suspect.without.get(name, value) for name, value in case.axes.items()}
            cleared = Case(
                case.op, {name: value for name, value in axes.items() if value is not None}, case.env
            )
            if suspect.is_present(cleared) or cleared not in self.kinds:
                others = (other for other in (_ANY, *self._suspects) if other.is_present(case))
                if all(self._raises_risk(suspect, other, kind) for other in others):
                    return suspect.words
            elif self.kinds[cleared] == kind:
                return self.first_suspect(cleared)
            else:
                return suspect.words
        return ""


def _size(results: Sequence[Result]) -> str:
    return "1 case" if len(results) == 1 else f"{len(results):,} cases"


def _shared_settings(results: Sequence[Result], peers: Sequence[Result]) -> list[str]:
    """Return the settings that all of `results` have, and few of their other `peers`."""
    inside, rows = set(map(id, results)), [settings(result) for result in results]
    others = [settings(result) for result in peers if id(result) not in inside]
    return [
        f"values={value}" if name == "values" else format_setting(name, value)  # "all normal" would reassure
        for name, value in rows[0].items()
        if len(value) <= LONGEST_TRAIT
        and all(row.get(name) == value for row in rows)
        and sum(row.get(name) == value for row in others) < USUAL * len(others)
    ]


def _title(suspect: str, results: Sequence[Result], peers: Sequence[Result]) -> str:
    first = results[0]
    kind = _failure_kind(first).words
    if kind == _FORWARD:
        kind = (
            "wrong "
            + Counter((*result.failed_checks, "result")[0] for result in results).most_common(1)[0][0]
        )
    settings_in_common = _shared_settings(results, peers)[:MOST_TRAITS] if len(results) > 1 else []
    shared = f", all {', '.join(settings_in_common)}" if settings_in_common else ""
    where = f"{name_of(first.case)} on {first.backend}" if first.backend else name_of(first.case)
    if suspect:
        kind += f" with {suspect}"
    return f"{where}: {kind} ({_size(results)}{shared})"


def _known_title(known: Known, results: Sequence[Result]) -> str:
    minor = sum(result.is_minor for result in results)
    mixed = f", {minor:,} of them minor" if 0 < minor < len(results) else ""
    return f"{known.title.rstrip('.')} ({_size(results)}{mixed}; {known})"


def by_cause(run: RunRecord) -> list[Group]:
    """Group a run's findings by their likely cause. Serious groups come first, and then the largest."""
    peers, judged = defaultdict(list), defaultdict(list)
    # Findings come last, so that they count where another machine passed the same case.
    for result in sorted(run.results, key=lambda result: result.is_finding):
        peers[name_of(result.case)].append(result)
        if result.verdict != "unsupported":
            judged[name_of(result.case), result.backend].append(result)
    finders = {
        path: _SuspectFinder(results) for path, results in judged.items() if not are_different_calls(results)
    }
    grouped: defaultdict[tuple[Hashable, str], list[Result]] = defaultdict(list)
    for result in run.findings:
        path, suspect = (name_of(result.case), result.backend), ""
        if result.known:
            grouped[result.known.id, ""].append(result)
            continue
        if result.depends_on:
            suspect = "earlier cases"
        elif result.verdict == "wrong" and path in finders:
            suspect = finders[path].first_suspect(result.case)
        grouped[(path, _failure_kind(result)), suspect].append(result)
    groups = []
    for (_, suspect), results in grouped.items():
        first = results[0]
        if first.known:
            title = _known_title(first.known, results)
        else:
            title = _title(suspect, results, peers[name_of(first.case)])
        groups.append(Group(f"Minor: {title}" if first.is_minor else title, tuple(results)))
    return sorted(groups, key=lambda group: (not group.is_serious, -len(group.results)))
