"""The answer of an investigation, and how it follows from the state that the steps have left."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.diagnosis.diagnose import Diagnosis
from rocmlab.diagnosis.symptoms.symptom import Symptom
from rocmlab.engine.sweep import timestamp
from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.investigation.finding.evidence import Evidence
from rocmlab.investigation.investigate import blame
from rocmlab.investigation.investigate.compared_runs import ComparedRuns
from rocmlab.investigation.investigate.compiled_search import COMPILATION_OFF
from rocmlab.investigation.investigate.fixing import ProgramFault
from rocmlab.investigation.investigate.state import InvestigationState, Investigator
from rocmlab.investigation.investigate.trying_builds import BuildSearch
from rocmlab.investigation.investigate.work_search import WorkFindings
from rocmlab.investigation.program.application import title_of
from rocmlab.investigation.program.change import Change, together
from rocmlab.investigation.program.folder import missing_file_notes
from rocmlab.investigation.program.results import result_with_faults
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.call_summary import CallSummary
from rocmlab.investigation.recording.culprits import Culprit, origin_of, reached_a_result, unabsorbed_origins
from rocmlab.investigation.recording.run_end import USER, RunEnd
from rocmlab.investigation.search.proof import Proof
from rocmlab.investigation.search.result import SearchResult
from rocmlab.investigation.serving.pictures import Picture
from rocmlab.model.case import SCRIPT, Case
from rocmlab.model.machine import Machine
from rocmlab.model.outcome import Outcome
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.status import NOTHING_CHECKED, OWN_ERROR, Status
from rocmlab.model.words import spell_option

STOPPED_GAP = "the investigation was stopped before its end"
CUT_GAP = "the program was stopped before its end"
UNASKED_GAP = "the server was stopped before it had done any work"


@dataclass(frozen=True)
class Fix:
    """The workaround that an answer offers: the changes for all of its faults together.

    The program has got past a fault with them; `proven` says that this was no luck, and no mere hiding.
    """

    change: str
    snippet: str
    proven: bool
    evidence: str
    applied: Change = field(default_factory=Change)


@dataclass(frozen=True)
class BuildOffer:
    """The advice to try another build. It names one where the machine has an AMD GPU."""

    title: str = ""
    commands: tuple[str, ...] = ()  # that install it for good
    needs: str = ""  # the driver, in words


@dataclass(frozen=True, repr=False)
class Answer:
    """What an investigation has found: whose fault it is, in which call, and what fixes it."""

    name: str  # of the program
    outcome: Outcome
    call_summary: CallSummary
    machines: tuple[Machine, ...]
    ending: Result | None = None  # of the program as it is
    culprit: Culprit | None = None
    workaround: Fix | None = None
    faults: tuple[ProgramFault, ...] = ()  # in the order in which they were met
    diagnosis: Diagnosis | None = None
    switches: SearchResult | None = None  # the search over them, if it came to that
    builds: BuildSearch | None = None  # the search over those, if it was asked for
    build_offer: BuildOffer | None = None  # if there is no fix, and none was tried
    smallest: Result | None = None  # a case that shows the culprit's fault
    evidence: Evidence | None = None
    notes: tuple[str, ...] = ()
    stopped: bool = False
    created: str = ""
    missing_file_hint: str = ""  # if it failed for a file that it could not find: where it looked
    is_example: bool = False  # the program comes with rocmlab
    end: RunEnd | None = None  # of the run that showed the failure
    gaps: tuple[str, ...] = ()  # what was not checked, each as a clause
    halted: str = ""  # why it was not safe to run the program again
    harmless: tuple[Culprit, ...] = ()  # the calls whose NaN reached no result
    arguments: tuple[tuple[str, ...], ...] = ()  # the program's real ones, which a shared page must not show
    fails_only: str = ""  # "watched" or "unwatched", if the program passes the other way
    watching_took_memory: bool = False  # it fails only when watched, and for lack of memory
    picture_before: Picture | None = None  # the last that the program drew as it is
    picture_after: Picture | None = None  # and with the workaround
    shares_pictures: bool = False  # a shared page may show those
    reran_without_judging: bool = False  # the program had died while a call was being judged
    compared: ComparedRuns | None = None  # if its whole runs were compared

    @property
    def machine(self) -> Machine:
        """The device that the culprit ran on, or else the program's first."""
        device = self.culprit.device if self.culprit else ""
        return next((machine for machine in self.machines if machine.name == device), self.machines[0])

    @property
    def symptom(self) -> Symptom | None:
        """The kind of failure that it was, where nothing explains it."""
        if self.ending and self.outcome == "unknown":
            return symptom_of(self.ending, self.machine)
        return None

    @property
    def coverage(self) -> dict[str, Any]:
        """The counts of the calls that were seen and judged."""
        return self.call_summary.coverage

    @property
    def unseen(self) -> list[str]:
        """The work that ran, and could not be judged."""
        return list(self.call_summary.unseen.values())

    @property
    def fault(self) -> ProgramFault | None:
        """The culprit's own among the `faults`."""
        return next((fault for fault in self.faults if fault.culprit is self.culprit), None)

    @property
    def narrowed(self) -> WorkFindings | None:
        """What is known of the culprit's fault, if that is in work that is no ATen call."""
        return self.fault.narrowed if self.fault else None

    @property
    def failed(self) -> bool:
        """True if the program ended badly or made a faulty call. Being slow is no failure."""
        ended_badly = (self.ending and self.ending.is_finding) or (self.end and self.end.failure)
        return self.outcome != "slow" and bool(self.culprit or ended_badly)

    @property
    def blames_pytorch(self) -> bool:
        """True if the evidence points to PyTorch or its libraries, so that they should hear of it."""
        if self.outcome == "kernel":
            return not (self.culprit and self.culprit.owner)
        a_switch_helped = self.switches and (self.switches.workarounds or self.switches.clues)
        return self.outcome == "unknown" and bool(a_switch_helped) and not self.call_summary.unseen_kernels

    @property
    def is_finished(self) -> bool:
        """True if the investigation came to its end, so that this answer may replace an earlier one."""
        if self.stopped:
            return False
        interrupted = self.end is not None and self.end.stopped_by == USER and not self.end.finished
        return not interrupted or self.workaround is not None

    @property
    def overall_status(self) -> Status:
        """The status of its run, which every exit status and gate reads."""
        return self.record.overall_status

    @property
    def state(self) -> str:
        """The answer in one word: pass, minor, serious or incomplete. Its run has the same."""
        return self.overall_status.state

    @property
    def record(self) -> RunRecord:
        """The answer as a run: a result for each distinct call, and last the program's own failure."""
        results, ending, notes = self._call_results(), self.ending, self.notes
        good_ending = None
        if ending:
            notes = (f"{self.name} {ending.message}", *notes)
            if not ending.is_finding and ending.details.get("status") == 0:
                good_ending = ending
        if ending and ending.is_finding:
            results.append(ending)
        elif self.failed and not any(result.is_serious for result in results):  # each kernel was right
            program, message = Case(SCRIPT, {SCRIPT: self.name}), "got NaN, infinity or an error."
            if self.culprit and self.culprit.how in ("coarse", "parts"):
                message = f"parts from {self.culprit.facts['other']}."
            results.append(
                Result(program, "wrong", message=message, impact="serious", details={"captured": True})
            )
        return RunRecord(self.machines, tuple(results), self.created, notes, good_ending, gaps=self.gaps)

    def _call_results(self) -> list[Result]:
        """Return the calls' results. A faulty kernel's leads, if possible as a case that fails alone."""
        results, faulty = list(self.call_summary.results), self.culprit.result if self.culprit else None
        if not faulty or self.outcome != "kernel":
            return results
        same_calls = (call for call in results if call.case == faulty.case and call.machine == faulty.machine)
        # The forward and the backward pass of compiled code have one case.
        counted = min(same_calls, key=lambda call: call.verdict != faulty.verdict, default=None)
        leading = (self.fault and self.fault.alone) or faulty
        details = {"count": 1, **(counted.details if counted else {}), **faulty.details, **leading.details}
        return [replace(leading, details=details), *(result for result in results if result is not counted)]


def conclude(investigator: Investigator, state: InvestigationState, is_final: bool = True) -> Answer:
    """Return the answer that follows from the state.

    One that is not final is written before a run that may freeze the machine, and reads as a stopped one.
    """
    session, first, one_sided = investigator.runs.session, state.first_run, state.one_sided
    stopped = investigator.stop.requested or not is_final
    culprit, run = blame.explanation(state)
    machine, program = state.machine_of(culprit), first.program
    ending = one_sided.result if one_sided else result_with_faults(first if first.failed else run)
    # A call that only shows without compilation is among the calls of that run.
    seen = run.summary if culprit and not first.culprits else first.summary
    seen = replace(seen, unseen={**first.summary.unseen, **seen.unseen})
    gaps = gaps_of(seen, _gap_of_cut_run(first), first.end.unchecked, STOPPED_GAP if stopped else "")
    gaps += state.compared.gaps if state.compared else ()
    notes = (
        *program.notes,
        *first.summary.notes,
        *first.notes,
        *run.notes,
        *state.notes,
        *session.file_notes,
    )
    fix, nodes = _fix_of(state), [culprit.node] if culprit and culprit.node else []
    is_changed_run = state.last_run is not first and not state.one_sided
    return Answer(
        name=title_of(program),
        outcome=outcome_with_gaps(blame.outcome_of(state, culprit, run), gaps),
        call_summary=seen,
        machines=tuple(state.machines.values()),
        ending=replace(ending, machine=machine.name),
        culprit=culprit,
        workaround=fix,
        faults=state.faults,
        diagnosis=diagnosis_of(ending, machine),
        switches=state.switch_search,
        builds=state.build_search,
        notes=tuple(dict.fromkeys(notes)),
        stopped=stopped,
        created=timestamp(),
        missing_file_hint="" if culprit else "".join(missing_file_notes(program, ending.log)),
        is_example=program.is_example,
        end=run.end,
        gaps=gaps,
        halted=session.halted if is_final else "",
        harmless=_first_harmless_nan(first),
        arguments=(tuple(program.args), *(node.private_words for node in nodes)),
        fails_only=one_sided.when if one_sided else "",
        watching_took_memory=bool(one_sided and one_sided.lacked_memory),
        picture_before=first.picture,
        picture_after=state.last_run.picture if fix and is_changed_run else None,
        shares_pictures=investigator.request.share_pictures,
        reran_without_judging=not investigator.runs.recorder.judges,
        compared=state.compared,
    )


def gaps_of(seen: CallSummary, *other_gaps: str) -> tuple[str, ...]:
    """Return why a program in which nothing was found cannot be called healthy. `other_gaps` come first."""
    gaps = [gap for gap in other_gaps if gap]
    if seen.unseen:
        gaps.append(f"it ran work that could not be judged: {'; '.join(seen.unseen.values())}")
    if any(result.is_own_error for result in seen.results):
        gaps.append(OWN_ERROR)
    if not seen.judged:
        gaps.append(NOTHING_CHECKED)
    return tuple(gaps)


def outcome_with_gaps(outcome: Outcome, gaps: tuple[str, ...]) -> Outcome:
    """Return the outcome, but `unknown` for `healthy` if anything went unchecked."""
    return "unknown" if outcome == "healthy" and gaps else outcome


def _gap_of_cut_run(run: ProgramRun) -> str:
    """Return the gap of a run that was stopped too soon. A server has no end, but its requests have."""
    if run.end.status is not None or run.failed:
        return ""
    if not run.end.finished:
        return CUT_GAP
    return "" if run.has_served else UNASKED_GAP


def _fix_of(state: InvestigationState) -> Fix | None:
    """Return the changes for every fault, and the best switches, as one fix. None if nothing has passed."""
    changes = [COMPILATION_OFF] if state.needs_compilation_off else []
    proofs: list[Proof | None] = []
    applied = state.last_run.change
    snippet, last_evidence = applied.snippet(), ""
    builds, faults_changes = state.build_search, [fault.change for fault in state.faults]
    if builds and builds.change and builds.proof and builds.change not in faults_changes:
        changes.append(builds.change)
        proofs.append(builds.proof)
        applied, last_evidence = applied.plus(builds.change), builds.proof.evidence
    for fault in state.faults:
        if fault.change and fault.proof:
            changes.append(fault.change)
            proofs.append(fault.proof)
            last_evidence = fault.proof.evidence
    if state.switch_search and state.switch_search.offered:
        switches = state.switch_search.offered[0]
        changes.append(Change(switches.change))
        proofs.append(switches.proof)
        applied, snippet, last_evidence = switches.applied, switches.snippet, switches.evidence
    if not proofs:
        return None

    last_proof, sentences = proofs[-1], []
    proven_unwatched = state.one_sided or (last_proof and last_proof.seconds)
    if not proven_unwatched and state.last_run is not state.first_run:
        sentences.append(_how_far_it_came(state.last_run))
    if last_evidence:
        sentences.append(last_evidence)
    if applied.clue:
        sentences.append("It only hides the fault, which is still there.")
    all_hold = all(proof and proof.holds for proof in proofs)
    proven = all_hold and bool(last_proof and last_proof.proven) and not applied.clue
    return Fix(together(changes).words, snippet, proven, " ".join(sentences), applied)


def _how_far_it_came(run: ProgramRun) -> str:
    """Return a sentence on how the last run with the changes went."""
    name, end = title_of(run.program), run.end
    if run.failed:
        return f"It mends one fault, but with it {name} {result_with_faults(run).message}"
    if not end.finished:
        unchecked = ", and your check was not run" if end.unchecked else ""
        return (
            f"With it {name} got past the failure, but was stopped before its end{unchecked}. "
            f"A larger {spell_option('seconds')} lets it finish."
        )
    if end.unchecked or run.left_running:
        return f"With it {name} ended well, but {end.unchecked or 'processes that it left were cut short'}."
    ended = "ran to its end"
    if end.status is None:
        ended = "finished the same work" if run.has_served or not run.serves else "started"
    return f"With it {name} {ended}, and no serious fault was left."


def _first_harmless_nan(run: ProgramRun) -> tuple[Culprit, ...]:
    """Return the first call, if there is one, that made a NaN which reached no result and is no culprit."""
    for process, event in unabsorbed_origins(run.journals, run.was_cut):
        if reached_a_result(process, event) or event["origin"] == "wrong":
            continue
        call = origin_of(process, event)
        if all(call.site != culprit.site for culprit in run.culprits):
            return (call,)
    return ()
