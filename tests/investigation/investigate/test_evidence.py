"""Healthy and guilty both need evidence."""

import shutil
import subprocess
import tempfile

import pytest

import rocmlab
from rocmlab.investigation.investigate.monitor import RunMonitor
from rocmlab.investigation.recording import run_end
from rocmlab.lab.investigation_form import investigation_form
from tests.ops.planting import around_kernel
from tests.programs import COUNT, runs_made
from tests.waiting import until

GELU = "torch.nn.functional.gelu(torch.randn(8))"


def five_lines(found):
    return " ".join(found.to_dict()["answer"])


def test_an_error_that_the_program_swallows_is_its_failure(investigate, plant):
    plant(around_kernel("gelu.default", "raise RuntimeError('HIP error: invalid argument')"))
    found = investigate(f"import torch\ntry:\n    {GELU}\nexcept RuntimeError:\n    pass")
    assert (found.outcome, found.culprit.op, found.workaround.proven) == ("kernel", "aten.gelu.default", True)
    assert found.end.cause == run_end.CAUGHT and "went on" in five_lines(found)


def test_a_child_that_dies_in_a_kernel_is_its_failure(investigate, plant):
    plant(around_kernel("gelu.default", "os.abort()"))
    source = f"""
        import multiprocessing, torch
        def work():
            {GELU}
        if __name__ == "__main__":
            worker = multiprocessing.Process(target=work)
            worker.start()
            worker.join()
    """
    found = investigate(source)
    assert (found.outcome, found.culprit.how, found.workaround.proven) == ("kernel", "crash", True)


def test_a_call_that_hangs_at_stop_is_named(tmp_path, monkeypatch, plant):
    plant(around_kernel("gelu.default", "import time; time.sleep(600)"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"import torch\n{GELU}")
    seen, follow = [], RunMonitor.__call__

    def noting(monitor, run):
        seen.append(run.stuck_call_seconds())
        return follow(monitor, run)

    monkeypatch.setattr(RunMonitor, "__call__", noting)
    form = investigation_form("train.py", out="out", device="cpu")
    form.start()
    until(lambda: any(seen), 200)
    until(lambda: form.screen.status.cancel.click() or not form.running, 200)
    found = form.investigation
    assert (found.state, found.culprit.op, found.culprit.how) == ("serious", "aten.gelu.default", "timeout")


UNSEEN = {
    "an isolated child behind a shell": (
        "import subprocess, sys\n"
        "work = 'import time, torch; torch.ones(2).exp(); time.sleep(3)'\n"
        'subprocess.run(f\'"{sys.executable}" -I -c "{work}"\', shell=True)',
        "child",
    ),
    "a custom operator": (
        "@torch.library.custom_op('mine::double', mutates_args=())\n"
        "def double(x: torch.Tensor) -> torch.Tensor:\n"
        "    return x * torch.rand(2)\n"
        "double(torch.ones(2).half())",
        "double",
    ),
}


@pytest.mark.parametrize("work", UNSEEN)
def test_work_that_went_unseen_is_never_healthy(investigate, work):
    source, named = UNSEEN[work]
    found = investigate(f"import torch\ntorch.ones(2).exp()\n{source}")
    answer = found.to_dict()
    assert (answer["outcome"], answer["state"], rocmlab.load("out/run.jsonl").state) == (
        "unknown",
        "incomplete",
        "incomplete",
    )
    assert named in " ".join(answer["unseen"]) and named in answer["answer"][0]
    for held in (found, found.run):
        with pytest.raises(rocmlab.LabError, match="incomplete"):
            rocmlab.gate(held, fail=True)


def test_a_child_with_an_environment_of_its_own_is_watched(investigate):
    child = "[sys.executable, '-c', 'import torch; print(torch.full((2,), 99.0).exp())']"
    assert investigate(f"import subprocess, sys\nsubprocess.run({child}, env={{}})").outcome == "overflow"


def test_sampling_is_said_and_is_no_gap(investigate):
    found = investigate("import torch\nfor _ in range(37):\n    torch.nn.functional.silu(torch.ones(8))")
    assert (found.outcome, found.state) == ("healthy", "pass")
    assert found.coverage["calls"] == 74 and "sampled" in five_lines(found)


def test_a_check_that_never_ran_is_incomplete(cli, tmp_path):
    (tmp_path / "long.py").write_text("import torch\nwhile True:\n    torch.ones(2).exp()")
    ran = cli("investigate", "long.py", "--calls", 9, "--check", "exit 1")
    assert ran.returncode == 2 and "the check was not run" in ran.stdout


def test_a_program_without_its_arguments_gets_its_usage_at_once(investigate):
    source = f"{COUNT}import argparse\np = argparse.ArgumentParser()\n"
    source += "p.add_argument('data')\np.parse_args()"
    found = investigate(source)
    assert (found.outcome, runs_made(), "issue.md" in found.files) == ("script", 1, False)
    assert found.end.cause == run_end.USAGE and "usage: train.py [-h] data" in repr(found)


def test_a_program_that_asks_is_said_to_lack_a_keyboard(cli, tmp_path):
    (tmp_path / "asks.py").write_text("input('Prompt: ')")
    said = cli("investigate", "asks.py", stdin=subprocess.DEVNULL).stdout
    assert "had no keyboard" in said and "Mend the program" not in said


def test_a_bad_index_is_the_programs_though_the_kernel_aborts(investigate, plant):
    plant("""
        import os
        torch.planted = torch.library.Library("aten", "IMPL")
        torch.planted.impl("embedding", lambda *args: os.abort(), "CPU")
    """)
    found = investigate(
        "import torch\ntorch.nn.functional.embedding(torch.tensor([1, 12]), torch.ones(10, 4))"
    )
    assert (found.outcome, found.culprit.site.line, "issue.md" in found.files) == (
        "script",
        "train.py:2",
        False,
    )
    assert "12" in found.culprit.message


def test_a_childs_gpu_fault_is_not_its_launchers_exception(investigate):
    child = "import os; os.write(2, b'Memory access fault by GPU node-1 on address 0x7f.\\\\n'); os.abort()"
    found = investigate(f'import subprocess, sys\nsubprocess.check_call([sys.executable, "-c", "{child}"])')
    assert found.outcome != "script" and "CalledProcessError" not in five_lines(found)
    assert "GPU" in found.to_dict()["answer"][2] and "issue.md" not in found.files


def test_a_crash_in_another_thread_is_not_laid_on_the_running_call(investigate, plant):
    plant(around_kernel("gelu.default", "torch.inside.set(); import time; time.sleep(600)"))
    source = f"""
        import ctypes, threading, torch
        torch.inside = threading.Event()
        threading.Thread(target=lambda: torch.inside.wait() and ctypes.string_at(0)).start()
        {GELU}
    """
    found = investigate(source, search_seconds=1)
    assert (found.outcome, found.culprit, found.state) == ("unknown", None, "serious")


def test_a_process_that_was_ended_in_a_call_hangs_in_nothing(investigate, plant):
    plant(around_kernel("gelu.default", "torch.inside.set(); import time; time.sleep(600)"))
    source = f"""
        import multiprocessing, time, torch
        torch.inside = multiprocessing.Event()
        worker = multiprocessing.get_context("fork").Process(target=lambda: {GELU})
        worker.start()
        torch.inside.wait()
        worker.terminate()
        for _ in range(15):
            torch.ones(2).exp(), time.sleep(0.1)
    """
    found = investigate(source, timeout=30)
    assert (found.culprit, found.failed) == (None, False)


def test_a_process_group_is_no_server(investigate):
    source = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", 0, 1, True), rank=0, world_size=1)
        torch.ones(2).exp()
        time.sleep(600)
    """
    found = investigate(source, timeout=2, search_seconds=1)
    assert found.end.failure == "timeout"


DEAD_NAN = """
    import numpy, torch
    torch.manual_seed(0)
    unused = torch.randn(1, 8) @ torch.from_numpy(numpy.full((8, 8), numpy.nan, "f"))
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
    model[0].weight.data *= SCALE
    print(model.half()(torch.randn(4, 64).half() * 300).float().std().item())
"""


def test_a_nan_that_reaches_no_result_is_no_fault_and_hides_none(investigate, python):
    found = investigate(DEAD_NAN.replace("SCALE", "1"))
    assert found.outcome == "healthy" and [call.site.line for call in found.harmless] == ["train.py:3"]
    assert "not seen to reach" in repr(found)
    found = investigate(DEAD_NAN.replace("SCALE", "400"), overwrite=True)
    assert (found.outcome, found.workaround.proven) == ("overflow", True)
    assert float(python("out/fixed.py")) == pytest.approx(1, abs=0.01)


def test_pixels_that_overflowed_are_lost_though_the_program_zeroes_them(watched):
    draws = "print((x * x / (x * x).mean()).nan_to_num(0).sum().item())"
    assert watched(draws, before="x = (torch.arange(64) * 8).half()").outcome == "overflow"
    assert (
        watched("print((x / x).nan_to_num(0).sum().item())", before="x = torch.arange(64.0)").outcome
        == "healthy"
    )


def test_a_nan_that_a_kernel_swallows_is_reported(watched):
    swallows = around_kernel("cumsum.default", "y.nan_to_num_()").replace("x.dtype != torch.float64 and", "")
    seen = watched("print(x.cumsum(0))", swallows, before="x = torch.tensor([1, float('nan')])")
    assert (seen.culprit.op, seen.culprit.how) == ("aten.cumsum.default", "swallowed")


def test_adam_in_float16_is_an_underflow_of_its_state(investigate, python):
    found = investigate("""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50)).half()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(3):
            loss = torch.nn.functional.cross_entropy(model(torch.arange(9)), torch.arange(9))
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        print(loss.item())
    """)
    assert (found.culprit.how, found.workaround.proven) == ("underflow", True)
    assert "learning rate" not in repr(found) and float(python("out/fixed.py")) < 5


def test_watching_leaves_autograds_own_error_in_place(investigate):
    found = investigate("""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        y = model(torch.randn(2, 4)).sum()
        y.backward(retain_graph=True)
        torch.optim.Adam(model.parameters(), foreach=True).step()
        y.backward()
    """)
    assert found.outcome == "script" and "modified by an inplace operation" in found.end.exception


def test_an_old_thread_pool_is_watched(watched):
    before = "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\n"
    before += "pool.submit(int).result()"
    seen = watched("print(pool.submit(lambda: torch.ones(2).half() * 6e4 * 4).result())", before=before)
    assert seen.outcome == "overflow"


def test_a_crash_names_a_script_with_an_accent(investigate, tmp_path):
    (tmp_path / "entraîné.py").write_text("import os\nos.abort()")
    found = investigate("", "entraîné.py", search_seconds=1)
    assert found.to_dict()["answer"][1].startswith("entraîné.py:2")


def test_a_first_call_that_builds_its_kernels_does_not_hang(investigate, plant, tmp_path):
    (compiler := tmp_path / "hipcc").symlink_to(shutil.which("sleep"))
    plant(around_kernel("gelu.default", f"os.system('{compiler} 7')", "calls[0] == 1"))
    assert investigate(f"import torch\n{GELU}", timeout=4).outcome == "healthy"


def test_a_full_temporary_folder_is_named_and_the_program_goes_on(investigate):
    """A limit on the size of files stands in for it."""
    source = """
        import resource, torch
        torch.ones(2).exp()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        for size in range(3, 50):
            torch.ones(size).exp()
    """
    found = investigate(source)
    assert (found.failed, found.end.status, found.state) == (False, 0, "incomplete")
    assert f"{tempfile.gettempdir()} had no room" in found.to_dict()["answer"][0]


def test_a_failure_of_the_judge_gives_the_answer_and_its_run_one_state(watched):
    seen = watched("ones(2).exp()", constants={"judging.Judged._verdict": None})
    assert seen.state == seen.run.state == "incomplete" and seen.outcome != "healthy"
