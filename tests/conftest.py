import os
import subprocess
import sys
import textwrap

import pytest

from rocmlab.api.run import Run
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from tests.ops.planting import site_with

# Tests run side by side, and OpenMP threads that spin while they wait make each other a hundred times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The real channels_last fault, which several tests look for, fades with four threads or more.
os.environ["OMP_NUM_THREADS"] = "2"
os.environ.pop("ROCMLAB_PYTHON", None)


@pytest.fixture(scope="session")
def pool():
    """One warm torch for the whole test run: importing it takes seconds, and a fork of it 20 ms."""
    with Pool() as shared:
        yield shared


@pytest.fixture(scope="session")
def check(pool):
    """`check(op, **axes)` sweeps on the CPU. `fault` is Python for the worker to run first."""

    def run(op, *, fault="", env=None, timing=False, timeout=120, **axes):
        cases = expand(op, axes, env)
        options = Options(timing, timeout, prelude=textwrap.dedent(fault))
        return Run.of(sweep(cases, local_runners(pool, cases, "cpu"), options))

    return run


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """`plant(source)` makes every Python started from now on run `source` right after it imports torch."""

    def install(source):
        # Else a short program spends much of its time searching torch's objects for garbage.
        source = f"import gc; gc.freeze()\n{textwrap.dedent(source)}"
        monkeypatch.setenv("PYTHONPATH", site_with(source, tmp_path / "planted"), prepend=os.pathsep)

    return install


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in an empty folder."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "rocmlab", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    return run


def _provided(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set; .ci/run shows how to provide it")


@pytest.fixture
def torch26():
    return _provided("ROCMLAB_TEST_TORCH26")


@pytest.fixture
def torch23():
    return _provided("ROCMLAB_TEST_TORCH23")
