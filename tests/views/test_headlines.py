from dataclasses import replace

import pytest

from rocmlab.api.results import Run
from rocmlab.engine.plan import expand
from rocmlab.model.machine import Machine
from rocmlab.model.result import Kernel, Result
from rocmlab.views.grid import MOST_CELLS, run_grid
from rocmlab.views.headlines import headline
from rocmlab.views.plots.plotly_json import MOST_POINTS
from rocmlab.views.plots.run import run_plots
from rocmlab.views.remarks import remarks_on

pytestmark = pytest.mark.quick

AXES = {"dtype": "float32,float16,bfloat16", "layout": "contiguous,channels_last", "mode": "train,eval"}
GPU = (Machine(kind="rocm", torch="2.10.0", vendor_library="MIOpen 3.5.0"),)


def results(fails, axes=AXES, env=None):
    return tuple(Result(c, "wrong" if fails(c) else "pass", "miopen") for c in expand("batchnorm", axes, env))


def test_one_axis_separates():
    text = headline(results(lambda case: case["layout"] == "channels_last"))
    assert text == "6 of 12 cases are wrong. One thing decides: it fails when layout is channels_last."


def test_two_axes_separate():
    text = headline(results(lambda case: case["dtype"] != "float32" and case["mode"] == "eval"))
    assert text.endswith("it fails when dtype is bfloat16 or float16 and mode is eval.")


def test_a_variable_separates():
    assert "fails when X is unset" in headline(results(lambda case: case.env["X"] is None, env="X=1,unset"))


def test_all_or_nothing():
    assert headline(results(lambda case: False)) == "All 12 cases pass."
    assert "Changing dtype, layout or mode does not avoid it" in headline(results(lambda case: True))


def test_a_switch_that_changed_nothing_is_flagged_until_its_kernels_differ():
    name = "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM"
    off, on = results(lambda case: False, {}, {name: [0, 1]})
    assert f"{name} changed nothing" in remarks_on(Run(GPU, (off, on)))[0]
    assert not any(
        name in remark
        for remark in remarks_on(Run(GPU, (off, replace(on, kernels=(Kernel("nhwc", 1, 1.0),)))))
    )
    assert "is ignored by this build" in remarks_on(Run((Machine(),), (off, on)))[0]


def test_a_silent_fall_back_is_flagged():
    ran = results(lambda case: False, {"dtype": "float32,bfloat16"})
    text = remarks_on(Run(GPU, (ran[0], replace(ran[1], backend="native"))))
    assert "1 case silently ran on torch's native kernels with MIOpen on (all bfloat16)." in text


def test_a_large_run_stays_small_on_the_page_and_shows_its_finding():
    many = results(lambda case: case["seed"] == 1999, {"seed": range(2000), "mode": "train,eval"})
    grid = run_grid(Run(GPU, tuple(many)))
    assert grid.count("data-index") <= MOST_CELLS
    assert grid.count('data-verdict="wrong"') == 2
    traces = run_plots([replace(result, verdict="crash") for result in many])[0]["data"]
    assert 0 < sum(len(trace["x"]) for trace in traces) <= MOST_POINTS


def test_the_kind_of_input_and_the_library_are_said_in_plain_words():
    axes = {"values": "normal,offset", "vendor": "on,off"}
    text = headline(results(lambda case: case["values"] == "normal" and case["vendor"], axes))
    assert text.endswith("it fails when the inputs are normally distributed and MIOpen is on.")
    assert "Changing the kind of input or the use of MIOpen" in headline(results(lambda case: True, axes))
