"""A capture says what its cases do not show: other operators, a later NaN, and the script's own time."""

import textwrap
from dataclasses import replace

import pytest

import rocmlab
from rocmlab.engine.saving import Output
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.program import Program
from rocmlab.views.ranking import where_time_goes
from tests.capturing import captured
from tests.faults import NATIVE_HANG, wrap
from tests.ops.planting import around_kernel
from tests.programs import CACHE
from tests.waiting import until

NEXT = "Next, `rocmlab investigate train.py` checks every operator"


@pytest.fixture
def capture(pool, tmp_path, monkeypatch):
    """The pool starts before a test plants anything, so a planted fault shows only in the script."""
    pool.machines("cpu")
    monkeypatch.chdir(tmp_path)

    def run(source):
        (tmp_path / "train.py").write_text("import torch\n" + textwrap.dedent(source), encoding="utf-8")
        live = captured(pool, Program("train.py"), CaseOptions(), device="cpu", output=Output("run.jsonl"))
        assert rocmlab.load("run.jsonl").view().headline == live.view().headline
        return live

    return run


def test_a_model_without_any_case_is_incomplete_and_names_what_it_called(capture):
    run = capture("torch.nn.LayerNorm(8)(torch.randn(4, 2, 8)).softmax(-1)")
    assert (run.state, run.overall_status.exit_status(), run.results) == ("incomplete", 2, ())
    assert "layernorm" in run.left_out and "softmax" in run.left_out and NEXT in run.left_out


def test_cases_that_pass_beside_other_operators_are_no_pass(capture):
    run = capture("torch.nn.GroupNorm(1, 2)(torch.nn.Conv2d(2, 2, 1)(torch.randn(1, 2, 4, 4)))")
    assert (run.state, run.overall_status.exit_status(), run.overall_status.tone) == (
        "incomplete",
        0,
        "plain",
    )
    assert run.view().headline.startswith("Nothing was found in 1 case (1 pass). Not checked: ")
    assert "calls of groupnorm" in run.left_out and NEXT in run.left_out


def test_a_nan_from_another_operator_is_a_finding(capture, plant):
    plant(around_kernel("native_group_norm.default", "y.fill_(float('nan'))"))
    run = capture("torch.nn.GroupNorm(1, 2)(torch.nn.Conv2d(2, 2, 1)(torch.randn(1, 2, 4, 4)))")
    assert [(result.case.op, result.verdict) for result in run.results] == [
        ("conv", "pass"),
        ("groupnorm", "wrong"),
    ]
    assert "gives NaN, though the right answer is an ordinary number, at train.py:2" in run.view().headline


def test_a_convolution_that_gives_nan_from_its_500th_call_is_said(capture, plant):
    late = around_kernel(
        "convolution.default", "y.fill_(float('nan'))", "calls[0] >= 500", "CompositeExplicitAutograd"
    )
    plant(late.replace('get_kernel(op, "CompositeExplicitAutograd")', 'get_kernel(op, "CPU")'))
    run = capture("""
        layer, x = torch.nn.Conv2d(2, 2, 1), torch.randn(1, 2, 4, 4)
        for step in range(510):
            y = layer(x)
    """)
    assert run.state == "serious" and "in call 500 of this shape" in run.view().headline


def test_a_real_overflow_is_said(capture):
    run = capture("""
        large = torch.full((2, 2, 1, 1), 300.0, dtype=torch.float16)
        print(torch.nn.functional.conv2d(large, large).mean())
    """)
    assert run.state == "serious" and run.results[0].verdict == "pass"
    assert "overflows: the true value is 180,000, and float16 ends at 65,504" in run.view().headline


def test_the_time_that_the_script_spent_is_told_beside_the_warm_time(capture, plant):
    # Each new shape takes 100 s by the script's own clock.
    clock = "clock, skipped = time.perf_counter, [0]\ntime.perf_counter = lambda: clock() + skipped[0]"
    slow = "skipped[0] += 100 * (x.shape not in state)\nstate[x.shape] = True\nreturn real(*args, **kwargs)"
    plant(wrap("torch.nn.functional.conv2d", slow) + clock)
    run = capture("""
        for size in 4, 5, 6, 4, 5, 6:
            torch.nn.Conv2d(2, 2, 1)(torch.randn(1, 2, size, size))
    """)
    assert [result.details["first_s"] // 100 for result in run.results] == [1, 1, 1]
    assert [result.details["later_s"] // 100 for result in run.results] == [0, 0, 0]
    assert list(run.frame.spent_us // 1e8) == [1, 1, 1]
    exact = [replace(r, details={"count": 2, "first_s": 100.0, "later_s": 1.0}) for r in run.results]
    assert "The script spent 303 s in them, 300 s of it in first calls" in where_time_goes(exact)


def test_cancel_in_the_panel_stops_the_script_and_then_its_checks_and_keeps_their_results(plant, tmp_path):
    (tmp_path / CACHE).mkdir()
    script, started, hung = (tmp_path / name for name in ("train.py", f"{CACHE}/started", "hung"))
    script.write_text(f"""
import time, torch
for size in 4, 5:
    torch.linalg.eigh(torch.eye(size))
open({str(started)!r}, "w").close()
time.sleep(600)
""")
    plant(wrap("torch.linalg.eigh", f"""
        if len(x) == 5 and os.path.exists({str(started)!r}):
            open({str(hung)!r}, "w").close()
            {NATIVE_HANG}
        return real(*args, **kwargs)
    """))  # fmt: skip
    panel = rocmlab.explore("batchnorm", shape="2x3x4", device="cpu")
    try:
        panel.wait()
        steps = panel._screen.selected_case
        steps.fields["Capture"].value = str(script)
        steps.buttons["Capture"].click()
        for marker in (started, hung):
            until(marker.exists)
            steps.status.cancel.click()
        run = panel.wait()
    finally:
        panel.close()
    assert [(result.case.op, result.verdict) for result in run.results] == [("eigh", "pass")]
    assert run.view().headline.startswith("Incomplete: 1 of 2 cases checked")
    assert run.notes[0] == "train.py was interrupted."


def test_a_crash_that_only_the_script_showed_is_not_fixed_by_running_its_case_again(capture, plant):
    plant(wrap("torch.nn.functional.conv2d", "os.abort()"))
    run = capture("torch.nn.Conv2d(2, 2, 1)(torch.randn(1, 2, 4, 4))")
    crashed = run.results[0]
    assert (crashed.verdict, crashed.details["only_in_script"]) == ("crash", True)
    alone = replace(crashed, verdict="pass", details={})
    again = rocmlab.Run(run.machines, (alone,))
    assert [pair.change for pair in rocmlab.compare(run, again).differences[0].pairs] == ["failing"]
