"""A known failure, fitted to one machine: its fixes, in its shell, with its version judged."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from rocmlab.diagnosis.catalog import Fixed, Releases, Remedy, Rule, Step, failure
from rocmlab.diagnosis.facts import Facts
from rocmlab.knowledge.gpus import gpu
from rocmlab.knowledge.variables import lookup
from rocmlab.model.shell import assignment, command, local_shell, quote, rocmlab_command, shortest_name

SHELLS = ("bash", "powershell", "cmd")
_BLANK = re.compile(r"<[a-z][a-z -]*>")  # for the reader to fill in


@dataclass(frozen=True)
class Action:
    text: str
    commands: tuple[str, ...] = ()  # in `shell`; they begin by applying `env`
    shell: str = "bash"
    env: Mapping[str, str | None] = field(default_factory=dict)  # None unsets; empty if a value is unknown
    python: str = ""  # to paste after `import torch`
    warning: str = ""  # how it can harm the machine; shown wherever the action is


@dataclass(frozen=True)
class Fix(Action):
    status: str = "unconfirmed"  # or reporter-confirmed, maintainer-confirmed
    note: str = ""
    source: str | None = None
    os: str | None = None  # the only system that it is for


@dataclass(frozen=True)
class Finding:
    id: str
    title: str
    severity: str  # error, or warning: the program went on
    confidence: str  # high, medium, or low: a candidate
    evidence: tuple[str, ...]
    cause: str
    fixes: tuple[Fix, ...]
    verify: Action
    settle: Action | None  # what would confirm it, unless the confidence is high
    fixed_in: str  # empty if no upstream fix is known
    has_fix: bool | None  # whether this machine's version has that fix; None if unknown
    sources: tuple[str, ...]


def _version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def _is_among(text: str | None, releases: Releases) -> bool:
    """A nightly counts as the release that it leads to."""
    version = _version(text)
    if version is None:
        return not releases or "unknown" in releases
    ranges = (SpecifierSet(versions) for versions in releases if versions != "unknown")
    return not releases or any(version.base_version in versions for versions in ranges)


def fits_gpu(targets: Sequence[str], facts: Facts) -> bool:
    return not targets or any(fnmatchcase(facts.gfx or "unknown", target) for target in targets)


def fits(entry: Rule | Remedy, facts: Facts) -> bool:
    """Whether it is meant for this GPU and these releases."""
    return (
        fits_gpu(entry.gfx, facts)
        and _is_among(facts.rocm, entry.rocm)
        and _is_among(facts.torch, entry.torch)
    )


def shell_for(facts: Facts, only: str | None = None) -> str:
    """The shell to write commands in; `only` is the system that they are meant for."""
    system = only or facts.os or ("windows" if sys.platform == "win32" else "linux")
    if only == "linux":
        return "bash"
    usual = local_shell() if sys.platform == "win32" else "powershell"
    return facts.shell or (usual if system == "windows" else "bash")


def _blanks(facts: Facts, shell: str) -> dict[str, str]:
    entry = gpu(facts.gfx) if facts.gfx else None
    local = (shell == "bash") != (sys.platform == "win32")
    scratch = (
        "/tmp/miopen" if shell == "bash" else str(Path(tempfile.gettempdir(), "miopen")) if local else None
    )
    known = {"<gfx>": facts.gfx, "<override>": entry and entry.override, "<local folder>": scratch}
    return {blank: value for blank, value in known.items() if isinstance(value, str)}


def _for_this_machine(line: str, python: str | None, shell: str) -> str:
    """Make a line of advice start this rocmlab, and the Python that was tested if that is known."""
    line = line.replace(" --python <your python>", f" --python {quote(python, shell)}" if python else "")
    if python and line.startswith("python "):
        line = command([shortest_name(python)], shell) + line.removeprefix("python")
    return re.sub(r"(?:^|(?<=\| ))rocmlab(?= )", lambda _: rocmlab_command(shell=shell), line)


def _action(step: Step, facts: Facts, only: str | None = None) -> Action:
    shell = shell_for(facts, only)
    blanks = _blanks(facts, shell)

    def fill(text: str) -> str:
        return _BLANK.sub(lambda blank: blanks.get(blank[0], blank[0]), text)

    env: dict[str, str | None] = {name: fill(value) for name, value in step.env.items()}
    env.update(dict.fromkeys(step.unset))
    own = {"powershell": step.powershell, "cmd": step.cmd}.get(shell) or step.commands
    lines = (_for_this_machine(fill(line), facts.python, shell) for line in own)
    commands = (*(assignment(name, value, shell) for name, value in env.items()), *lines)
    complete = not any(_BLANK.search(value or "") for value in env.values())
    warnings = (step.warning, *(known.warning for name in step.env if (known := lookup(name))))
    warning = " ".join(filter(None, warnings))
    return Action(step.text, commands, shell, env if complete else {}, step.python, warning)


def _fix(remedy: Remedy, facts: Facts) -> Fix:
    action = vars(_action(remedy, facts, remedy.os))
    return Fix(**action, status=remedy.status, note=remedy.note, source=remedy.source, os=remedy.os)


def _has_fix(fixed: Fixed, facts: Facts) -> bool | None:
    version = _version(getattr(facts, fixed.of))
    if version is None:
        return None
    for verdict, ranges in ((True, fixed.has), (False, fixed.lacks)):
        if any(SpecifierSet(versions).contains(version, prereleases=True) for versions in ranges):
            return verdict
    return None


def finding_for(
    name: str,
    facts: Facts | None = None,
    *,
    evidence: Sequence[str] = (),
    confidence: str = "high",
    severity: str | None = None,
) -> Finding:
    """The finding for the failure with this id, with or without a log."""
    known, facts = failure(name), facts or Facts()
    remedies = [
        remedy
        for remedy in known.fixes
        if (remedy.os is None or facts.os in (None, remedy.os)) and fits(remedy, facts)
    ]
    return Finding(
        id=name,
        title=known.title,
        severity=severity or known.severity,
        confidence=confidence,
        evidence=tuple(evidence),
        cause=known.cause,
        fixes=tuple(_fix(remedy, facts) for remedy in remedies or known.fixes),
        verify=_action(known.verify, facts),
        settle=_action(known.settle, facts) if known.settle and confidence != "high" else None,
        fixed_in=known.fixed.text if known.fixed else "",
        has_fix=_has_fix(known.fixed, facts) if known.fixed else None,
        sources=known.sources,
    )
