"""Find the first statement of the program's own function after which the compiled values are wrong.

This is for a fault that no piece of a graph shows. Only beginnings of the function are run, so nothing is
executed that the call itself did not execute.
"""

from __future__ import annotations

import ast
import copy
import inspect
from collections.abc import Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.narrowing.lines import Frame, codes_in, is_outside_torch
from rocmlab.worker.narrowing.values import definition_of


def _with_body(function: Any, node: ast.FunctionDef, body: Sequence[ast.stmt], result: str) -> Any:
    """Return a function with the same globals and closure, that runs `body` and returns `result`."""
    original: CodeType = function.__code__
    shorter = copy.copy(node)
    shorter.decorator_list, shorter.body = [], [*body, *ast.parse(f"return {result}").body]
    outer: Any = ast.parse(f"def outer({', '.join(original.co_freevars)}): pass")
    outer.body[0].body = [shorter]
    codes = codes_in(compile(outer, original.co_filename, "exec", dont_inherit=True))
    code = next(code for code in list(codes)[2:] if code.co_name == node.name)
    cells = dict(zip(original.co_freevars, function.__closure__ or ()))
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, node.name, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _is_data(value: Any) -> bool:
    kinds = (torch.Tensor, int, float, complex, str, type(None))
    return all(isinstance(leaf, kinds) for leaf in torch.utils._pytree.tree_leaves(value))


def first_wrong_statement(
    region: Any, call: RegionCall, is_wrong: Callable[[RegionCall], bool]
) -> list[Frame]:
    """Return the lines of that statement. `region` is the function or the module of a wrong `call`."""
    given = inspect.unwrap(
        region.forward if isinstance(region, torch.nn.Module) else region, stop=inspect.ismethod
    )
    function = inspect.unwrap(getattr(given, "__func__", given))
    if not (inspect.isfunction(function) and is_outside_torch(function.__code__.co_filename)):
        return []
    node = definition_of(function)
    if not isinstance(node, ast.FunctionDef):
        return [(function.__code__.co_filename, node.lineno)]

    def beginning(count: int, result: str) -> Any:
        made = _with_body(function, node, node.body[:count], result)
        return MethodType(made, given.__self__) if inspect.ismethod(given) else made

    def is_wrong_after(count: int) -> bool:
        with call.as_before() as (args, kwargs):
            ended = beginning(count, "..., locals()")(*args, **kwargs)
        has_returned = not (type(ended) is tuple and ended[:1] and ended[0] is ...)
        names = [] if has_returned else [name for name, value in ended[1].items() if _is_data(value)]
        entries = ", ".join(f"{name!r}: {name}" for name in names)
        with call.as_before() as (args, kwargs):
            return is_wrong(RegionCall(beginning(count, f"{{{entries}}}"), args, kwargs))

    right, wrong = 0, len(node.body)
    if not is_wrong_after(wrong):
        return []
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if is_wrong_after(middle) else (middle, wrong)
    statement = node.body[wrong - 1]
    parts = (part for part in ast.walk(statement) if isinstance(part, ast.stmt))
    return [(function.__code__.co_filename, number) for number in sorted({part.lineno for part in parts})]
