"""The steps of an investigation that concern other builds: trying them if asked, and else offering one."""

from __future__ import annotations

from dataclasses import replace

from rocmlab.engine import activity
from rocmlab.engine.installation import read_installation
from rocmlab.engine.side_installer import SideInstaller
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.investigation.investigate import blame
from rocmlab.investigation.investigate.answer import Answer, BuildOffer
from rocmlab.investigation.investigate.fixing import ProgramFault, reproduce_alone
from rocmlab.investigation.investigate.state import InvestigationState, Investigator
from rocmlab.investigation.investigate.trying_builds import BuildSearch, BuildTrier, FailingCall
from rocmlab.investigation.investigate.watched_trials import WatchedTrials
from rocmlab.investigation.other_builds.candidates import BuildChooser
from rocmlab.investigation.other_builds.consent import DownloadConsent
from rocmlab.investigation.program.results import result_with_faults
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.search.trials import UNCHANGED
from rocmlab.model import shell
from rocmlab.model.packages import Packages
from rocmlab.model.words import spell_option
from rocmlab.privacy.arguments import without_stand_ins


def _candidates(
    investigator: Investigator, state: InvestigationState, chooser: BuildChooser, culprit: Culprit | None
) -> list[Packages]:
    """Return the builds that the user has named, or else those that could bear on the failure."""
    if investigator.named_builds:
        return list(investigator.named_builds)
    run, machine = state.last_run, state.machine_of(culprit)
    failure = state.one_sided.result if state.one_sided else result_with_faults(run)
    diagnosis, symptom = diagnosis_of(failure, machine), symptom_of(failure, machine)
    advice = [fix for finding in (diagnosis.findings if diagnosis else ()) for fix in finding.fixes]
    advice += symptom.changes if symptom else ()
    outcome = blame.outcome_of(state, culprit, run)
    any_torch = bool(state.build.problem) or blame.another_build_may_help(outcome, run.end)
    return chooser.candidates(
        (fix.packages for fix in advice), investigator.request.index_url or "", any_torch
    )


def _failing_call(
    investigator: Investigator, state: InvestigationState, culprit: Culprit | None
) -> FailingCall | None:
    """Return the culprit's call, if it fails by itself, and repeating it is safe."""
    runs, run = investigator.runs, state.last_run
    if not (culprit and culprit.result and culprit.outcome == "kernel") or culprit.owner:
        return None
    runs.session.require_permission(runs.program.python, runs.stop)
    if run.gpu_risk and not runs.session.may_hang_freely:
        return None
    activity.step(f"Repeating the {culprit.op} call by itself")
    machine, options = state.machine_of(culprit), CaseOptions(False, runs.limits.call_seconds, stop=runs.stop)
    alone = reproduce_alone(runs.pool, machine, culprit, without_stand_ins(run.change.variables), options)
    runs.pool.close_idle_workers()
    return FailingCall(runs.program.python, machine, alone, options, runs.program.env) if alone else None


def try_other_builds(investigator: Investigator, state: InvestigationState) -> InvestigationState:
    """Try other builds and packages on a program that fails, and prove the first with which it works."""
    runs, run = investigator.runs, state.last_run
    culprit = None if state.one_sided else blame.leading_culprit(run)
    consent = DownloadConsent(runs.front_end.ask, runs.stop, investigator.request.yes, True)
    installer = SideInstaller(runs.program.python, consent, runs.stop)
    chooser = BuildChooser.of(installer.installation)
    candidates = _candidates(investigator, state, chooser, culprit)
    if not candidates:
        note = f"No other build is known to bear on this failure; {spell_option('builds')} can name one."
        return replace(state, build_search=BuildSearch(notes=(note,)))

    trials = WatchedTrials(runs, state.machine_of(culprit), run, culprit, allows_others=False)
    if state.one_sided:
        log = investigator.unwatched_log(state, timed=False)
        log.add(UNCHANGED, state.one_sided.result)
    else:
        log = trials.new_log()
    call = _failing_call(investigator, state, culprit)
    trier = BuildTrier(installer, chooser, log, call)

    def state_now() -> InvestigationState:
        found = trier.found
        searched = replace(state, build_search=found)
        if not found.change or state.one_sided:
            return searched
        after = trials.last_run[found.change.key]
        if not culprit:
            return replace(searched, searched_run=run, last_run=after)
        alone = call.failure if call else None
        return searched.with_fault(
            ProgramFault(culprit, run, alone, change=found.change, proof=found.proof, run_after=after)
        )

    investigator.state_now = state_now
    # A damaged torch is mended by a fresh copy of the same version.
    trier.try_each(candidates, only_if_different=not (investigator.named_builds or state.build.problem))
    return state_now()


def offer_another_build(investigator: Investigator, answer: Answer) -> Answer:
    """Add the build to try next to an answer that has no proven fix, and that a build could change."""
    is_fixed = answer.workaround and answer.workaround.proven
    if is_fixed or not answer.failed or answer.builds or answer.stopped or answer.halted:
        return answer
    if not blame.another_build_may_help(answer.outcome, answer.end) or answer.fails_only == "watched":
        return answer
    installation = read_installation(investigator.runs.program.python)
    for build in BuildChooser.of(installation).other_builds()[:1]:
        python, has_pip = shell.shortest_name(installation.python), installation.has_pip
        commands = build.over(installation.packages).packages.commands(python, has_pip=has_pip)
        return replace(answer, build_offer=BuildOffer(build.title, commands, build.needs))
    return replace(answer, build_offer=BuildOffer())
