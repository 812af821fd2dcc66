import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program import supervision
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.results import ProgramRunner
from rocmlab.investigation.program.session import Session


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def to(source, name="my script.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(source), encoding="utf-8")
        return name

    return to


@pytest.fixture
def no_grace(monkeypatch):
    """Stops a program soon after it has printed its failure pattern."""
    monkeypatch.setattr(supervision, "GRACE_S", 0.2)


@pytest.fixture
def runner_of(pool, write):
    """Makes the runner of a script. Describing the build anew for each would cost an import of torch."""
    build = PythonBuild(sys.executable, pool.machines("cpu")[0])
    with ExitStack() as sessions:

        def make(source, name="my script.py", **more):
            session = sessions.enter_context(Session(program_of(write(source, name), **more)))
            return ProgramRunner(session, build)

        yield make


@pytest.fixture
def trial(runner_of):
    def run(source, *, env=None, switches=None, repeat=1, timeout=120, **more):
        runner = runner_of(source, **more)
        (case,) = expand(runner.session.program, env, switches, repeat)
        return runner.run(case, CaseOptions(timeout=timeout))

    return run
