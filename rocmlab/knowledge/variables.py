"""Environment variables: their legal values, when they are read, and which builds ignore them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, Union

from packaging.specifiers import SpecifierSet

from rocmlab.knowledge import files
from rocmlab.knowledge.gpus import GFX_OVERRIDE
from rocmlab.model.case import SCRIPT, UNSET
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.words import spell_option

EnvGrid = Union[Mapping[str, Any], Iterable[str], str, None]  # what a user may pass as `env`
BuildKind = Literal["rocm", "cuda", "cpu"]

_MIOPEN_FLAG = r"(?i)1|0|yes|no|on|off|true|false|enabled?|disabled?"
_LEGAL_VALUES = {  # for each kind of variable, a pattern and the same in words
    "flag": (r"[01]", "0 or 1"),
    "miopen_flag": (_MIOPEN_FLAG, "0 or 1 (or yes, no, on, off, true, false, enable, disable)"),
    "integer": (r"\d+", "a whole number"),
    "text": (r"(?s).*", "any text"),
}
_BUILD_NAMES = {"rocm": "ROCm", "cuda": "CUDA", "cpu": "the CPU"}
_OVERRIDE_OF_ONE_NODE = re.compile(rf"^({GFX_OVERRIDE})_\d+$")


class Variable(files.DataEntry):
    """One entry of `data/variables.toml`."""

    about: str
    read: Literal["call", "first", "init", "import"]  # when its value is taken
    used_by: tuple[BuildKind, ...]
    source: str
    kind: Literal["flag", "miopen_flag", "integer", "text"] = "text"
    pattern: str = ""  # of its legal values, in place of the kind's
    legal: str = ""  # that pattern in words
    suggest: tuple[str, ...] = ()
    is_list: bool = False  # its one value holds commas
    selects_device: bool = False
    torch: str = ""  # the upstream releases that read it
    ops: tuple[str, ...] = ()  # the only operators that it affects, where that is known
    gfx: tuple[str, ...] = ()  # the only GPUs on which it changes anything
    is_path: bool = False
    warning: str = ""  # goes with any advice to set it

    @property
    def choices(self) -> tuple[str, ...]:
        """The values to offer a user: the suggested ones, or else a flag's 0 and 1."""
        if self.suggest:
            return self.suggest
        return ("0", "1") if self.kind in ("flag", "miopen_flag") else ()

    @property
    def worth_trying(self) -> tuple[str, ...]:
        """The values that a search for a workaround tries.

        MIOpen's solvers are all allowed to begin with, so only 0 changes anything for its flags.
        """
        return ("0",) if self.kind == "miopen_flag" else self.choices

    def refusal(self, name: str, value: str) -> str:
        """Return why `value` is illegal, or an empty string if it is legal."""
        pattern, legal = (self.pattern, self.legal) if self.pattern else _LEGAL_VALUES[self.kind]
        if re.fullmatch(pattern, value):
            return ""
        return f"{name}={value} would be ignored or rejected; legal values: {legal}, or unset"


class _VariablesFile(files.DataEntry):
    variables: dict[str, Variable]


@cache
def variables() -> Mapping[str, Variable]:
    """Return every listed variable by its name."""
    return files.read(DATA / "variables.toml", _VariablesFile).variables


def find_variable(name: str) -> Variable | None:
    """Return a variable's entry, if it is listed. The gfx override of one node has that of all."""
    return variables().get(_OVERRIDE_OF_ONE_NODE.sub(r"\1", name))


def needs_fresh_interpreter(name: str) -> bool:
    """Return whether a change to the variable needs a Python that has not yet imported torch.

    An unknown variable may be read at import, and some builds start the GPU runtime then too.
    """
    variable = find_variable(name)
    return variable is None or variable.read in ("init", "import")


def only_on(builds: Iterable[BuildKind]) -> str:
    """Return a phrase such as "only on ROCm and CUDA"."""
    return f"only on {' and '.join(_BUILD_NAMES[kind] for kind in builds)}"


def why_variable_is_ignored(name: str, machine: Machine, op: str) -> str:
    """Return why the variable cannot affect this operator on this machine, or an empty string if it may."""
    variable = find_variable(name)
    if variable is None:
        return ""
    if machine.kind not in variable.used_by:
        return f"read {only_on(variable.used_by)}"
    if variable.gfx and machine.arch not in variable.gfx:
        return f"matters only on {' and '.join(variable.gfx)}"
    if variable.ops and op not in (*variable.ops, SCRIPT):
        return f"does not affect {op}"
    release = re.match(r"\d+\.\d+", machine.torch)
    if variable.torch and release and release[0] not in SpecifierSet(variable.torch):
        return f"upstream torch {release[0]} does not read it, though AMD's fork may"
    return ""


def split_settings(settings: EnvGrid, noun: str) -> list[tuple[str, Any]]:
    """Return the names and unread values of a mapping, or of `NAME=VALUES` in one string or in a list.

    `noun` is what an error calls such a setting.
    """
    if isinstance(settings, Mapping):
        return list(settings.items())
    if isinstance(settings, str):
        settings = re.split(r"\s+(?=[\w.]+=)", settings.strip())
    names_and_values = []
    for setting in settings or ():
        name, equals, values = str(setting).partition("=")
        if equals:
            names_and_values.append((name.strip(), values.strip()))
        elif setting:
            raise LabError(f"give a {noun} as NAME=VALUE,VALUE, not {setting!r}")
    return names_and_values


def env_grid(env: EnvGrid) -> dict[str, list[str | None]]:
    """Return the distinct values to try for each variable, with None for unset. Raise LabError for a bad one.

    It reads `{"NAME": [0, 1, None]}`, or `NAME=0,1,unset` in one string or in a list.
    """
    grid: dict[str, list[str | None]] = {}
    for name, values in split_settings(env, "variable"):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise LabError(f"{name!r} cannot be the name of an environment variable")
        grid[name] = list(dict.fromkeys([*grid.get(name, ()), *_parse_values(name, values)]))
    return grid


def _parse_values(name: str, values: Any) -> list[str | None]:
    """Return one variable's checked values, from a string with commas, a list or a single value."""
    variable = find_variable(name)
    items: list[Any]
    if isinstance(values, str):
        parts = re.split(r"\s*(?<!\\),\s*", values)  # a backslash keeps a comma inside a value
        if variable and variable.is_list:
            parts = [",".join(parts)]
        items = [part.replace("\\,", ",") for part in parts]
    elif isinstance(values, Iterable):
        items = list(values)
    else:
        items = [values]
    if not items:
        raise LabError(f"{name} needs at least one value")
    texts = [_value_text(item) for item in items]
    for text in texts:
        if text is None:
            continue
        if "\0" in text:
            raise LabError(f"a value of {name} holds a NUL character")
        if variable and (refusal := variable.refusal(name, text)):
            raise LabError(refusal)
    return texts


def _value_text(value: object) -> str | None:
    """Return a value as the environment holds it: None for unset, and 0 or 1 for a bool."""
    if value in (None, UNSET):
        return None
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value)


def require_listed(names: Iterable[str], allowed: bool) -> None:
    """Raise LabError for variables that are not listed or that name a path, unless the user `allowed` them.

    A run file may come from a stranger, and a variable such as LD_PRELOAD runs a program.
    """
    unsafe = []
    for name in dict.fromkeys(names):
        variable = find_variable(name)
        if variable is None or variable.is_path:
            unsafe.append(name)
    if unsafe and not allowed:
        raise LabError(
            f"the run sets {', '.join(unsafe)}, which rocmlab does not list or which names a path; "
            f"if you trust the file, pass {spell_option('allow_env', True)}"
        )
