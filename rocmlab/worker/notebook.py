"""Running a notebook's cells as a program, under a Python that may have no IPython.

Like those of `launch.py`, these functions are copied into `fixed.py`, and import what they need themselves.
"""

from __future__ import annotations

import os
import sys
from typing import Any


def code_cells(path: str) -> list[tuple[str, str]]:
    """Return the name and the text of each cell that is to be run. Only code cells are counted."""
    import json

    with open(path, "rb") as file:  # noqa: PTH123
        cells = [cell for cell in json.load(file)["cells"] if cell["cell_type"] == "code"]
    return [
        (f"cell {number}", "".join(cell["source"]).replace("\r\n", "\n"))
        for number, cell in enumerate(cells, 1)
        if "skip-execution" not in cell.get("metadata", {}).get("tags", ())
    ]


def magic_as_python(magic: str, rest: str) -> str:
    """Return the statement that does what a line magic does, or nothing for one that is left out."""
    import re
    import shlex

    if magic in ("%time", "%timeit"):
        return re.sub(r"^(-[nrp] ?\d+\s+|-[oqtc]\s+)*", "", rest)
    if magic in ("%env", "%set_env") and (setting := re.fullmatch(r"(\w+)(?:\s*=\s*|\s+)(.*)", rest)):
        return f"__import__('os').environ[{setting[1]!r}] = __expand__({setting[2]!r})"
    if magic == "%cd":
        folder = re.sub(r"^-q\s+", "", rest).strip("'\"")
        return f"__import__('os').chdir(__import__('os').path.expanduser(__expand__({folder!r})))"
    if magic == "%run" and re.match(r"\S+\.py\b", rest):
        words = [word.strip("'\"") for word in shlex.split(rest, posix=False)]
        return (
            f"__import__('sys').argv[:] = map(__expand__, {words!r}); "
            f"globals().update(__import__('runpy').run_path({words[0]!r}, run_name='__main__'))"
        )
    return ""


def parse_cell(name: str, text: str) -> tuple[Any, list[tuple[int, str]]]:
    """Return a cell's syntax tree, and the number and the magic, or `!`, of each line that is left out."""
    import ast
    import re
    import textwrap

    lines = textwrap.dedent(text).split("\n")
    left_out: list[tuple[int, str]] = []
    first = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if lines[first].startswith("%%"):
        magic, *words = lines[first].split()
        if magic == "%%writefile" and words:
            mode, content = "a" if "-a" in words else "w", "\n".join(lines[first + 1 :])
            source = f"with open({words[-1]!r}, {mode!r}, encoding='utf-8') as _: _.write({content!r})"
            return ast.parse(source), []
        if magic not in ("%%time", "%%timeit", "%%capture", "%%prun"):
            return ast.parse(""), [(first + 1, magic)]
        lines[first] = ""
    special = re.compile(r"(\s*)([\w, ]+=\s*)?(!|%\w+|\?|[\w.]+\?+$|(?:pip|conda|ls)(?= \w))\s*(.*)")
    while True:  # only a line that Python refuses is IPython's: another may be in a string, or go on with %
        try:
            return ast.parse("\n".join(lines), name), left_out
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            found = special.fullmatch(lines[at].rstrip())
            if not found:
                raise
        indent, target, magic, rest = found.groups("")
        last = at
        while lines[last].rstrip().endswith("\\") and last + 1 < len(lines):
            last += 1
            rest = rest[:-1] + lines[last].strip()
        if not (statement := magic_as_python(magic, rest)):
            left_out.append((at + 1, magic))
        lines[at : last + 1] = [indent + target + (statement or ("[]" if target else "pass"))] + [""] * (
            last - at
        )


def replace_ipython(tree: Any) -> None:
    """Make each import of IPython in a syntax tree bind `__ipython__` instead."""
    import ast

    class ImportReplacer(ast.NodeTransformer):
        """Turns the imports into assignments."""

        def visit(self, node: Any) -> Any:
            if not isinstance(node, (ast.Import, ast.ImportFrom)):
                return self.generic_visit(node)
            if (getattr(node, "module", "") or node.names[0].name).partition(".")[0] != "IPython":
                return node
            names = [alias.asname or alias.name.partition(".")[0].replace("*", "_") for alias in node.names]
            return ast.increment_lineno(
                ast.parse(" = ".join((*names, "__ipython__"))).body[0], node.lineno - 1
            )

    ImportReplacer().visit(tree)


def run_notebook(path: str, names: dict[str, Any]) -> None:
    """Run a notebook's cells from the top, with `names` as their globals. Shell lines are left out."""
    import ast
    import builtins
    import importlib.util
    import inspect
    import linecache
    import re
    import traceback

    class Display:
        """Stands for all of IPython, and prints what it is asked to show."""

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return self

        def __call__(self, *values: Any, **options: Any) -> Any:
            for value in values:
                if value is not None and value is not self:
                    print(repr(value))
            return self

    def expand(text: str) -> str:  # a magic takes $name and {name}
        return re.sub(
            r"\$(\w+)|\{(\w+)\}", lambda found: str(names.get(found[1] or found[2], found[0])), text
        )

    vars(builtins).update(display=Display(), __ipython__=Display(), __expand__=expand)
    os.environ["MPLBACKEND"] = "Agg"  # a plot must not wait in a window
    loop = None
    for name, text in code_cells(path):
        linecache.cache[name] = len(text), None, text.splitlines(True), name
        tree, _ = parse_cell(name, text)
        if not importlib.util.find_spec("IPython"):
            replace_ipython(tree)
        if tree.body and isinstance(last := tree.body[-1], ast.Expr) and not text.rstrip().endswith(";"):
            last.value = ast.Call(ast.Name("__ipython__", ast.Load()), [last.value], [])
        code = compile(ast.fix_missing_locations(tree), name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
        try:
            result = eval(code, names)
            if code.co_flags & inspect.CO_COROUTINE:
                loop = loop or __import__("asyncio").new_event_loop()
                loop.run_until_complete(result)
        except Exception:  # Python's own hook cannot show a cell's lines, and would show this frame
            sys.excepthook = lambda kind, error, at: traceback.print_exception(kind, error, at and at.tb_next)
            raise
