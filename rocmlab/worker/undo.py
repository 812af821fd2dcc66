"""Taking back what pasted lines assign in torch and the environment, and the kernels that they intercept.

What a library has read or chosen meanwhile stays. So a failure that returns afterwards is evidence, and a
pass is none.
"""

from __future__ import annotations

import ast
import os
from typing import Any

_attributes: list[tuple[Any, str, Any]] = []
_variables: dict[str, str] = {}


def _changed(line: ast.stmt) -> list[tuple[ast.expr, str]]:
    """Owners and names."""
    if isinstance(line, ast.Assign):
        return [(one.value, one.attr) for one in line.targets if isinstance(one, ast.Attribute)]
    if isinstance(line, ast.Expr) and isinstance(call := line.value, ast.Call):
        return [(call.args[0], "library")] if ast.unparse(call.func) == "_intercept" else []
    return []


def paste(source: str) -> None:
    """As `execute.paste`, a statement at a time."""
    _variables.clear()
    _variables.update(os.environ)
    names = {"__name__": "workaround"}
    for line in ast.parse("import torch\n" + source).body:
        for expression, name in _changed(line):
            owner = eval(ast.unparse(expression), names)
            _attributes.append((owner, name, getattr(owner, name, None)))
        exec(compile(ast.Module([line], []), "<string>", "exec", dont_inherit=True), names)


def undo() -> None:
    while _attributes:
        setattr(*_attributes.pop())
    for name in os.environ.keys() - _variables.keys():
        del os.environ[name]
    os.environ.update(_variables.items() - os.environ.items())
