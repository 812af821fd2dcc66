"""Environment variables: their legal values, when they are read, and which builds ignore them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, Union

from packaging.specifiers import SpecifierSet

from rocmlab.knowledge import files
from rocmlab.model.case import SCRIPT, UNSET
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.words import spell_option

EnvGrid = Union[Mapping[str, Any], Iterable[str], str, None]
Kind = Literal["rocm", "cuda", "cpu"]

_MIOPEN_WORDS = r"(?i)1|0|yes|no|on|off|true|false|enabled?|disabled?"
_KINDS = {
    "flag": (r"[01]", "0 or 1"),
    "miopen_flag": (_MIOPEN_WORDS, "0 or 1 (or yes, no, on, off, true, false, enable, disable)"),
    "integer": (r"\d+", "a whole number"),
    "text": (r"(?s).*", "any text"),
}
_BUILDS = {"rocm": "ROCm", "cuda": "CUDA", "cpu": "the CPU"}


class Variable(files.Entry):
    about: str
    read: Literal["call", "first", "init", "import"]
    used_by: tuple[Kind, ...]
    source: str
    kind: Literal["flag", "miopen_flag", "integer", "text"] = "text"
    pattern: str = ""  # with `legal`, in place of the kind's
    legal: str = ""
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
        return self.suggest or (("0", "1") if self.kind.endswith("flag") else ())

    @property
    def worth_trying(self) -> tuple[str, ...]:
        """MIOpen's solvers are all allowed to begin with, so only 0 changes anything."""
        return ("0",) if self.kind == "miopen_flag" else self.choices

    def refusal(self, name: str, value: str) -> str:
        """Why `value` is illegal, or nothing."""
        pattern, legal = (self.pattern, self.legal) if self.pattern else _KINDS[self.kind]
        if re.fullmatch(pattern, value):
            return ""
        return f"{name}={value} would be ignored or rejected; legal values: {legal}, or unset"


class _File(files.Entry):
    variables: dict[str, Variable]


@cache
def variables() -> Mapping[str, Variable]:
    return files.read(DATA / "variables.toml", _File).variables


def lookup(name: str) -> Variable | None:
    return variables().get(re.sub(r"^(HSA_OVERRIDE_GFX_VERSION)_\d+$", r"\1", name))


def needs_fresh_interpreter(name: str) -> bool:
    """An unknown variable may be read at import, and some builds start the GPU runtime then too."""
    known = lookup(name)
    return known is None or known.read in ("init", "import")


def only_on(builds: Iterable[Kind]) -> str:
    return f"only on {' and '.join(_BUILDS[kind] for kind in builds)}"


def ignored(name: str, machine: Machine, op: str) -> str:
    """Why this build pays no attention to the variable, or nothing."""
    known = lookup(name)
    if known is None:
        return ""
    if machine.kind not in known.used_by:
        return f"read {only_on(known.used_by)}"
    if known.gfx and machine.arch not in known.gfx:
        return f"matters only on {' and '.join(known.gfx)}"
    if known.ops and op not in (*known.ops, SCRIPT):
        return f"does not affect {op}"
    release = re.match(r"\d+\.\d+", machine.torch)
    if known.torch and release and release[0] not in SpecifierSet(known.torch):
        return f"upstream torch {release[0]} does not read it, though AMD's fork may"
    return ""


def _values(name: str, given: Any) -> list[str | None]:
    known = lookup(name)
    if isinstance(given, str):
        parts = re.split(r"\s*(?<!\\),\s*", given)
        parts = [",".join(parts)] if known and known.is_list else parts
        items: list[Any] = [part.replace("\\,", ",") for part in parts]
    else:
        items = list(given) if isinstance(given, Iterable) else [given]
    if not items:
        raise LabError(f"{name} needs at least one value")
    values = [None if v in (None, UNSET) else str(int(v) if isinstance(v, bool) else v) for v in items]
    for value in values:
        if value and "\0" in value:
            raise LabError(f"a value of {name} holds a NUL character")
        if known and value is not None and (refusal := known.refusal(name, value)):
            raise LabError(refusal)
    return values


def pairs(given: EnvGrid, what: str) -> list[tuple[str, Any]]:
    """The names and values of a mapping, or of `NAME=VALUES` once or in a list."""
    if isinstance(given, Mapping):
        return list(given.items())
    found = []
    for setting in re.split(r"\s+(?=\w+=)", given.strip()) if isinstance(given, str) else given or ():
        name, equals, values = str(setting).partition("=")
        if equals:
            found.append((name.strip(), values.strip()))
        elif setting:
            raise LabError(f"give a {what} as NAME=VALUE,VALUE, not {setting!r}")
    return found


def env_grid(given: EnvGrid) -> dict[str, list[str | None]]:
    """Read `{"NAME": [0, 1, None]}`, or `NAME=0,1,unset` once or in a list."""
    grid: dict[str, list[str | None]] = {}
    for name, values in pairs(given, "variable"):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise LabError(f"{name!r} cannot be the name of an environment variable")
        grid[name] = list(dict.fromkeys([*grid.get(name, ()), *_values(name, values)]))
    return grid


def require_listed(names: Iterable[str], allowed: bool) -> None:
    """A run file may come from a stranger, and a variable such as LD_PRELOAD runs a program."""
    unsafe = [name for name in dict.fromkeys(names) if (known := lookup(name)) is None or known.is_path]
    if unsafe and not allowed:
        raise LabError(
            f"the run sets {', '.join(unsafe)}, which rocmlab does not list or which names a path; "
            f"if you trust the file, pass {spell_option('allow_env', True)}"
        )
