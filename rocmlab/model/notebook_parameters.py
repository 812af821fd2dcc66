"""Giving each parameter that papermill injects into a notebook the type of its default."""

from __future__ import annotations

import ast
from typing import Any

from rocmlab.model.axes import parse_switch
from rocmlab.model.errors import LabError, unknown_name
from rocmlab.model.status import FAIL_ON

_INJECTED = "# Parameters\n"  # how the cell that papermill adds begins


def parse_injected(namespace: dict[str, Any]) -> None:
    """Parse, in place, what papermill set in the cell before this one. Without papermill, do nothing."""
    cells = namespace.get("In", [])
    if len(cells) < 3 or not cells[-2].startswith(_INJECTED):
        return
    defaults: dict[str, Any] = {}
    exec(cells[-3], {}, defaults)  # the notebook's own parameters cell, which has just run
    for name in assigned_names(cells[-2]):
        if name not in defaults:
            raise unknown_name("parameter", name, defaults)
        namespace[name] = parse_like(defaults[name], name, namespace[name])


def assigned_names(source: str) -> list[str]:
    """Return the names that a cell's code assigns to."""
    nodes = ast.walk(ast.parse(source))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def parse_like(default: object, name: str, value: Any) -> Any:
    """Return the `value` of the parameter `name` with the type of its `default`, or refuse it."""
    if name == "fail_on_finding":
        return parse_fail(name, value)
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
    if isinstance(default, str) and isinstance(value, (int, float)):
        return str(value)
    return value


def parse_fail(name: str, value: object) -> bool | str:
    """Return whether findings are to fail a notebook: True, False, or a word of FAIL_ON."""
    word = str(value).strip().lower()
    if word in FAIL_ON:
        return word
    try:
        return parse_switch(name, value)
    except LabError:
        raise LabError(f"{name} must be on or off (true or false), or serious, not {value!r}") from None
