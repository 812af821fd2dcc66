"""Small real runs of the operators, judged against float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocmlab.checkup.build import NO_TORCH
from rocmlab.checkup.report import Answer, Check
from rocmlab.checkup.survey import Survey
from rocmlab.engine.activity import doing
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.workers import CaseOptions
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops import operator, operators


def _answer(survey: Survey, machine: Machine, result: Result) -> Answer:
    said = f"{result.message.rstrip('.')}."
    if result.known:
        said += f" It is {result.known}: {result.known.title.rstrip('.')}."
    if result.is_serious:
        gfx = machine.arch if machine.kind == "rocm" else None
        return Answer("fail", said, survey.explain(f"{result.log}\n{result.message}", gfx), log=result.log)
    if result.is_minor:
        return Answer("minor", said)
    if result.is_unjudged:
        return Answer("blocked", f"It was not judged: {said}")
    if result.verdict == "unsupported":
        return Answer("blocked", f"It cannot run here: {result.message}")
    backend = f" ({result.backend})" if result.backend else ""
    return Answer("pass", f"Agrees with float64 on {machine.device}{backend}.")


def _on(pool: Pool, survey: Survey, machine: Machine, options: CaseOptions) -> Iterator[Check]:
    where = f" on {machine.device}" if len(survey.chosen) > 1 else ""
    suffix = f"@{machine.device}" if where else ""
    every = [(op.name, smoke) for op in operators().values() for smoke in op.smoke]
    hung = False
    for done, (op, smoke) in enumerate(sorted(every, key=lambda pair: not pair[1].first)):
        if smoke.gpu_only and machine.kind == "cpu":
            continue
        name, title = smoke.id + suffix, smoke.title + where
        if hung:  # each further run would wait as long
            yield Check(name, title, Answer("blocked", "An earlier run hung this device."))
            continue
        options.stop.check()
        with doing("Checking operators", title, done, len(every)):
            result = pool.run(make_case(op, smoke.axes), machine, options)
        hung = result.verdict == "timeout"
        yield Check(name, title, _answer(survey, machine, result), (result, machine), smoke.first)


def run_operators(pool: Pool, survey: Survey, options: CaseOptions) -> list[Check]:
    if not survey.chosen:
        why = Answer("blocked", "There is no device to run them on.") if survey.usable else NO_TORCH
        return [Check("operators", "Operators", why)]
    return [check for machine in survey.chosen for check in _on(pool, survey, machine, options)]


def _can_use_magma(result: Result, machine: Machine) -> bool:
    return machine.kind == "rocm" and any("magma" in axis.choices for axis in operator(result.case.op).axes)


def magma(survey: Survey, runs: Sequence[Check]) -> Answer:
    """Lacking MAGMA is no fault in itself: whether a solver needs it depends on the release."""
    if not survey.site.hip:
        return Answer("skip", "Only for a ROCm torch.")
    if not survey.usable:
        return NO_TORCH
    if survey.magma:
        return Answer("pass", "This build has MAGMA.")
    ran = [(check.title, check.run[0]) for check in runs if check.run and _can_use_magma(*check.run)]
    if refused := [title for title, result in ran if result.shown == "unsupported"]:
        effect = f"{refused[0]} fails on the GPU."
    elif ran and all(result.verdict == "pass" for _, result in ran):
        effect = f"{ran[0][0]} works on a small matrix; up to torch 2.9, one above 2048 x 2048 does not."
    else:
        effect = "Some of torch.linalg may fail on the GPU."
    return Answer("warn", f"This build has no MAGMA. {effect}", survey.known("linalg-needs-magma"))
