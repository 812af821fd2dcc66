"""What an answer says of ranks that wait for each other: who waits for whom, and their last calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rocmlab.investigation.recording import rank_wait
from rocmlab.investigation.recording.rank_wait import RankWait
from rocmlab.investigation.recording.ranks import Collective, RankState
from rocmlab.model.words import join_words, spell_option
from rocmlab.views.blocks import Badge, Block, Inline, Table, titled
from rocmlab.views.culprit import capitalised
from rocmlab.views.phrases import as_sentence

SHOWN_COLLECTIVES = 4
MOST_COLUMNS = 4  # ranks that have done the same share one
_NCCL_NAMES = {"all_reduce_barrier": "barrier"}


def _named(ranks: Sequence[int]) -> str:
    """Return `rank 1`, `ranks 0 and 2`, or `ranks 0 to 6`."""
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"rank{'s' if len(ranks) > 1 else ''} {join_words(map(str, ranks), 'and')}"


def _at(place: Collective | RankState) -> str:
    """Return ` at train.py:12`, or nothing if the line is not known."""
    reached = f" (reached from {place.own_line})" if place.own_line not in ("", place.line) else ""
    return f" at {place.line}{reached}" if place.line else ""


def _call(collective: Collective, with_input: bool = False) -> str:
    """Return a collective's name, and if asked the dtype and the shape of its first input."""
    name = _NCCL_NAMES.get(collective.name, collective.name).lstrip("_")
    if not (with_input and collective.shapes) or name == "barrier":
        return name
    return f"{name} of {''.join(collective.dtypes[:1])}{list(collective.shapes[0])}"


def _whereabouts(state: RankState) -> str:
    """Return where a rank is, in words that follow its name."""
    if collective := state.waits_in:
        return f"waited in {_call(collective)}{_at(collective)}"
    if state.has_failed:
        return f"had raised {state.error_name}" if state.error else f"had exited with an error{_at(state)}"
    if state.has_ended:
        return f"had ended{_at(state)}"
    if not state.time:
        return "did not say where it was" if state.pid else "was not seen on this machine"
    return f"was{state.function and ' in '}{state.function}{_at(state)}"


def _why_missing(wait: RankWait) -> str:
    """Return what the missing ranks do instead, in words that follow their names."""
    state = wait.ranks[wait.missing[0]]
    if wait.kind == rank_wait.FAILED and not state.has_failed:
        return "had crashed or met an error"
    if wait.kind == rank_wait.SKIPPED:
        return f"had ended{_at(state)} without calling it"
    doing = {
        rank_wait.STUCK: "stuck inside torch",
        rank_wait.BUSY: "still at work",
        rank_wait.ELSEWHERE: "idle",
    }
    if wait.kind in doing:
        return f"{'were' if len(wait.missing) > 1 else 'was'} {doing[wait.kind]}{_at(state)}"
    return _whereabouts(state) + (" of another group" if wait.kind == rank_wait.DEADLOCK else "")


def wait_sentence(wait: RankWait) -> str:
    """Return who waited in which collective and for whom, and where that rank was instead."""
    collective, rival, waiting = wait.collective, wait.rival, capitalised(_named(wait.waiting))
    if not collective:
        places = (f"rank {state.rank} {_whereabouts(state)}" for state in wait.ranks[:MOST_COLUMNS])
        return as_sentence(capitalised("; ".join(places)))
    if wait.kind == rank_wait.MISMATCH and rival:
        sizes_differ = rival.name == collective.name
        return (
            f"The ranks' collectives do not match: {_named(wait.waiting)} called "
            f"{_call(collective, sizes_differ)}{_at(collective)}, where {_named(wait.missing)} called "
            f"{_call(rival, sizes_differ)}{_at(rival)}."
        )
    waited = f"{waiting} waited in {_call(collective)}{_at(collective)}"
    if wait.missing:
        return as_sentence(f"{waited} for {_named(wait.missing)}, which {_why_missing(wait)}")
    if wait.kind == rank_wait.TOGETHER:
        return f"{waited}. Every rank of the group had called it alike, and it did not finish."
    return f"{waited}, which every rank of the group had called."


def wait_place(wait: RankWait) -> str:
    """Return the line of the collective, its number and its group, or nothing if it was not recorded."""
    if not (collective := wait.collective):
        return ""
    group = "all ranks" if len(collective.members) == len(wait.ranks) else _named(collective.members)
    place = _at(collective).removeprefix(" at ") or f"In {_call(collective)}"
    return f"{place}, in collective {collective.number:,} of the group of {group}"


def wait_advice(wait: RankWait | None) -> str:
    """Return what to do about a wait that is the program's own. With None, Gloo refused a size."""
    if wait and wait.kind == rank_wait.DEADLOCK:
        return "Make every rank call the collectives of different groups in the same order"
    if not wait or (wait.collective and wait.rival and wait.rival.name == wait.collective.name):
        return "Give that collective the same size and dtype on every rank, and see that no rank skips one"
    advice = (
        "Make every rank call the same collectives in the same order. Look for a branch, a `continue` or a "
        "number of batches that differs between ranks"
    )
    if wait.kind == rank_wait.ELSEWHERE:
        longer = f"the process group and {spell_option('timeout')} a longer limit"
        return f"{advice}. If {_named(wait.missing)} only needed more time, give {longer}"
    return advice


def _cell(state: RankState, like: Collective, number: int) -> Inline:
    """Return what a rank called under one number of a group."""
    calls = state.calls_like(like)
    if not (call := calls.get(number)):
        is_known = state.time and number > max(calls, default=0)
        return Badge("not called", "bad") if is_known else ""
    text = f"{_call(call, with_input=True)}{call.line and ' at '}{call.line}"
    return (text, " ", Badge("waits", "warn")) if call == state.waits_in else text


def wait_table(wait: RankWait | None) -> list[Block]:
    """Return the last collectives of the group that waits, with a column for the ranks that did the same."""
    if not (wait and (collective := wait.collective)):
        return []
    numbers = range(max(1, collective.number - SHOWN_COLLECTIVES + 1), collective.number + 1)
    columns: defaultdict[tuple[Inline, ...], list[int]] = defaultdict(list)
    for rank in dict.fromkeys((*wait.waiting[:1], *wait.missing, *collective.members)):
        state = wait.ranks[rank]
        columns[(*(_cell(state, collective, number) for number in numbers), _whereabouts(state))].append(rank)
    shown = sorted((sorted(ranks), cells) for cells, ranks in list(columns.items())[:MOST_COLUMNS])
    labels = (*(f"{number:,}" for number in numbers), "then")
    table = Table(
        ("collective", *(_named(ranks) for ranks, _ in shown)),
        list(zip(labels, *(cells for _, cells in shown))),
    )
    return [titled("The ranks' last collectives", table, caption="From torch's flight recorder.")]
