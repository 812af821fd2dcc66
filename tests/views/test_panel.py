import html
import re
import subprocess
import sys
import time

import psutil
import pytest

import rocmlab
from rocmlab.engine.plan import expand
from tests.faults import NATIVE_HANG, before_batch_norm
from tests.waiting import until


@pytest.fixture
def explore():
    panels = []

    def start(**axes):
        panels.append(rocmlab.explore("batchnorm", **{"shape": "4x8x5x5", **axes}))
        return panels[-1]

    yield start
    for panel in panels:
        panel.close()


def press(panel, name):
    panel._screen.steps.buttons[name].click()
    panel.wait()
    assert panel._screen._problem.value == ""
    return html.unescape(
        "".join(output["data"].get("text/html", "") for output in panel._screen.steps._output.outputs)
    )


def test_fifty_quick_toggles_end_on_the_last_state_and_its_python_repeats_it(explore):
    before = set(psutil.Process().children(recursive=True))
    panel = explore()
    rows = panel._screen.controls.rows
    for turn in range(50):
        chip = (rows["layout"].chips["channels_last"], rows["dtype"].chips["float64"])[turn % 2]
        chip.value = not chip.value
        time.sleep(0.02)
    panel._screen.controls.variables["PYTORCH_MIOPEN_SUGGEST_NHWC"].chips["1"].value = True
    run = panel.wait()
    assert len(run.results) == 8
    assert all(result.verdict == "pass" and result.latency for result in run.results)
    assert "read only on ROCm" in panel._screen.controls.variables["PYTORCH_MIOPEN_SUGGEST_NHWC"]._mark.value

    code = html.unescape(re.search(r"<pre>rocmlab\.(.*)</pre>", panel._screen._code.value, re.S)[1])
    cases = eval(code, {"run": lambda op, env, **axes: expand(op, axes, env)})
    assert cases == [result.case for result in run.results]

    rows["mode"].chips["train"].value = False
    assert rows["mode"].value == ["train"]
    rows["shape"].field.value = "1x4"
    assert "one value per channel" in panel._screen._problem.value
    panel._screen.controls.adder.value = "HSA_XNACK=true"
    assert "0 or 1" in panel._screen._problem.value
    panel.close()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_cancel_ends_a_hang_and_keeps_what_finished(explore, plant):
    plant(before_batch_norm(f"if x.dtype == torch.float16: {NATIVE_HANG}"))
    panel = explore(dtype="float32,float16")
    until(lambda: "2 of 2" in panel._screen._status.value)
    panel._screen._cancel.click()
    assert [result.verdict for result in panel.wait().results] == ["pass"]
    assert "Cancelled" in panel._screen._status.value


def test_every_button_takes_a_finding_further(explore, plant, tmp_path):
    plant(before_batch_norm("if not x.is_contiguous(): raise RuntimeError('<b>no NHWC</b>')"))
    panel = explore(layout="contiguous,channels_last,strided")
    panel.wait().save(tmp_path / "before.jsonl")
    assert "&lt;b&gt;no NHWC" in panel._screen._detail.value
    offered = press(panel, "Workaround")
    assert "contiguous" in offered and "also mends" in offered
    (field,) = (pair.children[0] for pair in panel._screen.steps.widget.children[0].children[-3:-2])
    field.value = str(tmp_path / "fixed.py")
    assert "PROGRAM.py" in press(panel, "Launcher")
    assert "contiguous" in (tmp_path / "fixed.py").read_text(encoding="utf-8")
    assert "no NHWC" in press(panel, "Shrink")
    assert "import torch" in press(panel, "Script")
    assert "Describe the bug" in press(panel, "Report")
    compare, capture = (pair.children[0] for pair in panel._screen.steps.widget.children[0].children[-2:])
    compare.value = str(tmp_path / "before.jsonl")
    assert "before.jsonl" in press(panel, "Compare")
    (tmp_path / "my script.py").write_text("import torch\ntorch.linalg.eigh(torch.eye(3))")
    capture.value = str(tmp_path / "my script.py")
    press(panel, "Capture")
    assert [result.case.op for result in panel.run.results] == ["eigh"]


def test_a_script_runs_once_for_each_setting_and_its_buttons_mend_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (
        "import os\nopen('runs', 'a').write('.')\nassert os.environ.get('TORCHDYNAMO_DISABLE'), 'inductor'"
    )
    (tmp_path / "train.py").write_text(source)
    panel = rocmlab.explore("train.py", args=["a b"])
    try:
        assert [result.verdict for result in panel.wait().results] == ["error"]
        assert "only on ROCm" in panel._screen.controls.rows["sdma"]._mark.value
        panel._screen.controls.rows["compile"].chips["off"].value = True
        assert [result.verdict for result in panel.wait().results] == ["error", "pass"]
        assert (tmp_path / "runs").read_text() == ".."

        code = html.unescape(re.search(r"<pre>(.*)</pre>", panel._screen._code.value, re.S)[1])
        assert [result.case for result in eval(code).results] == [result.case for result in panel.run.results]

        assert "train.py is mended: Turn torch.compile off" in press(panel, "Workaround")
        assert "train.py is mended" in press(panel, "Report")
        assert "Wrote" in press(panel, "Launcher")
        assert subprocess.run([sys.executable, "fixed.py"]).returncode == 0
    finally:
        panel.close()
