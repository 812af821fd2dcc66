"""The facts that the rules in data/dispatch.toml test: each operator's own, and those that all have.

The command line imports this for its help, so it stays apart from `prediction.py`, which is slow to import.
"""

from __future__ import annotations

from rocmlab.model.case import UNSET, Case
from rocmlab.ops import operators
from rocmlab.ops.core.dispatch import EITHER, Legal, Value

DISPATCH = {name: op.backends.dispatch for name, op in operators().items() if op.backends.dispatch}
PREDICTED_OPS = tuple(DISPATCH)
# For each operator that has one, the variable that lets MIOpen take channels_last: the fact `switch`.
LAYOUT_VARIABLES = {name: dispatch.switch for name, dispatch in DISPATCH.items() if dispatch.switch}
_COMMON_FACTS: Legal = {
    "dimensions": (2, 3, 4, 5),  # of the input
    "magma": EITHER,  # the build has MAGMA; neither, if that is not known
    "backend": ("miopen", "native", "magma", "hipsolver", "error", "unknown"),  # as already predicted
}


def legal_facts(op: str) -> Legal:
    """Return the facts that a rule for this operator may test, with the values that each can have."""
    return {**_COMMON_FACTS, **DISPATCH[op].legal}


def facts_of(case: Case) -> dict[str, Value]:
    """Return the facts that a case decides by itself, whatever the build."""
    facts = {**case.axes, "dimensions": len(case["shape"]), **DISPATCH[case.op].facts(case)}
    if case.op in LAYOUT_VARIABLES:
        value = case.env.get(LAYOUT_VARIABLES[case.op])
        facts["switch"] = value if value in ("0", "1") else UNSET
        facts["switch_ignored"] = value not in ("0", "1", None)
    return facts
