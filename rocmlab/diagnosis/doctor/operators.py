"""Small real runs of the operators, judged against float64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rocmlab.diagnosis.doctor.build import NO_TORCH
from rocmlab.diagnosis.doctor.report import Answer, Check
from rocmlab.diagnosis.doctor.survey import Survey, ask
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Options, Pool
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

# MIOpen picks a batch norm kernel by the shape, and this one's is known to fail to compile.
_REPORTED = (20, 100, 35, 45)
_SMALL = (4, 16, 16, 16)
_RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "batchnorm": ("Batch norm, training", "batchnorm", {"shape": _REPORTED}),
    "batchnorm-eval": ("Batch norm, inference", "batchnorm", {"shape": _SMALL, "mode": "eval"}),
    "conv": ("Convolution", "conv", {"shape": _SMALL}),
    "conv-float16": ("Convolution, float16", "conv", {"shape": _SMALL, "dtype": "float16"}),
    "eig": ("linalg.eig", "eig", {"shape": (8, 8)}),
}
_GPU_ONLY = ("conv-float16",)


def _failed(survey: Survey, machine: Machine, message: str, log: str) -> Answer:
    findings = survey.site.explain(f"{log}\n{message}", machine.arch if machine.kind == "rocm" else None)
    return Answer("fail", f"{message.rstrip('.')}.", findings, log=log)


def _answer(survey: Survey, machine: Machine, result: Result) -> Answer:
    if result.is_finding:
        return _failed(survey, machine, result.message, result.log)
    if result.verdict == "unsupported":
        return Answer("blocked", f"It cannot run here: {result.message}")
    backend = f" ({result.backend})" if result.backend else ""
    return Answer("pass", f"Agrees with float64 on {machine.device}{backend}.")


def _on(pool: Pool, survey: Survey, machine: Machine, timeout: float) -> Iterator[Check]:
    where = f" on {machine.device}" if len(survey.chosen) > 1 else ""
    suffix = f"@{machine.device}" if where else ""
    reply = ask(pool, "runtime.matmul", timeout, device=machine.device)
    exact = Answer("pass", f"Exact on {machine.device}.")
    answer = _failed(survey, machine, reply.message, reply.log) if reply.failure else exact
    yield Check(f"matmul{suffix}", f"Matrix product{where}", answer)
    hung = reply.failure == "timeout"
    for name, (title, op, axes) in _RUNS.items():
        if machine.kind == "cpu" and name in _GPU_ONLY:
            continue
        if hung:  # each further run would wait as long
            yield Check(name + suffix, title + where, Answer("blocked", "An earlier run hung this device."))
            continue
        result = pool.run(make_case(op, axes), machine, Options(timing=False, timeout=timeout))
        hung = result.verdict == "timeout"
        yield Check(name + suffix, title + where, _answer(survey, machine, result), (result, machine))


def run_operators(pool: Pool, survey: Survey, timeout: float) -> list[Check]:
    if not survey.chosen:
        why = Answer("blocked", "There is no device to run them on.") if survey.usable else NO_TORCH
        return [Check("operators", "Operators", why)]
    return [check for machine in survey.chosen for check in _on(pool, survey, machine, timeout)]


def magma(survey: Survey, runs: Sequence[Check]) -> Answer:
    """Lacking MAGMA is no fault in itself: whether eig needs it depends on the release."""
    if not survey.site.hip:
        return Answer("skip", "Only for a ROCm torch.")
    if not survey.usable:
        return NO_TORCH
    if survey.magma:
        return Answer("pass", "This build has MAGMA.")
    ran = (check.run for check in runs if check.run)
    verdicts = {
        result.verdict for result, machine in ran if result.case.op == "eig" and machine.kind == "rocm"
    }
    if verdicts == {"pass"}:
        effect = "A small torch.linalg.eig works; up to torch 2.9, one above 2048 x 2048 does not."
    else:
        effect = f"torch.linalg.eig {'fails' if 'unsupported' in verdicts else 'may fail'} on the GPU."
    return Answer("warn", f"This build has no MAGMA. {effect}", survey.known("linalg-needs-magma"))
