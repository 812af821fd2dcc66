import pytest

from rocmlab.engine.plan import expand
from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Check, Result
from tests.impacts import KNOWN, any_call, result, run_of

pytestmark = pytest.mark.quick

CASES = expand(
    "batchnorm",
    {
        "shape": ["2x3x4x4", "4x8x6x6"],
        "dtype": "float32,float16,bfloat16",
        "layout": "contiguous,channels_last,strided",
        "mode": "train,eval",
        "values": "normal,offset,huge,nan",
        "buffers": "contiguous,strided",
    },
)


def groups(failed_check):
    results = [
        Result(case, "wrong", "native", (Check(name, False),))
        if (name := failed_check(case))
        else Result(case, "pass", "native")
        for case in CASES
    ]
    return by_cause(RunRecord((Machine(),), tuple(results)))


def test_one_fault_is_one_group_whatever_else_its_cases_have():
    (group,) = groups(lambda case: case["layout"] == "channels_last" and "output")
    assert (
        group.title
        == "batchnorm on native: wrong output with channels innermost (96 cases, all channels_last)"
    )


def test_a_fault_with_no_suspect_is_one_group_named_by_what_its_cases_share():
    (group,) = groups(lambda case: case["mode"] == "eval" and "output")
    assert group.title == "batchnorm on native: wrong output (144 cases, all eval)"


def test_the_output_and_the_statistics_are_one_symptom():
    first = {"float32": "output", "float16": "output", "bfloat16": "running_var"}
    (group,) = groups(lambda case: case["values"] == "huge" and first[case["dtype"]])
    assert "wrong output with huge values" in group.title


def test_two_faults_with_one_symptom_are_two_groups():
    found = groups(lambda case: (case["values"] == "huge" or case["buffers"] == "strided") and "output")
    assert [len(group.results) for group in found] == [144, 36]
    assert all(result.case["buffers"] == "strided" for result in found[0].results)
    assert "huge values" in found[1].title


def test_errors_that_differ_only_in_numbers_are_one_group():
    results = [Result(case, "error", message=f"needs {n} bytes") for n, case in enumerate(CASES[:9])]
    results.append(Result(CASES[9], "error", message="something else"))
    assert [len(group.results) for group in by_cause(RunRecord((Machine(),), tuple(results)))] == [9, 1]


def titles(*results):
    return [group.title for group in by_cause(RunRecord((Machine(),), results))]


def test_a_serious_group_leads_a_larger_minor_one_with_the_same_symptom():
    assert titles(*run_of("minor", "minor", "serious", "pass").results) == [
        "batchnorm on native: wrong output (1 case)",
        "Minor: batchnorm on native: wrong output (2 cases)",
    ]


def test_a_known_fault_is_one_group_across_operators_and_impacts():
    minor = result("known", CASES[0]), result("known", any_call("gelu"))
    about = "The statistics are rounded to 16 bits"
    assert titles(*minor) == [f"Minor: {about} (2 cases; known upstream, on every GPU)"]
    assert titles(*minor, result("serious", CASES[1], known=KNOWN)) == [
        f"{about} (3 cases, 2 of them minor; known upstream, on every GPU)"
    ]


def test_any_call_is_grouped_by_its_function():
    results = [
        result("serious" if function == "gelu" or dtype == "bfloat16" else "pass", case)
        for function in ("gelu", "erf")
        for dtype in ("float32", "bfloat16")
        for case in (any_call(function, dtype, 0), any_call(function, dtype, 1))
    ]
    assert titles(*results) == [
        "aten.gelu.default on native: wrong output (4 cases)",
        "aten.erf.default on native: wrong output (2 cases, all bfloat16)",
    ]


@pytest.mark.parametrize(
    ("op", "axis", "usual", "odd", "words"),
    [
        ("conv", "weight_layout", "same", "channels_last", "mixed layouts"),
        ("batchnorm", "buffers", "contiguous", "strided", "strided parameters"),
        ("batchnorm_stats", "shape", "4x8x3", "12x8", "channels innermost"),
    ],
)
def test_an_operator_adds_suspects_of_its_own(op, axis, usual, odd, words):
    good, bad = expand(op, {axis: [usual, odd]})
    assert titles(result("pass", good), result("serious", bad)) == [
        f"{op} on native: wrong output with {words} (1 case)"
    ]
