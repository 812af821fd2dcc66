"""The Pythons that a program runs under."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.engine.interpreter import chosen_python, find_python
from rocmlab.engine.pool import Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stop
from rocmlab.engine.sweep import in_threads
from rocmlab.investigation.program.program import Program, python_of
from rocmlab.model.errors import LabError, UnusableTorch
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.words import last_line

# Only the top of a module's name is looked up, since that runs none of its code.
_ASK = """
import importlib.util, json, platform, sys
found = not sys.argv[1] or importlib.util.find_spec(sys.argv[1]) is not None
print(json.dumps([platform.python_version(), found]))
"""


@dataclass(frozen=True)
class PythonBuild:
    python: str
    machine: Machine
    problem: str = ""  # why its torch could not be described. The program is run all the same
    lacks_torch: bool = False


def labels(pythons: Sequence[str], machines: Sequence[Machine]) -> list[str]:
    """Each one's folder, with as many above it as it takes to tell them apart, and its version."""
    homes = [Path(python).parent for python in pythons]
    homes = [home.parent if home.name.lower() in ("bin", "scripts") else home for home in homes]
    names = [["/".join(home.parts[-depth:]) for home in homes] for depth in (1, 2, 3)] + [
        [f"{home.name}/{Path(python).name}" for home, python in zip(homes, pythons)]
    ]
    numbered = [f"{home.name} #{number}" for number, home in enumerate(homes, 1)]
    folders = next((found for found in names if len(set(found)) == len(found)), numbered)
    versions = (f"torch {m.torch}" if m.torch else f"Python {m.python}" for m in machines)
    return [f"{folder} ({version})" for folder, version in zip(folders, versions)]


def version_of(python: str, program: Program, stop: Stop) -> str:
    """It refuses a Python that cannot start the program."""
    program.under(python).words()
    command = [python, "-B", "-c", _ASK, program.module.partition(".")[0]]
    with Child(command, cwd=program.folder, listeners=[lambda data: None] * 2) as child:
        child.wait(START_S, stop)
    try:
        version, found = json.loads(child.stdout.splitlines()[-1])
    except (IndexError, ValueError, TypeError):
        said = last_line(child.output, 200) or "it is not a Python 3"
        raise LabError(f"cannot use {python}: {said}") from None
    if not found:
        raise LabError(f"{python} has no module {program.module}")
    return str(version)


def build_of(pool: Pool, version: str, stop: Stop) -> PythonBuild:
    try:
        return PythonBuild(pool.python, pool.machines(stop=stop)[0])
    except UnusableTorch as error:
        system = f"{platform.system()} {platform.release()}"
        bare = Machine(device_name="An unknown device", python=version, executable=pool.python, os=system)
        return PythonBuild(pool.python, bare, f"{error.cause}.", error.missing)


def pythons_for(program: Program, pythons: Sequence[str | os.PathLike[str] | None]) -> list[str]:
    """A command runs under its own Python by default."""
    chosen = any(pythons) or chosen_python()
    if program.command and not chosen and (own := python_of(program.command)):
        with suppress(LabError):  # it may be the shim of a version manager
            program.under(own).words()
            return [own]
    return [find_python(python) for python in pythons or [None]]


def open_builds(
    program: Program, pythons: Sequence[str | os.PathLike[str] | None], stop: Stop | None = None
) -> list[PythonBuild]:
    """With several, each machine is named by its label."""
    stop, found = stop or Stop(), pythons_for(program, pythons)
    described: dict[str, PythonBuild] = {}

    def describe(python: str) -> None:
        version = version_of(python, program, stop)
        with Pool(python) as pool:  # closed at once: the program may need all of the GPU's memory
            described[python] = build_of(pool, version, stop)

    in_threads([partial(describe, python) for python in dict.fromkeys(found)], stop)
    builds = [described[python] for python in found]
    names = labels(found, [build.machine for build in builds]) if builds[1:] else ()
    return [replace(b, machine=replace(b.machine, name=name)) for b, name in zip(builds, names)] or builds


def first_to_break(run: RunRecord) -> tuple[str, str] | None:
    """The first build under which a setting fails that worked under the one before, and that one."""
    results = {(result.machine, result.case): result for result in run.results if result.case.is_script}
    for before, after in zip(run.machines, run.machines[1:]):
        for (name, case), result in results.items():
            old = results.get((before.name, case))
            if name == after.name and result.is_finding and old and old.verdict == "pass":
                return after.name, before.name
    return None
