"""Comparing two runs layer by layer: where they part, and whether anything but a fault explains that.

The difference of two tensors is the distance between them, over the larger one's size. Tensors that are apart
pass that on, so each belongs to a *parting*: a call whose inputs agreed and whose output did not.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rocmlab.investigation.analysis.layer_matching import computed_places, is_input, match_tensors
from rocmlab.model import layer_trace as roles
from rocmlab.model.layer_trace import NARROW, LayerTrace, TracedTensor

# What the other run is.
REPEAT, FLOAT32, ELSEWHERE = "repeat", "float32", "elsewhere"
# Why two runs part. Only the first may be a fault.
UNEXPLAINED = "unexplained"  # the call has added far more than its inputs' difference and rounding explain
CHOICE = "choice"  # a tie or a sample went the other way
DRAWN = "drawn"  # they drew other random numbers
INPUT = "input"  # they were given other numbers
DRIFT = "drift"  # rounding has added up, or has grown step by step as in chaos

# Tensors that differ by more than this are apart. A healthy 16-bit model's stay below a few percent of
# float32's, and TF32 gives a tenth of a percent.
APART_FROM_FLOAT32, APART_IN_16_BITS, APART_IN_32_BITS = 0.05, 0.03, 0.005
GROWTH = 20  # a healthy call's output differs by less than this many times what its inputs do
COARSE = 0.1  # the least difference from float32 for which a dtype is blamed
ROUNDED = 0.006  # and the most by which the inputs may differ then: a few roundings to bfloat16
FAINT = 0.015  # a parting is followed through tensors that differ by this much, since it may grow again
STEEP_APART = 0.3  # the least difference for which a call is blamed that makes differences larger by design
CANCELLED = 0.03  # a gradient that is this small beside the one before it may be nothing but rounding
FEW = 16  # numbers. So few may all be near zero by chance, and then differ by any share
LEAST_COMPARED = 0.5  # of the tensors, unless a choice, a draw or drift accounts for the rest
FARTHEST_BACK = 200  # unmatched tensors that are looked through, for a call's inputs


@dataclass(eq=False)
class Parting:
    """A call at which two runs part, and what became of that."""

    why: str
    place: int  # in our trace
    tensor: TracedTensor
    difference: float  # of its output
    fed: float  # the largest difference of its inputs
    results: dict[int, float] = field(default_factory=dict)  # the differences of those that it has reached
    followers: int = 0  # the tensors that are apart because of it, with its own


class ComparedTensor(NamedTuple):
    """A tensor of our run, its difference from the other run's, and the parting that it belongs to."""

    place: int
    tensor: TracedTensor
    difference: float
    parting: Parting | None


@dataclass(frozen=True)
class LayerComparison:
    """How our run compares with another one."""

    kind: str  # REPEAT, FLOAT32 or ELSEWHERE
    other: str  # the other run, in words
    tensors: tuple[ComparedTensor, ...]  # those that both runs have
    partings: tuple[Parting, ...]
    computed: int  # how many tensors our run has
    results: Mapping[int, float]  # the difference of each result that both have, but for gradients

    @property
    def fault(self) -> Parting | None:
        """The first parting that nothing explains. Against float32, it must also have reached a result."""
        unexplained = (parting for parting in self.partings if parting.why == UNEXPLAINED)
        return next((p for p in unexplained if p.results or self.kind != FLOAT32), None)

    @property
    def agreeing(self) -> int:
        """How many tensors are the same in both runs, but for rounding."""
        return sum(compared.parting is None for compared in self.tensors)

    @property
    def largest_agreeing(self) -> float:
        """The largest difference among those."""
        return max((compared.difference for compared in self.tensors if not compared.parting), default=0.0)

    @property
    def lasting_parting(self) -> Parting | None:
        """The first parting after which results differ, or many tensors. Most others end at the next call."""
        many = max(FEW, len(self.tensors) // 100)
        shown = (p for p in self.partings if p.followers >= many or p.results.keys() & self.results.keys())
        return next(shown, None)

    @property
    def gap(self) -> str:
        """Why a comparison that has found no fault says too little, as a clause. Empty if it says enough."""
        if self.fault or self.agreeing >= max(1, LEAST_COMPARED * self.computed):
            return ""
        lasting = max(self.partings, key=lambda parting: parting.followers, default=None)
        if lasting and lasting.why in (INPUT, DRAWN):
            site, how = lasting.tensor.step.site, "was given" if lasting.why == INPUT else "drew"
            where = site.line or site.module
            return f"{self.other} {how} other numbers from {where} on, so little could be compared"
        if lasting and self.agreeing and len(self.tensors) >= LEAST_COMPARED * self.computed / 5:
            return ""
        return f"{self.other} has too few layers in common with this one"


def _size(tensor: TracedTensor) -> float:
    return math.hypot(*tensor.fingerprint)


def difference_between(ours: TracedTensor, theirs: TracedTensor) -> float:
    """Return how much two tensors differ. Whole numbers are the same, or endlessly far apart."""
    if ours.key != theirs.key or bool(ours.fingerprint) != bool(theirs.fingerprint):
        return math.inf
    if not ours.fingerprint:
        return 0.0 if ours.checksum == theirs.checksum else math.inf
    distance = math.dist(ours.fingerprint, theirs.fingerprint)
    return distance and distance / max(_size(ours), _size(theirs))


class _CallInputs(NamedTuple):
    """What a call was computed from, with unmatched tensors looked through."""

    matched: set[int]
    given: list[TracedTensor]
    roles: set[str]  # of the call, and of the unmatched ones


def _inputs_of(trace: LayerTrace, place: int, matched: Mapping[int, int]) -> _CallInputs | None:
    """Return a call's inputs, or None if they lie too far back."""
    found = _CallInputs(set(), [], {trace.tensors[place].step.role})
    waiting, seen = list(trace.tensors[place].sources), set()
    while waiting:
        if (source := waiting.pop()) in seen:
            continue
        seen.add(source)
        tensor = trace.tensors[source]
        if source in matched:
            found.matched.add(source)
        elif is_input(tensor):
            found.given.append(tensor)
        elif len(seen) > FARTHEST_BACK:
            return None
        else:
            found.roles.add(tensor.step.role)
            waiting += tensor.sources
    return found


class _Comparer:
    """Goes through the matched tensors in order, and gives each that is apart its parting."""

    def __init__(self, ours: LayerTrace, theirs: LayerTrace, kind: str) -> None:
        self.ours, self.theirs, self.kind = ours, theirs, kind
        self.matches = match_tensors(ours, theirs)
        self.matches_back = {their: our for our, their in self.matches.items()}
        self.compared: dict[int, ComparedTensor] = {}
        self.partings: list[Parting] = []
        self.differences: dict[int, float] = {}  # of the tensors that are apart, each finite
        self.touched: dict[int, Parting] = {}  # the tensors in which an unexplained parting shows
        self.other_tokens: Parting | None = None  # the parting since which the runs have had other tokens

    def compare_all(self) -> None:
        for place, other in self.matches.items():
            tensor, parting = self.ours.tensors[place], None
            difference = difference_between(tensor, self.theirs.tensors[other])
            if difference > self._apart_from(tensor):
                # Once the runs have looked up other tokens, nothing after that can be compared.
                has_other_key = tensor.key != self.theirs.tensors[other].key
                parting = (has_other_key and self.other_tokens) or self._parting_of(place, difference)
                self.other_tokens = parting if has_other_key else None
                self._follow(parting, place, difference)
            elif difference > FAINT and self.kind == FLOAT32 and (faint := self._faint_parting(place)):
                self.touched[place] = faint
            self.compared[place] = ComparedTensor(place, tensor, difference, parting)

    def _follow(self, parting: Parting, place: int, difference: float) -> None:
        """Count a tensor among a parting's followers. Whole numbers differ as much as what chose them."""
        if math.isinf(difference):
            sources = (
                self.differences[source]
                for source in self.ours.tensors[place].sources
                if source in self.differences
            )
            difference = max(sources, default=0.0)
        self.differences[place] = difference
        parting.followers += 1
        if parting.why == UNEXPLAINED:
            self.touched[place] = parting
        if place in self.ours.results:
            parting.results[place] = difference

    def _faint_parting(self, place: int) -> Parting | None:
        """Return the unexplained parting that still shows in one of a call's inputs, if only faintly."""
        return next(filter(None, map(self.touched.get, self.ours.tensors[place].sources)), None)

    def _apart_from(self, tensor: TracedTensor) -> float:
        if self.kind == FLOAT32:
            return APART_FROM_FLOAT32
        return APART_IN_16_BITS if tensor.dtype in NARROW else APART_IN_32_BITS

    def _parting_of(self, place: int, difference: float) -> Parting:
        """Return the parting that a tensor follows from, or a new one that begins with it."""
        tensor, other = self.ours.tensors[place], self.theirs.tensors[self.matches[place]]
        ours = _inputs_of(self.ours, place, self.matches)
        theirs = _inputs_of(self.theirs, self.matches[place], self.matches_back)
        sources = [self.compared[source] for source in ours.matched] if ours else []
        worst = max(sources, key=lambda source: (bool(source.parting), source.difference), default=None)
        if worst and worst.parting:
            return (worst.parting.why == DRIFT and self._faint_parting(place)) or worst.parting

        fed = worst.difference if worst else 0.0
        if not (ours and theirs) or {self.matches[source] for source in ours.matched} != theirs.matched:
            why = DRIFT  # the runs came here by different ways, so nothing is known of the inputs
        else:
            why, fed = self._why_apart(place, difference, fed, ours, theirs)
        if tensor.key != other.key:
            why = INPUT
        if why == DRIFT and self.kind == FLOAT32 and (faint := self._faint_parting(place)):
            return faint
        self.partings.append(Parting(why, place, tensor, difference, fed))
        return self.partings[-1]

    def _why_apart(
        self, place: int, difference: float, fed: float, ours: _CallInputs, theirs: _CallInputs
    ) -> tuple[str, float]:
        """Return why a call's output is apart though no earlier tensor is, and its inputs' difference."""
        tensor, other = self.ours.tensors[place], self.theirs.tensors[self.matches[place]]
        for given in ours.given:
            alike = (difference_between(given, their) for their in theirs.given if their.size == given.size)
            fed = max(fed, nearest := min(alike, default=math.inf))
            if nearest > self._apart_from(given):
                return DRIFT if given.step.role == roles.UPDATED else INPUT, fed
        on_the_way = ours.roles | theirs.roles
        if roles.DRAW in on_the_way:
            return CHOICE if tensor.sources and not tensor.fingerprint else DRAWN, fed
        if tensor.constants != other.constants and tensor.step.name == other.step.name:
            return INPUT, fed
        if not tensor.fingerprint:
            return CHOICE, fed
        if self.kind == FLOAT32 and (added := self._fed_to_running_sum(place)) is not None:
            # Its own last value is the layer's doing, and it has come this far in many small steps.
            return UNEXPLAINED if difference > GROWTH / 4 * added else DRIFT, added
        is_unexplained = difference > GROWTH * fed and self._may_be_blamed(place, difference, fed, on_the_way)
        return UNEXPLAINED if is_unexplained else DRIFT, fed

    def _fed_to_running_sum(self, place: int) -> float | None:
        """Return the difference of what a call adds to its own last output. None if it does no such thing."""
        tensor = self.ours.tensors[place]
        own = [source for source in tensor.sources if self.ours.tensors[source].step == tensor.step]
        if tensor.step.role != roles.ADDS or tensor.step.backward or len(own) != 1 or tensor.turn < FEW:
            return None
        added = (self.compared[s].difference for s in tensor.sources if s not in own and s in self.compared)
        return max(added, default=0.0)

    def _may_be_blamed(self, place: int, difference: float, fed: float, on_the_way: set[str]) -> bool:
        """Return whether a healthy call of this kind could not have made its inputs' difference so large."""
        tensor, other = self.ours.tensors[place], self.theirs.tensors[self.matches[place]]
        step = tensor.step
        if step.role == roles.PART or (roles.FREE in on_the_way and (fed or self.kind == FLOAT32)):
            return False
        if fed and tensor.size < FEW and any(self.ours.tensors[s].size > tensor.size for s in tensor.sources):
            return False
        if self.kind == FLOAT32:
            # Many gradients are zero in theory, and so all noise. One that has underflowed is too small.
            is_noise = step.backward and _size(tensor) > _size(other) / 2
            return fed < ROUNDED and difference > COARSE and roles.STEEP not in on_the_way and not is_noise
        before = _size(self.ours.tensors[tensor.sources[0]]) if tensor.sources else 0.0
        if step.backward and max(_size(tensor), _size(other)) < CANCELLED * before:
            return False
        if step.role == roles.FREE:
            return self.kind == REPEAT and tensor.size >= FEW and not step.backward
        if step.role == roles.ADDS:
            return not fed
        return roles.STEEP not in on_the_way or not fed or difference > STEEP_APART


def compare_layers(ours: LayerTrace, theirs: LayerTrace, kind: str, other: str) -> LayerComparison:
    """Compare our run with another. `other` names that, as in "the run in float32"."""
    comparer = _Comparer(ours, theirs, kind)
    comparer.compare_all()
    compared = comparer.compared
    shown = (compared[place] for place in sorted(ours.results) if place in compared)
    results = {result.place: result.difference for result in shown if not result.tensor.step.backward}
    computed = len(computed_places(ours))
    return LayerComparison(kind, other, tuple(compared.values()), tuple(comparer.partings), computed, results)


def compare_with_trace(ours: LayerTrace, theirs: LayerTrace) -> LayerComparison:
    """Compare our run with one whose trace was sent. Ours must have only the tensors that a file has."""
    device_and_torch = " with ".join(theirs.machine.split(", ")[:2])
    return compare_layers(ours, theirs, ELSEWHERE, f"the run on {device_and_torch or 'another machine'}")


def earlier_places(trace: LayerTrace, place: int) -> Iterator[int]:
    """Yield a tensor's place and those of all that it was computed from, the nearest first."""
    level, seen = [place], {place}
    while level:
        yield from level
        sources = dict.fromkeys(source for at in level for source in trace.tensors[at].sources)
        level = [source for source in sources if source not in seen]
        seen.update(level)
