"""The facts that the rules in data/dispatch.toml test: each operator's own, and those that all have."""

from __future__ import annotations

from rocmlab.model.case import UNSET, Case
from rocmlab.ops import operators
from rocmlab.ops.core.dispatch import EITHER, Legal, Value

DISPATCH = {name: op.backends.dispatch for name, op in operators().items() if op.backends.dispatch}
OPS = tuple(DISPATCH)
SWITCHES = {name: dispatch.switch for name, dispatch in DISPATCH.items() if dispatch.switch}
_COMMON: Legal = {
    "dimensions": (2, 3, 4, 5),  # of the input
    "magma": EITHER,  # the build has MAGMA; neither, if that is not known
    "backend": ("miopen", "native", "magma", "hipsolver", "error", "unknown"),  # as already predicted
}


def legal_facts(op: str) -> Legal:
    return {**_COMMON, **DISPATCH[op].legal}


def facts_of(case: Case) -> dict[str, Value]:
    facts = {**case.axes, "dimensions": len(case["shape"]), **DISPATCH[case.op].facts(case)}
    if case.op in SWITCHES:
        given = case.env.get(SWITCHES[case.op])
        facts["switch"] = given if given in ("0", "1") else UNSET
        facts["switch_ignored"] = given not in ("0", "1", None)
    return facts
