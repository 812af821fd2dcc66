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
    """Return source for a value. This is the only way that text from a case enters source.

    It is ASCII, so that no console's encoding can alter it.
    """
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, float) and math.isnan(value):
        return "torch.nan"
    if isinstance(value, float) and math.isinf(value):
        return "torch.inf" if value > 0 else "-torch.inf"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list):
        return f"[{literals(value)}]"
    if isinstance(value, tuple):
        return f"({literals(value)},)" if len(value) == 1 else f"({literals(value)})"
    return ascii(value)


def literals(values: Iterable[object]) -> str:
    """Return source for these values, with commas between them."""
    return ", ".join(map(literal, values))


def wrap_line(line: str) -> str:
    """Break a long line after the commas inside its brackets. One with a string or a comment stays whole."""
    if len(line) <= WIDTH or "'" in line or "#" in line or "\n" in line:
        return line
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    head, opened, rest = line.partition("(")
    # A space that must not become a break is hidden from textwrap as a null character.
    joined = head.replace(" ", "\0") + opened + re.sub(r"(?<!,) ", "\0", rest)
    rows = textwrap.wrap(
        joined, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(rows).replace("\0", " ")


def indented(lines: Sequence[str]) -> list[str]:
    """Return these lines, one level deeper."""
    return [textwrap.indent(line, "    ") for line in lines]


def env_assignments(env: Env, source_of: Callable[[str], str] = literal) -> str:
    """Return statements that apply `env`, and need `os`. `source_of` writes a value."""
    text = ""
    for name, value in env.items():
        if value is None:
            text += f"os.environ.pop({literal(name)}, None)\n"
        else:
            text += f"os.environ[{literal(name)}] = {source_of(value)}\n"
    return text


def _strip_signature(function: ast.FunctionDef, rows: list[str]) -> None:
    """Rewrite a function's first rows without annotations, and blank its docstring. Comments stay."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    first_statement = function.body[1 if ast.get_docstring(function) else 0]
    for number in range(function.lineno, first_statement.lineno - 1):
        if not rows[number].lstrip().startswith("#"):
            rows[number] = ""
    signature = f"{' ' * function.col_offset}def {function.name}({ast.unparse(function.args)}):"
    rows[function.lineno - 1] = wrap_line(signature)


@cache
def _bare_source(function: Callable[..., Any]) -> tuple[str, tuple[str, ...]]:
    """Return a function's text without annotations or docstrings, and the names that it uses."""
    text = inspect.getsource(function)
    rows = [_TOOL_COMMENT.sub("", row) for row in text.splitlines()]
    nodes = list(ast.walk(ast.parse(text)))
    for node in nodes:
        if isinstance(node, ast.AnnAssign):
            rows[node.lineno - 1] = rows[node.lineno - 1].replace(f": {ast.unparse(node.annotation)}", "", 1)
        elif isinstance(node, ast.FunctionDef):
            _strip_signature(node, rows)
    names = tuple(node.id for node in nodes if isinstance(node, ast.Name))
    return "\n".join(row for row in rows if row.strip()), names


def printed(*functions: Callable[..., Any]) -> list[str]:
    """Return the source of these functions, after that of the functions and numbers that they use.

    Scripts and snippets are made of these blocks, so they must need only torch and the standard library. A
    function is followed by name: one that is printed must call another by that one's own name, and not
    through an alias or a module.
    """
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
