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

from rocmlab.model.case import Case, phrase
from rocmlab.model.record import RunRecord, name_of, settings, unlike
from rocmlab.model.result import Known, Result
from rocmlab.ops import operators
from rocmlab.ops.core.suspects import CHANNELS_LAST, Suspect, mixed_layouts, on_axis

MOST_TRAITS, LONGEST_TRAIT = 4, 60
USUAL = 0.6  # a setting that this share of the other cases has too says nothing about a group
RISK = 2  # where no case differs only in the suspect, it must make the symptom this many times as frequent
_GRADIENTS, _FORWARD = "wrong gradients", "wrong values"

_ANY = Suspect("", lambda case: True, {})
_HALF = on_axis("16-bit data", "dtype", ("float16", "bfloat16"), "float32")
# The rarer a thing is in real models, the earlier it stands. An operator's own go between these two lists.
_RAREST = (
    on_axis("NaN input", "values", ("nan",), "normal"),
    on_axis("huge values", "values", ("huge",), "normal"),
)
_RARE = (
    Suspect("unusual strides", lambda case: bool(case.get("strides")), {"strides": None}),
    _HALF._replace(gradients_only=True),
    mixed_layouts("grad_layout"),
    on_axis("strided input", "layout", ("strided",), "contiguous"),
    CHANNELS_LAST,
    _HALF,
    on_axis("inputs that barely vary around their mean", "values", ("offset", "constant"), "normal"),
)


@dataclass(frozen=True)
class Group:
    title: str
    results: tuple[Result, ...]  # the serious ones first

    @property
    def is_serious(self) -> bool:
        return self.results[0].is_serious

    @property
    def known(self) -> Known | None:
        return self.results[0].known


class _Symptom(NamedTuple):
    words: str
    minor: bool = False


def _suspects(op: str) -> list[Suspect]:
    spec = operators().get(op)  # a run file may name any
    own = {suspect.words: suspect for suspect in spec.suspects} if spec else {}
    generic = {suspect.words for suspect in (*_RAREST, *_RARE)}
    added = [suspect for words, suspect in own.items() if words not in generic]
    return [own.get(suspect.words, suspect) for suspect in (*_RAREST, *added, *_RARE)]


def _symptom(result: Result) -> _Symptom:
    if not result.is_finding:
        return _Symptom("")
    if result.verdict == "error":
        return _Symptom(re.sub(r"(?<![\w.])\d+(?![\dx])", "N", result.message))
    if result.verdict != "wrong":
        return _Symptom(result.message)
    first = (*result.failed_checks, "result")[0]
    if first == "upstream":
        words = f"upstream's comparison fails, and the side at fault is: {result.details.get('guilty')}"
    else:  # the output and the statistics go wrong together, and which is over its budget first is chance
        words = _GRADIENTS if first.startswith("grad_") else "wrong layout" if first == "layout" else _FORWARD
    return _Symptom(words, result.is_minor)


class _Evidence:
    """The results of one operator on one backend."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.symptoms = {result.case: _symptom(result) for result in results}
        self._suspects = _suspects(results[0].case.op)
        self._risky: dict[tuple[str, str, _Symptom], bool] = {}

    def _raises_risk(self, suspect: Suspect, among: Suspect, symptom: _Symptom) -> bool:
        key = suspect.words, among.words, symptom
        if key not in self._risky:
            sides: tuple[list[bool], list[bool]] = ([], [])
            for case in filter(among.present, self.symptoms):
                sides[suspect.present(case)].append(self.symptoms[case] == symptom)
            without, with_it = (sum(side) / max(1, len(side)) for side in sides)
            # With nothing to compare, another suspect clears nobody, and a trait of every case is no suspect.
            self._risky[key] = with_it >= RISK * without if sides[0] else among is not _ANY
        return self._risky[key]

    def suspect(self, case: Case) -> str:
        symptom = self.symptoms[case]
        for suspect in self._suspects:
            if (suspect.gradients_only and symptom.words != _GRADIENTS) or not suspect.present(case):
                continue
            axes = {name: suspect.without.get(name, value) for name, value in case.axes.items()}
            twin = Case(case.op, {name: v for name, v in axes.items() if v is not None}, case.env)
            if suspect.present(twin) or twin not in self.symptoms:
                others = (other for other in (_ANY, *self._suspects) if other.present(case))
                if all(self._raises_risk(suspect, other, symptom) for other in others):
                    return suspect.words
            elif self.symptoms[twin] == symptom:
                return self.suspect(twin)
            else:
                return suspect.words
        return ""


def _size(results: Sequence[Result]) -> str:
    return "1 case" if len(results) == 1 else f"{len(results):,} cases"


def _traits(results: Sequence[Result], peers: Sequence[Result]) -> list[str]:
    """The settings that all of `results` have, and few of their other `peers`."""
    inside, rows = set(map(id, results)), [settings(result) for result in results]
    others = [settings(result) for result in peers if id(result) not in inside]
    return [
        f"values={value}" if name == "values" else phrase(name, value)  # "all normal" would reassure
        for name, value in rows[0].items()
        if len(value) <= LONGEST_TRAIT
        and all(row.get(name) == value for row in rows)
        and sum(row.get(name) == value for row in others) < USUAL * len(others)
    ]


def _title(suspect: str, results: Sequence[Result], peers: Sequence[Result]) -> str:
    first = results[0]
    symptom = _symptom(first).words
    if symptom == _FORWARD:
        symptom = "wrong " + Counter((*r.failed_checks, "result")[0] for r in results).most_common(1)[0][0]
    traits = _traits(results, peers)[:MOST_TRAITS] if len(results) > 1 else []
    shared = f", all {', '.join(traits)}" if traits else ""
    where = f"{name_of(first.case)} on {first.backend}" if first.backend else name_of(first.case)
    return f"{where}: {symptom}{suspect and f' with {suspect}'} ({_size(results)}{shared})"


def _known_title(known: Known, results: Sequence[Result]) -> str:
    minor = sum(result.is_minor for result in results)
    mixed = f", {minor:,} of them minor" if 0 < minor < len(results) else ""
    return f"{known.title.rstrip('.')} ({_size(results)}{mixed}; {known})"


def by_cause(run: RunRecord) -> list[Group]:
    """The serious groups, then the minor ones, and of each the largest first."""
    peers, judged = defaultdict(list), defaultdict(list)
    # Findings come last, so that they count where another machine passed the same case.
    for result in sorted(run.results, key=lambda result: result.is_finding):
        peers[name_of(result.case)].append(result)
        if result.verdict != "unsupported":
            judged[name_of(result.case), result.backend].append(result)
    evidence = {path: _Evidence(results) for path, results in judged.items() if not unlike(results)}
    found: defaultdict[tuple[Hashable, str], list[Result]] = defaultdict(list)
    for result in run.findings:
        path, suspect = (name_of(result.case), result.backend), ""
        if result.known:
            found[result.known.id, ""].append(result)
            continue
        if result.depends_on:
            suspect = "earlier cases"
        elif result.verdict == "wrong" and path in evidence:
            suspect = evidence[path].suspect(result.case)
        found[(path, _symptom(result)), suspect].append(result)
    groups = []
    for (_, suspect), results in found.items():
        first = results[0]
        if first.known:
            title = _known_title(first.known, results)
        else:
            title = _title(suspect, results, peers[name_of(first.case)])
        groups.append(Group(f"Minor: {title}" if first.is_minor else title, tuple(results)))
    return sorted(groups, key=lambda group: (not group.is_serious, -len(group.results)))
