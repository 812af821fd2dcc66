import atexit
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap

import pytest

from rocmlab.api.results import Run
from rocmlab.engine.interpreter import LAB_VARIABLE, PYTHON_VARIABLE
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from tests import device_run, indexes, probes, target
from tests.ops.planting import site_with
from tests.reuse import DevicePool

# Tests run side by side, and OpenMP threads that spin while they wait make each other a hundred times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The real channels_last fault, which several tests look for, fades with four threads or more.
os.environ["OMP_NUM_THREADS"] = "2"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # else numpy's second thread spins for 0.1 s in every Python
os.environ["PATH"] = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))  # as if activated
for chooses_python in ("ROCMLAB_PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX"):
    os.environ.pop(chooses_python, None)

# The originals of a test's files, and what its programs wrote, stay out of the user's own state folder.
os.environ["XDG_STATE_HOME"] = _STATE = tempfile.mkdtemp(prefix="state-")
atexit.register(shutil.rmtree, _STATE, ignore_errors=True)

MARKS = (
    "quick: `start.py test --quick` takes this test; together they touch every room in under 3 minutes",
    "on_device: a device run takes this test, if it uses the pool",
    "cpu_only: a device run leaves this test out, though its file is marked on_device",
    "alone: in a device run, no other test runs beside it",
    "torch_fault(*names): it rests on these faults of torch itself, and skips where one is mended",
    "needs(*abilities): it skips under a build that lacks one; tests/probes.py lists them",
)


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)
    if target.IS_DEVICE_RUN:
        device_run.register(config)


def pytest_collection_modifyitems(items):
    """Those under Wine are long and share one installation: first, they fall to one worker."""
    items.sort(key=lambda item: item.path.parent.name != "windows")


@pytest.fixture(autouse=True)
def _probed(request):
    """Before a test's other fixtures, so that no probe sees a planted fault."""
    for mark, require in (("needs", probes.require), ("torch_fault", probes.require_fault)):
        for name in (name for marker in request.node.iter_markers(mark) for name in marker.args):
            require(request.getfixturevalue("pool"), name)


@pytest.fixture(autouse=True)
def _no_chosen_python_is_left():
    """The commands `lab` and `notebook` set these for their kernels, even in a test's own process."""
    yield
    for variable in (PYTHON_VARIABLE, LAB_VARIABLE):
        os.environ.pop(variable, None)


@pytest.fixture(scope="session")
def pool():
    """One warm torch for the whole test run: importing it takes seconds, and a fork of it 20 ms."""
    with (DevicePool if target.IS_DEVICE_RUN else Pool)(target.PYTHON) as shared:
        yield shared


@pytest.fixture(scope="session")
def check(pool):
    """`check(op, **axes)` sweeps on the tests' device. `fault` is Python for the worker to run first."""

    def run(op, *, fault="", env=None, timing=False, timeout=120, **axes):
        cases = expand(op, axes, env)
        options = CaseOptions(timing, timeout, prelude=textwrap.dedent(fault))
        runners = local_runners(pool, cases, target.device())
        if fault and target.IS_DEVICE_RUN:
            runners = [pool.reusing(runner) for runner in runners]
        return Run.of(sweep(cases, runners, options))

    return run


@pytest.fixture(scope="module")
def watched(pool):
    """`watched(source, fault)` is what `rocmlab.watch` makes of a block of code, on the device."""
    from tests.watching import Watched  # it imports most of the lab

    with Watched(pool) as run:
        yield run


@pytest.fixture
def plant(request, tmp_path, monkeypatch):
    """`plant(source)` makes every Python started from now on run `source` right after it imports torch."""

    def install(source):
        if target.IS_DEVICE_RUN:
            for ability in ("PYTHONPATH", *(["get_kernel"] if "get_kernel" in source else [])):
                probes.require(request.getfixturevalue("pool"), ability)
        # Else a short program spends much of its time searching torch's objects for garbage.
        source = f"import gc; gc.freeze()\n{textwrap.dedent(source)}"
        monkeypatch.setenv("PYTHONPATH", site_with(source, tmp_path / "planted"), prepend=os.pathsep)

    return install


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    """A home folder with nothing in it but `lab`, which is the working folder."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("APPDATA", str(tmp_path / "AppData"))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "AppData/Local"))
    (tmp_path / "lab").mkdir()
    monkeypatch.chdir(tmp_path / "lab")
    return tmp_path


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


@pytest.fixture
def local_index(tmp_path, monkeypatch):
    """An empty index on loopback, which is pip's only one. Side environments go to a folder of the test's."""
    with indexes.serving(tmp_path / "index") as index:
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        for name, value in indexes.variables(index, tmp_path / "side").items():
            monkeypatch.setenv(name, value)
        yield index


@pytest.fixture
def users_python(tmp_path):
    return indexes.UsersPython(tmp_path / "env")
