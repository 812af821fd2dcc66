import gzip
import json
import subprocess
import sys

import pytest

LOG = "torch 2.6.0+rocm6.2 in /home/a on RX 6600\n[bold]RuntimeError: HIP error: invalid device function\n"


def rocmlab(*arguments, stdin=b""):
    command = [sys.executable, "-m", "rocmlab", "diagnose", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, check=False)


def test_json_from_gzip_on_standard_input():
    done = rocmlab("-", "--json", stdin=gzip.compress(LOG.encode("utf-16")))
    printed = json.loads(done.stdout)
    assert done.returncode == 1
    assert {"gfx": "gfx1032", "os": "linux", "torch": "2.6.0+rocm6.2", "rocm": "6.2"}.items() <= printed[
        "facts"
    ].items()
    assert {"id", "confidence", "evidence", "cause", "fixes"} <= set(printed["findings"][0])


def test_text_from_a_file(tmp_path):
    (tmp_path / "a b.log").write_text(LOG, encoding="utf-8")
    done = rocmlab(str(tmp_path / "a b.log"))
    assert b"[bold]RuntimeError" in done.stdout
    assert b"export HSA_OVERRIDE_GFX_VERSION=10.3.0" in done.stdout


def test_no_finding_exits_zero():
    done = rocmlab("-", stdin=b"KeyError: 'loss'")
    assert done.returncode == 0
    assert b"KeyError: 'loss'" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], b"name a log"),
        (["."], b"folder"),
        (["nope"], b"cannot read nope: No such file"),
        ([__file__, __file__], b"one log at a time"),
        (["RuntimeError: HIP error"], b"`rocmlab diagnose -`"),
        (["--json", LOG * 200], b"`rocmlab diagnose -`"),
        (["error:", "unknown", "argument", "-x"], b"`rocmlab diagnose -`"),
    ],
    ids=range(7),
)
def test_bad_input_is_one_line(arguments, reason):
    done = rocmlab(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, b"", 1)
    assert reason in done.stderr
    assert len(done.stderr) < 300
