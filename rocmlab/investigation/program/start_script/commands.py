"""What one command of a start script is: a start of Python, a wrapper around one, or anything else."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rocmlab.engine.installations import conda_environments
from rocmlab.engine.interpreter import pythons_in
from rocmlab.investigation.program.installed_commands import SUFFIXES, is_python, python_of
from rocmlab.investigation.program.start_script.records import BATCH_SUFFIXES, PythonStart, ScriptCommand
from rocmlab.model.errors import LabError
from rocmlab.model.read_only import command_name

CONDAS = ("conda", "mamba", "micromamba")
_PYTHON = re.compile(r"python[\d.]*w?|py")
_SETTING = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
# Each of these runs the rest of its line unchanged, after the options that take a value.
_WRAPPERS = {
    **dict.fromkeys(("exec", "command", "builtin", "nohup", "time", "setsid", "stdbuf", "unbuffer"), ()),
    "nice": ("-n",),
    "env": ("-u", "--unset"),
}
# The Python programs that prepare or accompany a run, and are never the one that is meant.
_TOOLS = re.compile(
    r"pip[\d.x]*|uv|venv|virtualenv|ensurepip|compileall|poetry|pdm|conda|mamba|hf|huggingface.cli|gdown"
    r"|rocm.sdk|(rocm|amd).smi|tensorboard(\.main)?|wandb|jupyter.*|http\.server|webbrowser"
)


def native_path(word: str, command: ScriptCommand) -> Path:
    """Return the absolute path that a word of a command names. A .bat file has backslashes on any system."""
    if command.place.file.suffix.lower() in BATCH_SUFFIXES:
        word = word.replace("\\", "/")
    return Path(os.path.normpath(command.folder / word))


def find_executable(word: str, command: ScriptCommand) -> Path | None:
    """Return the file that the shell would run for a word, by the command's own PATH and folder."""
    folders, endings = command.env.get("PATH", "").split(os.pathsep), [""]
    if command.place.file.suffix.lower() in BATCH_SUFFIXES:
        folders = [".", *(part.strip('"') for folder in folders for part in folder.split(";"))]
        endings = [".com", ".exe", *BATCH_SUFFIXES, ""]
    for folder in ["."] if re.search(r"[/\\]", word) else folders:
        for ending in endings:
            path = native_path(f"{folder or '.'}/{word}{ending}" if folder != "." else word + ending, command)
            if os.path.isfile(path):  # noqa: PTH113  # a word may be any text
                return path
    return None


def _conda_prefix(name: str, command: ScriptCommand) -> Path:
    """Return the folder of a conda environment. Raise LabError if there is none of that name."""
    if re.search(r"[/\\]", name):
        known = [native_path(name, command)]
    else:  # the script may name a conda that lies in no usual place
        tools = (command.env.get("CONDA_EXE"), command.words[0], find_executable("conda", command))
        roots = [native_path(str(tool), command).parent.parent for tool in tools if tool]
        folders = [*roots, *(root / "envs" / name for root in roots), *conda_environments()]
        is_base = name == "base"
        known = [path for path in folders if ((path / "condabin").is_dir() if is_base else path.name == name)]
    if prefix := next((path for path in known if (path / "conda-meta").is_dir()), None):
        return prefix
    raise LabError(
        f"{command.place}: conda's environment {name} was not found; activate it there by its path"
    )


def conda_variables(name: str, command: ScriptCommand) -> dict[str, str]:
    """Return the variables that `conda activate` sets, apart from those of its packages' own scripts."""
    prefix = _conda_prefix(name, command)
    on_windows = ("", "Library/mingw-w64/bin", "Library/usr/bin", "Library/bin", "Scripts")
    folders = [str(prefix / part) for part in (*(on_windows if os.name == "nt" else ()), "bin")]
    path = os.pathsep.join((*folders, command.env.get("PATH", "")))
    variables = {"PATH": path, "CONDA_PREFIX": str(prefix), "CONDA_DEFAULT_ENV": name}
    with suppress(OSError, ValueError, KeyError):  # `conda env config vars set` writes these
        variables |= json.loads((prefix / "conda-meta/state").read_bytes())["env_vars"]
    return variables


def conda_activation(command: ScriptCommand) -> str:
    """Return the environment that a command activates with conda, or nothing if it does something else."""
    first, *rest = command.words
    names = [word for word in rest if not word.startswith("-")]
    if command_name(first) in CONDAS:
        return (names[1:] or ["base"])[0] if names[:1] == ["activate"] else ""
    file = native_path(first, command)
    is_condas = (file.parent.parent / "conda-meta").is_dir() or (not file.is_file() and first == file.name)
    return (names or ["base"])[0] if command_name(first) == "activate" and is_condas else ""


def unwrapped(command: ScriptCommand) -> ScriptCommand:
    """Return the command that is really run by one such as `nohup env A=1 python x.py` or `uv run x.py`."""
    words, env = list(command.words), dict(command.env)
    while words[1:]:
        name = command_name(words[0])
        if name in _WRAPPERS and not (name in ("command", "env") and words[1] in ("-v", "-V", "-i")):
            del words[0]
            while words and (
                words[0].startswith("-") or (name in ("env", "time") and _SETTING.fullmatch(words[0]))
            ):
                option = words.pop(0)
                if option in _WRAPPERS[name] and words:
                    env.pop(words.pop(0), None)
                elif not option.startswith("-"):
                    env.update([option.partition("=")[::2]])
        elif name in CONDAS and words[1] == "run":
            words, environment = words[2:], "base"
            while words and words[0].startswith("-"):
                if words.pop(0) in ("-n", "--name", "-p", "--prefix") and words:
                    environment = words.pop(0)
            env |= conda_variables(environment, command)
        elif name == "uv" and words[1] == "run" and (pythons := pythons_in(command.folder / ".venv")):
            rest = [word for word in words[2:4] if word in ("--no-sync", "--frozen", "--locked")]
            words = words[2 + len(rest) :]
            env["PATH"] = os.pathsep.join((str(Path(pythons[0]).parent), env.get("PATH", "")))
            if words and (words[0].endswith(SUFFIXES) or words[0] == "-m"):
                words.insert(0, pythons[0])
        else:
            break
    return replace(command, words=tuple(words), env=env, written=command)


def _interpreter_start(command: ScriptCommand, words: list[str]) -> PythonStart:
    """Return the start that a command line of Python itself makes."""
    first = re.sub(r"(?i)(?<=python)w(?=\.exe$|$)", "", words.pop(0))  # pythonw would print nothing
    found = None if command_name(first) == "py" else find_executable(first, command)
    python = str(found or (native_path(first, command) if re.search(r"[/\\]", first) else ""))
    flags: list[str] = []
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        if not (option := re.fullmatch(r"-([bBdEiIOPqsSuv]*)(?:([mcWX])(.*))?", word, re.DOTALL)):
            if re.match(r"-\d|-V:", word):  # py's choice of a version
                continue
            return PythonStart(command, python)  # such as --version
        letters, kind, value = option.groups("")
        flags += [f"-{letter}" for letter in letters if letter not in "iu"]
        value = value or (words.pop(0) if kind and words else "")
        if kind in ("m", "c"):
            module, code = (value, "") if kind == "m" else ("", value)
            return PythonStart(command, python, tuple(flags), module=module, code=code, args=tuple(words))
        if kind:
            flags.append(f"-{kind}{value}")
    script = str(native_path(words[0], command)) if words and words[0] != "-" else ""
    return PythonStart(command, python, tuple(flags), script, args=tuple(words[1:]))


def python_start(command: ScriptCommand) -> PythonStart | None:
    """Return what a command runs under Python, or None if it is no Python."""
    first, *args = command.words
    if _PYTHON.fullmatch(command_name(first)):
        return _interpreter_start(command, [first, *args])
    file = find_executable(first, command)
    if file and is_python(file):
        python = python_of(str(file))
        if python and file.suffix.lower() not in SUFFIXES:
            is_of_system = file.parent in (Path("/bin"), Path("/usr/bin"))
            name = command_name(first)
            return None if is_of_system else PythonStart(command, python, command=name, args=tuple(args))
        with file.open("rb") as text:
            named = re.match(rb"#! *(?:\S*env +)?(\S*python\S*)", text.readline())
        if named or file.suffix:
            return _interpreter_start(
                command, [os.fsdecode(named[1]) if named else "python", str(file), *args]
            )
    for at, word in enumerate(args[:-1] if command_name(first) not in ("uv", "pip", "which") else ()):
        is_start = args[at + 1].endswith(SUFFIXES) or args[at + 1] in ("-m", "-u", "-s")
        if (is_start and _PYTHON.fullmatch(command_name(word))) or word in ("vllm", "torchrun", "accelerate"):
            inner = python_start(replace(command, words=tuple(args[at:])))
            return inner and replace(inner, origin=command, through=Path(first.replace("\\", "/")).name)
    return None


def is_tool(start: PythonStart) -> bool:
    """Return whether a start is one of pip or the like, or runs no file at all."""
    if not (start.script or start.module or start.command):
        return True
    is_setting = start.name in ("accelerate", "ray") and start.args[:1] not in (("launch",), ("job",))
    return is_setting or bool(_TOOLS.fullmatch(command_name(start.name)))
