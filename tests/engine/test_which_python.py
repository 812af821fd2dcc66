"""Every answer is about the Python that the user means, and says when it is not the run's."""

import sys
import venv
from dataclasses import replace

import pytest

from rocmlab.engine.interpreter import find_python
from rocmlab.investigation.finding.choose import describe_differences
from rocmlab.model.machine import Machine
from tests.impacts import run_of


@pytest.fixture
def other(tmp_path, monkeypatch):
    """An environment without torch."""
    monkeypatch.delitem(sys.modules, "ipykernel.kernelapp", raising=False)
    venv.create(tmp_path / "other", symlinks=sys.platform != "win32")
    return tmp_path / "other"


def break_torch(environment):
    (package := next(environment.rglob("site-packages")) / "torch").mkdir()
    (package / "version.py").write_text("__version__ = '2.13.0+rocm7.2'\nhip = '7.2.0'")
    (package / "__init__.py").write_text("raise OSError('no amdhip64 here')")


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_active_environment_is_the_default(variable, other, monkeypatch, capsys):
    break_torch(other)
    monkeypatch.setenv(variable, str(other))
    assert find_python(None) == find_python(other) != sys.executable
    assert f"Testing {find_python(None)}, of the active environment" in capsys.readouterr().err
    assert find_python(sys.executable) == sys.executable
    monkeypatch.setitem(sys.modules, "ipykernel.kernelapp", sys)
    assert find_python(None) == sys.executable


def test_an_active_environment_without_torch_is_passed_over_aloud(other, monkeypatch, capsys):
    monkeypatch.setenv("CONDA_PREFIX", str(other))
    assert find_python(None) == sys.executable
    assert f"{other}, has no torch, so this tests rocmlab's own {sys.executable}" in capsys.readouterr().err


def test_the_doctor_examines_a_broken_active_environment(other, monkeypatch, cli):
    break_torch(other)
    monkeypatch.setenv("VIRTUAL_ENV", str(other))
    ran = cli("doctor")
    assert ran.returncode == 1 and "no amdhip64 here" in ran.stdout and str(other) in ran.stdout


def test_a_workaround_under_another_python_says_so_and_names_the_flag(tmp_path, cli):
    run = run_of("serious")
    replace(run, machines=(Machine(executable="/envs/broken/python"),)).save(tmp_path / "r.jsonl")
    said = cli("workaround", "r.jsonl").stdout
    assert f"another Python than the run's: {sys.executable}" in said
    assert "pass --python /envs/broken/python" in said


@pytest.mark.quick
def test_a_variable_of_the_shell_that_has_changed_is_named():
    then, now = Machine(env={"MIOPEN_FIND_MODE": "2", "OMP_NUM_THREADS": "1"}), Machine()
    assert describe_differences(then, now, {"OMP_NUM_THREADS": "1"}) == (
        "MIOPEN_FIND_MODE was 2 in the run's environment, and is unset here.",
    )
    assert describe_differences(then, then, {}) == ()
