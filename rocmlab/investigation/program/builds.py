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

from packaging.version import InvalidVersion, Version

from rocmlab.engine.child import Child
from rocmlab.engine.interpreter import chosen_python, find_python
from rocmlab.engine.pool import Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stop
from rocmlab.engine.sweep import run_in_threads
from rocmlab.investigation.program.installed_commands import python_of
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.versions import age_key
from rocmlab.model.errors import LabError, UnusableTorch
from rocmlab.model.machine import Machine
from rocmlab.model.packages import package_name
from rocmlab.model.record import RunRecord
from rocmlab.model.side_environment import SideEnvironment
from rocmlab.model.words import last_line

# Only the top of a module's name is looked up, since that runs none of its code.
_VERSION_AND_MODULE = """
import importlib.util, json, platform, sys
found = not sys.argv[1] or importlib.util.find_spec(sys.argv[1]) is not None
print(json.dumps([platform.python_version(), found]))
"""


@dataclass(frozen=True)
class PythonBuild:
    """A Python, and the machine as its torch describes it."""

    python: str
    machine: Machine
    problem: str = ""  # why its torch could not be described. The program is run all the same
    lacks_torch: bool = False
    side: SideEnvironment | None = None  # the packages that come before its own


def _distinct_names(pythons: Sequence[str]) -> list[str]:
    """Return the name of each Python's folder, with as much more of its path as tells them all apart."""
    homes = [Path(python).parent for python in pythons]
    homes = [home.parent if home.name.lower() in ("bin", "scripts") else home for home in homes]
    namings = [["/".join(home.parts[-depth:]) for home in homes] for depth in (1, 2, 3)]
    namings.append([f"{home.name}/{Path(python).name}" for home, python in zip(homes, pythons)])
    for names in namings:
        if len(set(names)) == len(names):
            return names
    return [f"{home.name} #{number}" for number, home in enumerate(homes, 1)]


def build_labels(pythons: Sequence[str], machines: Sequence[Machine]) -> list[str]:
    """Return a label for each build, such as `june (torch 2.9.0)`. No two are the same."""
    labels = []
    for name, machine in zip(_distinct_names(pythons), machines):
        version = f"torch {machine.torch}" if machine.torch else f"Python {machine.python}"
        labels.append(f"{name} ({version})")
    return labels


def checked_python_version(python: str, program: Program, stop: Stop) -> str:
    """Return a Python's version. Raise LabError if it cannot start the program."""
    program.under(python).words()  # it raises if this Python lacks the program's command
    command = [
        python,
        *program.python_flags,
        "-B",
        "-c",
        _VERSION_AND_MODULE,
        program.module.partition(".")[0],
    ]
    with Child(command, env=program.env, cwd=program.folder, listeners=[lambda data: None] * 2) as child:
        child.wait(START_S, stop)
    try:
        version, has_module = json.loads(child.stdout.splitlines()[-1])
    except (IndexError, ValueError, TypeError):
        problem = last_line(child.output, 200) or "it is not a Python 3"
        raise LabError(f"cannot use {python}: {problem}") from None
    if not has_module:
        raise LabError(f"{python} has no module {program.module}")
    return str(version)


def describe_build(pool: Pool, version: str, stop: Stop) -> PythonBuild:
    """Return the build of a pool's Python. If its torch is unusable, the build says why."""
    try:
        return PythonBuild(pool.python, pool.machines(stop=stop)[0], side=pool.side)
    except UnusableTorch as error:
        system = f"{platform.system()} {platform.release()}"
        bare = Machine(device_name="An unknown device", python=version, executable=pool.python, os=system)
        bare = replace(bare, side=pool.side.title if pool.side else "")
        return PythonBuild(pool.python, bare, f"{error.cause}.", error.missing, pool.side)


def pythons_for(program: Program, pythons: Sequence[str | os.PathLike[str] | None]) -> list[str]:
    """Return the paths of the Pythons to run a program under. By default a command gets its own.

    So does a start script that names one.
    """
    if program.start_script and program.start_script.start.python and not any(pythons):
        return [program.start_script.start.python]
    chosen = any(pythons) or chosen_python()
    if program.command and not chosen and (commands_python := python_of(program.command)):
        with suppress(LabError):  # it may be the shim of a version manager
            program.under(commands_python).words()
            return [commands_python]
    return [find_python(python) for python in pythons or [None]]


def open_builds(
    program: Program, pythons: Sequence[str | os.PathLike[str] | None], stop: Stop | None = None
) -> list[PythonBuild]:
    """Describe each Python that the program is to run under, side by side.

    Where there are several, each machine is named by its build's label.
    """
    stop = stop or Stop()
    paths = pythons_for(program, pythons)
    described: dict[str, PythonBuild] = {}

    def describe(python: str) -> None:
        version = checked_python_version(python, program, stop)
        # It is closed at once: the program may need all of the GPU's memory.
        with Pool(python, inherited=program.env) as pool:
            described[python] = describe_build(pool, version, stop)

    run_in_threads([partial(describe, python) for python in dict.fromkeys(paths)], stop)
    builds = [described[python] for python in paths]
    if len(builds) == 1:
        return builds
    labels = build_labels(paths, [build.machine for build in builds])
    return [
        replace(build, machine=replace(build.machine, name=label)) for build, label in zip(builds, labels)
    ]


def _age_of(build: PythonBuild, package: str, own_version: str) -> tuple[object, ...]:
    text = build.side.versions.get(package, own_version) if build.side else own_version
    try:
        return age_key(Version(text))
    except InvalidVersion:  # it has none
        return age_key(Version("0"))


def side_by_side(builds: Sequence[PythonBuild]) -> list[PythonBuild]:
    """Name the builds of one Python by their side environments, and sort them from old to new."""
    sides = [build.side for build in builds if build.side]
    if not sides:
        return list(builds)
    package = package_name(sides[0].named[0]) if sides[0].named else next(iter(sides[0].hidden))
    own_version = sides[0].replaced.get(package, "")
    own_name = f"yours ({package} {own_version})" if own_version else "yours"
    named: dict[str, PythonBuild] = {}
    for build in sorted(builds, key=lambda build: _age_of(build, package, own_version)):
        name = build.side.title if build.side else own_name
        if build.side and name in named:  # the same version from another index
            name = f"{name} ({build.side.name})"
        named[name] = replace(build, machine=replace(build.machine, name=name))
    return list(named.values())


def first_to_break(run: RunRecord) -> tuple[str, str] | None:
    """Return the first build that breaks a setting, and the build before it, under which that worked."""
    results = {(result.machine, result.case): result for result in run.results if result.case.is_script}
    for before, after in zip(run.machines, run.machines[1:]):
        for (name, case), result in results.items():
            old = results.get((before.name, case))
            if name == after.name and result.is_finding and old and old.verdict == "pass":
                return after.name, before.name
    return None
