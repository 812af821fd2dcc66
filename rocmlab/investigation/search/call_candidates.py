"""The changes worth trying on a case, least invasive first."""

from __future__ import annotations

from collections.abc import Iterator

from rocmlab.investigation.override import dangerous
from rocmlab.investigation.repro.reproduce import diagnoses
from rocmlab.knowledge.switches import value_of
from rocmlab.knowledge.variables import ignored, lookup, variables
from rocmlab.model.case import Case, Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import IN_SEARCH, Result
from rocmlab.ops import operator
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.source import assignments
from rocmlab.worker.miopen_search import FAST, FIND_MODE


def setting(env: Env) -> Remedy:
    words = " and ".join(
        f"unset {name}" if value is None else f"set {name}={value}" for name, value in env.items()
    )
    return Remedy(words[0].upper() + words[1:], "import os\n" + assignments(env), env)


def _switches(case: Case, machine: Machine) -> Iterator[Env]:
    """The listed variables that steer this operator's choice of kernel."""
    for name, known in variables().items():
        steers = name in operator(case.op).variables or (known.ops and known.kind != "text")
        if steers and known.read != "import" and not ignored(name, machine, case.op):
            yield from ({name: value} for value in known.worth_trying)


def _variables(result: Result, machine: Machine) -> Iterator[Remedy]:
    case = result.case
    now = {**machine.env, **case.env}
    fixes = [fix for finding in diagnoses(result, machine) for fix in finding.fixes]
    undone: list[Env] = [
        {name: None} for name in now if name in case.env or not ignored(name, machine, case.op)
    ]
    for env in (*(fix.env for fix in fixes), *undone, *_switches(case, machine)):
        # Without its choice of GPU the user's program would run on another one, which proves nothing.
        moves = env in undone and any(name.endswith("VISIBLE_DEVICES") for name in env)
        changed = any(now.get(name) != value for name, value in env.items())
        if changed and not moves and not dangerous(env, machine):
            yield setting(env)


def read_at_import(env: Env) -> bool:
    return any((known := lookup(name)) and known.read == "import" for name in env)


def caution(snippet: str, machine: Machine) -> str:
    """What the user is told before this is tried."""
    tuning = value_of("benchmark", "on")
    if machine.kind == "rocm" and tuning.code in snippet:
        return f"One of the changes turns cudnn.benchmark on. {tuning.cost}"
    return ""


def candidates(result: Result, machine: Machine) -> list[Remedy]:
    """Variables change no code, so they lead. A change to one operator comes before one to all of them."""
    op = operator(result.case.op)
    found = [*_variables(result, machine), *op.remedies(result, op.call_of(result.case), machine)]
    if machine.kind == "cpu" and machine.threads > 1:
        found.append(Remedy("Use one thread", "torch.set_num_threads(1)\n", last_resort=True))
    if result.details.get(IN_SEARCH):  # more searching cannot help, and each try would take as long
        others = (one for one in found if FIND_MODE not in one.env and not caution(one.snippet, machine))
        found = [setting({FIND_MODE: FAST}), *others]
    unique = {candidate.snippet: candidate for candidate in found}
    return sorted(unique.values(), key=lambda one: (one.last_resort, bool(caution(one.snippet, machine))))
