"""Taking back what pasted lines assign in torch and the environment, and the kernels that they intercept.

What a library has read or chosen meanwhile stays. So a failure that returns afterwards is evidence, and a
pass is none.
"""

from __future__ import annotations

import ast
import os
from typing import Any

_old_attributes: list[tuple[Any, str, Any]] = []
_old_variables: dict[str, str] = {}


def _assigned_attributes(statement: ast.stmt) -> list[tuple[ast.expr, str]]:
    """Return the attributes that a statement sets, each as its owner's expression and its name."""
    if isinstance(statement, ast.Assign):
        return [
            (target.value, target.attr) for target in statement.targets if isinstance(target, ast.Attribute)
        ]
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        return [(call.args[0], "library")] if ast.unparse(call.func) == "_intercept" else []
    return []


def paste(source: str) -> None:
    """Run a workaround as `execute.paste` does, a statement at a time, and remember what each replaces."""
    _old_variables.clear()
    _old_variables.update(os.environ)
    names = {"__name__": "workaround"}
    for statement in ast.parse("import torch\n" + source).body:
        for expression, name in _assigned_attributes(statement):
            owner = eval(ast.unparse(expression), names)
            _old_attributes.append((owner, name, getattr(owner, name, None)))
        exec(compile(ast.Module([statement], []), "<string>", "exec", dont_inherit=True), names)


def undo() -> None:
    """Put back the attributes and the variables that `paste` has remembered."""
    while _old_attributes:
        setattr(*_old_attributes.pop())
    for name in os.environ.keys() - _old_variables.keys():
        del os.environ[name]
    os.environ.update(_old_variables.items() - os.environ.items())
