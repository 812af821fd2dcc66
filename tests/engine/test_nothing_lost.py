"""Real faults, against the real command and a real kernel."""

import subprocess
import sys

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from rocmlab.engine import runfile
from tests.faults import NATIVE_HANG, before_batch_norm
from tests.waiting import survivors, until

SWEEP = [
    "run",
    "batchnorm",
    "--shape",
    "2x3x4",
    "--dtype",
    "float32,float16,float64",
    "--no-timing",
    "--out",
    "run",
]


@pytest.fixture
def hanging(plant, tmp_path):
    """The first float16 case hangs in native code. Returns a function that waits for its process."""
    marker = tmp_path / "hanging"
    plant(before_batch_norm(f"""
        if x.dtype == torch.float16 and not os.path.exists({str(marker)!r}):
            with open({str(marker)!r}, 'w') as file: file.write(str(os.getpid()))
            {NATIVE_HANG}
    """))  # fmt: skip

    def wait():
        return psutil.Process(int(until(lambda: marker.exists() and marker.read_text())))

    return wait


def start(folder):
    return subprocess.Popen([sys.executable, "-m", "rocmlab", *SWEEP], cwd=folder, stdout=subprocess.DEVNULL)


def test_killing_the_lab_orphans_nothing_and_resume_names_the_case(hanging, tmp_path, cli):
    lab = start(tmp_path)
    hanging()
    family = psutil.Process(lab.pid).children(recursive=True)
    lab.kill()
    lab.wait()
    assert survivors(process.pid for process in family) == []
    assert [result.verdict for result in runfile.read(tmp_path / "run").results] == ["pass"]
    assert "--overwrite" in cli(*SWEEP).stderr
    resumed = cli(*SWEEP, "--resume")
    assert resumed.returncode == 0
    assert "float16" in resumed.stdout.splitlines()[0]
    assert [r.case["dtype"] for r in runfile.read(tmp_path / "run").results] == [
        "float32",
        "float64",
        "float16",
    ]


def test_a_case_whose_worker_is_killed_is_run_again(hanging, tmp_path):
    lab = start(tmp_path)
    hanging().kill()
    assert lab.wait() == 0
    assert [result.verdict for result in runfile.read(tmp_path / "run").results] == ["pass"] * 3


def test_interrupting_the_kernel_keeps_the_results_and_ends_the_workers(hanging, tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        sent = client.execute(
            "import rocmlab; rocmlab.run('batchnorm', shape='2x3x4', dtype='fp32,fp16', out='run')",
            stop_on_error=False,  # or the kernel aborts a cell that comes soon after the interrupt
        )
        hanging()
        family = psutil.Process(manager.provisioner.pid).children(recursive=True)
        manager.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout=120))["parent_header"]["msg_id"] != sent:
            pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert survivors(process.pid for process in family) == []
        again = client.execute_interactive("assert len(rocmlab.load('run').results) == 1", timeout=120)
        assert again["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_full_disk_keeps_what_was_written(tmp_path, cli):
    resource = pytest.importorskip("resource", reason="a limit on file size stands in for a full disk")
    room = 3700  # for the header, with its plan, and one result
    full = cli(*SWEEP, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert full.returncode == 2
    assert "cannot write run" in full.stderr
    assert len(runfile.read(tmp_path / "run").results) == 1
    assert cli(*SWEEP, "--resume").returncode == 0
    assert len(runfile.read(tmp_path / "run").results) == 3
