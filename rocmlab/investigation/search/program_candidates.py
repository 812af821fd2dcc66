"""The changes worth trying on a program, the likeliest first."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rocmlab.diagnosis.findings import Finding
from rocmlab.investigation.analysis.idle import idle_in
from rocmlab.investigation.override import dangerous
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.repro.reproduce import diagnoses
from rocmlab.investigation.search.call_candidates import setting
from rocmlab.knowledge.switches import Purpose, inapplicable, switches, value_of
from rocmlab.knowledge.variables import ignored, lookup, variables
from rocmlab.model.case import DEFAULT, SCRIPT, Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

# What makes a change likely. The scores add up.
DIAGNOSED, SIGN, OWN, USED, UNUSED = 8, 4, 2, 1, -4


@dataclass(frozen=True, eq=False)
class ProgramCandidate(Change):
    score: int = 0
    applies: bool = True  # to this build, by the tables


def compatible(changes: Iterable[ProgramCandidate]) -> list[ProgramCandidate]:
    """Of those that set the same thing, the first."""
    kept: list[ProgramCandidate] = []
    for change in changes:
        if not any(change.touches & other.touches for other in kept):
            kept.append(change)
    return kept


def _use(ops: Sequence[str], used: Collection[str] | None) -> int:
    if used is None or not ops:
        return 0
    return USED if set(ops) & set(used) else UNUSED


def _switches(
    result: Result,
    machine: Machine,
    used: Collection[str] | None,
    purpose: Purpose,
    causes: Sequence[Finding],
) -> Iterator[ProgramCandidate]:
    case, log = result.case, re.sub(r"Extension modules: .*", "", result.log)  # a crash lists them all
    said = f"{result.message}\n{log}" if purpose == "failure" else ""
    diagnosed = {cause.id for cause in causes}
    for name, switch in switches().items():
        score = _use(switch.ops, used) + DIAGNOSED * bool(diagnosed & set(switch.failures))
        score += SIGN * bool(switch.signs and re.search(switch.signs, said, re.IGNORECASE))
        now = case.switches.get(name, DEFAULT)
        if now != DEFAULT and name != "gpu":  # a program that then runs on another GPU proves nothing
            words, applies = f"Drop the switch {name}={now}", name not in idle_in(result)
            yield ProgramCandidate(
                words, switches={name: DEFAULT}, score=score + OWN * applies, applies=applies
            )
        for word in switch.words(machine.gpus if machine.gpus > 1 else 0):
            value = value_of(name, word)
            if purpose in value.tried_for and word != now:
                applies = not inapplicable(name, word, machine)
                yield ProgramCandidate(
                    value.change,
                    switches={name: word},
                    price=value.cost,
                    clue=value.clue,
                    learns=value.learns,
                    score=score,
                    applies=applies,
                )


def _variables(
    result: Result, machine: Machine, used: Collection[str] | None, causes: Sequence[Finding]
) -> Iterator[ProgramCandidate]:
    now = {**machine.env, **result.case.env}
    wanted: list[tuple[Env, int]] = [(fix.env, DIAGNOSED) for cause in causes for fix in cause.fixes]
    for name in now:
        heeded = name in result.case.env or not ignored(name, machine, SCRIPT)
        if (
            heeded
            and not name.endswith("VISIBLE_DEVICES")
            and not ((known := lookup(name)) and known.is_path)
        ):
            wanted.append(({name: None}, OWN))
    covered = {
        name for switch in switches().values() for value in switch.values.values() for name in value.env
    }
    for name, known in variables().items():
        steers = known.kind != "text" and _use(known.ops, used) == USED and name not in covered
        if steers and not ignored(name, machine, SCRIPT):
            wanted += [({name: value}, 0) for value in known.worth_trying]
    for env, score in wanted:
        if any(now.get(name) != value for name, value in env.items()) and not dangerous(env, machine):
            yield ProgramCandidate(setting(env).change, env=env, score=score)


def candidates(
    result: Result, machine: Machine, used: Collection[str] | None, purpose: Purpose
) -> list[ProgramCandidate]:
    """Return the changes for a program's result, the likeliest first.

    `used` has its operators, if they are known.
    """
    causes = diagnoses(result, machine) if purpose == "failure" else ()
    found = [*_switches(result, machine, used, purpose, causes), *_variables(result, machine, used, causes)]
    start, unique = Change.of_case(result.case), dict[str, ProgramCandidate]()
    for change in sorted(found, key=lambda change: -change.score):
        unique.setdefault(start.plus(change).key, change)
    return list(unique.values())
