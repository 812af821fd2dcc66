import os
import subprocess

import pytest

import rocmlab
from tests import target


@pytest.fixture
def investigate(pool, tmp_path, monkeypatch):
    """Writes `train.py`, and investigates it into the folder `out`."""
    monkeypatch.chdir(tmp_path)
    # On a GPU, rocmlab has to see for itself where the program ran.
    usual = {"out": "out", "shrink_seconds": 1, "device": None if target.ON_GPU else "cpu"}

    def run(source, script="train.py", **options):
        (tmp_path / "train.py").write_text(target.placed(source).lstrip("\n"), encoding="utf-8")
        found = rocmlab.investigate(script, **{**usual, "python": pool.python, **options})
        assert found.machine.device == target.device(), found
        return found

    return run


@pytest.fixture
def python(tmp_path):
    """What a Python prints. With `planted=False` it has no planted fault."""

    def run(*words, planted=True):
        env = {name: value for name, value in os.environ.items() if planted or name != "PYTHONPATH"}
        done = subprocess.run([target.PYTHON, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
