"""Workers and programs that are killed, that deadlock in their import, or that run as under Windows."""

import os
import sys

import pytest

from rocmlab import LabError
from rocmlab.engine import process
from rocmlab.engine.exits import was_killed
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.investigation.program.run import Watch
from tests.faults import before_batch_norm
from tests.programs import run_once

TINY = {"shape": "2x3x4"}
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and /proc")


@only_linux
@pytest.mark.parametrize(("victim", "signal"), [(0, 9), (1, 15)])
def test_a_worker_killed_from_outside_blames_no_case(check, tmp_path, victim, signal):
    once = f"""
        with open({str(tmp_path / "calls")!r}, "a") as calls:
            calls.write(".")
            calls.flush()
            if calls.tell() == {victim + 1}: os.kill(os.getpid(), {signal}); time.sleep(600)
    """
    results = check("batchnorm", fault=before_batch_norm(once), seed=[0, 1], **TINY).results
    assert [(result.verdict, result.depends_on) for result in results] == [("pass", ())] * 2
    assert "killed once from outside, and passed when it was run again" in results[victim].notes[-1]


@only_linux
def test_a_case_that_is_killed_every_time_is_a_crash(check):
    (result,) = check("batchnorm", fault=before_batch_norm("os.kill(os.getpid(), 9)"), **TINY).results
    assert (result.verdict, result.notes) == ("crash", ("It was run twice, and killed both times.",))


def test_on_windows_a_silent_exit_with_the_killers_status_is_a_kill(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert [was_killed(*end) for end in ((1, ""), (1, "abort"), (0xC0000005, ""))] == [True, False, False]


@pytest.fixture
def fake_torch(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "torch.py").write_text(source + "\ndef empty(size): pass\n", encoding="utf-8")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


@only_linux
def test_a_deadlocked_import_is_not_waited_for(fake_torch, monkeypatch):
    monkeypatch.setattr(process, "STALL_S", 0.5)
    monkeypatch.setattr(process, "START_S", 20)
    fake_torch("import threading\nprint('no kfd')\nlock = threading.Lock()\nlock.acquire()\nlock.acquire()")
    with Pool() as pool, pytest.raises(LabError, match=r"torch hangs: it did no work for 0.5 s: no kfd"):
        pool.machines()


def test_an_import_that_exits_is_named_with_its_last_words(fake_torch):
    fake_torch("import os\nprint('no such ISA', flush=True)\nos._exit(4)")
    with Pool() as pool, pytest.raises(LabError, match="status 4: no such ISA"):
        pool.machines()


def test_an_import_that_works_is_waited_for(fake_torch, monkeypatch):
    monkeypatch.setattr(process, "STALL_S", 0.3)
    fake_torch("import time\nwhile time.process_time() < 0.8: pass")
    with Pool() as pool, pool.worker({}, Stop()) as worker:
        assert worker.ready(Stop()).failure == ""


@pytest.mark.quick
def test_a_worker_writes_utf8_whatever_the_code_page(fake_torch, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as into a pipe on Windows
    fake_torch("")
    with Pool() as pool:
        reply = pool.call("execute.paste", source="print('José ✓')")
    assert (reply.failure, reply.log) == ("", "José ✓\n")


def test_a_library_in_a_worker_may_write_in_the_code_page(fake_torch):
    fake_torch("")
    with Pool() as pool:
        reply = pool.call("execute.paste", source="import os; os.write(2, 'Accès refusé'.encode('cp1252'))")
    assert reply.log == "Accès refusé"


def recorded(tmp_path, source):
    (tmp_path / "train.py").write_text(source, encoding="utf-8")
    return run_once(tmp_path / "train.py", Watch(capture="default"), cwd=tmp_path).end


def test_a_program_and_its_children_may_print_what_the_code_page_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    child = "[sys.executable, '-c', 'print(chr(0x2713))']"
    ending = recorded(tmp_path, f"import subprocess, sys\nprint('✓')\nsubprocess.check_call({child})")
    assert (ending.failure, ending.stdout.split()) == ("", ["✓", "\\u2713"])


def test_a_capture_outlasts_a_file_that_cannot_be_deleted(tmp_path, monkeypatch):
    def unlink(path, real=os.unlink, **where):
        if os.fspath(path).endswith("sitecustomize.py"):
            raise PermissionError(13, "it is being used by another process")
        real(path, **where)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "unlink", unlink)
    assert recorded(tmp_path, "print('done')").stdout == "done\n"
