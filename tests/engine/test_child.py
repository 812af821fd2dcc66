import subprocess
import sys

import psutil
import pytest

from rocmlab.engine.child import Child, echo_to
from rocmlab.engine.stop import Stop, Stopped
from tests.waiting import until

pytestmark = pytest.mark.quick

FAMILY = """
import os, pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
pathlib.Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
os.rename("pids.part", "pids")
time.sleep(600)
"""


def python(source):
    return [sys.executable, "-S", "-u", "-c", source]


def family_is_gone(folder):
    return not any(psutil.pid_exists(int(pid)) for pid in (folder / "pids").read_text().split())


def test_the_status_and_both_streams_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("GOES", "1")
    source = "import os, sys; print(os.getenv('COMES'), os.getenv('GOES'), os.listdir()); sys.exit('no')"
    (tmp_path / "here").touch()
    with Child(python(source), env={"COMES": "2", "GOES": None}, cwd=tmp_path) as child:
        assert child.wait()
    assert (child.status, child.output) == (1, "2 None ['here']\nno\n")


def test_an_echoed_program_is_shown_and_its_errors_are_kept(capsys):
    with Child(
        python("import sys; print('out'); sys.exit('err')"),
        listeners=[echo_to(sys.stderr), echo_to(sys.stdout)],
    ) as child:
        child.wait()
    assert [text.strip() for text in (*capsys.readouterr(), child.output)] == ["out", "err", "err"]


def test_long_output_keeps_its_two_ends():
    with Child(python("print('first' + 'x' * 5_000_000 + 'last')"), head=5) as child:
        child.wait()
    assert child.output.startswith("first\n[... ")
    assert child.output.endswith("xlast\n")
    assert len(child.output) < 40_000


def test_a_missing_program_says_so(tmp_path):
    with Child([str(tmp_path / "missing")]) as child:
        child.wait()
    assert child.status is None
    assert "missing cannot be started" in child.output


def test_a_time_limit_or_a_stop_ends_the_whole_family(tmp_path):
    stop = Stop()
    with Child(python(FAMILY), cwd=tmp_path) as child:
        until((tmp_path / "pids").exists)
        assert not child.wait(0.01, stop)
        stop.request()
        with pytest.raises(Stopped):
            child.wait(stop=stop)
    assert child.status is None
    assert family_is_gone(tmp_path)


def test_a_killed_lab_leaves_no_process_and_no_scratch_folder(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    started = f"Child({python(FAMILY)!r}, cwd={str(tmp_path)!r}, scratch={str(scratch)!r})"
    source = f"from rocmlab.engine.child import Child\nwith {started} as child: child.wait()"
    with subprocess.Popen([sys.executable, "-c", source]) as lab:
        until((tmp_path / "pids").exists)
        lab.kill()
    until(lambda: not scratch.exists())
    assert family_is_gone(tmp_path)
