"""An application's own settings that could bear on a failure. The user can keep one without rocmlab."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from rocmlab.investigation.analysis.logs import diagnose_result
from rocmlab.investigation.program.application import applications_of
from rocmlab.investigation.program.application_switches import InstalledSettings
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.knowledge.applications import Application
from rocmlab.knowledge.switch_entries import Bearing, SwitchValue
from rocmlab.knowledge.switches import switch_value, switches_of, why_switch_is_inapplicable
from rocmlab.model.call import Site
from rocmlab.model.case import SCRIPT, Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

_SYMPTOM_OF_CALL = {  # by how it failed
    "overflow": "nan-output",
    "mathematics": "nan-output",
    "underflow": "nan-output",
    "wrong": "wrong-result",
    "error": "library-status",
    "crash": "native-crash",
    "timeout": "gpu-hang",
    "memory": "out-of-memory",
    "compile": "compile-failure",
}
_SYMPTOMS_OF_VERDICT = {  # of a program, whose error may be of any kind
    "wrong": ("nan-output", "wrong-result"),
    "crash": ("native-crash",),
    "timeout": ("gpu-hang", "stalled"),
}
_TRACE_START = re.compile(r"Traceback \(most recent call last\)|Fatal Python error|Windows fatal exception")


@dataclass(frozen=True)
class KnownFacts:
    """What is known of a failure. A field that is empty is not known, and rules nothing out."""

    symptoms: Collection[str]
    place: str  # the faulty call's site; with no call, the failure's message and its last traceback
    op: str = ""  # a named operator, or an ATen name, which may hold such a name
    dtype: str = ""
    is_guess: bool = False  # no symptom was seen, so only a setting for the code at that place is worth a run


@dataclass(frozen=True)
class ApplicationSetting:
    """One value of an application's switch that would change how this program is started."""

    application: Application
    value: SwitchValue
    change: Change
    kind: str  # of the device that the application computes on

    def _fits(self, bearing: Bearing, facts: KnownFacts) -> bool:
        parts = self.application.parts
        part = next((name for name, pattern in parts.items() if re.search(pattern, facts.place)), "")
        narrowed = (
            (bearing.dtypes, facts.dtype),
            (bearing.parts, part),
            (bearing.used_by, self.kind),
        )
        return (
            any(symptom in bearing.symptoms for symptom in facts.symptoms)
            and (not (bearing.ops and facts.op) or any(op in facts.op for op in bearing.ops))
            and all(known in allowed for allowed, known in narrowed if allowed and known)
            and bool(re.search(bearing.inside, facts.place))
        )

    def closeness(self, facts: KnownFacts) -> int:
        """Return 2 if the setting steers the very code that failed, 1 if it may bear on it, and else 0."""
        fitting = [bearing for bearing in self.value.bears_on if self._fits(bearing, facts)]
        if any(bearing.inside or (bearing.ops and facts.op) for bearing in fitting):
            return 2
        return 1 if fitting and not facts.is_guess else 0


def application_settings(program: Program, machine: Machine, log: str) -> Iterator[ApplicationSetting]:
    """Yield the settings that the installed applications have, and that could change a run with this log."""
    for used in applications_of(program):
        installed, application = InstalledSettings(program, used), used.entry
        device = (
            replace(machine, kind="cpu") if installed.given(application.command_line.cpu_flags) else machine
        )
        command_line = " ".join((*program.args, *installed.words_in_variable()))
        for name, switch in switches_of(used.name).items():
            for word in switch.values:
                value = switch_value(name, word)
                if (
                    why_switch_is_inapplicable(name, word, device)
                    or machine.arch in value.except_gfx
                    or (value.unless and re.search(value.unless, f"{command_line}\n{log}"))
                    or not installed.is_worth_trying(value)
                ):
                    continue
                words = value.change
                replaced = installed.given([flag for flag in value.removes if flag not in value.flags])
                if replaced and value.flags:
                    words += f" in place of {' '.join(replaced)}"
                change = Change(words, switches={name: word}, price=value.cost, learns=value.learns)
                yield ApplicationSetting(application, value, change, device.kind)


def _logged_symptoms(result: Result, machine: Machine) -> set[str]:
    """Return the symptom that a failure's log shows, if it shows one."""
    diagnosis = diagnose_result(result, machine)
    return {diagnosis.symptom.id} if diagnosis and diagnosis.symptom else set()


def facts_of_program(result: Result, machine: Machine) -> KnownFacts:
    """Return what a program's failed result tells of its failure, where no call is known."""
    symptoms = _logged_symptoms(result, machine) | set(_SYMPTOMS_OF_VERDICT.get(result.verdict, ()))
    # The rest of a log names every part of the application, as it loads them.
    traces = list(_TRACE_START.finditer(result.log))
    trace = result.log[traces[-1].start() :].partition("Extension modules:")[0] if traces else ""
    place = f"{result.message}\n{trace}".replace("\\", "/")
    return KnownFacts(symptoms or {"unsupported-operation"}, place, is_guess=not symptoms)


def application_changes(
    program: Program, machine: Machine, how: str, op: str, site: Site, dtype: str, log: str
) -> list[Change]:
    """Return the application's settings that could bear on one faulty call, the likeliest first.

    `how`, `op` and `site` are the culprit's, `dtype` is the call's if it is known, and `log` is the run's.
    """
    settings = list(application_settings(program, machine, log))
    if not settings:
        return []
    symptoms = {_SYMPTOM_OF_CALL[how]} if how in _SYMPTOM_OF_CALL else set()
    if how in ("error", "crash", "timeout"):
        symptoms |= _logged_symptoms(Result(Case(SCRIPT, {}), "error", log=log), machine)
    place = " ".join((site.module, site.line.replace("\\", "/"), site.kind, site.model))
    facts = KnownFacts(symptoms, place, op, dtype.removeprefix("torch."))
    bearing = [setting for setting in settings if setting.closeness(facts)]
    return [setting.change for setting in sorted(bearing, key=lambda setting: -setting.closeness(facts))]
