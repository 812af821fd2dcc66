"""What makes a notebook safe to run under papermill."""

from __future__ import annotations

import ast
from typing import Any

from rocmlab.model.axes import parse_switch
from rocmlab.model.errors import LabError, unknown
from rocmlab.model.state import FAIL_ON

_INJECTED = "# Parameters\n"  # how the cell that papermill adds begins


class FindingError(LabError):
    """A notebook found something, and was asked to fail if it did."""


def assigned_names(source: str) -> list[str]:
    nodes = ast.walk(ast.parse(source))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _parse_fail(name: str, value: object) -> bool | str:
    word = str(value).strip().lower()
    try:
        return word if word in FAIL_ON else parse_switch(name, value)
    except LabError:
        raise LabError(f"{name} must be on or off (true or false), or serious, not {value!r}") from None


def like(default: object, name: str, value: Any) -> Any:
    if name == "fail_on_finding":
        return _parse_fail(name, value)
    if isinstance(default, bool):
        return parse_switch(name, value)
    if isinstance(default, (int, float)):
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise LabError(f"{name} must be a number, not {value!r}") from None
        if isinstance(default, int) and not number.is_integer():
            raise LabError(f"{name} must be a whole number, not {value!r}")
        return type(default)(number)
    return str(value) if isinstance(default, str) and isinstance(value, (int, float)) else value


def parameters(namespace: dict[str, Any]) -> None:
    """Validate what papermill injected. Call it with `globals()` in the cell after the parameters.

    papermill only warns of a misspelt name, and passes `false` as a string, which is true. Here an
    unknown name is an error, and each value takes the type of its default.
    """
    cells = namespace.get("In", [])
    if len(cells) < 3 or not cells[-2].startswith(_INJECTED):
        return
    defaults: dict[str, Any] = {}
    exec(cells[-3], {}, defaults)  # the notebook's own parameters cell, which has just run
    for name in assigned_names(cells[-2]):
        if name not in defaults:
            raise unknown("parameter", name, defaults)
        namespace[name] = like(defaults[name], name, namespace[name])


def gate(*outcomes: Any, fail: bool | str) -> None:
    """With `fail`, raise if any of these runs, diagnoses or other outcomes has a finding.

    `fail="serious"` lets minor findings through. Either way it raises if an outcome is incomplete.
    """
    views, wanted = [outcome.view() for outcome in outcomes], _parse_fail("fail", fail)
    if not wanted:
        return
    fail_on = "any" if wanted is True else wanted
    statuses = [view.standing.exit_status(fail_on) for view in views]
    if 1 in statuses:
        raise FindingError(" ".join(view.headline for view, status in zip(views, statuses) if status == 1))
    if 2 in statuses:
        raise LabError(views[statuses.index(2)].standing.complaint)
