"""Can CMake find a package, and where did it look?"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from rocmlab.checkup.toolchain import devel
from rocmlab.checkup.toolchain.probe import Place, Probe, Step, amd_facts, with_recording
from rocmlab.checkup.toolchain.site import SYSTEM_ROCM, Site
from rocmlab.checkup.toolchain.tools import Scratch, scratch_folder
from rocmlab.model import shell
from rocmlab.model.errors import LabError

REPORTED = "migraphx"
_PROJECT = (
    "cmake_minimum_required(VERSION 3.17)\nproject(probe {language})\nfind_package({package} REQUIRED)\n"
)
_WATCHED = """set(CMAKE_FIND_DEBUG_MODE ON)
{find}
message(STATUS "Found at: ${{{package}_CONFIG}}")
"""
_DEBUG = re.compile(r"^CMake Debug Log .*\n(?:(?:[ \t].*|Call Stack.*)?\n)*", re.MULTILINE)
_CHATTER = re.compile(
    r"^(-- (The CXX|Detecting|Check for|Build files|Generating)|See also).*\n?", re.MULTILINE
)
_NO_COMPILER = re.compile(r"CMAKE_CXX_COMPILER|CMAKE_MAKE_PROGRAM|compiler.*(broken|not able)", re.DOTALL)
_PLACEHOLDER = "# Stands where MIGraphX's own file would be, to show that CMake then finds it.\n"


@dataclass(frozen=True)
class _CMake:
    site: Site
    path: str
    scratch: Scratch

    def configure(
        self, title: str, package: str, language: str, *flags: str, env: dict[str, str], note: str = ""
    ) -> tuple[Step, tuple[Place, ...]]:
        source = _PROJECT.format(language=language, package=package)
        *head, find = source.splitlines(keepends=True)
        self.scratch.write("CMakeLists.txt", "".join(head) + _WATCHED.format(find=find, package=package))
        build = f"build{len(list(self.scratch.folder.glob('build*')))}"  # a used one remembers its answer
        # Nothing is built, so any program will do for make, which may not be installed.
        no_make = ["-G", "Unix Makefiles", f"-DCMAKE_MAKE_PROGRAM={self.path}"] * (language == "NONE")
        ran = self.scratch.run([self.path, "-S", ".", "-B", build, *flags, *no_make], env)
        output = _CHATTER.sub("", _DEBUG.sub("", ran.output + "\n")).strip()
        words = [*(f"{name}={value}" for name, value in env.items()), "cmake", "-S", ".", "-B", build, *flags]
        step = Step(title, shell.command(words), ran.passed, output, source, note)
        return step.diagnosed(amd_facts(self.site)), _places(ran.output, package)

    def find(self, title: str, package: str, env: dict[str, str]) -> tuple[Step, tuple[Place, ...]]:
        """With no language, CMake leaves out lib64 and Debian's lib/<triplet>, so that is the last resort."""
        step, places = self.configure(title, package, "CXX", env=env)
        if step.passed or places or not _NO_COMPILER.search(step.output):
            return step, places
        note = "CMake found no working C++ compiler, so folders such as lib64 were not searched."
        return self.configure(title, package, "NONE", env=env, note=note)


def _places(output: str, package: str) -> tuple[Place, ...]:
    heading = rf"following\s+locations\s+for\s+(?:the|{re.escape(package)}'s)\s+Config\s+module:"
    lists = re.findall(rf"{heading}\n\n((?:    .*\n)+)\s*The file was (?:found at\s+(.*))?", output)
    names = (f"{package}config.cmake".lower(), f"{package}-config.cmake".lower())
    for files, found in lists:
        paths = [PurePosixPath(line.strip()) for line in files.splitlines()]
        if paths[0].name.lower() in names:  # the others are of its dependencies
            hit = PurePosixPath(found.strip())
            folders = dict.fromkeys(path.parent for path in paths if not str(path).startswith("<scratch>"))
            return tuple(Place(str(f), hit.name * (f == hit.parent), f == hit.parent) for f in folders)
    return ()


def _installed(site: Site, package: str) -> Path | None:
    """A prefix that holds the package, whether or not CMake searches it."""
    torch = [Path(site.torch_folder)] if site.torch_folder else []
    names = (f"{package}Config.cmake", f"{package.lower()}-config.cmake")
    for prefix in (*site.roots(), *torch):
        if any(any(prefix.glob(f"{part}/cmake/*/{name}")) for part in ("lib*", "share") for name in names):
            return prefix
    return None


def _examine(cmake: _CMake, package: str, tool: str) -> Probe:
    site = cmake.site
    step, search = cmake.find(f"Find {package}", package, {})
    where = next((f" in {place.path}" for place in search if place.chosen), "")
    found = Probe("cmake", "pass", f"{tool} finds {package}{where}.", tool, (step,), search)
    if step.passed:
        return found
    found = replace(found, status="fail", findings=step.findings)
    if where:
        action = site.action(f"Install what the error of {package}'s own CMake file asks for.")
        return replace(
            found, summary=f"{tool} finds {package}{where}, but cannot load it.", actions=(action,)
        )
    if "find_package" not in step.output:
        summary = f"{tool} fails before it looks for {package}."
        return replace(found, status="blocked", summary=summary)
    prefix, variable = _installed(site, package), "CMAKE_PREFIX_PATH"
    if prefix is None:
        action = site.action(
            f"Install {package}'s development package. If you have it, name the folder above its lib/cmake.",
            env={variable: "<that prefix>"},
        )
        summary = f"{tool} cannot find {package}, and no ROCm folder holds it."
        return replace(found, summary=summary, actions=() if step.findings else (action,))
    env = {variable: os.pathsep.join(filter(None, (str(prefix), site.environ.get(variable))))}
    again, _ = cmake.find(f"The same, with {prefix} on the search path", package, env)
    more = "" if again.passed else " It then fails for another reason, which the second step shows."
    usual = again.passed and prefix == SYSTEM_ROCM
    more += " PyTorch and torch_migraphx add that folder themselves; other projects may not." * usual
    return replace(
        found,
        status="warn" if usual else "fail",
        summary=f"{package} is installed in {prefix}, where {tool} does not look.{more}",
        steps=(step, again),
        findings=again.findings,  # the first step's advice is to install what is already there
        actions=(site.action("Name that prefix, and configure again in a fresh build folder.", env=env),),
    )


def _stage(cmake: _CMake) -> tuple[Step, ...]:
    root = (cmake.scratch.folder / "root").as_posix()
    flags = (
        f"-DCMAKE_PREFIX_PATH={root}/opt/rocm",
        f"-DCMAKE_FIND_ROOT_PATH={root}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY",
    )

    def step(title: str, note: str) -> Step:
        ran, _ = cmake.configure(title, REPORTED, "NONE", *flags, env={}, note=note)
        return replace(ran, command=ran.command.replace(root, "$PWD/root"))

    failure = step(
        "The failure: ROCm without MIGraphX",
        "CMake sees only a scratch root. Its /opt/rocm is on the search path, as in torch_migraphx.",
    )
    cmake.scratch.write(f"root/opt/rocm/lib/cmake/{REPORTED}/{REPORTED}-config.cmake", _PLACEHOLDER)
    return failure, step(
        "The remedy: install the package's CMake file",
        "The file is an empty placeholder for MIGraphX's, so this proves the search and no more.",
    )


def probe(site: Site, package: str | None = None, *, stage: bool = True) -> Probe:
    """With no package named, MIGraphX is looked for, and its absence counts only where ROCm is used."""
    if package and not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}", package):
        raise LabError(
            f"{package!r} cannot be the name of a CMake package; give one, such as migraphx or hip"
        )
    path = site.which("cmake")
    if not path:
        words = (
            ["winget", "install", "Kitware.CMake"]
            if site.os == "windows"
            else ["sudo", "apt", "install", "cmake"]
        )
        get = site.action("Install CMake 3.17 or later, from cmake.org or your package manager.", words)
        found = Probe("cmake", "blocked" if package else "skip", "There is no cmake here.", actions=(get,))
        return with_recording(found) if stage else found
    if waiting := devel.blocks("cmake", site):
        return with_recording(waiting) if stage else waiting
    with scratch_folder() as scratch:
        cmake = _CMake(site, path, scratch)
        version = re.search(r"version (\S+)", scratch.run([path, "--version"]).output)
        found = _examine(cmake, package or REPORTED, f"CMake {version[1]}" if version else "CMake")
        if found.status in ("fail", "blocked") and not (package or site.has_sdk or site.hip):
            summary = f"Nothing here builds for ROCm. {found.summary}"
            found = replace(found, status="skip", summary=summary, steps=(), findings=(), actions=())
        return replace(found, staged=_stage(cmake)) if stage else found
