import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rocmlab
from rocmlab.engine import launcher
from rocmlab.engine.exits import describe_exit
from rocmlab.engine.plan import expand, make_case
from rocmlab.engine.pool import CaseOptions, Pool
from rocmlab.engine.stop import Stop, Stopped
from tests.faults import NATIVE_HANG, before_batch_norm
from tests.waiting import survivors, until

TINY = {"shape": "2x3x4"}
PRINT_LATE = before_batch_norm("print('late', os.environ.get('MIOPEN_FIND_MODE'))")


@pytest.mark.quick
def test_an_exception_keeps_the_native_stderr_of_its_own_case(check):
    fault = before_batch_norm("""
        os.write(2, b'stderr %s\\n' % str(x.dtype).encode()); os.write(1, b'stdout \\xff\\n')
        if x.dtype == torch.float16: raise RuntimeError('miopenStatusUnknownError')
    """)
    first, failed, last = check("batchnorm", fault=fault, dtype="float32,float16,float64", **TINY).results
    assert [r.verdict for r in (first, failed, last)] == ["pass", "error", "pass"]
    assert failed.message == "RuntimeError: miopenStatusUnknownError"
    assert "stderr torch.float16\nstdout" in failed.log
    assert "float32" not in failed.log
    assert "float16" not in last.log


@pytest.mark.quick
@pytest.mark.parametrize(
    ("death", "says"), [("os.abort()", "abort"), ("os._exit(7)", "status 7"), ("sys.exit(0)", "exited")]
)
def test_a_death_is_a_crash(check, death, says):
    fault = before_batch_norm(f"if x.dtype == torch.float16: print('last words'); {death}")
    crashed, after = check("batchnorm", fault=fault, dtype="float16,float32", **TINY).results
    assert (crashed.verdict, after.verdict) == ("crash", "pass")
    assert says in crashed.message
    assert "last words" in crashed.log


def test_a_native_hang_is_a_timeout_and_takes_its_children_along(check):
    fault = before_batch_norm(f"""
        import subprocess
        child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])
        print(os.getpid(), child.pid); {NATIVE_HANG}
    """)
    (result,) = check("batchnorm", fault=fault, timeout=2, **TINY).results
    assert result.verdict == "timeout"
    assert survivors(map(int, result.log.split()[-2:])) == []


def test_a_flood_keeps_both_ends_of_the_log(check):
    fault = before_batch_norm(
        "print('first'); [os.write(2, b'x' * 65536) for _ in range(300)]; print('last')"
    )
    (result,) = check("batchnorm", fault=fault, **TINY).results
    assert result.verdict == "pass"
    assert result.log.startswith("first\n")
    assert result.log.endswith("last\n")
    assert "bytes left out" in result.log
    assert len(result.log) < 70_000


@pytest.mark.quick
def test_a_failure_that_needs_earlier_cases_stays_and_names_them(check):
    fault = before_batch_norm("""
        if state.get('poisoned'): raise RuntimeError('leak')
        state['poisoned'] = x.dtype == torch.float16
    """)
    poison, victim = check("batchnorm", fault=fault, dtype="float16,float32", **TINY).results
    assert victim.verdict == "error"
    assert victim.depends_on == (poison.case,)


def test_a_failure_that_a_fresh_worker_repeats_depends_on_nothing(check):
    fault = before_batch_norm("assert x.dtype != torch.float64")
    result = check("batchnorm", fault=fault, dtype="float32,float64", **TINY).results[1]
    assert (result.verdict, result.depends_on) == ("error", ())


@pytest.mark.parametrize("fork", {False, launcher.CAN_FORK})
def test_toggles_reach_the_code_that_reads_them(plant, monkeypatch, fork):
    """Without fork, this is the path that Windows takes."""
    monkeypatch.setattr(launcher, "CAN_FORK", fork)
    monkeypatch.setenv("MIOPEN_FIND_MODE", "3")
    monkeypatch.setenv("UNLISTED", "inherited")
    plant("import os; early = os.environ.get('UNLISTED')\n" + PRINT_LATE.replace("'late'", "early"))
    before = set(psutil.Process().children(recursive=True))
    envs = [{"MIOPEN_FIND_MODE": "1"}, {"MIOPEN_FIND_MODE": None, "UNLISTED": None}, {}]
    with Pool() as pool:
        machine = pool.machines("cpu")[0]
        logs = [pool.run(make_case("batchnorm", TINY, env), machine, CaseOptions(False)).log for env in envs]
        dies = CaseOptions(False, prelude="import os; torch.linalg.eigvals = lambda x: os.abort()")
        assert pool.run(make_case("eigvals", {}), machine, dies).verdict == "crash"
    assert logs == ["inherited 1\n", "None None\n", "inherited 3\n"]
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_variable_that_breaks_the_import_is_a_result(plant):
    plant("import os\nif os.environ['BROKEN'] == '1': print('no such ISA', flush=True); os.abort()")
    broken, healthy = rocmlab.run("batchnorm", env="BROKEN=1,0", timing=False, **TINY).results
    assert (broken.verdict, healthy.verdict) == ("crash", "pass")
    assert "no such ISA" in broken.log


def test_a_stop_kills_the_case_in_flight(pool, tmp_path):
    stop, marker = Stop(), tmp_path / "hanging"
    hangs = before_batch_norm(f"open({str(marker)!r}, 'w').close(); {NATIVE_HANG}")
    case, machine = make_case("batchnorm", TINY), pool.machines("cpu")[0]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(pool.run, case, machine, CaseOptions(False, prelude=hangs, stop=stop))
        try:
            until(marker.exists)
        finally:
            stop.request()
        assert isinstance(running.exception(), Stopped)
    assert pool.run(case, machine, CaseOptions(False)).verdict == "pass"


def test_a_python_without_torch_is_named_though_the_lab_has_torch(tmp_path):
    venv.create(tmp_path / "bare env", symlinks=sys.platform != "win32")
    with pytest.raises(rocmlab.LabError, match=r"bare env.* has no torch"):
        rocmlab.run("batchnorm", python=tmp_path / "bare env")


def test_something_that_is_no_python_is_refused():
    with pytest.raises(rocmlab.LabError, match="no Python at"):
        rocmlab.run("batchnorm", python="missing/python")
    with pytest.raises(rocmlab.LabError, match="cannot use"):
        rocmlab.run("batchnorm", python=shutil.which("git"))


def test_a_missing_device_is_refused(pool):
    with pytest.raises(rocmlab.LabError, match="no device cuda:99"):
        pool.machines("cuda:99")


def test_a_case_too_big_for_memory_is_not_started(check):
    (result,) = check("batchnorm", shape="100000x1000x1000x1000").results
    assert result.verdict == "unsupported"
    assert "GB of memory" in result.message


def test_the_worker_runs_under_python_39_with_torch_23_from_a_path_with_spaces(torch23, tmp_path):
    subprocess.run(
        [torch23, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "my env"], check=True
    )
    cases = [
        case for op in ("batchnorm", "batchnorm_stats", "conv", "eig", "eigvalsh") for case in expand(op, {})
    ]
    with Pool(tmp_path / "my env") as pool:
        machine = pool.machines("cpu")[0]
        results = [
            pool.run(case, machine, CaseOptions(prelude="import sys; sys.modules['numpy'] = None"))
            for case in cases
        ]
    assert (machine.python[:3], machine.torch[:3]) == ("3.9", "2.3")
    assert [(r.verdict, r.message) for r in results] == [("pass", "")] * 5


def test_the_lab_never_imports_torch():
    source = "import rocmlab, sys; rocmlab.run('eig', timing=False).view(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.parametrize("status", [0xC0000005, -1073741819])
def test_windows_exit_codes_are_named(status):
    assert describe_exit(status) == "the process died of 0xC0000005 (access violation)"
