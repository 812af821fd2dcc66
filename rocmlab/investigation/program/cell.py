"""Lines pasted into a notebook cell, as a script in which some names can be toggled."""

from __future__ import annotations

import ast
import builtins
import re
import symtable
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rocmlab.knowledge.switches import switches
from rocmlab.model.axes import Axis, choice
from rocmlab.model.case import PROGRAM_AXES, show
from rocmlab.model.errors import LabError

_FORMATS = {"contiguous": "torch.contiguous_format", "channels_last": "torch.channels_last"}
_CHOICES = {
    "dtype": {name: f"torch.{name}" for name in ("float32", "float16", "bfloat16", "float64")},
    "layout": _FORMATS,
    "memory_format": _FORMATS,
    "device": {"auto": "'cuda' if torch.cuda.is_available() else 'cpu'", "cpu": "'cpu'", "cuda": "'cuda'"},
}
_IMPORTS = {"torch": "import torch", "nn": "from torch import nn", "F": "import torch.nn.functional as F"}
_OF_A_CASE = ("op", "env", "switches", "python", "function", "arguments", *PROGRAM_AXES)
_VARIABLE = re.compile(r"""(?:environ\.get\(|getenv\(|environ\[(?![^\]]*\] *=[^=]))["'](\w+)["']""")
LONGEST_VALUE = 200


def _pasted(text: str) -> str:
    """Without the fences of Markdown, or the prompts and answers of a terminal."""
    text = textwrap.dedent(re.sub(r"(?m)^ *```\w*\r?$\n?", "", text))
    if text.lstrip().startswith(">>> "):
        import doctest  # it brings pdb and unittest, which no other run should wait for

        return "".join(example.source for example in doctest.DocTestParser().get_examples(text))
    return text


def _unbound(table: symtable.SymbolTable) -> set[str]:
    def tables(one: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
        yield one
        for child in one.get_children():
            yield from tables(child)

    shared = [s for one in tables(table) for s in one.get_symbols() if one is table or s.is_global()]
    bound = {symbol.get_name() for symbol in shared if symbol.is_assigned() or symbol.is_imported()}
    return {symbol.get_name() for symbol in shared} - bound - set(dir(builtins))


def _word(value: object) -> str:
    """A plain value as it is typed in a field."""
    sizes = isinstance(value, tuple) and len(value) > 1 and all(type(n) is int and n >= 0 for n in value)
    if type(value) is float:
        return repr(value).replace("inf", "1e999")
    return show(value) if sizes else repr(value)


def _expression(word: str) -> str:
    """Always a literal, whatever was typed."""
    if re.fullmatch(r"\d+(x\d+)+", word):
        return ascii(tuple(map(int, word.split("x"))))
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.unparse(ast.Constant(ast.literal_eval(word)))
    return ascii(word)


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str)


class Cell:
    """`axes` are its toggles: dtype, layout, device, the names in `asked`, and the notebook's plain values.

    A name that the cell sets is toggled by replacing what it is first set to.
    """

    def __init__(self, text: str, notebook: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
        try:
            self.text = _pasted(text)
            self._tree = ast.parse(self.text)
            self._unbound = _unbound(symtable.symtable(self.text, "cell", "exec"))
        except (SyntaxError, ValueError) as error:
            raise LabError(f"the cell is not Python: {str(error).replace('<unknown>, ', '')}") from None
        if not self._tree.body:
            raise LabError("the cell is empty; paste the lines to run below %%rocmlab")
        self._assigned = {
            node.targets[0].id: node.value
            for node in reversed(self._tree.body)
            if isinstance(node, ast.Assign) and not node.targets[1:] and isinstance(node.targets[0], ast.Name)
        }
        self._constants = {
            name: _word(notebook[name]) for name in self._unbound if _is_plain(notebook.get(name, ...))
        }
        names = sorted({*self._unbound, *self._assigned} - {*_OF_A_CASE, *switches()})
        axes = (self._axis(name, notebook, asked) for name in names)
        self.axes = tuple(axis for axis in axes if axis)

    def _axis(self, name: str, notebook: Mapping[str, Any], asked: Mapping[str, Any]) -> Axis | None:
        about, own = f"The value of `{name}` in the cell.", self._assigned.get(name)
        if name in _CHOICES:
            axis = choice(name, about, *_CHOICES[name])
            start = ast.unparse(own).strip("'") if own else notebook.get(name, axis.default)
            with suppress(LabError):
                return replace(axis, default=axis.parse(start))
            if name in asked:
                return axis
            return None if own or name in self._constants else axis
        start = self._constants.get(name)
        if name in asked or (start and "," not in start and len(start) < LONGEST_VALUE):
            axis = Axis(name, about, start, lambda word: str(word).strip())
            return replace(axis, default=axis.values(asked[name])[0]) if name in asked else axis
        return None

    @property
    def variables(self) -> list[str]:
        """The environment variables that it reads."""
        return list(dict.fromkeys(_VARIABLE.findall(self.text)))

    def source(self, chosen: Mapping[str, Any]) -> str:
        """Each name is defined just before its first use, since the cell may set variables before that."""
        words = {**self._constants, **{axis.name: chosen[axis.name] for axis in self.axes}}
        values = {name: _CHOICES.get(name, {}).get(word) or _expression(word) for name, word in words.items()}
        lines = [line.encode() for line in self.text.split("\n")]  # columns are counted in bytes
        assigned = {id(node): values[name] for name, node in self._assigned.items() if name in values}
        missing = {name: _IMPORTS[name] for name in self._unbound if name in _IMPORTS}
        missing.update({name: f"{name} = {values[name]}" for name in self._unbound if name in values})
        edits = []
        for statement in self._tree.body:
            read = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            before = [missing.pop(name) for name in sorted(read & missing.keys())]
            value = getattr(statement, "value", None)
            if any("torch." in text for text in (*before, assigned.get(id(value), ""))):
                before.insert(0, _IMPORTS["torch"])
            top = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
            edits.append((top, dict.fromkeys(before), value if id(value) in assigned else None))
        for _, _, value in reversed(edits):
            if value:
                first, last = value.lineno - 1, value.end_lineno - 1
                new = lines[first][: value.col_offset] + assigned[id(value)].encode()
                lines[first : last + 1] = [new + lines[last][value.end_col_offset :], *[b""] * (last - first)]
        for top, definitions, _ in reversed(edits):
            lines[top - 1 : top - 1] = [line.encode() for line in definitions]
        return b"\n".join(lines).decode()
