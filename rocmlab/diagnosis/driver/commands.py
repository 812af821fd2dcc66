"""A case's own commands, which run it without PyTorch."""

from __future__ import annotations

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.words import join_words
from rocmlab.ops import operators
from rocmlab.ops.core.logs import MIOPEN_DRIVER, CommandFormat
from rocmlab.ops.core.spec import Operator


def _programs(op: str) -> list[str]:
    spec = operators().get(op)  # a run file may name any
    return (
        [one.name for one in spec.logs.formats if isinstance(one, CommandFormat)]
        if spec and spec.logs
        else []
    )


def _read_again(spec: Operator, case: Case) -> Case:
    """A case from a stranger's run file must not put its own words in a command."""
    try:
        given = ((axis, case.get(axis.name, axis.default)) for axis in spec.axes)
        case = Case(case.op, {axis.name: axis.parse(v) for axis, v in given if v is not None})
        spec.validate(case)
    except (LabError, KeyError):
        raise LabError("the case is not valid") from None
    return case


def library_commands(case: Case) -> list[str]:
    """One for each pass, or a `#` comment that says why there is none. Empty if no program runs its kind."""
    spec = operators().get(case.op)
    if not spec or not spec.logs:
        return []
    try:
        return spec.logs.commands(_read_again(spec, case))
    except LabError as reason:
        return [f"# No {join_words(_programs(case.op), 'or')} command: {reason}."]


def driver_commands(case: Case) -> list[str]:
    """Only MIOpenDriver's."""
    return library_commands(case) if MIOPEN_DRIVER in _programs(case.op) else []
