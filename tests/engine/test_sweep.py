import threading
from dataclasses import replace

import pytest

from rocmlab import LabError
from rocmlab.engine import activity, runfile
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import CaseOptions
from rocmlab.engine.runners import Runner, RunnerLost
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import SweepJob, sweep
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from tests.waiting import until

pytestmark = pytest.mark.quick

CASES = expand("batchnorm", {"seed": range(6)})


def runner(name, device_name="A", before=lambda case: None):
    def run(case, options):
        before(case)
        return Result(case, "pass", machine=name)

    return Runner(Machine(name=name, device_name=device_name), run)


def lost(case):
    raise RunnerLost


def test_runners_work_at_the_same_time_and_results_keep_their_order():
    both = threading.Barrier(2, timeout=60)
    run = sweep(CASES, [runner(name, before=lambda case: both.wait()) for name in "ab"], CaseOptions())
    assert [result.case for result in run.results] == CASES
    assert sorted(result.machine for result in run.results) == list("aaabbb")


def test_a_result_is_handed_over_before_it_is_counted():
    heard, counts = [], []

    def wait_for_the_count(result):
        ticks = len(heard)
        until(lambda: len(heard) > ticks + 1)
        counts.append(heard[-1])

    with activity.listening(lambda current: heard.append(current.done), delay=0):
        sweep(CASES[:2], [runner("a")], CaseOptions(), on_result=wait_for_the_count)
    assert counts == [0, 1]


def test_each_kind_of_device_repeats_the_sweep():
    run = sweep(CASES, [runner("a"), runner("b"), runner("c", "other")], CaseOptions(), each_kind=True)
    assert len(run.results) == 12
    assert [result.case for result in run.results if result.machine == "c"] == CASES


def test_tied_cases_run_in_turn_on_their_own_devices_and_are_amended_before_they_are_written(tmp_path):
    threads = set()
    a, b = (runner(name, before=lambda case: threads.add(threading.get_ident())) for name in "ab")
    jobs = [
        SweepJob(CASES[0], b),
        SweepJob(CASES[0], a),
        SweepJob(CASES[1], b, lambda r: replace(r, verdict="crash")),
    ]
    run = sweep(jobs, [a, b], CaseOptions(), Output(tmp_path / "run"), notes=["A note."])
    for record in (run, runfile.read(tmp_path / "run")):
        assert [(r.machine, r.verdict) for r in record.results] == [
            ("b", "pass"),
            ("a", "pass"),
            ("b", "crash"),
        ]
        assert record.notes == ("A note.",)
    assert len(threads) == 1


def test_losing_every_runner_is_an_error_that_keeps_the_file(tmp_path):
    dying = runner("a", before=lambda case: case["seed"] == 3 and lost(case))
    with pytest.raises(LabError, match=r"lost a with 3 case.*--resume"):
        sweep(CASES, [dying], CaseOptions(), Output(tmp_path / "run"))
    assert "Running when the run stopped" in runfile.read(tmp_path / "run").notes[0]
    ran = []
    run = sweep(CASES, [runner("a", before=ran.append)], CaseOptions(), Output(tmp_path / "run", resume=True))
    assert [case["seed"] for case in ran] == [4, 5, 3]
    assert len(run.results) == 6
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_resume_mends_a_cut_line(tmp_path):
    path = tmp_path / "run"
    sweep(CASES, [runner("a")], CaseOptions(), Output(path))
    path.write_bytes(path.read_bytes()[:-40])
    sweep(CASES, [runner("a")], CaseOptions(), Output(path, resume=True))
    run = runfile.read(path)
    assert ([result.case for result in run.results], run.notes) == (CASES, ())


def test_resume_refuses_another_build(tmp_path):
    first = runner("a")
    sweep(CASES, [first], CaseOptions(), Output(tmp_path / "run"))
    other = replace(first, machine=replace(first.machine, torch="9.9"))
    with pytest.raises(LabError, match=r"cannot resume.*9\.9"):
        sweep(CASES, [other], CaseOptions(), Output(tmp_path / "run", resume=True))


def stopping_at(seed, options):
    return lambda case: case["seed"] == seed and options.stop.request()


def test_a_stopped_run_and_its_file_name_the_cases_that_are_left(tmp_path):
    path, options = tmp_path / "run", CaseOptions()
    run = sweep(CASES, [runner("a", before=stopping_at(1, options))], options, Output(path))
    Output(tmp_path / "copy").save(run)
    for record in run, runfile.read(path), runfile.read(tmp_path / "copy"):
        assert (record.missing, record.pending, record.plan) == (4, tuple(CASES[2:]), tuple(CASES))
    options, more = CaseOptions(), expand("batchnorm", {"seed": range(8)})
    run = sweep(more, [runner("a", before=stopping_at(4, options))], options, Output(path, resume=True))
    assert run.pending == runfile.read(path).pending == tuple(more[5:])
    run = sweep(more, [runner("a")], CaseOptions(), Output(path, resume=True))
    assert run.pending == runfile.read(path).pending == ()


def test_a_case_is_pending_once_for_each_machine_that_it_is_tied_to(tmp_path):
    options = CaseOptions()
    a, b = runner("a", before=stopping_at(0, options)), runner("b")
    jobs = [SweepJob(case, device) for case in CASES[:2] for device in (a, b)]
    run = sweep(jobs, [a, b], options, Output(tmp_path / "run"))
    assert run.pending == runfile.read(tmp_path / "run").pending == (CASES[0], CASES[1], CASES[1])


def test_the_file_of_a_large_run_only_counts_its_cases(tmp_path):
    options, cases = CaseOptions(), expand("batchnorm", {"seed": range(runfile.MOST_PLANNED + 1)})
    sweep(cases, [runner("a", before=stopping_at(0, options))], options, Output(tmp_path / "run"))
    run = runfile.read(tmp_path / "run")
    assert (run.missing, run.pending) == (runfile.MOST_PLANNED, ())
    assert (tmp_path / "run").stat().st_size < 2000


def test_a_run_that_is_still_going_is_not_said_to_have_stopped(tmp_path):
    path, seen = tmp_path / "run", []
    sweep(
        CASES, [runner("a", before=lambda case: seen.append(runfile.read(path)))], CaseOptions(), Output(path)
    )
    assert seen[2].notes == ("This run is still going.", f"Running now: {CASES[2].label()}.")
    assert seen[2].pending == tuple(CASES[2:])


def test_the_lock_file_of_a_killed_run_does_not_keep_it_going(tmp_path):
    with pytest.raises(LabError):
        sweep(CASES, [runner("a", before=lost)], CaseOptions(), Output(tmp_path / "run"))
    (tmp_path / "run.lock").touch()
    assert runfile.read(tmp_path / "run").notes == (f"Running when the run stopped: {CASES[0].label()}.",)
