"""The verdict on each kernel of launched.py, which is run once for all of these tests."""

import os
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

import rocmlab
from rocmlab.investigation.recording.call_summary import summarize_calls
from rocmlab.investigation.recording.journals import Journals
from tests import target, with_triton

pytestmark = with_triton.MARKS
PROGRAM = Path(__file__).with_name("launched.py")


@pytest.fixture(scope="module")
def journals(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journals")
    env = {**os.environ, **with_triton.VARIABLES}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(rocmlab.__file__).parents[1]), env.get("PYTHONPATH", "")])
    done = subprocess.run(
        [pool.python, PROGRAM, target.device(), folder], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    journals = Journals(folder)
    journals.read()
    return journals


@pytest.fixture(scope="module")
def results(journals):
    by_kernel = defaultdict(list)
    for result in summarize_calls(journals).results:
        by_kernel[result.details["function"]].append(result)
    return by_kernel


@pytest.fixture(scope="module")
def facts(journals):
    events = ((process, event) for process, event in journals.events("judged") if "facts" in event)
    return {process.steps[event["at"]]["function"]: event["facts"] for process, event in events}


def test_no_healthy_kernel_raises_an_alarm_or_goes_unjudged(results):
    source = PROGRAM.read_text(encoding="utf-8")
    healthy = source[source.index("# Healthy kernels") : source.index("# Kernels whose source")]
    names = [line.removeprefix("def launch_")[:-3] for line in healthy.splitlines() if "def launch_" in line]
    names = [name for name in names if results[name] or name != "block_pointers"]  # Triton 3.9 has none
    verdicts = {name: {(result.shown, result.message) for result in results[name]} for name in names}
    assert len(names) >= 13 and verdicts == {name: {("pass", "")} for name in names}


def test_atomics_of_a_large_grid_are_judged_with_a_smaller_one(results):
    assert "smaller grid" in results["many_atomics"][0].notes[-1]
    assert "12 of its 12 programs" in results["few_atomics"][0].notes[0]


def test_only_the_launch_that_an_autotuner_chose_is_recorded(results):
    assert [(result.verdict, result.details["count"]) for result in results["tuned"]] == [("pass", 1)]


@pytest.mark.parametrize(
    ("kernel", "fault", "text"),
    [
        ("sums_in_float16", "overflow", "return tl.sum(squares) / N"),
        ("long_sum_in_bfloat16", "long sum", "total += "),
        ("overflows_in_one_late_row", "overflow", "powers = tl.exp("),
        ("writes_too_far", "stray write", "tl.store(y + row_of(N)"),
        ("sums_too_far", "stray read", "tl.sum(tl.load("),
        ("false_hint", "false hint", "tl.multiple_of("),
        ("returns_zeros", "miscompiled", "tl.store("),
        ("wrong_in_its_last_element", "miscompiled", "tl.store("),
        ("wrong_atomics", "miscompiled", "tl.atomic_add("),
        ("sums_undefined_lanes", "no other", "values = tl.load("),
        ("lacks_a_barrier", "no barrier", "tl.load(y + N - 1"),
    ],
)
def test_a_wrong_kernel_gets_its_kind_of_fault_and_its_line(results, facts, kernel, fault, text):
    assert [result.is_serious for result in results[kernel]] == [True], results[kernel]
    lines, number = PROGRAM.read_text(encoding="utf-8").splitlines(), facts[kernel]["line"].rpartition(":")[2]
    assert (facts[kernel]["fault"], facts[kernel]["text"]) == (fault, lines[int(number) - 1].strip())
    assert text in facts[kernel]["text"]
    assert lines[int(facts[kernel]["defined"].rpartition(":")[2]) - 1].startswith(f"def {kernel}(")


def test_a_stray_access_names_its_argument_and_its_element(facts):
    assert facts["writes_too_far"]["access"] == "writes element 127 of y, whose memory holds 100"


def test_an_overflow_at_a_rare_value_is_not_taken_to_come_every_time(facts):
    assert facts["sums_in_float16"]["is_steady"] and not facts["overflows_in_one_late_row"]["is_steady"]


def test_a_launch_that_overwrites_its_input_is_repeated_from_that_input(facts):
    assert facts["wrong_in_its_last_element"]["is_steady"] and not facts["wrong_only_once"]["is_steady"]


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("has_assembly", "inline assembly"),
        ("follows_a_table", "addresses that come from no tensor argument"),
        ("takes_tickets", "the order of its programs"),
        ("all_write_one_place", "write the same elements"),
    ],
)
def test_a_kernel_that_cannot_be_judged_says_why(results, kernel, reason):
    (result,) = results[kernel]
    assert result.is_unjudged and reason in result.message, result


def test_a_nan_that_was_in_its_output_before_is_not_laid_on_a_kernel(journals):
    origins = {process.steps[event["at"]]["function"] for process, event in journals.events("origin")}
    assert origins == {"overflows_in_one_late_row"}


def test_the_death_of_the_interpreter_reaches_neither_the_program_nor_later_kernels(results):
    assert [result.verdict for result in results["outlives_the_interpreter"]] == ["pass"]
