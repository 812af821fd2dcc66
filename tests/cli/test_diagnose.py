import gzip
import io
import json
import subprocess
import sys

import pytest

from tests.cli.in_process import run_main

LOG = "torch 2.6.0+rocm6.2 in /home/a on RX 6600\n[bold]RuntimeError: HIP error: invalid device function\n"


@pytest.fixture
def diagnose(monkeypatch, capsys):
    return lambda *arguments: run_main(monkeypatch, capsys, "diagnose", *arguments)


@pytest.mark.quick
def test_json_from_gzip_on_standard_input():
    command = [sys.executable, "-m", "rocmlab", "diagnose", "-", "--json"]
    done = subprocess.run(command, input=gzip.compress(LOG.encode("utf-16")), capture_output=True)
    printed = json.loads(done.stdout)
    assert done.returncode == 1
    facts = {"gfx": "gfx1032", "os": "linux", "torch": "2.6.0+rocm6.2", "rocm": "6.2"}
    assert facts.items() <= printed["facts"].items()
    assert {"id", "confidence", "evidence", "cause", "fixes"} <= set(printed["findings"][0])


def test_text_from_a_file(diagnose, tmp_path):
    (tmp_path / "a b.log").write_text(LOG, encoding="utf-8")
    done = diagnose(str(tmp_path / "a b.log"))
    assert "[bold]RuntimeError" in done.stdout
    assert "export HSA_OVERRIDE_GFX_VERSION=10.3.0" in done.stdout


def test_no_known_failure_exits_zero(diagnose, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"KeyError: 'loss'")))
    done = diagnose("-")
    assert done.returncode == 0
    assert "KeyError: 'loss'" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "name a log"),
        (["."], "folder"),
        (["nope"], "cannot read nope: No such file"),
        ([__file__, __file__], "one log at a time"),
        (["RuntimeError: HIP error"], "`rocmlab diagnose -`"),
        (["--json", LOG * 200], "`rocmlab diagnose -`"),
        (["error:", "unknown", "argument", "-x"], "`rocmlab diagnose -`"),
    ],
    ids=range(7),
)
def test_bad_input_is_one_line(diagnose, arguments, reason):
    done = diagnose(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert reason in done.stderr
    assert len(done.stderr) < 300
