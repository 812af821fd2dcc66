"""From a user's script to an answer, with no hand-written case."""

import json
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest

import rocmlab
from rocmlab.engine.plan import make_case
from rocmlab.engine.saving import Output
from rocmlab.investigation.finding.choose import FindingRequest, open_finding, pick_finding, validated
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Latency, Result
from tests.cli.in_process import run_main
from tests.investigation.planted import MIOPEN_BATCH_NORM, Planted


@pytest.fixture
def shared_pool(pool, monkeypatch):
    """Spares each step its own import of torch."""

    def lend(python):
        assert python in (None, sys.executable)  # never the one that a run file names
        return nullcontext(pool)

    monkeypatch.setattr("rocmlab.investigation.finding.choose.Pool", lend)


def pasted(source, snippet):
    assert "\nimport torch\n" in source
    return source.replace("\nimport torch\n", f"\nimport torch\n{snippet}", 1)


@pytest.mark.torch_fault("cpu-batchnorm-drift")
def test_the_real_channels_last_fault_goes_from_capture_to_a_report(pool, shared_pool, tmp_path):
    example = rocmlab.example("pressure_maps")
    run = rocmlab.capture(example, timing=False)
    (finding,) = run.findings
    assert (finding.case.op, finding.case["layout"], finding.verdict) == (
        "batchnorm",
        "channels_last",
        "wrong",
    )

    assert finding.known.id == "cpu-batchnorm-drift"

    small = rocmlab.shrink(run, seconds=600, out=tmp_path / "small.jsonl")
    smallest, nearest = small.results
    assert (smallest.verdict, nearest.verdict, nearest.case["layout"]) == ("wrong", "pass", "contiguous")
    assert math.prod(smallest.case["shape"]) <= math.prod(finding.case["shape"])
    assert not smallest.case["backward"]
    assert rocmlab.load(tmp_path / "small.jsonl").results[0].case == small.results[0].case

    best = rocmlab.workaround(run).workarounds[0]
    assert best.change == "Run batch norm on contiguous tensors"
    normalised = example.read_text(encoding="utf-8") + "assert abs(normalised.std() - 1) < 0.01\n"
    assert "AssertionError" in Planted(pool).complaint(normalised)
    assert Planted(pool).complaint(pasted(normalised, best.snippet)) == ""

    script = rocmlab.script(small)
    assert script.reproduced and len(script.source.splitlines()) <= 35
    assert Planted(pool).complaint(pasted(script.source, best.snippet)) == ""

    report = rocmlab.report(small, tmp_path / "issue.md").read_text(encoding="utf-8")
    assert script.source.strip() in report and best.change in report


WATCH_CONVOLUTIONS = """
import atexit
conv2d, vendor = torch.nn.functional.conv2d, []

def watched(*args, **kwargs):
    y = conv2d(*args, **kwargs)
    vendor.append(torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled)
    y.register_hook(lambda _: vendor.append(torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled))
    return y

torch.nn.functional.conv2d = watched
atexit.register(lambda: print("vendor", vendor.count(True), "of", len(vendor)))
"""


def test_a_resnet_trains_with_only_its_batch_norm_off_the_vendor_library(plant, tmp_path):
    python = os.environ.get("ROCMLAB_TEST_TIMM") or pytest.skip("ROCMLAB_TEST_TIMM is not set")
    plant(MIOPEN_BATCH_NORM)
    example, size = rocmlab.example("resnet18_step"), ["--size", "32", "--steps", "2"]
    run = rocmlab.capture(example, args=size, python=python, timing=False)
    assert run.failure == "error" and "miopenStatusUnknownError" in run.findings[0].message

    best = rocmlab.workaround(run, python=python).workarounds[0]
    assert "off for batch norm only" in best.change
    patched = tmp_path / "train.py"
    source = pasted(example.read_text(encoding="utf-8"), best.snippet + WATCH_CONVOLUTIONS)
    patched.write_text(source, encoding="utf-8")
    trained = subprocess.run([python, patched, *size], capture_output=True, text=True)
    assert trained.returncode == 0, trained.stderr
    assert "step 1" in trained.stdout and "nan" not in trained.stdout
    assert "vendor 80 of 80" in trained.stdout  # 20 convolutions, forward and backward, twice


def record(*results, **machine):
    return RunRecord((Machine(**machine),), results)


@pytest.mark.torch_fault("batchnorm-variance-overflow")
@pytest.mark.quick
def test_the_commands(pool, shared_pool, tmp_path, monkeypatch, capsys):
    cli = partial(run_main, monkeypatch, capsys)
    monkeypatch.chdir(tmp_path)
    result = Planted(pool).result("batchnorm", shape="2x2", values="huge")
    Output(tmp_path / "run.jsonl").save(record(result, executable="no such python"))
    found = cli("workaround", "run.jsonl", "--json")
    best = json.loads(found.stdout)["workarounds"][0]
    assert (found.returncode, best["change"], best["verdict"]) == (1, "Run batch norm in float64", "pass")

    assert cli("shrink", "run.jsonl", "--out", "small.jsonl", "--python", sys.executable).returncode == 1
    assert [r.verdict for r in rocmlab.load(tmp_path / "small.jsonl").results] == ["wrong", "pass"]
    again = cli("shrink", "run.jsonl", "--out", "small.jsonl")
    assert again.returncode == 2 and "--overwrite" in again.stderr

    written = cli("script", "small.jsonl")
    assert written.returncode == 1 and "showed the fault" in written.stderr
    assert "WRONG" in Planted(pool).complaint(written.stdout)
    assert Planted(pool).complaint(pasted(written.stdout, best["snippet"])) == ""


CASE = make_case("eigh", {})


@pytest.mark.quick
def test_which_result_is_picked():
    fast, slow = (Result(CASE, "pass", latency=Latency(us)) for us in (1, 2))
    wrong, crash, refused = (Result(CASE, verdict) for verdict in ("wrong", "crash", "unsupported"))
    assert (
        pick_finding(record(fast, wrong, crash)) is wrong
        and pick_finding(record(fast, wrong, crash), 1) is crash
    )
    assert pick_finding(record(fast, slow), or_slowest=True) is slow
    assert pick_finding(record(slow, refused), or_slowest=True) is refused
    with pytest.raises(rocmlab.LabError, match="no finding to investigate: 2 pass"):
        pick_finding(record(fast, slow))
    with pytest.raises(rocmlab.LabError, match="numbered 0 to 0"):
        pick_finding(record(wrong), -1)


@pytest.mark.quick
def test_a_strangers_cases_are_checked():
    preload = Result(make_case("eigh", {}, {"LD_PRELOAD": "x.so"}), "crash")
    for result in (preload, Result(CASE, "crash", depends_on=(preload.case,))):
        with pytest.raises(rocmlab.LabError, match="--allow-env"):
            validated(result)
        assert validated(result, allow_env=True) == result
    with pytest.raises(rocmlab.LabError, match="cannot be run: unknown dtype"):
        validated(replace(preload, case=Case("eigh", {"dtype": "float32; import os"})))


def test_another_kind_of_device_is_pointed_out(shared_pool):
    run = record(Result(CASE, "crash"), kind="rocm", device="cuda:0")
    with open_finding(run, FindingRequest(device="cpu")) as chosen:
        assert chosen.machine.kind == "cpu" and "not the kind of device" in chosen.notes[0]


@pytest.mark.torch_fault("batchnorm-variance-overflow")
def test_a_runs_other_findings_are_checked_before_a_workaround_is_tried_on_them(pool, shared_pool, tmp_path):
    lab = Planted(pool)
    first, second = (lab.result("batchnorm", shape=shape, values="huge") for shape in ("2x2", "3x2"))
    damaged = replace(second, case=Case("batchnorm", {**second.case.axes, "dtype": "float32; import os"}))
    preload = replace(second, depends_on=(make_case("eigh", {}, {"LD_PRELOAD": "x.so"}),))
    run = record(first, damaged, preload, second)
    found = rocmlab.workaround(run)
    assert [other.case for other in found.others] == [second.case]
    assert any("not tried on 2 other finding(s)" in note for note in found.notes)
    issue = rocmlab.report(run, tmp_path / "issue.md").read_text(encoding="utf-8")
    assert "also mends the run" in issue and "not tried on 2 other" in issue
