"""A known failure, fitted to one machine: its fixes, in its shell, with its version judged."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import SpecifierSet

from rocmlab.diagnosis.facts import Facts, parse_version
from rocmlab.diagnosis.installs import install_for, python_command
from rocmlab.diagnosis.known_failures import (
    AdviceStep,
    FailureRule,
    KnownFix,
    Releases,
    UpstreamFix,
    known_failure,
)
from rocmlab.diagnosis.scripts import SCRIPT_BLANK, script_word
from rocmlab.knowledge.gpus import find_gpu
from rocmlab.knowledge.switches import active_switches
from rocmlab.knowledge.variables import find_variable
from rocmlab.model.packages import Packages
from rocmlab.model.shell import assignment, command, local_shell, quote, rocmlab_command

SHELLS = ("bash", "powershell", "cmd")
_BLANK = re.compile(r"<[a-z][a-z -]*>")  # for the reader to fill in
_BUILD_NOTE = "The report was of another build; this one is today's choice for your GPU."


@dataclass(frozen=True)
class Action:
    """Something for the reader to do, written out for their machine."""

    text: str
    commands: tuple[str, ...] = ()  # in `shell`; they begin by applying `env`
    shell: str = "bash"
    env: Mapping[str, str | None] = field(default_factory=dict)  # None unsets; empty if a value is unknown
    python: str = ""  # to paste after `import torch`
    warning: str = ""  # how it can harm the machine; shown wherever the action is
    packages: Packages = field(default_factory=Packages)  # what a side environment can try of it
    switches: Mapping[str, str] = field(default_factory=dict)  # those whose variables and code it is made of
    arguments: tuple[str, ...] = ()  # to add to the program's own command line

    def repeats(self, other: Action) -> bool:
        """Return whether this does the same as another action, whatever their words."""
        if self.packages:
            return self.packages == other.packages
        deed = (self.commands, self.python, self.arguments)
        return deed == (other.commands, other.python, other.arguments) and (
            any(deed) or self.text == other.text
        )


@dataclass(frozen=True)
class SuggestedFix(Action):
    """An action that has mended a known failure for others, and who confirmed that."""

    status: str = "unconfirmed"  # or reporter-confirmed, maintainer-confirmed
    note: str = ""
    source: str | None = None
    os: str | None = None  # the only system that it is for


@dataclass(frozen=True)
class MatchedFailure:
    """A known failure that a log or a check points to, with its advice fitted to the machine."""

    id: str
    title: str
    severity: str  # error, or warning: the program went on
    confidence: str  # high, medium, or low: a candidate
    evidence: tuple[str, ...]  # the lines of the log that show it
    cause: str
    fixes: tuple[SuggestedFix, ...]
    verify: Action  # shows whether a fix has worked
    settle: Action | None  # what would confirm it, unless the confidence is high
    fixed_in: str  # empty if no upstream fix is known
    has_fix: bool | None  # whether this machine's version has that fix; None if unknown
    sources: tuple[str, ...]


def matched_failure(
    failure_id: str,
    facts: Facts | None = None,
    *,
    evidence: Sequence[str] = (),
    confidence: str = "high",
    severity: str | None = None,
    phrases: Collection[str] = (),
) -> MatchedFailure:
    """Return the known failure with this id, fitted to the machine of these facts. It needs no log.

    Only the fixes that are meant for the machine, and for a log with these `phrases`, are offered; or all of
    them if none is.
    """
    failure = known_failure(failure_id)
    facts = facts or Facts()
    fixes = fitted_fixes(failure.fixes, facts, phrases)
    settle = None
    if failure.settle and confidence != "high":
        settle = _action(failure.settle, facts)
    return MatchedFailure(
        id=failure_id,
        title=failure.title,
        severity=severity or failure.severity,
        confidence=confidence,
        evidence=tuple(evidence),
        cause=failure.cause,
        fixes=fixes or tuple(_suggested_fix(fix, facts) for fix in failure.fixes),
        verify=_action(failure.verify, facts),
        settle=settle,
        fixed_in=failure.fixed.text if failure.fixed else "",
        has_fix=_has_upstream_fix(failure.fixed, facts) if failure.fixed else None,
        sources=failure.sources,
    )


def fitted_fixes(
    fixes: Iterable[KnownFix], facts: Facts, phrases: Collection[str]
) -> tuple[SuggestedFix, ...]:
    """Write out the fixes that are meant for this machine and a log with these phrases, each deed once."""
    fitted: list[SuggestedFix] = []
    for fix in fixes:
        if _is_for_system(fix, facts) and is_for_build(fix, facts) and _is_for_log(fix, phrases):
            if install_for(fix, facts, shell_for(facts, fix.os)).is_pointless:
                continue
            suggested = _suggested_fix(fix, facts)
            if not any(map(suggested.repeats, fitted)):
                fitted.append(suggested)
    return tuple(fitted)


def is_for_gpu(targets: Sequence[str], facts: Facts) -> bool:
    """Return whether the machine's GPU is one of `targets`, which may hold wildcards, or none is named."""
    return not targets or any(fnmatchcase(facts.gfx or "unknown", target) for target in targets)


def is_for_build(entry: FailureRule | KnownFix, facts: Facts) -> bool:
    """Return whether a rule or a fix is meant for the machine's GPU, its ROCm and its torch."""
    return (
        is_for_gpu(entry.gfx, facts)
        and _is_among(facts.rocm, entry.rocm)
        and _is_among(facts.torch, entry.torch)
    )


def _is_for_system(fix: KnownFix, facts: Facts) -> bool:
    return (fix.os is None or facts.os in (None, fix.os)) and fix.wsl in (None, facts.wsl)


def _is_for_log(fix: KnownFix, phrases: Collection[str]) -> bool:
    is_named = not fix.when or any(phrase in phrases for phrase in fix.when)
    return is_named and not any(phrase in phrases for phrase in fix.unless)


def _is_among(version_text: str | None, releases: Releases) -> bool:
    """Return whether a version is one of `releases`. A nightly counts as the release that it leads to."""
    if not releases:
        return True
    version = parse_version(version_text)
    if version is None:
        return "unknown" in releases
    ranges = (SpecifierSet(versions) for versions in releases if versions != "unknown")
    return any(version.base_version in versions for versions in ranges)


def _has_upstream_fix(fix: UpstreamFix, facts: Facts) -> bool | None:
    """Return whether the machine's version has the fix, or None if that is not known."""
    version = parse_version(facts.rocm if fix.of == "rocm" else facts.torch)
    if version is None:
        return None
    for has_fix, ranges in ((True, fix.has), (False, fix.lacks)):
        if any(SpecifierSet(versions).contains(version, prereleases=True) for versions in ranges):
            return has_fix
    return None


def shell_for(facts: Facts, only_for: str | None = None) -> str:
    """Return the shell to write commands in. `only_for` is the one system that they are meant for, if any."""
    if only_for == "linux":
        return "bash"
    if facts.shell:
        return facts.shell
    system = only_for or facts.os
    if system and system != "windows":
        return "bash"
    if sys.platform == "win32":
        return local_shell()
    return "powershell" if system == "windows" else "bash"


def _suggested_fix(fix: KnownFix, facts: Facts) -> SuggestedFix:
    action = _action(fix, facts, fix.os)
    note = fix.note
    if fix.build and action.packages and fix.status != "unconfirmed":
        note = f"{note} {_BUILD_NOTE}".strip()
    return SuggestedFix(**vars(action), status=fix.status, note=note, source=fix.source, os=fix.os)


def _action(step: AdviceStep, facts: Facts, only_for: str | None = None) -> Action:
    """Write a step out for one machine: in its shell, and with the blanks filled in that its facts decide."""
    shell = shell_for(facts, only_for)
    values = _values_of_blanks(facts, shell)

    def fill(text: str) -> str:
        return _BLANK.sub(lambda blank: values.get(blank[0], blank[0]), text)

    switched = active_switches(step.switches).values()
    env: dict[str, str | None] = {name: text for value in switched for name, text in value.env.items()}
    env.update({name: fill(value) for name, value in step.env.items()})
    env.update(dict.fromkeys(step.unset))
    install = install_for(step, facts, shell)
    commands = [*(assignment(name, value, shell) for name, value in env.items()), *install.commands]
    for line in {"powershell": step.powershell, "cmd": step.cmd}.get(shell) or step.commands:
        commands.append(_for_this_machine(fill(line), facts, shell))
    if any(_BLANK.search(value or "") for value in env.values()):
        env = {}  # only the reader can fill it in, so rocmlab must not try it
    return Action(
        f"{step.text} {install.remark}".strip(),
        tuple(commands),
        shell,
        env,
        python="\n".join(filter(None, (*(value.code.strip() for value in switched), step.python))),
        warning=_warning_of(step),
        packages=install.packages,
        switches=step.switches,
        arguments=(*(word for value in switched for word in value.arguments), *step.arguments),
    )


def _warning_of(step: AdviceStep) -> str:
    """Return the step's own warning, followed by those of the variables that it sets."""
    warnings = [step.warning, *(variable.warning for name in step.env if (variable := find_variable(name)))]
    return " ".join(filter(None, warnings))


def _values_of_blanks(facts: Facts, shell: str) -> dict[str, str]:
    """Return what to write for each blank that the machine's facts decide."""
    values = {SCRIPT_BLANK: script_word(facts.script, shell)}
    if facts.gfx:
        values["<gfx>"] = facts.gfx
        known_gpu = find_gpu(facts.gfx)
        if known_gpu and known_gpu.override is not None:
            values["<override>"] = known_gpu.override
    if shell == "bash":
        values["<local folder>"] = "/tmp/miopen"
    elif sys.platform == "win32":  # the temporary folder of another Windows machine is not known
        values["<local folder>"] = str(Path(tempfile.gettempdir(), "miopen"))
    return values


def _for_this_machine(line: str, facts: Facts, shell: str) -> str:
    """Make a line of advice start this rocmlab, and the Python that was tested if that is known."""
    python = facts.python
    line = line.replace(" --python <your python>", f" --python {quote(python, shell)}" if python else "")
    if line.startswith("python "):
        line = command([python_command(facts)], shell) + line.removeprefix("python")
    return re.sub(r"(?:^|(?<=\| ))rocmlab(?= )", lambda _: rocmlab_command(shell=shell), line)
