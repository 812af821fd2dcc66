"""Which collective the ranks of a program wait in, for which rank, and why that one has not come."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rocmlab.investigation.recording.ranks import Collective, RankState

# The values of `RankWait.kind`. Of several waits, the one whose kind comes first explains the others.
FAILED = "failed"  # a missing rank has crashed or raised
STUCK = "stuck"  # a missing rank is inside a call of torch that does not return
MISMATCH = "mismatch"  # the ranks have called different collectives, or given different sizes
TOGETHER = "together"  # every rank is inside the same collective
SKIPPED = "skipped"  # a missing rank has ended without calling it
SILENT = "silent"  # a missing rank has not said where it is
BUSY = "busy"  # a missing rank is still at work
ELSEWHERE = "elsewhere"  # a missing rank sits idle in the program's own code
UNCLEAR = "unclear"  # the flight recorder does not show what they wait for
DEADLOCK = "deadlock"  # every missing rank waits too, in a collective of another group
_ORDER = (FAILED, STUCK, MISMATCH, TOGETHER, SKIPPED, SILENT, BUSY, ELSEWHERE, UNCLEAR, DEADLOCK)
PROGRAMS_OWN = (MISMATCH, SKIPPED, ELSEWHERE, DEADLOCK)


@dataclass(frozen=True)
class RankWait:
    """A collective that some ranks wait in, and the ranks that keep it from finishing."""

    kind: str
    collective: Collective | None  # as the first waiting rank called it; None if nothing has recorded it
    waiting: tuple[int, ...]
    missing: tuple[int, ...]
    ranks: tuple[RankState, ...]  # all of the job's, in order

    @property
    def is_programs_own(self) -> bool:
        """Whether it could not finish on any GPU, with any library."""
        return self.kind in PROGRAMS_OWN

    @property
    def rival(self) -> Collective | None:
        """What the first missing rank has called instead, in a mismatch or a deadlock."""
        if not (self.collective and self.missing):
            return None
        state = self.ranks[self.missing[0]]
        if self.kind == DEADLOCK:
            return state.waits_in
        return (
            state.calls_like(self.collective).get(self.collective.number) if self.kind == MISMATCH else None
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the wait as the answer's JSON has it."""
        return {
            "kind": self.kind,
            "collective": self.collective.to_dict() if self.collective else None,
            "waiting": list(self.waiting),
            "missing": list(self.missing),
            "states": [
                {
                    **{name: getattr(state, name) for name in ("rank", "line", "own_line")},
                    "error": state.error_name,
                    "ended": state.has_ended,
                    "collectives": [call.to_dict() for call in state.collectives],
                }
                for state in self.ranks
            ],
        }


@dataclass(frozen=True)
class SeenFromOutside:
    """What the lab knows of the ranks' processes without their word. Each field has process ids."""

    failed: Collection[int] = ()  # they have crashed, exited badly, or had an error from a kernel
    calling: Collection[int] = ()  # they have gone on making torch calls
    stuck: Collection[int] = ()  # one call of theirs has lasted long
    stuck_on_cpu: Collection[int] = ()  # and no collective can be what that waits for


def _why_missing(state: RankState, seen: SeenFromOutside) -> str:
    """Return the kind of wait that a rank causes which has not called a collective, and waits in none."""
    if state.pid in seen.failed or state.has_failed:
        return FAILED
    if state.has_ended or state.function == "destroy_process_group":
        return SKIPPED
    if state.pid in seen.stuck:
        return STUCK
    if state.pid in seen.calling:
        return BUSY
    if not state.time:
        return SILENT
    if state.function:  # such as a receive, which Gloo does not record
        return UNCLEAR
    return STUCK if state.in_torch else ELSEWHERE


def _first_mismatch(state: RankState, collective: Collective, ranks: Sequence[RankState]) -> RankWait | None:
    """Return the earliest call, up to this one, in which the group differs. The fewer ranks are `missing`."""
    for number, own_call in state.calls_like(collective).items():
        calls = {
            rank: call
            for rank in collective.members
            if (call := ranks[rank].calls_like(own_call).get(number))
        }
        if number <= collective.number and any(own_call.differs_from(call) for call in calls.values()):
            usual = min(calls.values(), key=lambda call: sum(map(call.differs_from, calls.values())))
            odd = tuple(rank for rank, call in calls.items() if call.differs_from(usual))
            return RankWait(
                MISMATCH, usual, tuple(rank for rank in calls if rank not in odd), odd, tuple(ranks)
            )
    return None


def _were_in_it_at_once(waiting: Sequence[RankState]) -> bool:
    """Return False if one of these ranks called its collective only after another had given up."""
    last_call = max(state.waits_in.time for state in waiting if state.waits_in)
    return all(last_call <= state.time for state in waiting if state.has_ended)


def _possible_waits(ranks: Sequence[RankState], seen: SeenFromOutside) -> Iterator[RankWait]:
    """Yield each reason that each waiting rank has to wait."""
    waits = {
        state.rank: call for state in ranks if (call := state.waits_in) and state.pid not in seen.stuck_on_cpu
    }
    for rank, collective in waits.items():
        if mismatch := _first_mismatch(ranks[rank], collective, ranks):
            yield mismatch
        waiting = tuple(
            other
            for other, call in waits.items()
            if (call.series, call.number) == (collective.series, collective.number)
        )
        missing = [other for other in collective.members if not ranks[other].has_called(collective)]
        kinds = {other: DEADLOCK if other in waits else _why_missing(ranks[other], seen) for other in missing}
        for kind in dict.fromkeys(kinds.values()):
            of_kind = tuple(other for other in missing if kinds[other] == kind)
            yield RankWait(kind, collective, waiting, of_kind, tuple(ranks))
        if not missing:
            together = waiting == collective.members and _were_in_it_at_once([ranks[at] for at in waiting])
            yield RankWait(TOGETHER if together else UNCLEAR, collective, waiting, (), tuple(ranks))


def find_wait(jobs: Sequence[Sequence[RankState]], seen: SeenFromOutside) -> RankWait | None:
    """Return the wait that explains all others, or None if no rank waits in a recorded collective.

    A rank that is missing because it waits in another group is only passing that wait on.
    """
    waits = (wait for ranks in jobs for wait in _possible_waits(ranks, seen))
    return min(waits, key=lambda wait: _ORDER.index(wait.kind), default=None)


def unrecorded_wait(jobs: Sequence[Sequence[RankState]]) -> RankWait | None:
    """Return a wait that only the ranks' stacks show, as with Gloo's receives, or in an old torch."""
    for ranks in jobs:
        if waiting := tuple(state.rank for state in ranks if state.function and not state.has_ended):
            return RankWait(UNCLEAR, None, waiting, (), tuple(ranks))
    return None
