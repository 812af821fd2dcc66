import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import rocmlab
from rocmlab.engine.pool import Pool
from rocmlab.engine.saving import Output
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.run import Watch
from rocmlab.investigation.program.supervision import Limits
from rocmlab.model.resources import DATA
from rocmlab.ops.core.tensor_files import read_safetensors
from tests.capturing import captured
from tests.ops.planting import around_kernel
from tests.programs import CACHE
from tests.target import device, gpu_only, machine_of, placed
from tests.waiting import until

EVERY_WAY = """\
import os, sys, threading
os.environ["OMP_NUM_THREADS"] = "1"
import torch
import torch.nn.functional as F
from torch import conv1d, nn
print(__name__, sys.argv[1:], sys.path[0], torch.get_num_threads(), "rocmlab" in sys.modules)

norm = nn.BatchNorm2d(3, momentum=None)
for step in range(3):
    x = torch.randn(16, 3, 224, 224)
    x[:, 1] += 1000 * (step == 1)
    norm(x.contiguous(memory_format=torch.channels_last)).backward(torch.randn_like(x))
for step in range(20):
    F.batch_norm(torch.randn(4, 2) * 1.5**(step - 10) + step, None, None, training=True)
torch.batch_norm(torch.full((4, 5), float("nan")), None, None, None, None, True, 0.1, 1e-5, True)
with torch.autocast("cpu", torch.bfloat16):
    nn.Conv2d(3, 4, 3, padding="same")(torch.randn(3, 9, 9)).sum().backward()
with torch.inference_mode():
    F.conv_transpose2d(torch.randn(1, 2, 5, 5), torch.randn(2, 3, 3, 3), stride=2)
with torch.no_grad():
    conv1d(torch.randn(1, 2, 30)[..., ::3], torch.randn(2, 1, 3), groups=2)
threads = [threading.Thread(target=torch.linalg.eigvalsh, args=[torch.eye(5)]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
torch.linalg.eigvals(torch.randn(4, 4).T)
torch.vmap(torch.linalg.eig)(torch.randn(3, 2, 2))
torch.jit.script(nn.Sequential(nn.Conv1d(2, 6, 3), nn.BatchNorm1d(6)))(torch.randn(2, 2, 8))
torch.jit.trace(nn.BatchNorm1d(7).eval(), torch.randn(2, 7), check_trace=False)
nn.Conv2d(2, 2, 1, device="meta")(torch.empty(1, 2, 2, 2, device="meta"))
try:
    F.conv2d(torch.randn(1, 3, 4, 4), torch.randn(2, 5, 1, 1))
except RuntimeError:
    pass
if sys.platform == "linux":
    solve = lambda batch: torch.linalg.eigh(torch.eye(7))[0]
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=solve))) == 4
"""


@pytest.fixture
def capture(pool, tmp_path, monkeypatch):
    """As `rocmlab.capture`, but on the warm pool. The pool starts before a test plants anything."""
    machine_of(pool)
    monkeypatch.chdir(tmp_path)

    def run(source, *, pool=pool, timeout=120, out=None, args=(), calls=None, seconds=None, tensors=""):
        (tmp_path / "my script.py").write_text(placed(source), encoding="utf-8")
        return captured(
            pool,
            Program("my script.py", args=args),
            CaseOptions(False, timeout),
            output=Output(out),
            limits=Limits(call_seconds=timeout, calls=calls, seconds=seconds),
            watch=Watch(capture="default", tensors=tensors),
        )

    return run


def check_every_way(run, printed, folder):
    assert (run.failure, run.status) == ("", 0), run.stderr
    assert f"__main__ ['--lr', '1 2'] {folder.resolve()} 1 False" in printed
    found = {(result.case.op, result.case.settings["shape"]): result for result in run.results}
    assert {key: result.details["count"] for key, result in found.items()} == {
        ("batchnorm", "16x3x224x224"): 3,
        ("batchnorm", "4x2"): 20,
        ("batchnorm", "4x5"): 1,
        ("conv", "1x3x9x9"): 1,
        ("conv", "1x2x5x5"): 1,
        ("conv", "1x2x10"): 1,
        ("eigvalsh", "5x5"): 4,
        ("eigvals", "4x4"): 1,
        ("eig", "3x2x2"): 1,
        ("conv", "2x2x8"): 1,
        ("batchnorm", "2x6x6"): 1,
        ("batchnorm", "2x7"): 1,
    }
    assert len(found) == len(run.results)
    assert all(result.case.env == {"OMP_NUM_THREADS": "1"} for result in run.results)
    fault = found["batchnorm", "16x3x224x224"]
    assert fault.verdict == "wrong"
    assert fault.details["line"] == "my script.py:12"
    assert [fault.case[axis] for axis in ("shift", "scale", "grad_layout")] == [1000, 1, "contiguous"]
    assert found["batchnorm", "4x5"].case["values"] == "nan"
    cast = found["conv", "1x3x9x9"]
    assert [cast.case[axis] for axis in ("dtype", "padding", "grad_layout")] == ["bfloat16", (1,), "strided"]
    assert cast.details["autocast"]
    assert [found["conv", "1x2x5x5"].case[axis] for axis in ("transposed", "mode")] == [True, "eval"]
    assert found["conv", "1x2x10"].case["strides"] == (60, 30, 3)
    assert found["eigvals", "4x4"].case["layout"] == "column_major"
    assert any(note.startswith("Not checked: conv 1x3x4x4") for note in run.notes)


@pytest.mark.torch_fault("cpu-batchnorm-drift")
def test_calls_are_seen_however_they_are_made(capture, capsys, tmp_path):
    run = capture(EVERY_WAY, args=["--lr", "1 2"], out="run.jsonl")
    check_every_way(run, capsys.readouterr().out, tmp_path)
    assert rocmlab.load("run.jsonl").frame[["count", "line"]].equals(run.frame[["count", "line"]])


@pytest.mark.on_device
def test_a_training_steps_calls_are_checked_where_they_ran(capture, tmp_path):
    source = """
        import torch
        from torch import nn
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).to(DEVICE)
        for step in range(2):
            y = model(torch.randn(4, 3, 9, 9, device=DEVICE))
            y.backward(torch.randn_like(y))
        torch.linalg.eigh(torch.eye(5, device=DEVICE))
    """
    run = capture(source, tensors=str(tmp_path))
    assert (run.failure, run.machine.device) == ("", device()), run.stderr
    found = {r.case.op: (r.verdict, r.details["count"], r.details["line"]) for r in run.results}
    step, solve = ("pass", 2, "my script.py:6"), ("pass", 1, "my script.py:8")
    assert found == {"conv": step, "batchnorm": step, "eigh": solve}
    assert all(result.case["data"] for result in run.results)


def test_under_the_oldest_python_and_torch(capture, capsys, tmp_path, torch23):
    with Pool(torch23) as old:
        run = capture(EVERY_WAY, args=["--lr", "1 2"], pool=old)
    check_every_way(run, capsys.readouterr().out, tmp_path)


def test_a_float8_product_does_not_stop_the_script_under_the_oldest_torch(capture, torch23):
    source = """
        import torch
        x = torch.ones(4, 4).to(torch.float8_e4m3fn)
        try:
            x @ x
        except RuntimeError as error:
            assert "addmm" in str(error), error  # its own refusal, and not that of a measurement
    """
    with Pool(torch23) as old:
        run = capture(source, pool=old)
    assert not run.failure, run.stderr


def test_saved_tensors_are_the_real_ones_and_the_script_stops_after_n_calls(capture, tmp_path):
    import torch

    source = """
        import itertools, torch
        norm = torch.nn.BatchNorm1d(2)
        for step in itertools.count():
            norm(torch.arange(8.0).view(4, 2) + 500 * (step == 1)).backward(torch.full((4, 2), float(step)))
    """
    run = capture(source, calls=3, tensors=str(tmp_path))
    (result,) = run.results
    assert (result.verdict, result.details["count"], run.failure) == ("pass", 3, "")
    assert "stopped after 3 call(s)" in run.notes[0]
    saved = read_safetensors(result.case["data"])
    assert saved["input"].equal(torch.arange(8.0).view(4, 2) + 500)
    assert saved["grad"].eq(1).all()
    assert saved["running_mean"].tolist() == pytest.approx([0.3, 0.4])  # as it was before that call


def test_an_exception_is_laid_on_its_call_and_diagnosed(capture, plant):
    plant("""
        def refuse(*args):
            raise RuntimeError("HIP out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")
        torch.nn.functional.conv2d = refuse
    """)
    run = capture("import torch\ntorch.nn.Conv2d(2, 3, 1)(torch.ones(1, 2, 4, 4))")
    result, script = run.results
    assert (script.case.op, script.verdict, script.log) == ("script", "error", run.stderr)
    assert (run.failure, run.status, result.verdict) == ("error", 1, "error")
    assert "It was running conv 1x2x4x4" in run.notes[0]
    assert result.details["in_flight"]
    assert "passes by itself" in result.notes[-1]
    assert run.stderr.splitlines()[1].endswith('my script.py", line 2, in <module>')
    assert run.diagnosis.findings[0].id == "hip-out-of-memory"


IN_BACKWARD = """
    import os, sys, time, torch
    def fail(*args):
        print("<last words>", file=sys.stderr)
        {}
    library = torch.library.Library("aten", "IMPL")
    library.impl("native_batch_norm_backward", fail, "CPU")
    torch.linalg.eigh(torch.eye(2))
    torch.nn.BatchNorm1d(2)(torch.randn(4, 2)).sum().backward()
"""


@pytest.mark.parametrize(("how", "verdict"), [("os.abort()", "crash"), ("time.sleep(600)", "timeout")])
def test_a_death_or_hang_names_the_call_in_flight(capture, how, verdict):
    run = capture(IN_BACKWARD.format(how), timeout=2 if verdict == "timeout" else 120)
    assert [result.verdict for result in run.results] == ["pass", verdict, verdict]  # the script is last
    assert "It was running the backward pass of batchnorm 4x2" in run.notes[0]
    assert "<last words>" in run.results[1].log
    assert "&lt;last words&gt;" in run.view().parts[0]


@pytest.mark.parametrize(
    ("source", "options", "failure", "said"),
    [
        ("raise SystemExit(3)", {}, "error", "exited with status 3"),
        ("def (", {}, "error", "raised SyntaxError"),
        ("import time; time.sleep(600)", {"timeout": 0.6}, "timeout", "no call, no output and no work"),
        ("while True: pass", {"seconds": 0.3}, "", "stopped after 0.3 s"),
    ],
)
def test_endings_outside_any_call(capture, source, options, failure, said):
    run = capture(source, **options)
    assert (run.failure, run.view().finding) == (failure, bool(failure))
    assert said in run.notes[0]


FAMILY = f"""
import os, pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
os.mkdir("{CACHE}")
pathlib.Path("{CACHE}/part").write_text(f"{{os.getpid()}} {{child.pid}}")
os.rename("{CACHE}/part", "{CACHE}/pids")
"""


def family_is_gone(folder):
    return not any(psutil.pid_exists(int(pid)) for pid in (folder / CACHE / "pids").read_text().split())


def test_what_the_script_started_ends_with_it(capture, tmp_path):
    capture(FAMILY + "time.sleep(0 if sys.platform == 'linux' else 1)")
    assert family_is_gone(tmp_path)


def test_no_process_outlives_a_killed_lab(tmp_path):
    (tmp_path / "script.py").write_text(FAMILY + "time.sleep(600)", encoding="utf-8")
    with subprocess.Popen([sys.executable, "-m", "rocmlab", "capture", "script.py"], cwd=tmp_path) as lab:
        until((tmp_path / CACHE / "pids").exists)
        lab.kill()
    until(lambda: family_is_gone(tmp_path))


@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C cannot be sent to one process")
def test_ctrl_c_stops_the_script_and_not_the_lab(capture):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        run = capture(f"import os, time\nos.kill({os.getpid()}, {signal.SIGINT:d})\ntime.sleep(600)")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (run.failure, run.notes[0]) == ("", "my script.py was interrupted.")


def test_the_command_runs_a_module_with_its_arguments_and_input(cli, tmp_path):
    (tmp_path / "package").mkdir()
    source = "import sys, torch\ntorch.linalg.eigh(torch.eye(int(input())))\nsys.exit(str(sys.argv[1:]))"
    (tmp_path / "package" / "__main__.py").write_text(source, encoding="utf-8")
    done = cli("capture", "-m", "package", "--out", "run.jsonl", "--", "--out", "theirs", input="6\n")
    assert done.returncode == 1
    assert "['--out', 'theirs']" in done.stderr
    assert "package exited with status 1" in done.stdout
    result, _ = rocmlab.load(tmp_path / "run.jsonl").results
    assert (result.case["shape"], result.verdict) == ((6, 6), "pass")
    assert result.latency


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"script": None}, "give a script or a module"),
        ({"module": "also"}, "not both"),
        ({"script": "missing.py"}, "there is no script"),
        ({"script": "."}, "is a folder"),
        ({"script": "work.ipynb"}, "is not a notebook"),
        ({"calls": 0}, "calls needs"),
        ({"seconds": -1}, "seconds must be"),
        ({"args": "'open"}, "not closed"),
        ({"out": "script.py"}, "exists"),
        ({"tensors": "."}, "another capture's tensors"),
        ({"device": "tpu"}, "unknown device"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("open('ran', 'w')", encoding="utf-8")
    (tmp_path / "call-0.pt").touch()
    (tmp_path / "work.ipynb").touch()
    with pytest.raises(rocmlab.LabError, match=cause):
        rocmlab.capture(**{"script": "script.py", **options})
    assert not (tmp_path / "ran").exists()


HOOKED = """
    import collections, json, runpy, sys, torch
    seen = collections.Counter()
    def note(layer, inputs, output):
        if isinstance(layer, torch.nn.Conv2d):
            seen[("conv", *inputs[0].shape, layer.out_channels, layer.kernel_size[0], layer.stride[0])] += 1
        elif isinstance(layer, torch.nn.BatchNorm2d):
            seen[("batchnorm", *inputs[0].shape)] += 1
    torch.nn.modules.module.register_module_forward_hook(note)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
    print(json.dumps(list(seen.items())))
"""


def test_every_layer_of_a_timm_resnet_is_found(capture, capsys):
    python = os.environ.get("ROCMLAB_TEST_TIMM") or pytest.skip("ROCMLAB_TEST_TIMM is not set")
    with Pool(python) as pool:
        run = capture(HOOKED, args=[str(DATA / "examples" / "resnet18_step.py"), "--size", "64"], pool=pool)
    assert not run.failure, run.stderr
    found = {}
    products = [result for result in run.results if result.case.op == "matmul"]
    assert len(products) == 3  # the classifier, and its two gradients
    for result in (result for result in run.results if result not in products):
        case = result.case
        more = (case["out_channels"], *case["kernel"], *case["stride"]) if case.op == "conv" else ()
        found[(case.op, *case["shape"], *more)] = result.details["count"]
    hooked = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found == {tuple(key): count for key, count in hooked}
    assert len(found) == 16
    assert not run.findings


def test_a_crash_outside_any_call_is_a_crash_in_every_report(capture, cli, tmp_path):
    healthy = "import os, sys, torch\ntorch.nn.Conv2d(2, 3, 1)(torch.ones(1, 2, 4, 4))\n"
    before = capture(healthy, out="before.jsonl")
    assert ([r.case.op for r in before.results], before.ending.verdict) == (["conv"], "pass")
    capture(healthy + "print('<last words>', file=sys.stderr); os.abort()", out="after.jsonl")
    for name in ("r.html", "r.xml", "r.md"):
        ran = cli("report", "after.jsonl", "--out", name)
        assert (ran.returncode, ran.stdout[:28]) == (1, "my script.py died of SIGABRT")
        assert "last words" in (tmp_path / name).read_text(encoding="utf-8")
    assert 'errors="1"' in (tmp_path / "r.xml").read_text(encoding="utf-8")
    assert "rl-banner rl-bad" in (tmp_path / "r.html").read_text(encoding="utf-8")

    def changes(*files):
        return [pair.change for pair in rocmlab.compare(*files).differences[0].pairs]

    assert changes("before.jsonl", "after.jsonl") == ["same", "broken"]
    assert changes("after.jsonl", "before.jsonl") == ["same", "fixed"]
    assert changes("after.jsonl", "after.jsonl") == ["same", "failing"]
    with pytest.raises(rocmlab.LabError, match="never chooses which script"):
        rocmlab.workaround("after.jsonl")


LOADER = """
    import torch
    from torch import nn
    def collate(batch):
        return torch.tensor(batch).float().sin()
    if __name__ == "__main__":
        model = nn.Sequential(nn.Unflatten(0, (1, 1, 4)), nn.Conv1d(1, 2, 3), nn.GELU())
        for start in {starts}:
            workers = dict(num_workers=1, multiprocessing_context=start)
            for x in torch.utils.data.DataLoader(range(8), 4, collate_fn=collate, **workers):
                model(x)
"""


def test_all_ops_adds_the_other_calls_and_those_of_workers(cli, plant, tmp_path):
    starts = ["spawn", "fork"] if sys.platform == "linux" else ["spawn"]
    (tmp_path / "train.py").write_text(textwrap.dedent(LOADER.format(starts=starts)), encoding="utf-8")
    plant(around_kernel("sin.default", "y.neg_()"))
    assert cli("capture", "train.py", "--ops", "all", "--no-timing", "--out", "run.jsonl").returncode == 1
    run = rocmlab.load(tmp_path / "run.jsonl")
    found = {r.case.get("function", r.case.op): (r.verdict, r.details["count"]) for r in run.results}
    assert found["conv"] == found["aten.gelu.default"] == ("pass", 2 * len(starts))
    assert found["aten.sin.default"] == ("wrong", 2 * len(starts))
    assert [result.details["line"] for result in run.findings] == ["train.py:5"]
    with pytest.raises(rocmlab.LabError, match="choice of ops"):
        rocmlab.capture(tmp_path / "train.py", ops="some")


def test_a_sparse_product_is_no_dense_case_and_is_listed_as_not_judged(cli, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
x = torch.randn(6, 6)
x @ x
torch.mm(torch.randn(3, 5), torch.eye(5).to_sparse())
""")
    cli("capture", "train.py", "--ops", "all", "--no-timing", "--out", "run.jsonl")
    results = rocmlab.load(tmp_path / "run.jsonl").results
    products = [r for r in results if r.case.op == "matmul" or r.case.get("function") == "aten.mm.default"]
    assert {(result.details["line"], result.is_unjudged) for result in products} == {
        ("train.py:4", False),
        ("train.py:5", True),
    }


@pytest.mark.on_device
@pytest.mark.alone
@gpu_only
def test_a_product_is_not_blamed_for_the_fault_of_an_earlier_kernel(capture):
    source = """
        import torch
        x = torch.eye(8, device=DEVICE)
        nowhere = torch._C._construct_storage_from_data_pointer(1 << 12, x.device, 1024)
        for step in range(12_000):  # by then the recorder no longer waits for each kernel
            y = x.new_empty(0).set_(nowhere if step == 11_000 else x.clone().untyped_storage())
            y.fill_(1)
            for _ in range(1 if step < 11_000 else 200):
                x @ x
    """
    run = capture(source)
    assert run.failure
    assert [result.verdict for result in run.results if result.case.op == "matmul"] == ["pass"]
