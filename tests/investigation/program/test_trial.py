import json
import os
from pathlib import Path

import psutil
import pytest

from rocmlab import LabError
from rocmlab.model.ending import Ending
from tests.programs import COUNT


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "verdict", "status", "says"),
    [
        ("print('fine')", "pass", 0, ""),
        ("import sys; sys.exit(0)", "pass", 0, ""),
        ("raise ValueError('no good\\nat all')", "error", 1, "ValueError: no good"),
        ("import sys; sys.exit('gave up')", "error", 1, "exited with status 1: gave up"),
        ("import os; os._exit(7)", "error", 7, "exited with status 7"),
        ("def f(:", "error", 1, "SyntaxError"),
        ("input()", "error", 1, "EOFError"),
        ("import os; os.abort()", "crash", -6, "SIGABRT"),
        ("import ctypes; ctypes.string_at(0)", "crash", -11, "SIGSEGV"),
        (
            "import sys; print('Fatal Python error: Aborted', file=sys.stderr); sys.exit(3)",
            "crash",
            3,
            "aborted",
        ),
    ],
)
def test_each_ending_has_its_verdict(trial, source, verdict, status, says):
    result = trial(source)
    assert (result.verdict, result.details["status"]) == (verdict, status)
    assert says in result.message
    assert bool(result.latency) == (verdict == "pass")


def test_it_keeps_both_streams_the_time_and_the_memory(trial):
    small = trial("import sys; print('\\u2713 out'); print('err', file=sys.stderr)")
    assert (small.details["stdout"], small.log) == ("\u2713 out\n", "err\n")
    large = Ending.of(trial("import time; held = b'x' * 200_000_000; time.sleep(0.3)"))
    assert large.seconds >= 0.3
    assert small.details["peak_bytes"] < 100e6 < 200e6 < large.peak_bytes


def test_the_script_is_started_as_python_would(trial, write):
    write("", "data/here")
    write("WORD = 'beside'", "helper.py")
    source = (
        "import helper, json, os, sys; print(json.dumps([__name__, sys.argv[1:], os.listdir(), helper.WORD]))"
    )
    result = trial(source, args=["a b", "--x", "$HOME", "\u00e9'\""], cwd="data")
    assert json.loads(result.details["stdout"]) == [
        "__main__",
        ["a b", "--x", "$HOME", "\u00e9'\""],
        ["here"],
        "beside",
    ]
    assert not list(Path().rglob("__pycache__"))


def test_a_traceback_starts_in_the_script(trial):
    assert trial("1 / 0").log.splitlines()[1].endswith('my script.py", line 1, in <module>')


def test_a_hang_says_where_and_leaves_no_process(trial):
    source = """
        import subprocess, sys, time
        print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
        def stuck(): time.sleep(600)
        stuck()
    """
    result = trial(source, timeout=3)
    assert (result.verdict, result.details["status"]) == ("timeout", None)
    assert "in stuck" in result.log
    assert (result.log.count("hread"), "sitecustomize" in result.log) == (1, False)
    assert not psutil.pid_exists(int(result.details["stdout"]))


@pytest.mark.parametrize(
    "source",
    [
        "print('x\\n' * 100_000 + 'Loss: NaN' + '\\ny' * 100_000)",  # in the part that is not kept
        "import sys; sys.stderr.write('loss 1\\rLoss: NaN\\rloss 2')",
        "print('Loss: \\x1b[31mNaN\\x1b[0m', end='')",
        "import time; print('Loss: NaN'); time.sleep(600)",
    ],
)
def test_a_line_that_matches_the_pattern_is_a_failure(trial, no_grace, source):
    result = trial(source, fail_pattern="loss.*nan")
    assert (result.verdict, result.is_serious, result.message) == ("wrong", True, "it printed 'Loss: NaN'")


def test_the_pattern_does_not_span_lines(trial):
    result = trial("print('loss 1\\nbanana')", fail_pattern="loss.*nan")
    assert (result.verdict, result.checks[0].passed) == ("pass", True)


@pytest.mark.quick
def test_a_check_runs_afterwards_in_the_working_folder(trial, write):
    write("import sys; sys.exit(open('image').read() == 'black' and 'all black' or 0)", "check.py")
    source = "import sys; open('image', 'w').write(sys.argv[1])"
    assert trial(source, args="cat", check="python check.py").verdict == "pass"
    wrong = trial(source, args="black", check="python check.py")
    assert (wrong.verdict, wrong.message) == ("wrong", "the check exited with status 1: all black")
    with pytest.raises(LabError, match="the check cannot be run"):
        trial(source, args="cat", check="no-such-command")


def test_repeats_give_the_rate_and_keep_the_first_failure(trial):
    result = trial(COUNT + "assert n % 3, n", repeat=6)
    assert (result.verdict, result.message) == ("error", "AssertionError: 3")
    assert (result.details["failures"], result.details["runs"]) == (2, 6)
    assert len(trial("pass", repeat=3).latency.samples_us) == 3


def test_each_run_has_its_own_copy_of_miopens_database(trial, write, monkeypatch):
    write("mine", "home/.config/miopen/gfx1100.ufdb.txt")
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    source = """
        import os, pathlib
        record = pathlib.Path(os.environ["MIOPEN_USER_DB_PATH"], "gfx1100.ufdb.txt")
        assert record.read_text() == "mine"
        record.write_text("found by a trial")
    """
    assert trial(source, repeat=2).verdict == "pass"
    write("mine", "other/gfx1100.ufdb.txt")
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", "other")
    assert trial(source, repeat=2).verdict == "pass"
    assert [file.read_text() for file in Path().rglob("*.ufdb.txt")] == ["mine", "mine"]


def test_a_database_that_may_be_the_fault_is_left_in_place(trial, monkeypatch):
    source = "import os; print(os.environ['MIOPEN_USER_DB_PATH'], end='')"
    assert trial(source, env={"MIOPEN_USER_DB_PATH": "named"}).details["stdout"] == "named"
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", unwritable := os.path.join("my script.py", "db"))  # noqa: PTH118
    assert trial(source).details["stdout"] == unwritable


def test_tunableop_writes_nothing_into_the_working_folder(trial):
    source = "import os; open(os.environ.get('PYTORCH_TUNABLEOP_FILENAME', 'tuned.csv'), 'w')"
    assert trial(source, switches="tunableop=on").verdict == "pass"
    assert not list(Path().glob("*.csv"))


def test_a_notebooks_plotting_backend_is_not_passed_on(trial, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    assert trial("import os; print(os.environ['MPLBACKEND'])").details["stdout"] == "Agg\n"
