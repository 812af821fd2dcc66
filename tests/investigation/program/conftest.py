import sys
import textwrap
from pathlib import Path

import pytest

from rocmlab.engine.pool import Options
from rocmlab.investigation.program.builds import PythonBuild
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.program import program_of
from rocmlab.investigation.program.trial import Trials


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
def trials(pool, write):
    """Of a script with this text. Describing the build anew for each would cost an import of torch."""
    build = PythonBuild(sys.executable, pool.machines("cpu")[0])
    return lambda source, **more: Trials(program_of(write(source), **more), build)


@pytest.fixture
def trial(trials):
    def run(source, *, env=None, switches=None, repeat=1, timeout=120, **more):
        made = trials(source, **more)
        (case,) = expand(made.program, env, switches, repeat)
        return made.run(case, Options(timeout=timeout))

    return run
