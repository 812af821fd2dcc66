"""Finding, for each tensor of one layer trace, the tensor of another that stands for the same value.

Two builds or devices may take one function apart into different calls, and two runs may go different ways.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence

from rocmlab.model.layer_trace import GIVEN, PART, UPDATED, LayerTrace, TracedTensor

IN_STEP = 3  # so many like tensors in a row show that the runs are in step again
FARTHEST = 2000  # tensors that are passed over to find those


def _layer(tensor: TracedTensor) -> Hashable:
    """Return a tensor's layer, in a form that does not depend on files' names or a library's version."""
    site = tensor.step.site
    where = (site.model, site.module) if site.model else site.line.rpartition(":")[2].rpartition(" ")[2]
    is_librarys = not site.model and site.line != site.own_line
    return "" if is_librarys else where, tensor.step.backward


def _likeness(tensor: TracedTensor) -> Hashable:
    return _layer(tensor), tensor.step.name, tensor.step.output, tensor.size


def is_input(tensor: TracedTensor) -> bool:
    """Return whether a tensor came from outside the traced calls."""
    return tensor.step.role in (GIVEN, UPDATED)


def computed_places(trace: LayerTrace) -> list[int]:
    """Return the places of the tensors that calls have computed, and that can be compared."""
    return [
        place
        for place, tensor in enumerate(trace.tensors)
        if not is_input(tensor) and (tensor.fingerprint or tensor.checksum is not None)
    ]


def _matching_positions(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Return the positions of equal items. After a difference, go on where both are soonest in step again."""
    starts: defaultdict[tuple[Hashable, ...], list[int]] = defaultdict(list)
    for at in range(len(theirs)):
        starts[tuple(theirs[at : at + IN_STEP])].append(at)
    pairs, i, j = [], 0, 0
    while i < len(ours) and j < len(theirs):
        if ours[i] == theirs[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
            continue
        best: tuple[int, int] | None = None  # how many of each to pass over
        for skipped in range(min(FARTHEST, len(ours) - i)):
            if best and skipped >= sum(best):
                break
            later = starts.get(tuple(ours[i + skipped : i + skipped + IN_STEP]), [])
            if (at := bisect_left(later, j)) < len(later) and (
                not best or skipped + later[at] - j < sum(best)
            ):
                best = skipped, later[at] - j
        best = best or (FARTHEST, 0)
        i, j = i + best[0], j + best[1]
    return pairs


def _last_result(trace: LayerTrace, places: Sequence[int]) -> int:
    """Return the last of these places with a call's first output. Its others are for the backward pass."""
    return next((place for place in reversed(places) if not trace.tensors[place].step.output), places[-1])


def match_tensors(ours: LayerTrace, theirs: LayerTrace) -> dict[int, int]:
    """Return the place in `theirs` for each place in `ours` that has one, in order. Inputs are left out.

    Where the two have made different calls within one layer, the last results of those are matched.
    """
    our_places, their_places = computed_places(ours), computed_places(theirs)
    pairs = _matching_positions(
        [_likeness(ours.tensors[place]) for place in our_places],
        [_likeness(theirs.tensors[place]) for place in their_places],
    )
    matches, last_i, last_j = {}, -1, -1
    for i, j in [*pairs, (len(our_places), len(their_places))]:
        if i > last_i + 1 and j > last_j + 1:
            here = _last_result(ours, our_places[last_i + 1 : i])
            there = _last_result(theirs, their_places[last_j + 1 : j])
            our, their = ours.tensors[here], theirs.tensors[there]
            is_result = not our.step.backward and PART not in (our.step.role, their.step.role)
            if is_result and (_layer(our), our.size) == (_layer(their), their.size):
                matches[here] = there
        if i < len(our_places):
            matches[our_places[i]] = their_places[j]
        last_i, last_j = i, j
    return matches
