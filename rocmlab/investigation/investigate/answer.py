"""What an investigation has found, put together from its steps."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.diagnosis.result import Diagnosis
from rocmlab.diagnosis.symptoms.symptom import Symptom
from rocmlab.engine.sweep import now
from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.investigation.evidence import Evidence
from rocmlab.investigation.investigate import blame
from rocmlab.investigation.investigate.fixing import COMPILATION_OFF, Fault
from rocmlab.investigation.investigate.progress import Progress
from rocmlab.investigation.program.change import Change, together
from rocmlab.investigation.program.ending import RunEnd
from rocmlab.investigation.program.folder import missing_file
from rocmlab.investigation.program.results import result_with_faults
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.program.supervision import USER
from rocmlab.investigation.recording.call_summary import Seen
from rocmlab.investigation.recording.culprits import Culprit, at_large, origin_of, reached_a_result
from rocmlab.investigation.search.proof import Proof
from rocmlab.investigation.search.result import SearchResult
from rocmlab.model.case import SCRIPT, Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.state import NOTHING_CHECKED, OWN_ERROR, Standing
from rocmlab.model.words import option

STOPPED_GAP = "the investigation was stopped before its end"
CUT_GAP = "the program was stopped before its end"
UNASKED_GAP = "the server was stopped before it had done any work"


@dataclass(frozen=True)
class Fix:
    """The workaround that an answer offers: the changes for all of its faults together.

    The program has got past a fault with them; `proven` says that it is mended.
    """

    change: str
    snippet: str
    proven: bool
    evidence: str
    applied: Change = field(default_factory=Change)


@dataclass(frozen=True, repr=False)
class Answer:
    name: str  # of the program
    outcome: str  # healthy, kernel, overflow, script, setup, slow or unknown
    seen: Seen
    machines: tuple[Machine, ...]
    ending: Result | None = None  # of the program as it is
    culprit: Culprit | None = None
    workaround: Fix | None = None
    faults: tuple[Fault, ...] = ()  # in the order in which they were met
    diagnosis: Diagnosis | None = None
    switches: SearchResult | None = None  # the search over them, if it came to that
    smallest: Result | None = None  # a case that shows the culprit's fault
    evidence: Evidence | None = None
    notes: tuple[str, ...] = ()
    stopped: bool = False
    created: str = ""
    missing: str = ""  # if it failed for a file that it could not find: where it looked
    example: bool = False  # the program comes with rocmlab
    end: RunEnd | None = None  # of the run that showed the failure
    gaps: tuple[str, ...] = ()  # what was not checked, each as a clause
    halted: str = ""  # why it was not safe to run the program again
    harmless: tuple[Culprit, ...] = ()  # the calls whose NaN reached no result
    arguments: tuple[tuple[str, ...], ...] = ()  # the program's real ones, which a shared page must not show

    @property
    def machine(self) -> Machine:
        device = self.culprit.device if self.culprit else ""
        return next((one for one in self.machines if one.name == device), self.machines[0])

    @property
    def symptom(self) -> Symptom | None:
        """What kind of failure it was, where nothing explains it."""
        return symptom_of(self.ending, self.machine) if self.ending and self.outcome == "unknown" else None

    @property
    def coverage(self) -> dict[str, Any]:
        return self.seen.coverage

    @property
    def unseen(self) -> list[str]:
        """What ran, and could not be watched."""
        return list(self.seen.unseen.values())

    @property
    def fault(self) -> Fault | None:
        return next((fault for fault in self.faults if fault.culprit is self.culprit), None)

    @property
    def failed(self) -> bool:
        ended_badly = (self.ending and self.ending.is_finding) or (self.end and self.end.failure)
        return self.outcome != "slow" and bool(self.culprit or ended_badly)

    @property
    def blames_pytorch(self) -> bool:
        """Whether the evidence points to PyTorch or its libraries, so that they should hear of it."""
        if self.outcome == "kernel":
            return not (self.culprit and self.culprit.owner)
        mended_by_switch = self.switches and (self.switches.workarounds or self.switches.clues)
        return self.outcome == "unknown" and bool(mended_by_switch) and not self.seen.unseen_kernels

    @property
    def is_finished(self) -> bool:
        """Whether the investigation came to its end, so that this answer may replace an earlier one."""
        interrupted = self.end is not None and self.end.stopped_by == USER and not self.end.finished
        return not self.stopped and not (interrupted and not self.workaround)

    @property
    def standing(self) -> Standing:
        return self.record.standing

    @property
    def state(self) -> str:
        """The answer in one word: pass, minor, serious or incomplete. Its run has the same."""
        return self.standing.state

    @property
    def record(self) -> RunRecord:
        """The culprit leads, as a case that fails by itself if there is one."""
        results, ending, fault = list(self.seen.results), self.ending, self.fault
        if self.culprit and (guilty := self.culprit.result) and self.outcome == "kernel":
            same = (one for one in results if one.case == guilty.case and one.machine == guilty.machine)
            counted = next(same, None)
            details = {"count": 1, **(counted.details if counted else {}), **guilty.details}
            lead = (fault and fault.alone) or guilty
            results = [
                replace(lead, details={**details, **lead.details}),
                *(r for r in results if r is not counted),
            ]
        notes = (*([f"{self.name} {ending.message}"] if ending else []), *self.notes)
        if ending and ending.is_finding:
            results.append(ending)
        elif self.failed and not any(result.is_serious for result in results):  # each kernel was right
            whole, said = Case(SCRIPT, {SCRIPT: self.name}), "got NaN, infinity or an error."
            results.append(Result(whole, "wrong", message=said, impact="serious", details={"captured": True}))
        ended = ending if ending and not ending.is_finding and ending.details.get("status") == 0 else None
        return RunRecord(self.machines, tuple(results), self.created, notes, ended, gaps=self.gaps)


def gaps_of(seen: Seen, *others: str) -> tuple[str, ...]:
    """Return why a program in which nothing was found cannot be called healthy. `others` lead."""
    gaps = {
        f"it ran work that cannot be watched: {'; '.join(seen.unseen.values())}": seen.unseen,
        OWN_ERROR: any(result.is_own_error for result in seen.results),
        NOTHING_CHECKED: not seen.judged,
    }
    return *filter(None, others), *(text for text, holds in gaps.items() if holds)


def _unfinished(run: ProgramRun) -> str:
    """Return the gap of a run that was stopped too soon. A server has no end, but its requests have."""
    if run.end.status is not None or run.failed:
        return ""
    if not run.end.finished:
        return CUT_GAP
    return "" if run.has_served else UNASKED_GAP


def _extent(run: ProgramRun) -> str:
    """Return how the last run with the changes went, in words that follow "With it"."""
    name, end = run.program.name, run.end
    if run.failed:
        return f"It mends one fault, but with it {name} {result_with_faults(run).message}"
    if not end.finished:
        unchecked = ", and your check was not run" if end.unchecked else ""
        return (
            f"With it {name} got past the failure, but was stopped before its end{unchecked}. "
            f"A larger {option('seconds')} lets it finish."
        )
    if end.unchecked or run.left_running:
        return f"With it {name} ended well, but {end.unchecked or 'processes that it left were cut short'}."
    ended = "finished the same work" if end.status is None else "ran to its end"
    return f"With it {name} {ended}, and no serious fault was left."


def _fix(known: Progress) -> Fix | None:
    mended = [fault for fault in known.faults if fault.change and fault.proof]
    changes = [
        *([COMPILATION_OFF] if known.uncompiled else []),
        *(fault.change for fault in mended if fault.change),
    ]
    proofs: list[Proof | None] = [fault.proof for fault in mended]
    applied = known.last.change
    snippet, said = applied.snippet(), [proof.evidence for proof in proofs[-1:] if proof]
    for tried in known.switches.offered[:1] if known.switches else ():
        changes.append(Change(tried.change))
        proofs.append(tried.proof)
        applied, snippet, said = tried.applied, tried.snippet, [tried.evidence]
    if not proofs:
        return None
    last = proofs[-1]
    clue = "It only hides the fault, which is still there." if applied.clue else ""
    watched = not (known.unlike or (last and last.seconds)) and known.last is not known.first
    evidence = " ".join(filter(None, (_extent(known.last) if watched else "", *said, clue)))
    proven = all(proof and proof.holds for proof in proofs) and bool(last and last.proven) and not clue
    return Fix(together(changes).words, snippet, proven, evidence, applied)


def _harmless(run: ProgramRun) -> tuple[Culprit, ...]:
    unreached = (pair for pair in at_large(run.journals, run.was_cut) if not reached_a_result(*pair))
    calls = (origin_of(*pair) for pair in unreached if pair[1]["origin"] != "wrong")
    return tuple(call for call in calls if all(call.site != one.site for one in run.culprits))[:1]


def conclude(known: Progress, stopped: bool, halted: str, notes: tuple[str, ...]) -> Answer:
    """Return the answer that follows from what is known. `notes` are about the user's files."""
    first, (culprit, run) = known.first, blame.explanation(known)
    machine, program = known.machine(culprit), first.program
    ending = known.unlike or result_with_faults(first if first.failed else run)
    # A call that only shows without compilation is among the calls of that run.
    seen = run.seen if culprit and not first.culprits else first.seen
    seen = replace(seen, unseen={**first.seen.unseen, **seen.unseen})
    outcome = blame.outcome_of(known, culprit, run)
    gaps = gaps_of(seen, _unfinished(first), first.end.unchecked, STOPPED_GAP if stopped else "")
    return Answer(
        program.name,
        "unknown" if outcome == "healthy" and gaps else outcome,
        seen,
        tuple(known.machines.values()),
        replace(ending, machine=machine.name),
        culprit,
        _fix(known),
        known.faults,
        diagnosis_of(ending, machine),
        known.switches,
        notes=tuple(dict.fromkeys((*first.seen.notes, *first.notes, *run.notes, *known.notes, *notes))),
        stopped=stopped,
        created=now(),
        missing="" if culprit else "".join(missing_file(program, ending.log)),
        example=program.is_example,
        end=run.end,
        gaps=gaps,
        halted=halted,
        harmless=_harmless(first),
        arguments=(tuple(program.args),),
    )
