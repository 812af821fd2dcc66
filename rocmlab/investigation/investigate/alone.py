"""Making a program's guilty call fail by itself, in a worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Options, Pool
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.repro import reducer
from rocmlab.investigation.repro.reproduce import attempt
from rocmlab.knowledge.faults import known_fault
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.ops.core.causes import cause_of

QUICK_WORK, QUICK_ELEMENTS = 1 << 30, 1 << 21  # of a case that is judged within a second or so
LONGEST_S = 30.0  # for one attempt


def valid_cases(culprit: Culprit, env: Env) -> list[Case]:
    cases = []
    for case in culprit.cases:
        with suppress(LabError):  # such as another library's operator
            cases.append(make_case(case.op, case.axes, env))
    return cases


def _is_quick(case: Case) -> bool:
    op = operator(case.op)
    return op.work(case) <= QUICK_WORK and op.footprint(case) <= 8 * QUICK_ELEMENTS


def _likenesses(culprit: Culprit, env: Env) -> Iterator[Case | None]:
    """The cheapest first. Some faults need the real size, sums that do not cancel, or the real numbers."""
    for case in valid_cases(culprit, env):
        if not _is_quick(case):
            yield next(filter(_is_quick, reducer.halves(case)), None)
        yield case
        yield reducer.changed(case, values="uniform") if case.op != "aten" else None
        if culprit.data and case.op == culprit.cases[0].op:
            yield reducer.changed(case, data=culprit.data)


def alone(pool: Pool, machine: Machine, culprit: Culprit, env: Env, options: Options) -> Result | None:
    assert culprit.result
    options, verdict = replace(options, timeout=min(options.timeout, LONGEST_S)), culprit.result.verdict
    met: set[str] = set()  # the operators that showed another fault, which has a known cause
    for case in filter(None, _likenesses(culprit, env)):
        if met and case.op not in met:  # this one would show it too, and cannot tell it apart
            break
        result = attempt(pool, machine, case, options)
        if result.verdict == "wrong" and cause_of(result) != culprit.cause:
            met |= {case.op} if cause_of(result) else set()
        elif result.is_serious and (
            result.verdict == verdict or {result.verdict, verdict} == {"crash", "error"}
        ):
            return replace(result, known=known_fault(result, machine))
    return None
