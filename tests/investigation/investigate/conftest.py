import os
import subprocess
from contextlib import nullcontext

import pytest

import rocmlab
from rocmlab.investigation.investigate import state, steps
from rocmlab.investigation.search import of_program, trials
from tests import target


@pytest.fixture
def with_evidence():
    """Lets an investigation shrink its call, and write and run the script for the maintainers."""


@pytest.fixture(autouse=True)
def _evidence_only_if_asked(request, monkeypatch):
    """That last step takes as long as all the others, and changes neither the culprit nor the fix."""
    if "with_evidence" not in request.fixturenames and not target.IS_DEVICE_RUN:
        monkeypatch.setattr(steps, "add_evidence_for_maintainers", lambda investigator, answer: answer)


@pytest.fixture
def short_proof(monkeypatch):
    """Makes a proof by statistics take two runs of each kind, for a fault that shows every time.

    The statistics themselves are tested in program/test_search.py, and at full length in test_journeys.py.
    """
    monkeypatch.setattr(trials, "LUCK", 0.5)
    monkeypatch.setattr(of_program, "FAILURES", 1)


@pytest.fixture
def investigate(pool, tmp_path, monkeypatch):
    """Writes `train.py`, and investigates it into the folder `out`."""
    monkeypatch.chdir(tmp_path)
    # On a GPU, rocmlab has to see for itself where the program ran.
    usual = {"out": "out", "shrink_seconds": 1, "device": None if target.ON_GPU else "cpu"}
    new_pool, python_path = state.Pool, os.environ.get("PYTHONPATH")

    def pool_for(python, inherited):
        """The session's workers save an import of torch, but they would lack a planted fault."""
        is_alike = python == pool.python and os.environ.get("PYTHONPATH") == python_path and not inherited
        return (
            nullcontext(pool) if is_alike and not target.IS_DEVICE_RUN else new_pool(python, None, inherited)
        )

    monkeypatch.setattr(state, "Pool", pool_for)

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
