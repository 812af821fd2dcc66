"""Writing the library commands that run a case without PyTorch."""

from __future__ import annotations

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.words import join_words
from rocmlab.ops import operators
from rocmlab.ops.core.logs import CommandFormat
from rocmlab.ops.core.spec import Operator


def library_commands(case: Case) -> list[str]:
    """Return a command for each pass of the case, or a `#` comment that says why there is none.

    The list is empty if no library has a program for the case's operator.
    """
    operator = operators().get(case.op)  # a run file may name any
    if not operator or not operator.logs:
        return []
    try:
        return operator.logs.commands(_validated(case, operator))
    except LabError as reason:
        programs = [form.name for form in operator.logs.formats if isinstance(form, CommandFormat)]
        return [f"# No {join_words(programs, 'or')} command: {reason}."]


def _validated(case: Case, operator: Operator) -> Case:
    """Return the case with each value parsed again, or raise LabError.

    A case from a stranger's run file must not put its own words in a command.
    """
    try:
        axes = {}
        for axis in operator.axes:
            value = case.get(axis.name, axis.default)
            if value is not None:
                axes[axis.name] = axis.parse(value)
        case = Case(case.op, axes)
        operator.validate(case)
    except (LabError, KeyError):
        raise LabError("the case is not valid") from None
    return case
