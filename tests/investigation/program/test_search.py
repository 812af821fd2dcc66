"""The search's logic, against programs that are only functions of their setting."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.search.of_program import find_workaround
from rocmlab.investigation.search.program_candidates import program_candidates
from rocmlab.investigation.search.speed import ExpectedOutput, speed_up
from rocmlab.investigation.search.trials import LUCK, TrialLog
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Latency, Result
from rocmlab.views.program_search import program_search_document, program_search_headline, why_not_offered

RADEON = Machine(kind="rocm", arch="gfx1100", torch="2.9.0", hip="7.2", os="Linux 6.8", gpus=1)


class StandIn:
    """`behaves` gets the settings, and returns whether it fails, or its seconds and output."""

    def __init__(self, behaves, machine=RADEON, log="", used=("conv", "matmul", "attention"), **program):
        self.behaves, self.log, self.used, self.ran = behaves, log, list(used), []
        self.machine, self.program = machine, Program("train.py", **program)
        self.start, self.stop = Change(), Stop()

    def operators(self, stop):
        return self.used

    def run(self, change, stop, limit=120, tuned=None):
        case = Case("script", {"script": "train.py"}, change.env, change.switches)
        chosen = {f"{name}={value}" for name, value in {**case.switches, **case.env}.items()}
        self.ran.append(chosen)
        outcome = self.behaves(chosen)
        seconds, stdout = outcome if isinstance(outcome, tuple) else (1, "")
        details = {"seconds": seconds, "stdout": stdout}
        if outcome is True or seconds > limit:
            return Result(case, "crash" if outcome is True else "timeout", log=self.log, details=details)
        return Result(case, "pass", latency=Latency(seconds * 1e6), details=details)

    def search(self, how=find_workaround, seconds=600):
        return how(TrialLog(self, self.stop, seconds=seconds))


def answer(found):
    return [set(tried.label.split()) for tried in found.workarounds]


CURES = ["vendor=off", "attention=math", "blas=hipblaslt", "sdma=off", "MIOPEN_DEBUG_CONV_WINOGRAD=0"]


@pytest.mark.quick
@pytest.mark.parametrize("needed", [set(c) for n in (1, 2, 3) for c in itertools.combinations(CURES, n)])
def test_it_finds_exactly_what_is_needed_and_ends_on_the_baseline(needed):
    program = StandIn(lambda chosen: not needed <= chosen)
    assert answer(program.search()) == [needed]
    assert program.ran[-1] == set()
    assert len(needed) > 1 or len(program.ran) < 25


def test_one_change_beats_a_pair_that_was_found_first():
    def fails(chosen):
        return not ({"find_mode=fast", "tf32=off"} <= chosen or "find_mode=unrecorded" in chosen)

    assert answer(StandIn(fails).search()) == [{"find_mode=unrecorded"}]


def test_a_change_that_breaks_the_program_does_not_hide_a_pair():
    def fails(chosen):
        return "attention=math" in chosen or not {"vendor=off", "sdma=off"} <= chosen

    assert answer(StandIn(fails).search()) == [{"vendor=off", "sdma=off"}]


def test_a_switch_that_the_build_refuses_is_left_out_of_the_groups():
    class Refusing(StandIn):
        def run(self, change, *args):
            result = super().run(change, *args)
            names = [name for name in ("tf32", "blas") if name in change.switches]
            return Result(result.case, "unsupported", details={"refused": names[0]}) if names else result

    needed = {"vendor=off", "sdma=off", "compile=off"}
    assert answer(Refusing(lambda chosen: not needed <= chosen).search()) == [needed]


def test_the_diagnosis_comes_first_and_unused_operators_last():
    log = "MIOpenBatchNorm.cpp:1:10: fatal error: 'type_traits' file not found\n"
    log += "RuntimeError: miopenStatusUnknownError"
    program = StandIn(lambda chosen: "vendor=off" not in chosen, log=log)
    program.search()
    assert next(filter(None, program.ran)) == {"vendor=off"}

    def order(used):
        failed = Result(Case("script", {}), "crash", log="Extension modules: torch._C._dynamo.guards")
        return [change.label for change in program_candidates(failed, RADEON, used, "failure")]

    assert order(["attention"])[0].startswith("attention")
    assert order(["conv"])[-1].startswith("attention")
    assert "MIOPEN_DEBUG_CONV_GEMM=0" in set(order(["conv"])) - set(order(["attention"]))


def test_a_variable_that_the_user_set_is_suspected_and_a_second_gpu_is_tried():
    machine = replace(RADEON, env={"HSA_XNACK": "1"}, gpus=2)
    assert answer(StandIn(lambda chosen: "HSA_XNACK=None" not in chosen, machine).search()) == [
        {"HSA_XNACK=unset"}
    ]
    assert answer(StandIn(lambda chosen: "gpu=1" not in chosen, machine).search()) == [{"gpu=1"}]


def test_a_switch_that_hides_a_race_is_a_clue_and_a_cure_beats_it():
    found = StandIn(lambda chosen: "serialize=on" not in chosen, log="Memory access fault by GPU").search()
    assert (found.workarounds, found.clues[0].label) == ((), "serialize=on")
    assert "a clue, not a cure" in program_search_document(found).text()
    assert "rl-good" not in program_search_document(found).view().parts[0].partition("</div>")[0]
    either = StandIn(
        lambda chosen: not chosen & {"serialize=on", "vendor=off"}, log="Memory access fault by GPU"
    )
    assert answer(either.search()) == [{"vendor=off"}]


def test_luck_seldom_proves_anything():
    def searched(seed, cure):
        draw = random.Random(seed).random
        return answer(StandIn(lambda chosen: cure not in chosen and draw() < 1 / 3, Machine()).search())

    seeds = range(300)
    assert sum(bool(searched(seed, "nothing")) for seed in seeds) <= LUCK * len(seeds)
    found = [searched(seed, "vendor=off") for seed in seeds]
    assert sum(cures not in ([], [{"vendor=off"}]) for cures in found) <= LUCK * len(seeds)
    assert found.count([]) <= 0.03 * len(seeds)  # it passed 12 times in a row by luck, or seemed to fade


@pytest.mark.quick
@pytest.mark.parametrize("failures", [1, 4, 6])
def test_a_failure_that_fades_by_itself_proves_nothing(failures):
    runs = itertools.count()
    found = StandIn(lambda chosen: next(runs) < failures).search()
    assert (found.workarounds, found.unproven, found.stopped_failing, found.finding) == ((), (), True, True)


def test_nothing_to_mend_and_nothing_that_mends():
    assert (
        program_search_headline(StandIn(lambda chosen: False).search())
        == "train.py did not fail in 12 runs here."
    )
    assert program_search_headline(StandIn(lambda chosen: True).search()).startswith(
        "No switch mends train.py"
    )


@pytest.mark.quick
@pytest.mark.parametrize("runs", range(1, 16))
def test_a_stop_at_any_point_offers_nothing_as_proven(runs):
    def fails(chosen):
        if len(program.ran) >= runs:
            program.stop.request()
        return not {"vendor=off", "sdma=off"} <= chosen

    found = (program := StandIn(fails)).search()
    assert (found.stopped, found.workarounds, len(program.ran)) == (True, (), runs)
    assert all({"vendor=off", "sdma=off"} <= set(lead.label.split()) for lead in found.unproven)
    assert program_search_document(found).text() and program_search_document(found).view().finding


def test_the_time_allowed_is_kept_and_the_end_of_it_goes_to_the_proof(monkeypatch):
    program = StandIn(lambda chosen: not {"vendor=off", "sdma=off"} <= chosen)
    clock = SimpleNamespace(monotonic=lambda: len(program.ran))  # each run takes a second
    monkeypatch.setattr("rocmlab.investigation.search.trials.time", clock)
    monkeypatch.setattr("rocmlab.engine.stop.time", clock)
    found = program.search(seconds=18)
    assert len(program.ran) <= 18
    assert answer(found)[0] > {"vendor=off", "sdma=off"}
    assert "no time to learn whether all" in found.notes[0]


def slow(chosen):
    seconds = (
        20
        - 8 * ("find_mode=fast" in chosen)
        - 4 * ("blas=hipblaslt" in chosen)
        + 60 * ("vendor=off" in chosen)
    )
    wrong = "tf32=on" in chosen
    return seconds - 12 * wrong, f"step 1 loss {'nan' if wrong else 0.5}, took {seconds}.0 s"


@pytest.mark.quick
def test_the_fastest_setting_is_the_fastest_that_stays_right():
    found = StandIn(slow).search(speed_up)
    assert (answer(found), found.workarounds[0].cost) == ([{"find_mode=fast", "blas=hipblaslt"}], 0.4)
    reasons = {tried.label: why_not_offered(tried) for tried in found.failed}
    assert "no longer prints" in reasons["tf32=on"]
    assert "slower" in reasons["vendor=off"]
    assert not found.finding


def test_speed_is_not_offered_where_nothing_shows_that_the_results_stay_right():
    draw = random.Random(0).random

    def unseeded(chosen):
        return 20 - 8 * ("find_mode=fast" in chosen), f"step 1 loss {draw():.4f}"

    found = StandIn(unseeded).search(speed_up)
    assert (found.workarounds, found.unproven[0].label) == ((), "find_mode=fast")
    assert answer(StandIn(unseeded, check="true").search(speed_up)) == [{"find_mode=fast"}]


def test_noise_seldom_wins_a_race():
    draws = (random.Random(seed).uniform for seed in range(100))
    won = sum(
        bool(StandIn(lambda chosen, d=d: (d(16, 24), "0.5")).search(speed_up).workarounds) for d in draws
    )
    assert won <= 5  # up to three finalists, each 1 time in 70


def test_a_slow_program_that_fails_is_mended_instead():
    assert answer(StandIn(lambda chosen: "vendor=off" not in chosen).search(speed_up)) == [{"vendor=off"}]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("loss 0.5000", "loss 0.5020", True),
        ("loss 0.5000", "loss 0.5200", False),
        ("loss 0.01", "loss 0.02", True),  # the last digit
        ("loss 1.5e-3", "loss 1.5e-2", False),
        ("loss 0.5", "loss inf", False),
        ("right 3 of 10", "right 4 of 10", False),
        ("The cat sat 0.5", "The the the 0.5", False),
        ("0.5 in 12.0s, 3.1 it/s, 5 MB", "0.5 in 6.1s, 6.2 it/s, 9 MB", True),
        ("10:02:03 time: 4.0 | loss 0.5", "10:04:59 time: 2.0 | loss 0.5", True),
        ("loss 0.5", "tuning...\nloss 0.5", True),
        ("loss 0.5\nloss 0.4", "loss 0.5", False),
    ],
)
def test_what_counts_as_the_same_output(before, after, same):
    assert (ExpectedOutput([before] * 3).first_difference(after) == "") == same
