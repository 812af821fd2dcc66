"""Python source for scripts and snippets: values, and the very functions that a worker runs."""

from __future__ import annotations

import ast
import inspect
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Callable

from rocmlab.model.call import Code
from rocmlab.model.case import Env

WIDTH = 120
_TOOL_COMMENT = re.compile(r"  # (type: ignore|noqa).*")


def literal(value: object) -> str:
    """The only way that text from a case enters source. ASCII, so that no console's encoding can alter it."""
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "-torch.inf"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list):
        return f"[{literals(value)}]"
    if isinstance(value, tuple):
        return f"({literals(value)},)" if len(value) == 1 else f"({literals(value)})"
    return ascii(value)


def literals(values: Iterable[object]) -> str:
    return ", ".join(map(literal, values))


def wrap_line(line: str) -> str:
    """Break a long line after commas. They must be inside brackets, so one with a string stays whole."""
    if len(line) <= WIDTH or "'" in line or "#" in line or "\n" in line:
        return line
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    head, opened, rest = line.partition("(")
    joined = head.replace(" ", "\0") + opened + re.sub(r"(?<!,) ", "\0", rest)
    rows = textwrap.wrap(
        joined, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(rows).replace("\0", " ")


def indented(lines: Sequence[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def env_assignments(env: Env, source_of: Callable[[str], str] = literal) -> str:
    """Return statements that apply `env`, and need `os`. `source_of` writes a value."""
    return "".join(
        f"os.environ.pop({literal(name)}, None)\n"
        if value is None
        else f"os.environ[{literal(name)}] = {source_of(value)}\n"
        for name, value in env.items()
    )


@cache
def _bare_source(function: Callable[..., Any]) -> tuple[str, tuple[str, ...]]:
    """Its text without annotations or docstring, and the names that it uses."""
    text = inspect.getsource(function)
    rows = [_TOOL_COMMENT.sub("", row) for row in text.splitlines()]
    nodes = list(ast.walk(ast.parse(text)))
    for node in nodes:
        if isinstance(node, ast.AnnAssign):
            rows[node.lineno - 1] = rows[node.lineno - 1].replace(f": {ast.unparse(node.annotation)}", "", 1)
        elif isinstance(node, ast.FunctionDef):
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            body = node.body[1 if ast.get_docstring(node) else 0].lineno - 1
            for at in range(node.lineno, body):
                rows[at] = rows[at] if rows[at].lstrip().startswith("#") else ""
            rows[node.lineno - 1] = wrap_line(
                f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
            )
    names = tuple(node.id for node in nodes if isinstance(node, ast.Name))
    return "\n".join(row for row in rows if row.strip()), names


def printed(*functions: Callable[..., Any]) -> list[str]:
    """The source of these, after that of the functions and numbers that they use. It needs only torch."""
    blocks: dict[str, str] = {}

    def add(function: Callable[..., Any]) -> None:
        text, names = _bare_source(function)
        for name in names:
            used = function.__globals__.get(name)
            if inspect.isfunction(used) and used is not function:
                add(used)
            elif isinstance(used, (int, float)):
                blocks[name] = f"{name} = {literal(used)}"
        blocks[function.__name__] = text

    for function in functions:
        add(function)
    return list(blocks.values())


assignments = env_assignments  # FORWARD
wrapped = wrap_line  # FORWARD
