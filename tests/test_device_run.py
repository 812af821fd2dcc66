"""`start.py test --device`, and the file that it leaves to be sent. The device is the CPU here."""

import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from tests import probes
from tests.waiting import until

ROOT = Path(__file__).parents[1]
# The tests' own environment stands in for .venv.
START = """
import start, sys
start.install, start.PYTHON = print, start.Path(sys.executable)
start.main(sys.argv[1:])
"""
HEAD = "import pathlib, pytest, time\npytestmark = pytest.mark.on_device\n"
PASSES = "def test_passes(check): assert check('matmul', shape='2x2x2').state == 'pass'\n"


@pytest.fixture
def report(tmp_path, monkeypatch):
    path = tmp_path / "report.txt"
    path.write_text("PASSED: an earlier run", encoding="utf-8")
    monkeypatch.setenv("ROCMLAB_TEST_REPORT", str(path))
    return lambda: path.read_text(encoding="utf-8")


@pytest.fixture
def start(tmp_path, report):
    def run(source, *words):
        (tmp_path / "test_some.py").write_text(HEAD + textwrap.dedent(source), encoding="utf-8")
        words = words or ("--device", "cpu")
        own = ["-p", "tests.conftest", "-o", f"testpaths={tmp_path.as_posix()}", "-p", "no:cacheprovider"]
        command = [sys.executable, "-c", START, "test", *words, *own]
        return subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return run


def ended(process):
    printed, _ = process.communicate()
    return process.returncode, printed


def test_the_marked_tests_run_under_the_python_that_is_named(start, report, torch26):
    others = """
def test_torch(pool): assert pool.machines('cpu')[0].torch.startswith('2.6')
@pytest.mark.cpu_only
def test_left_out(pool): assert False
"""
    status, printed = ended(start(PASSES + others, "--device", "cpu", "--python", torch26))
    assert status == 0 and printed.rstrip().endswith("report.txt"), printed
    assert report().startswith("PASSED: of 2 tests on ") and "\ntorch: 2.6" in report()


def test_a_failure_is_reported_without_names_or_secrets(start, report):
    fails = "def test_fails(pool): raise OSError(f'/home/{\"jb\" + \"loggs\"}/x hf_' + 'a' * 34)"
    status, printed = ended(start(PASSES + fails))
    assert status == 1 and "jbloggs" in printed
    assert report().startswith("FAILED: of 2 tests") and "OSError" in report()
    assert "jbloggs" not in report() and "hf_aaa" not in report()


def test_a_run_in_which_every_test_skips_is_no_pass(start, report):
    status, _ = ended(start("def test_skips(pool): pytest.skip('no such kernel')"))
    assert status == 2 and report().startswith("INCOMPLETE") and "(no such kernel)" in report()


def test_the_quick_tier_takes_only_the_marked_tests(start):
    source = "@pytest.mark.quick\ndef test_marked(): pass\ndef test_slow(): assert False"
    status, printed = ended(start(source, "--quick", "--numprocesses=0"))
    assert status == 0 and "1 passed, 1 deselected" in printed, printed


def test_a_machine_that_hangs_leaves_the_name_of_the_test(start, report):
    process = start("def test_hangs(pool): time.sleep(600)")
    try:
        until(lambda: "test_hangs\n\n== The run" in report())
    finally:
        for member in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        ended(process)
    assert report().startswith("INCOMPLETE: of 1 tests") and "did not reach its end" in report()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--device", "cuda:99"], "cannot use the device cuda:99"),
        (["--device", "rocm"], "ROCm GPUs are cuda too"),
        (["--device", "cuda", "--python", "no such python"], "no such python"),
        (["--python", sys.executable], "add --device cuda"),
    ],
)
def test_the_cpu_is_never_tested_in_place_of_the_device(start, words, cause):
    status, printed = ended(start(PASSES, *words))
    assert status == 2 and printed.startswith("No test was run") and cause in printed


MENDED = """
real = torch.nn.functional.batch_norm
torch.nn.functional.batch_norm = lambda x, *rest: real(x.double(), *rest).to(x.dtype)
"""


def test_a_mended_fault_skips_its_tests_unless_this_very_build_is_known_to_have_it(pool, monkeypatch):
    mended, fault = Mock(machines=pool.machines), "batchnorm-variance-overflow"
    mended.call = lambda function, source: pool.call(function, source=MENDED + source)
    monkeypatch.setattr(probes, "was_seen_on", lambda *_: False)
    with pytest.raises(pytest.skip.Exception, match=f"does not have the fault {fault}"):
        probes.require_fault(mended, fault)
    monkeypatch.setattr(probes, "was_seen_on", lambda *_: True)
    with pytest.raises(pytest.fail.Exception, match="its probe does not find it"):
        probes.require_fault(mended, fault)
