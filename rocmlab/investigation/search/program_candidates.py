"""The changes worth trying on a program, the likeliest first."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rocmlab.diagnosis.advice import MatchedFailure, SuggestedFix
from rocmlab.investigation.analysis.ineffective import ineffective_switches
from rocmlab.investigation.analysis.logs import symptom_of
from rocmlab.investigation.program.application import applications_of
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.repro.reproduce import known_causes
from rocmlab.investigation.search.application_candidates import application_settings, facts_of_program
from rocmlab.investigation.search.call_candidates import variables_remedy
from rocmlab.knowledge.gpus import dangerous_overrides
from rocmlab.knowledge.switch_entries import SearchPurpose, SwitchValue
from rocmlab.knowledge.switches import owner_of, switch_value, switches, why_switch_is_inapplicable
from rocmlab.knowledge.variables import find_variable, variables, why_variable_is_ignored
from rocmlab.model.case import DEFAULT, SCRIPT, Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

# What makes a change likely. The scores add up.
STEERS_FAILED_CODE = 16  # it is the application's own setting for the code in the traceback
DIAGNOSED = 8  # a known failure in the log names it
MAY_BEAR = 7  # it is an application's own setting for this symptom
REPORTED = 7  # it ended reports of the same symptom; one less for each likelier change
SIGN = 4  # the failure's text has a sign of what it switches
OWN = 2  # it takes back something that the user has set
USED, UNUSED = 1, -4  # whether the program uses the operators that it steers
_SEVERAL_RANKS = re.compile(  # in a program's command line, or in its output
    r"\[rank[1-9]|[NR]CCL (WARN|INFO|error|collective)|ProcessGroupNCCL|distributed_c10d"
    r"|ChildFailedError|--multi.gpu"
    r"|(nproc.per.node|nnodes|num.processes|parallel.size|\b[tpd]p(.size)?)[= ](?!1\b)\w"
)


@dataclass(frozen=True, eq=False)
class ProgramCandidate(Change):
    """A change that is worth trying on a program. The higher its score, the likelier it is to help."""

    score: int = 0
    applies: bool = True  # to this build, by the tables


def compatible(changes: Iterable[ProgramCandidate]) -> list[ProgramCandidate]:
    """Return the changes that can be made at once. Of those that set the same thing, the first is kept."""
    kept: list[ProgramCandidate] = []
    for change in changes:
        if not any(change.touches & other.touches for other in kept):
            kept.append(change)
    return kept


def _score_for_use(ops: Sequence[str], used: Collection[str] | None) -> int:
    """Return the score of a change that steers `ops`, by whether the program uses any of them."""
    if used is None or not ops:
        return 0
    return USED if set(ops) & set(used) else UNUSED


def _advised(
    result: Result, machine: Machine, causes: Sequence[MatchedFailure]
) -> list[tuple[SuggestedFix, int]]:
    """Return the diagnosis's advice for this failure that needs no install, each with its score."""
    symptom = symptom_of(result, machine)
    scored = [(fix, DIAGNOSED) for cause in causes for fix in cause.fixes]
    changes = [change for change in (symptom.changes if symptom else ()) if change.env or change.switches]
    scored += [(change, max(1, REPORTED - rank)) for rank, change in enumerate(changes)]
    return [(fix, score) for fix, score in scored if not fix.packages]


def _score_for_advice(name: str, word: str, advised: Sequence[tuple[SuggestedFix, int]]) -> int:
    """Return the score of the best advice that names this value of a switch."""
    return max((points for fix, points in advised if fix.switches.get(name) == word), default=0)


def _application_candidates(
    program: Program,
    result: Result,
    machine: Machine,
    purpose: SearchPurpose,
    advised: Sequence[tuple[SuggestedFix, int]],
) -> Iterator[ProgramCandidate]:
    """Yield the settings of the program's applications that bear on its failure, or on its speed."""
    facts = facts_of_program(result, machine) if purpose == "failure" else None
    for setting in application_settings(program, machine, result.log):
        change = setting.change
        ((name, word),) = change.switches.items()
        if facts:
            score = (0, MAY_BEAR, STEERS_FAILED_CODE)[setting.closeness(facts)]
            if for_advice := _score_for_advice(name, word, advised):
                score = max(score, MAY_BEAR) + for_advice
        else:
            score = MAY_BEAR if purpose in setting.value.tried_for else 0
        if score and result.case.switches.get(name) != word:
            yield ProgramCandidate(
                change.words, switches=change.switches, price=change.price, learns=change.learns, score=score
            )


def _is_ruled_out_by_launcher(program: Program, value: SwitchValue) -> bool:
    """Return whether a program's launcher has set a value already, or hides the GPU that it chooses."""
    listed = program.env.get("HIP_VISIBLE_DEVICES") or program.env.get("CUDA_VISIBLE_DEVICES")
    if listed and (gpu := value.env.get("HIP_VISIBLE_DEVICES")):
        return gpu == listed or gpu not in listed.split(",")
    return bool(value.env) and not value.code and value.env.items() <= program.env.items()


def _switch_candidates(
    program: Program,
    result: Result,
    machine: Machine,
    used: Collection[str] | None,
    purpose: SearchPurpose,
    causes: Sequence[MatchedFailure],
    advised: Sequence[tuple[SuggestedFix, int]],
) -> Iterator[ProgramCandidate]:
    """Yield each other value of each switch that serves the purpose, and the undoing of the user's own."""
    case, log = result.case, re.sub(r"Extension modules: .*", "", result.log)  # a crash lists them all
    failure_text = f"{result.message}\n{log}" if purpose == "failure" else ""
    diagnosed = {cause.id for cause in causes}
    has_ranks = _SEVERAL_RANKS.search(f"{' '.join(program.args)}\n{failure_text}")
    for name, switch in switches().items():
        score = _score_for_use(switch.ops, used)
        if diagnosed & set(switch.failures):
            score += DIAGNOSED
        if switch.signs and re.search(switch.signs, failure_text, re.IGNORECASE):
            score += SIGN
        now = case.switches.get(name, DEFAULT)
        if now != DEFAULT and name != "gpu":  # a program that then runs on another GPU proves nothing
            applies = name not in ineffective_switches(result)
            yield ProgramCandidate(
                f"Drop the switch {name}={now}",
                switches={name: DEFAULT},
                score=score + OWN if applies else score,
                applies=applies,
            )
        if owner_of(name):
            continue
        for word in switch.words(machine.gpus if machine.gpus > 1 else 0):
            value = switch_value(name, word)
            for_advice = _score_for_advice(name, word, advised)
            is_usual = purpose in value.tried_for and (has_ranks or not switch.needs_ranks)
            is_called_for = for_advice or (value.tried_after and re.search(value.tried_after, failure_text))
            if (is_usual or is_called_for) and word != now and not _is_ruled_out_by_launcher(program, value):
                applies = not why_switch_is_inapplicable(name, word, machine)
                yield ProgramCandidate(
                    value.change,
                    switches={name: word},
                    price=value.cost,
                    clue=value.clue,
                    learns=value.learns,
                    score=score + for_advice,
                    applies=applies,
                )


def _variable_candidates(
    program: Program,
    result: Result,
    machine: Machine,
    used: Collection[str] | None,
    advised: Sequence[tuple[SuggestedFix, int]],
) -> Iterator[ProgramCandidate]:
    """Yield the variables that a diagnosis advises, the unsetting of the user's, and others worth trying."""
    by_launcher = {name: value for name, value in program.env.items() if find_variable(name)}
    now = {**machine.env, **by_launcher, **result.case.env}
    # An application may run behind a script that does not show it. Its variables reach it even there.
    owners = {"", *(application.name for application in applications_of(program))}
    wanted: list[tuple[Env, int]] = [
        (fix.env, score) for fix, score in advised if owners.isdisjoint(map(owner_of, fix.switches))
    ]
    for name in now:
        heeded = name in result.case.env or not why_variable_is_ignored(name, machine, SCRIPT)
        known = find_variable(name)
        is_path = known and known.is_path
        if heeded and not is_path and not name.endswith("VISIBLE_DEVICES"):
            wanted.append(({name: None}, OWN))
    set_by_switches = {
        name for switch in switches().values() for value in switch.values.values() for name in value.env
    }
    for name, known in variables().items():
        steers = (
            known.kind != "text" and _score_for_use(known.ops, used) == USED and name not in set_by_switches
        )
        if steers and not why_variable_is_ignored(name, machine, SCRIPT):
            wanted += [({name: value}, 0) for value in known.worth_trying]
    for env, score in wanted:
        if any(now.get(name) != value for name, value in env.items()) and not dangerous_overrides(
            env, machine
        ):
            yield ProgramCandidate(variables_remedy(env).change, env=env, score=score)


def program_candidates(
    result: Result,
    machine: Machine,
    used: Collection[str] | None,
    purpose: SearchPurpose,
    program: Program | None = None,
) -> list[ProgramCandidate]:
    """Return the changes for a program's result, the likeliest first.

    `used` has its operators, if they are known.
    """
    program = program or Program()
    causes = known_causes(result, machine) if purpose == "failure" else ()
    advised = _advised(result, machine, causes) if purpose == "failure" else []
    changes = [
        *_application_candidates(program, result, machine, purpose, advised),
        *_switch_candidates(program, result, machine, used, purpose, causes, advised),
        *_variable_candidates(program, result, machine, used, advised),
    ]
    start, unique = Change.of_case(result.case), dict[str, ProgramCandidate]()
    for change in sorted(changes, key=lambda change: -change.score):
        unique.setdefault(start.plus(change).key, change)
    return list(unique.values())
