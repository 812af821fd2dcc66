import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import rocmlab
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Latency, Result
from rocmlab.views.grid import run_grid
from rocmlab.views.labels import short_labels
from rocmlab.views.plots.run import run_plots
from rocmlab.views.run import banner_html
from rocmlab.views.shorten import abridged, short_variables, two_lines
from tests.sweeps import BATCHNORM, NHWC, RUNS, SIX, calls, only, program, run_of, swept

pytestmark = pytest.mark.quick


def cells(grid):
    """The index of each cell, in reading order, and None for one that has not run."""
    tags = re.findall(r'<div class="rl-cell[^>]*>', grid)
    return [int(match[1]) if (match := re.search(r'data-index="(\d+)"', tag)) else None for tag in tags]


def points(figure):
    return {
        index: (trace["xaxis"], y)
        for trace in figure["data"]
        for index, y in zip(trace["customdata"], trace["y"])
        if index is not None
    }


def test_a_variable_is_short_unless_that_would_confuse_it_with_another():
    assert list(short_variables([NHWC, BATCHNORM, "MIOPEN_FIND_MODE"]).values()) == [
        *("NHWC", "NHWC_BATCHNORM", "MIOPEN_FIND_MODE")
    ]
    assert short_variables([NHWC, "NHWC"]) == {NHWC: NHWC, "NHWC": "NHWC"}


def test_a_long_text_keeps_the_part_that_differs():
    paths = [
        rf"C:\Users\ana\ComfyUI_windows_portable\envs\{env}\Scripts\python.exe" for env in ("old", "new")
    ]
    old, new = abridged(paths, 24).values()
    assert ("\\old\\" in old, "\\new\\" in new) == (True, True)


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.sets(st.text("ab1x_ ,./\n", max_size=90), max_size=12), st.integers(10, 60))
def test_different_texts_stay_different_and_fit(texts, limit):
    short = abridged(texts, limit)
    assert len(set(short.values())) == len(texts)
    assert all(
        len(line) <= limit // 2 + 1 for form in short.values() for line in two_lines(form, limit // 2 + 1)
    )


def test_calls_that_differ_only_in_a_rare_setting_have_different_names():
    assert len(set(short_labels(calls().results))) == 8


@pytest.mark.parametrize("name", RUNS)
def test_every_result_has_a_cell_and_a_point_of_its_own(name):
    run = RUNS[name]()
    assert sorted(cells(run_grid(run))) == list(range(len(run.results)))
    for figure in run_plots(run.results, run):
        assert sorted(points(figure)) == list(range(len(run.results)))
        assert len(set(points(figure).values())) == len(run.results)


def test_shape_tells_the_verdict_where_colour_tells_a_setting():
    run = RUNS["54 cases"]()
    shapes, colours = set(), set()
    for trace in run_plots(run.results)[0]["data"]:
        for index, colour in zip(trace["customdata"], trace["marker"]["color"]):
            if index is not None:
                shapes.add((run.results[index].verdict, trace["marker"]["symbol"]))
                colours.add((run.results[index].case["layout"], colour))
    assert shapes == {("pass", "circle"), ("wrong", "x")}
    assert len(colours) == len({colour for _, colour in colours}) == 2


@pytest.mark.parametrize("name", ["12 cases", "54 cases", "a program", "calls"])
def test_a_result_takes_the_place_that_was_kept_for_it(name):
    run, kept = RUNS[name](), [7, 2]
    part = only(run, kept)
    whole = cells(run_grid(only(run, range(len(run.results)))))
    assert cells(run_grid(part, 0)) == [kept.index(index) if index in kept else None for index in whole]
    early, late = (points(run_plots(stage.results, stage)[0]) for stage in (part, run))
    assert [early[0], early[1]] == [late[7], late[2]]


def test_cases_that_have_not_run_show_before_any_result_and_cannot_be_clicked():
    grid = run_grid(only(swept(SIX), []), 0)
    assert grid.count('data-verdict="not run"') == 6
    assert "data-index" not in grid and "button" not in grid


def test_cases_that_are_unknown_are_counted():
    assert "4 more cases not run" in run_grid(replace(swept(SIX), missing=4))
    assert "4 cases not run" in run_grid(replace(swept(SIX), results=(), missing=4))


def test_the_gpu_that_took_a_case_is_no_column():
    run = swept(SIX)
    split = [replace(result, machine=f"cuda:{index % 4}") for index, result in enumerate(run.results)]
    assert run_grid(replace(run, results=tuple(split))) == run_grid(run)


def test_a_value_stays_text_in_the_grid_and_the_plots():
    hostile = ['<a href="x">$1$', "%{x}<br>"]
    run = run_of(Case("batchnorm", {}, {"PYTORCH_<i>_LONG_ENOUGH": value}) for value in hostile)
    assert not re.search(r"<a |<i>|\$|%\{", str(run_plots(run.results)))
    assert not re.search("<a |<i>|<br>", run_grid(run))


@pytest.mark.parametrize("number", [0, -1, 5e-324, 1e308, float("inf"), float("nan")])
def test_any_number_in_a_run_file_can_be_drawn(number):
    first, second, *_ = swept(SIX).results
    odd = replace(first, checks=(replace(first.checks[0], error=number),), latency=Latency(number))
    figures = json.loads(json.dumps(run_plots([odd, second]), allow_nan=False))
    assert [1 in points(figure) for figure in figures] == [True, True]


def test_what_comes_with_rocmlab_is_labelled_an_example():
    recorded, own = rocmlab.load("recorded:h100-batchnorm"), program()
    shipped = replace(own, results=(replace(own.results[0], details={"example": True}),))
    both, mixed = (rocmlab.compare(recorded, other) for other in (recorded, replace(recorded, notes=())))
    for outcome, example in (recorded, True), (shipped, True), (both, True), (own, False), (mixed, False):
        view = outcome.view()
        assert (view.example, ">Example<" in view.parts[0]) == (example, example)


def test_a_failed_script_s_advice_shows_without_a_click():
    failed = Result(Case("script", {"script": "a.py"}), "error", notes=("Set `cwd` to <its> folder.",))
    assert "Set <code>cwd</code> to &lt;its&gt; folder." in banner_html(rocmlab.Run((Machine(),), (failed,)))
