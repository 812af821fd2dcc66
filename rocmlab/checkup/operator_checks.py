"""Checks by small real runs of the operators, judged against float64, and what they show about MAGMA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocmlab.checkup.report import NEEDS_TORCH, ONLY_FOR_ROCM, Conclusion, DoctorCheck, OperatorRun
from rocmlab.checkup.survey import Survey
from rocmlab.engine.activity import doing
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.workers import CaseOptions
from rocmlab.model.machine import Machine
from rocmlab.ops import operator, operators


def check_operators(pool: Pool, survey: Survey, options: CaseOptions) -> list[DoctorCheck]:
    """Run every operator's smoke cases on each device under test, and return a check for each run."""
    if not survey.machines_to_test:
        if not survey.can_import_torch:
            return operators_not_run(NEEDS_TORCH)
        return operators_not_run(Conclusion("blocked", "There is no device to run them on."))
    return [check for machine in survey.machines_to_test for check in _run_on(machine, pool, survey, options)]


def operators_not_run(conclusion: Conclusion) -> list[DoctorCheck]:
    """Return the one check that stands for all the operators when none can run."""
    return [DoctorCheck("operators", "Operators", conclusion)]


def _run_on(machine: Machine, pool: Pool, survey: Survey, options: CaseOptions) -> Iterator[DoctorCheck]:
    """Yield the checks of one device, the basic ones first. With several devices, each names its own."""
    smokes = [(op.name, smoke) for op in operators().values() for smoke in op.smoke]
    smokes.sort(key=lambda pair: not pair[1].first)
    has_hung = False
    for done, (op, smoke) in enumerate(smokes):
        if smoke.gpu_only and machine.kind == "cpu":
            continue
        check_id, title = smoke.id, smoke.title
        if len(survey.machines_to_test) > 1:
            check_id, title = f"{check_id}@{machine.device}", f"{title} on {machine.device}"
        if has_hung:  # each further run would wait as long
            yield DoctorCheck(check_id, title, Conclusion("blocked", "An earlier run hung this device."))
            continue
        options.stop.check()
        with doing("Checking operators", title, done, len(smokes)):
            run = OperatorRun(pool.run(make_case(op, smoke.axes), machine, options), machine)
        has_hung = run.result.verdict == "timeout"
        yield DoctorCheck(check_id, title, _conclusion_of(run, survey), run, is_basic=smoke.first)


def _conclusion_of(run: OperatorRun, survey: Survey) -> Conclusion:
    result, machine = run
    summary = f"{result.message.rstrip('.')}."
    if result.known:
        summary += f" It is {result.known}: {result.known.title.rstrip('.')}."
    if result.is_serious:
        gfx = machine.arch if machine.kind == "rocm" else None
        findings = survey.causes_in(f"{result.log}\n{result.message}", gfx)
        return Conclusion("fail", summary, findings, log=result.log)
    if result.is_minor:
        return Conclusion("minor", summary)
    if result.is_unjudged:
        return Conclusion("blocked", f"It was not judged: {summary}")
    if result.verdict == "unsupported":
        return Conclusion("blocked", f"It cannot run here: {result.message}")
    backend = f" ({result.backend})" if result.backend else ""
    return Conclusion("pass", f"Agrees with float64 on {machine.device}{backend}.")


def _can_use_magma(run: OperatorRun) -> bool:
    axes = operator(run.result.case.op).axes
    return run.machine.kind == "rocm" and any("magma" in axis.choices for axis in axes)


def check_magma(survey: Survey, operator_checks: Sequence[DoctorCheck]) -> Conclusion:
    """Warn of a ROCm build without MAGMA, and say what the operators that can use it did.

    Lacking MAGMA is no fault in itself: whether a solver needs it depends on the release.
    """
    if not survey.installation.hip:
        return ONLY_FOR_ROCM
    if not survey.can_import_torch:
        return NEEDS_TORCH
    if survey.has_magma:
        return Conclusion("pass", "This build has MAGMA.")
    solvers = {
        check.title: check.run.result for check in operator_checks if check.run and _can_use_magma(check.run)
    }
    if refused := [title for title, result in solvers.items() if result.shown == "unsupported"]:
        effect = f"{refused[0]} fails on the GPU."
    elif solvers and all(result.verdict == "pass" for result in solvers.values()):
        title = next(iter(solvers))
        effect = f"{title} works on a small matrix; up to torch 2.9, one above 2048 x 2048 does not."
    else:
        effect = "Some of torch.linalg may fail on the GPU."
    return Conclusion("warn", f"This build has no MAGMA. {effect}", survey.known_cause("linalg-needs-magma"))
