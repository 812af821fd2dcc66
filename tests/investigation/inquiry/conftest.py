import os
import subprocess
import sys
import textwrap

import pytest

import rocmlab


@pytest.fixture
def investigate(tmp_path, monkeypatch):
    """Writes `train.py`, and investigates it into the folder `out`."""
    monkeypatch.chdir(tmp_path)

    def run(source, script="train.py", **options):
        (tmp_path / "train.py").write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return rocmlab.investigate(script, **{"out": "out", "shrink_seconds": 1, "device": "cpu", **options})

    return run


@pytest.fixture
def python(tmp_path):
    """What a Python prints. With `planted=False` it has no planted fault."""

    def run(*words, planted=True):
        env = {name: value for name, value in os.environ.items() if planted or name != "PYTHONPATH"}
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
