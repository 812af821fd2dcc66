"""The changes worth trying on a case, least invasive first."""

from __future__ import annotations

from collections.abc import Iterator

from rocmlab.investigation.repro.reproduce import known_causes
from rocmlab.knowledge.gpus import dangerous_overrides
from rocmlab.knowledge.switches import switch_value
from rocmlab.knowledge.variables import find_variable, variables, why_variable_is_ignored
from rocmlab.model.case import Case, Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import IN_SEARCH, Result
from rocmlab.ops import operator
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.source import env_assignments
from rocmlab.worker.miopen_search import FAST, FIND_MODE


def variables_remedy(env: Env) -> Remedy:
    """Return the change that sets these variables, and unsets those whose value is None."""
    words = " and ".join(
        f"unset {name}" if value is None else f"set {name}={value}" for name, value in env.items()
    )
    return Remedy(words[0].upper() + words[1:], "import os\n" + env_assignments(env), env)


def _steering_variables(case: Case, machine: Machine) -> Iterator[Env]:
    """Yield each value worth trying of the listed variables that steer this operator's choice of kernel."""
    for name, known in variables().items():
        steers = name in operator(case.op).variables or (known.ops and known.kind != "text")
        if steers and known.read != "import" and not why_variable_is_ignored(name, machine, case.op):
            yield from ({name: value} for value in known.worth_trying)


def _variable_remedies(result: Result, machine: Machine) -> Iterator[Remedy]:
    """Yield the changes of variables: the diagnosis's advice, unsetting what is set, then steering the
    kernel.
    """
    case = result.case
    in_force = {**machine.env, **case.env}
    fixes = [fix for finding in known_causes(result, machine) for fix in finding.fixes]
    unsettings: list[Env] = [
        {name: None}
        for name in in_force
        if name in case.env or not why_variable_is_ignored(name, machine, case.op)
    ]
    for env in (*(fix.env for fix in fixes), *unsettings, *_steering_variables(case, machine)):
        # Without its choice of GPU the user's program would run on another one, which proves nothing.
        changes_gpu = env in unsettings and any(name.endswith("VISIBLE_DEVICES") for name in env)
        is_new = any(in_force.get(name) != value for name, value in env.items())
        if is_new and not changes_gpu and not dangerous_overrides(env, machine):
            yield variables_remedy(env)


def is_read_at_import(env: Env) -> bool:
    """Return whether torch reads any of these variables while it is imported."""
    return any((known := find_variable(name)) and known.read == "import" for name in env)


def caution(snippet: str, machine: Machine) -> str:
    """Return what the user is told before a snippet is tried, or an empty string."""
    tuning = switch_value("benchmark", "on")
    if machine.kind == "rocm" and tuning.code in snippet:
        return f"One of the changes turns cudnn.benchmark on. {tuning.cost}"
    return ""


def candidates(result: Result, machine: Machine) -> list[Remedy]:
    """Return the changes worth trying on a result's case, the least invasive first.

    Variables change no code, so they lead. A change to one operator comes before one to all of them.
    """
    op = operator(result.case.op)
    remedies = [*_variable_remedies(result, machine), *op.remedies(result, op.call_of(result.case), machine)]
    if machine.kind == "cpu" and machine.threads > 1:
        remedies.append(Remedy("Use one thread", "torch.set_num_threads(1)\n", last_resort=True))
    if result.details.get(IN_SEARCH):  # more searching cannot help, and each try would take as long
        others = (
            remedy
            for remedy in remedies
            if FIND_MODE not in remedy.env and not caution(remedy.snippet, machine)
        )
        remedies = [variables_remedy({FIND_MODE: FAST}), *others]
    unique = {candidate.snippet: candidate for candidate in remedies}
    return sorted(
        unique.values(), key=lambda remedy: (remedy.last_resort, bool(caution(remedy.snippet, machine)))
    )
