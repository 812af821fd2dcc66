"""A fix is proven only by runs that start alike, reach the fault's place and finish."""

import json
import textwrap

import pytest

from rocmlab.investigation.search import proof
from rocmlab.lab.investigation_form import investigation_form
from tests.ops.planting import around_kernel
from tests.programs import COUNT, runs_made, snapshot
from tests.waiting import until

WRONG_GELU = around_kernel("gelu.default", "y.mul_(2)")
RESUMES = """
    import os, torch
    torch.manual_seed(0)
    saved = torch.load("last.pt") if os.path.exists("last.pt") else {"step": 0, "x": torch.randn(8)}
    for step in range(saved["step"], 3):
        saved = {"step": step + 1, "x": torch.nn.functional.gelu(saved["x"].to(DEVICE)).cpu() + 1}
        torch.save(saved, "last.pt")
    print(saved["x"].mul(100).round().tolist())
"""


@pytest.mark.on_device
def test_a_program_that_resumes_meets_its_fault_in_each_run(investigate, plant, python, tmp_path):
    plant(WRONG_GELU)
    found = investigate(COUNT + textwrap.dedent(RESUMES))
    assert found.workaround.proven and not (tmp_path / "last.pt").exists()
    assert runs_made() == 2  # a steady fault costs no more
    assert (tmp_path / "out/last-run/last.pt").exists() and "last.pt" in repr(found)
    mended = python("out/fixed.py")
    (tmp_path / "last.pt").unlink()
    assert mended == python("train.py", planted=False)


def test_a_run_that_skips_the_faulty_call_tests_nothing(investigate, plant):
    plant(WRONG_GELU)
    source = f"{COUNT}import torch\nx = torch.randn(8).exp()\nif n == 1:\n    torch.nn.functional.gelu(x)"
    found = investigate(source, search_seconds=1)
    assert (found.outcome, found.workaround, found.fault.failed) == ("kernel", None, ())
    assert found.fault.untested and "Not tested" in repr(found) and "in vain" not in repr(found)


def test_a_lucky_run_proves_nothing(investigate, plant, monkeypatch):
    """The first run is the only bad one, and no change has anything to do with that."""
    plant(around_kernel("gelu.default", "y.mul_(2)", "getattr(torch, 'unlucky', False)"))
    source = f"{COUNT}import torch\ntorch.unlucky = n == 1\ntorch.nn.functional.gelu(torch.randn(8))"
    # Four passes of the unchanged program are then enough to give up waiting for its failure.
    monkeypatch.setattr(proof, "QUIET_AGAIN_RUNS", 2)
    monkeypatch.setattr(proof, "LUCK", 1)
    found = investigate(source, search_seconds=1)
    assert (found.outcome, found.workaround) == ("kernel", None)
    assert found.fault.stopped_failing and "stopped failing" in repr(found)


def test_a_run_that_is_cut_gives_a_lead_and_no_proof(investigate, plant):
    plant(WRONG_GELU)
    source = "import torch\nwhile True:\n    torch.nn.functional.gelu(torch.randn(8))"
    found = investigate(source, calls=20, check="exit 0")
    assert not found.workaround.proven and "your check was not run" in found.workaround.evidence
    assert (found.fault.proof.holds, found.fault.proof.finished) == (True, False)
    assert "Not proven" in repr(found)
    assert "This is not proven." in found.files["fixed.py"].read_text()
    assert "This is not proven." in found.files["issue.md"].read_text(encoding="utf-8")


def test_a_change_that_mends_one_fault_of_two_is_written(investigate, plant):
    plant(WRONG_GELU)
    found = investigate("import torch\nprint(torch.nn.functional.gelu(torch.randn(8)))\n{}['key']")
    assert "fixed.py" in found.files and not found.workaround.proven
    (fault,) = found.faults
    assert fault.proof.holds and fault.run_after.end.exception.startswith("KeyError")
    assert "KeyError" in found.workaround.evidence


def test_stop_in_the_search_over_switches_offers_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = f"{COUNT}import sys, time\ntime.sleep(600 * (n > 2))\nsys.exit(2)"
    (tmp_path / "train.py").write_text(source)
    form = investigation_form("train.py", out="out", device="cpu")
    form.start()
    until(lambda: runs_made() == 3, 200)
    form.screen.status.cancel.click()
    until(lambda: not form.running)
    found = form.investigation
    assert (found.stopped, found.workaround, "issue.md" in found.files) == (True, None, False)


THREAD_WITH_LOADED_DATA = """
    import threading, torch
    def work():
        x = torch.load("x.pt")
        print((x * x / 300).float().mean().item())
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
"""


def test_float32_for_float16_reaches_a_thread_and_loaded_data(investigate, python):
    python("-c", "import torch; torch.save(torch.full((4,), 300.0).half(), 'x.pt')")
    found = investigate(THREAD_WITH_LOADED_DATA)
    assert (found.outcome, found.workaround.proven) == ("overflow", True)
    assert float(python("out/fixed.py")) == 300


def test_a_gpu_hang_leaves_the_answer_so_far_and_asks_with_buttons(tmp_path, monkeypatch, plant):
    hangs = 'os.write(2, b"HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang\\n"); os.abort()'
    plant(around_kernel("gelu.default", hangs))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"{COUNT}import torch\ntorch.nn.functional.gelu(torch.randn(8))")
    form = investigation_form("train.py", out="out", device="cpu")
    status = form.screen.status
    form.start()
    until(lambda: "Run it again?" in status.question.value, 200)
    assert runs_made() == 1 and "gelu" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    status.choices["no"].click()
    until(lambda: not form.running)
    found = form.investigation
    assert (runs_made(), found.culprit.op, found.workaround) == (1, "aten.gelu.default", None)
    assert "as you chose" in found.to_dict()["answer"][3]


def test_with_nobody_to_ask_it_stops_and_yes_goes_on(tmp_path, plant, cli):
    hangs = 'os.write(2, b"Memory access fault by GPU node-1 on address 0x7f.\\n"); os.abort()'
    plant(around_kernel("gelu.default", hangs))
    (tmp_path / "train.py").write_text(f"{COUNT}import torch\ntorch.nn.functional.gelu(torch.randn(8))")
    before = snapshot(tmp_path)
    stopped = json.loads(cli("investigate", "train.py", "--json", "--out", "out").stdout)
    assert runs_made(tmp_path) == 1 and "--yes goes on" in stopped["answer"][3]
    again = ("--overwrite", "--yes", "--shrink-seconds", 1)
    found = json.loads(cli("investigate", "train.py", "--json", "--out", "out", *again).stdout)
    assert found["workaround"]["proven"] and snapshot(tmp_path, without=["out"]) == before
