"""Who waits for whom, from ranks whose states are written here. investigate/test_ranks.py has real ones."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rocmlab.investigation.program.ranks import RankMonitor
from rocmlab.investigation.recording.rank_wait import SeenFromOutside, find_wait, unrecorded_wait
from rocmlab.investigation.recording.ranks import Collective, RankFiles, RankState
from rocmlab.views.answer.ranks import wait_advice, wait_place, wait_sentence, wait_table
from rocmlab.views.document import Document
from rocmlab.worker.recorder import flight_recorder

pytestmark = pytest.mark.quick
ALL = (0, 1, 2)
CLOSED = "RuntimeError: Connection closed by peer [127.0.0.1]:4013"


def call(number, name="all_reduce", members=ALL, finished=False, size=4, **more):
    fields = {"time": float(number), "line": "train.py:9", "shapes": ((size,),), "dtypes": ("Float",), **more}
    return Collective(str(members), members, "nccl", number, name, finished, **fields)


def rank(number, *calls, **more):
    """Every rank has finished two collectives of the whole group."""
    before = (call(1, finished=True), call(2, finished=True))
    fields = {"time": 100.0, "line": "train.py:20", "in_torch": bool(calls), **more}
    return RankState(number, 3, 100 + number, collectives=(*before, *calls), **fields)


def wait_of(*ranks, **seen):
    return find_wait([ranks], SeenFromOutside(**seen))


def waits_for(second, **seen):
    return wait_of(rank(0, call(3)), second, rank(2, call(3)), **seen)


@pytest.mark.parametrize(
    ("second", "seen", "kind", "is_own", "instead"),
    [
        (rank(1, has_ended=True), {}, "skipped", True, "had ended at train.py:20 without calling it"),
        (rank(1, in_torch=True, function="destroy_process_group"), {}, "skipped", True, "had ended"),
        (rank(1), {}, "elsewhere", True, "was idle at train.py:20"),
        (rank(1), {"calling": {101}}, "busy", False, "was still at work at train.py:20"),
        (rank(1, in_torch=True), {}, "stuck", False, "was stuck inside torch"),
        (rank(1), {"stuck": {101}}, "stuck", False, "was stuck inside torch"),
        (rank(1), {"failed": {101}}, "failed", False, "had crashed"),
        (rank(1, has_failed=True, error="KeyError: 'secret'"), {}, "failed", False, "had raised KeyError."),
        (rank(1, in_torch=True, function="recv"), {}, "unclear", False, "was in recv at train.py:20"),
        (RankState(1, 3, 101), {}, "silent", False, "did not say where it was"),
        (RankState(1, 3), {}, "silent", False, "was not seen on this machine"),
    ],
)
def test_a_missing_rank_is_the_programs_fault_only_with_evidence(second, seen, kind, is_own, instead):
    wait = waits_for(second, **seen)
    assert (wait.kind, wait.is_programs_own, wait.waiting, wait.missing) == (kind, is_own, (0, 2), (1,))
    waited = "Ranks 0 and 2 waited in all_reduce at train.py:9 for rank 1, which "
    assert wait_sentence(wait).startswith(waited + instead)
    assert "secret" not in json.dumps(wait.to_dict())


def test_ranks_inside_one_collective_are_not_blamed():
    wait = waits_for(rank(1, call(3), call(7)))  # on a GPU, a rank runs ahead
    assert (wait.kind, wait.is_programs_own, wait.waiting, wait.missing) == ("together", False, ALL, ())


def test_ranks_that_have_finished_all_wait_for_nothing():
    assert wait_of(rank(0), rank(1, has_ended=True), rank(2)) is None


@pytest.mark.parametrize(
    ("other", "said", "advice"),
    [
        (call(3, "all_reduce_barrier"), "rank 1 called barrier at train.py:9", "the same order"),
        (call(3, size=5), "rank 1 called all_reduce of Float[5]", "the same size"),
        (call(3, dtypes=("Half",)), "rank 1 called all_reduce of Half[4]", "the same size and dtype"),
    ],
)
def test_the_fewer_ranks_are_named_in_a_mismatch(other, said, advice):
    wait = waits_for(rank(1, other))
    assert (wait.kind, wait.is_programs_own, wait.missing) == ("mismatch", True, (1,))
    assert said in wait_sentence(wait) and advice in wait_advice(wait)


@pytest.mark.parametrize(
    "calls",
    [
        [call(3, "scatter", size=size) for size in (12, 0, 0)],
        [call(3, "all_to_all", size=size) for size in (1, 2, 3)],
        [call(3), call(3, shapes=((2, 2),)), call(3, line="other.py:1")],
        [call(3, "all_reduce_barrier"), call(3, "barrier", recorded=False), call(3, "all_reduce_barrier")],
    ],
)
def test_what_may_differ_between_ranks_is_no_mismatch(calls):
    assert wait_of(*map(rank, ALL, calls)).kind == "together"


def test_a_wait_is_followed_through_the_groups_to_its_cause():
    first, second = call(1, members=(0, 1), time=3), call(1, members=(1, 2), time=3)
    wait = wait_of(rank(0, first), rank(1, second), rank(2, has_ended=True))
    assert (wait.kind, wait.waiting, wait.missing) == ("skipped", (1,), (2,))
    assert wait_place(wait) == "train.py:9, in collective 1 of the group of ranks 1 and 2"
    assert wait_of(rank(0, first), rank(1, second), rank(2, second)).kind == "together"


def test_a_rank_outside_the_group_is_not_missed():
    pair = call(1, members=(0, 1), time=3)
    assert wait_of(rank(0, pair), rank(1, pair), rank(2, has_ended=True)).kind == "together"


def test_groups_that_wait_for_each_other_are_a_deadlock_unless_a_kernel_is_stuck():
    pair = call(1, members=(0, 1), time=3)
    assert (waits_for(rank(1, pair)).kind, waits_for(rank(1, pair)).rival) == ("deadlock", pair)
    assert waits_for(rank(1, pair), stuck={101}, stuck_on_cpu={101}).kind == "stuck"


def test_a_rank_that_lost_its_peer_is_no_culprit():
    gave_up = {"has_ended": True, "has_failed": True, "error": CLOSED}
    first, killed = rank(0, call(3, finished=True), **gave_up), RankState(2, 3, 102)
    wait = wait_of(first, rank(1, has_ended=True), killed, failed={100})
    assert (wait.kind, wait.waiting, wait.missing) == ("skipped", (0,), (1,))
    too_late = [rank(number, call(3, finished=True, time=101.0), **gave_up) for number in (1, 2)]
    assert wait_of(first, *too_late).kind == "unclear"


def test_without_a_flight_recorder_the_ranks_places_are_given_and_nobody_is_blamed():
    ranks = [
        replace(rank(0, function="recv"), collectives=()),
        replace(rank(1, has_ended=True), collectives=()),
    ]
    wait = unrecorded_wait([ranks])
    assert wait_sentence(wait) == "Rank 0 was in recv at train.py:20; rank 1 had ended at train.py:20."
    assert not wait.is_programs_own and wait_table(wait) == []


def test_the_table_has_a_column_for_the_ranks_that_did_the_same():
    text = Document("", wait_table(waits_for(rank(1, has_ended=True)))).text()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in text.splitlines() if line}
    assert rows["collective"] == "ranks 0 and 2 rank 1"
    assert rows["3"] == "all_reduce of Float[4] at train.py:9 waits not called"


def write_states(folder, *states):
    for state in states:
        fields = {**vars(state), "collectives": list(map(vars, state.collectives))}
        number = len(list(folder.iterdir()))
        (folder / f"{number:02}-{state.pid}{flight_recorder.SUFFIX}").write_text(json.dumps(fields))


def test_jobs_are_kept_apart_and_only_a_jobs_last_start_counts(tmp_path):
    again = replace(rank(0, call(3)), pid=200)
    other_job = [replace(rank(number), job="29501") for number in ALL]
    write_states(
        tmp_path, *(rank(number, has_ended=True) for number in ALL), again, *other_job, RankState(0, 1)
    )
    files = RankFiles(tmp_path)
    files.read()
    assert files.jobs == [[again, RankState(1, 3), RankState(2, 3)], other_job]


class NoJournals(SimpleNamespace):
    busy_threads = ()

    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("second", "held_up", "soon", "at_the_limit"),
    [
        (rank(1), {100, 102}, False, False),  # it may be at work that makes no torch call
        (rank(1, has_ended=True), {100, 102}, True, True),
        (rank(1, call(3)), set(), False, True),
        (RankState(1, 3), set(), False, False),
    ],
)
def test_how_long_ranks_may_wait(tmp_path, second, held_up, soon, at_the_limit):
    write_states(tmp_path, rank(0, call(3)), *([second] if second.pid else []), rank(2, call(3)))
    monitor = RankMonitor(NoJournals(folder=tmp_path), stuck_s=5)
    monitor.read()
    assert monitor.held_up == held_up and monitor.waited_seconds > time.time() - 60
    assert not monitor.hang_seconds(idle_s=1, without_calls_s=100, limit_s=120)
    assert bool(monitor.hang_seconds(idle_s=6, without_calls_s=6, limit_s=120)) == soon
    assert bool(monitor.hang_seconds(idle_s=0, without_calls_s=121, limit_s=120)) == at_the_limit


def entry(number, name="nccl:all_reduce", state="completed", key="collective_seq_id", **more):
    return {key: number, "profiling_name": name, "state": state, "retired": False, **more}


def kept(entries):
    return [(number, done) for number, done, _ in flight_recorder.last_collectives(entries)]


@pytest.mark.parametrize("key", ["collective_seq_id", "seq_id"])
def test_a_rank_that_has_run_ahead_keeps_its_first_unfinished_collective(key):
    entries = [
        entry(number, state="completed" if number <= 50 else "scheduled", key=key) for number in range(99)
    ]
    assert kept(entries)[-3:] == [(50, True), (51, False), (98, False)] and len(kept(entries)) == 10


def test_collectives_that_were_launched_together_finish_together():
    parts = [entry(1, state="scheduled"), entry(1, state="scheduled"), entry(1, "nccl:coalesced")]
    assert kept(parts) == [(1, True)]


@pytest.mark.parametrize("other", [entry(2, "nccl:send 0->1"), entry(2, is_p2p=True), entry(2, p2p_seq_id=3)])
def test_a_group_with_sends_is_not_compared(other):
    assert kept([entry(1), other, entry(3, state="started")]) == []
