"""The judge of compiled regions. One watched run of cases.py serves all these tests."""

from collections import defaultdict
from pathlib import Path

import pytest

pytestmark = pytest.mark.on_device

CASES = str(Path(__file__).with_name("cases.py"))
AGAINST_FUNCTION, AGAINST_GRAPH = "against the uncompiled function", "against Dynamo's own graph"


@pytest.fixture(scope="module")
def judged(watched):
    """The results of each compiled function, by its name and by whether they are of the backward pass."""
    load = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("compiled_cases", {CASES!r})
        cases = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(cases)
        cases.before_watching(DEVICE)
        from rocmlab.worker.compiled import hooks
        usual, hooks.EVERY_CALL_S = hooks.EVERY_CALL_S, float('inf')
    """
    seen = watched("cases.run(DEVICE)", before=load, after="hooks.EVERY_CALL_S = usual")
    results = defaultdict(list, printed=watched.printed)
    for result in seen.run.results:
        if result.details.get("work") == "compiled":
            results[result.details["op"], result.details["backward"]].append(result)
    return results


def failures(results):
    return {
        check.name: check.note for r in results for check in r.checks if not (check.passed or check.minor)
    }


def test_the_programs_cannot_tell_that_they_are_judged(judged):
    assert "RAISED" not in judged["printed"], judged["printed"]


WRONG = {
    "one_element": ("output", "0.5 where"),
    "one_in_ten_thousand": ("output", "is right"),
    "three_percent_in_bfloat16": ("output", ""),
    "a_nan": ("output", "nan where"),
    "a_lost_nan": ("output", "0 where nan"),
    "sign_of_infinity": ("output", "inf where -inf"),
    "whole_number": ("output", "9 where 2"),
    "truth_value": ("output", "False where True"),
    "first_of_equals": ("output", "1 where 0"),
    "dtype": ("output", "where torch.float16"),
    "shape": ("output", "1x256 is expected"),
    "beside_a_mask": ("output", "is right"),
    "beside_steps": ("output", "99 where"),
    "cast_left_out": ("output", "a cast was left out"),
    "overwrites_input": ("x", "is right"),
    "forgets_input": ("cache", "0 where 1"),
    "forgets_statistics": ("self.running_mean", "0 where"),
    "is_no_copy": ("output", "shares its memory with x"),
    "is_no_view": ("output", "should share its memory with x"),
    "is_detached": ("output", "no gradient"),
    "appended": ("kept[0]", "is right"),
    "size": ("output[1]", "11 where 10"),
    "second_size": ("output", "4 where 5"),
    "stale_guard": ("output", "2 where 3"),
    "beside_draws": ("output[0]", "is right"),
    "wrong_with_dropout": ("output", "is right"),
    "near_bounds": ("output", "is right"),
    "run_earlier": ("output", "is right"),
    "wrapped_earlier": ("output", "is right"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_planted_fault_is_found_in_the_result_that_it_spoils(judged, name):
    result, words = WRONG[name]
    assert words in failures(judged[name, False]).get(result, "none"), judged[name, False]
    assert result in failures(judged[name, False])
    assert all(AGAINST_FUNCTION in result.notes[0] for result in judged[name, False])


@pytest.mark.parametrize("name", ["sign_of_zero", "loses_digits"])
def test_a_zeros_sign_and_a_tiny_elements_last_digits_are_minor(judged, name):
    [result] = judged[name, False]
    assert result.is_finding and not result.is_serious


@pytest.mark.parametrize(
    ("name", "of"), [("gradient", "x"), ("gradient_of_views", "x"), ("gradient_of_weight", "self.weight")]
)
def test_a_wrong_gradient_is_laid_on_the_backward_pass(judged, name, of):
    assert {result.verdict for result in judged[name, False]} == {"pass"}
    assert f"gradient of {of}" in failures(judged[name, True]), judged[name, True]


FORWARD = "steps_and_ties overflows_eagerly unwritten in_float64 inference aliased bits branches"
FORWARD += " a_few_signs cast_kept more_digits custom_operator large_cache in_a_thread inductors_draws"
BOTH = "side_effects autocast nested checkpoint_inside checkpoint_outside overwrites_with_grad complex"
BOTH += " own_gradient compiled_in_place same_draws inductors_dropout transforms hooks_its_input"
BOTH += " hook_on_a_last_result"
HEALTHY = [(name, False) for name in f"{FORWARD} {BOTH}".split()]
HEALTHY += [(name, True) for name in BOTH.split()]


@pytest.mark.parametrize(("name", "backward"), HEALTHY)
def test_healthy_code_passes_against_its_own_function(judged, name, backward):
    results = judged[name, backward]
    assert {result.verdict for result in results} == {"pass"}, [result.message for result in results]
    assert all(AGAINST_FUNCTION in result.notes[0] for result in results), results


def test_a_function_that_cannot_be_repeated_is_judged_by_its_graphs(judged):
    def of(name):
        return [r for key, results in list(judged.items()) if key[0].startswith(name) for r in results]

    assert [result.verdict for result in of("after_a_break")] == ["pass", "wrong"]
    for name, why in {
        "after_a_break": "graph breaks",
        "prints": "graph breaks",
        "iterates": "iterator",
    }.items():
        assert of(name) and all(AGAINST_GRAPH in r.notes[0] and why in r.notes[0] for r in of(name)), of(name)


def test_a_backward_pass_that_a_compiled_function_starts_is_judged(judged):
    assert [result.verdict for result in judged["calls_backward", True]] == ["pass"]


@pytest.mark.parametrize("name", ["hook_across_a_break", "retained"])
def test_a_results_gradient_that_lacks_what_flows_through_the_region_is_wrong(judged, name):
    """That is torch's own fault: a compiled region is one node, so nothing flows between its results."""
    assert list(failures(judged[name, True])) == ["gradient of output[0]"], judged[name, True]


def test_a_real_fault_of_inductors_is_found_where_a_plain_comparison_finds_it(judged):
    [result] = judged["overhanging_window", True]
    assert f"the pooling's gradient is {'wrong' if result.is_serious else 'right'}" in judged["printed"]
    assert result.verdict in ("pass", "wrong")
    print(result.shown, result.message)


def test_other_random_numbers_are_no_fault_and_no_pass(judged):
    [result] = judged["other_draws", False]
    assert result.verdict == "unsupported" and "random numbers" in result.message


def test_with_little_memory_float32_stands_in_and_with_less_nothing_is_judged(judged):
    [forward], [backward] = judged["fits_in_float32", False], judged["fits_in_float32", True]
    assert (forward.verdict, backward.verdict) == ("pass", "pass")
    assert "float32" not in str(forward.notes) and "float32 stands in" in str(backward.notes)
    results = judged["does_not_fit", False] + judged["does_not_fit", True]
    assert [(r.verdict, "no memory" in r.message) for r in results] == [("unsupported", True)] * 2
