"""The panel, driven through its widgets without a browser."""

import html
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import rocmlab
from rocmlab.engine.plan import expand
from rocmlab.knowledge.variables import env_grid
from rocmlab.lab.panel.selection import Selection
from rocmlab.lab.panel.toggles import parse_variable
from tests.faults import NATIVE_HANG, before_batch_norm
from tests.impacts import run_of
from tests.programs import COUNT, runs_made
from tests.waiting import until


@pytest.fixture
def explore(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panels = []

    def start(**axes):
        panels.append(rocmlab.explore("batchnorm", **{"shape": "4x8x5x5", **axes}))
        return panels[-1]

    yield start
    for panel in panels:
        panel.close()


def press(panel, name, text=""):
    """Press a button, wait for its work, and return the HTML that it shows."""
    steps = panel._screen.selected_case
    if text:
        steps.fields[name].value = str(text)
    steps.buttons[name].click()
    panel.wait()
    assert steps.status.problem.value == ""
    return html.unescape(
        "".join(part for part in steps.output.canvas.content["parts"] if isinstance(part, str))
    )


def python_of(panel):
    return html.unescape(re.search(r"<pre>(.*)</pre>", panel._screen.code.value, re.S)[1])


@pytest.mark.quick
def test_fifty_quick_toggles_end_on_the_last_state_and_its_python_repeats_it(explore):
    before = set(psutil.Process().children(recursive=True))
    panel = explore()
    rows = panel._screen.toggles.rows
    for turn in range(50):
        chip = (rows["layout"].chips["channels_last"], rows["dtype"].chips["float64"])[turn % 2]
        chip.value = not chip.value
        time.sleep(0.02)  # the pace of the clicks, so that some arrive while a sweep is running
    panel._screen.toggles.variables.rows["PYTORCH_MIOPEN_SUGGEST_NHWC"].chips["1"].value = True
    run = panel.wait()
    assert len(run.results) == 8
    assert all(result.verdict == "pass" and result.latency for result in run.results)
    assert (
        "read only on ROCm" in panel._screen.toggles.variables.rows["PYTORCH_MIOPEN_SUGGEST_NHWC"].badge.value
    )

    code = python_of(panel).removeprefix("rocmlab.")
    cases = eval(code, {"run": lambda op, env, **axes: expand(op, axes, env)})
    assert cases == [result.case for result in run.results]

    rows["mode"].chips["train"].value = False
    assert rows["mode"].values == ["train"]
    rows["shape"].field.value = "1x4"
    assert "one value per channel" in panel._screen.status.problem.value
    panel._screen.toggles.variables.adder.value = "HSA_XNACK=true"
    assert "0 or 1" in panel._screen.toggles.variables.problem.value
    panel.close()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_cancel_ends_a_hang_and_keeps_what_finished(explore, plant):
    plant(before_batch_norm(f"if x.dtype == torch.float16: {NATIVE_HANG}"))
    panel = explore(dtype="float32,float16")
    until(lambda: "2 of 2" in panel._screen.status.line.value)
    panel._screen.status.cancel.click()
    assert [result.verdict for result in panel.wait().results] == ["pass"]
    assert "Cancelled" in panel._screen.status.line.value


def test_every_button_takes_a_finding_further(explore, plant, tmp_path):
    plant(before_batch_norm("if not x.is_contiguous(): raise RuntimeError('<b>no NHWC</b>')"))
    panel = explore(layout="contiguous,channels_last,strided")
    panel.wait().save(tmp_path / "before.jsonl")
    assert "&lt;b&gt;no NHWC" in panel._screen.selected_case.detail.content["parts"][0]
    offered = press(panel, "Workaround")
    assert "contiguous" in offered and "also mends" in offered
    assert "PROGRAM.py" in press(panel, "Launcher", tmp_path / "fixed.py")
    assert "contiguous" in (tmp_path / "fixed.py").read_text(encoding="utf-8")
    assert "no NHWC" in press(panel, "Shrink")
    assert "layout='channels_last'" in html.unescape(panel._screen.selected_case._shrunk_code.value)
    (tmp_path / "repro.py").write_text("mine")
    assert "repro-2.py" in press(panel, "Script")
    assert (tmp_path / "repro.py").read_text() == "mine"
    assert "Describe the bug" in press(panel, "Report")
    for name in ("repro-2.py", "issue.md"):
        written = (tmp_path / name).read_text(encoding="utf-8")
        assert "import torch" in written and "(4, 8, 5, 5)" not in written
    assert "before.jsonl" in press(panel, "Compare", tmp_path / "before.jsonl")
    (tmp_path / "my script.py").write_text("import torch\ntorch.linalg.eigh(torch.eye(3))")
    press(panel, "Capture", tmp_path / "my script.py")
    assert [result.case.op for result in panel.run.results] == ["eigh"]

    # The toggles and their Python describe another run, so they go until the user asks for them.
    screen = panel._screen
    assert "The calls of my script.py" in screen._title.value
    assert eval(python_of(panel).removeprefix("rocmlab."), {"capture": Path}) == tmp_path / "my script.py"
    assert "rl-hidden" in screen.toggles.widget._dom_classes
    screen._back.click()
    assert {result.case.op for result in panel.wait().results} == {"batchnorm"}
    assert python_of(panel).startswith("rocmlab.run(")
    assert "rl-hidden" not in screen.toggles.widget._dom_classes


def test_after_a_gpu_hang_the_panel_asks_before_the_next_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hangs = "os.write(2, b'HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang'); os.abort()"
    (tmp_path / "train.py").write_text(COUNT + hangs)
    panel = rocmlab.explore("train.py")
    try:
        panel.wait()
        panel._screen.toggles.rows["compile"].chips["off"].value = True
        status = panel._screen.status
        until(lambda: "Run it again?" in status.question.value)
        assert runs_made() == 1
        status.choices["yes"].click()
        assert (len(panel.wait().results), runs_made()) == (2, 2)
    finally:
        panel.close()


def test_a_script_runs_once_for_each_setting_and_its_buttons_mend_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = f"{COUNT}assert os.environ.get('TORCHDYNAMO_DISABLE'), 'inductor'"
    (tmp_path / "train.py").write_text(source)
    panel = rocmlab.explore("train.py", args=["a b"])
    try:
        assert [result.verdict for result in panel.wait().results] == ["error"]
        assert "only on ROCm" in panel._screen.toggles.rows["sdma"].badge.value
        panel._screen.toggles.rows["compile"].chips["off"].value = True
        assert [result.verdict for result in panel.wait().results] == ["error", "pass"]
        assert runs_made() == 2

        code = python_of(panel)
        assert [result.case for result in eval(code).results] == [result.case for result in panel.run.results]

        assert "train.py is mended: Turn torch.compile off" in press(panel, "Workaround")
        assert "train.py is mended" in press(panel, "Report")
        assert "Wrote" in press(panel, "Launcher")
        assert subprocess.run([sys.executable, "fixed.py"]).returncode == 0

        assert list(panel._screen.selected_case.buttons) == [
            "Investigate",
            "Workaround",
            "Report",
            "Launcher",
            "Compare",
        ]
        before = runs_made()
        assert press(panel, "Compare", sys.executable)
        assert runs_made() == before + 2
    finally:
        panel.close()


@pytest.mark.quick
@pytest.mark.parametrize(
    "typed",
    [
        "MIOPEN_FIND_MODE=2",
        " miopen_find_mode = 2 ",
        "export MIOPEN_FIND_MODE=2",
        'set "MIOPEN_FIND_MODE=2"',
        '$env:MIOPEN_FIND_MODE = "2"',
    ],
)
def test_a_variable_is_read_as_any_shell_sets_it(typed):
    assert parse_variable(typed) == {"MIOPEN_FIND_MODE": ["2"]}


def test_spaces_after_commas_and_a_capital_x_mean_the_same_everywhere():
    assert env_grid("MIOPEN_FIND_MODE=1, 2 MINE=a b , unset HIP_VISIBLE_DEVICES=0, 1") == {
        "MIOPEN_FIND_MODE": ["1", "2"],
        "MINE": ["a b", None],
        "HIP_VISIBLE_DEVICES": ["0,1"],
    }
    for typed in ("4X3X8X8, 2X3X4X4", "4×3×8×8,2×3×4×4"):
        shapes = [case["shape"] for case in expand("batchnorm", {"shape": typed}, None)]
        assert shapes == [(4, 3, 8, 8), (2, 3, 4, 4)]


@pytest.mark.quick
def test_a_click_selects_the_case_of_the_drawing_that_was_clicked():
    whole, selection = run_of("pass", "pass", "serious"), Selection()
    selection.set_drawn_run(replace(whole, results=whole.results[1:2]))
    earlier = selection.drawing
    selection.set_drawn_run(whole)
    assert selection.result == whole.results[2]
    selection.pick(0, earlier)
    assert selection.result == whole.results[1]
    assert selection.name == f"{whole.results[1].case.label()} seed=1"
