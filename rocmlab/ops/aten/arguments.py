"""The arguments of an ATen call as text. It looks like Python, and is only ever parsed."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Callable, NamedTuple

from rocmlab.model.call import ITEM_BYTES, is_floating
from rocmlab.model.errors import LabError, unknown_name

LONGEST_TEXT = 1 << 20  # characters
FORMATS = ("strided", "contiguous_format", "channels_last", "channels_last_3d", "preserve_format")
_NUMBERS = {"inf": math.inf, "nan": math.nan}


class Symbol(str):
    """A bare name among the arguments.

    It is `x`, `dtype` or `device`, which stand for the case's own; `cpu`; or one of torch's dtypes or memory
    formats.
    """


_SYMBOLS = ("x", "dtype", "device", "cpu", *ITEM_BYTES, *FORMATS)


@dataclass(frozen=True)
class TensorArgument:
    """A tensor among the arguments, written as `tensor(3, 4, ...)`.

    Without `values`, `uniform` or `normal` it is a standard normal sample, or for whole numbers zeros.
    """

    shape: tuple[int, ...]
    dtype: Symbol | None = None  # None is the case's
    strides: tuple[int, ...] | None = None
    uniform: tuple[float, float] | None = None  # from and to; whole numbers stop short of the second
    normal: tuple[float, float] | None = None  # mean and deviation
    values: list[Any] | None = None  # flat
    on_cpu: bool = False
    requires_grad: bool = False


class Arguments(NamedTuple):
    """The arguments of one call. A leaf is an argument, or an item of one that is a list."""

    positional: tuple[Any, ...]
    keywords: Mapping[str, Any]

    def leaves(self) -> Iterator[Any]:
        """Return every leaf: the positional ones in order, and then the keywords'."""
        leaves: list[Any] = []
        self.map(leaves.append)
        return iter(leaves)

    def map(self, change: Callable[[Any], Any]) -> Arguments:
        """Return these arguments with `change` applied to each leaf."""
        positional = tuple(_map_leaves(self.positional, change))
        return Arguments(
            positional, {name: _map_leaves(value, change) for name, value in self.keywords.items()}
        )

    def __str__(self) -> str:
        named = (f"{name}={_format_argument(value)}" for name, value in self.keywords.items())
        return ", ".join((*map(_format_argument, self.positional), *named))


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a value, or to each leaf of a nested list.

    As a closure in `map` this would refer to itself, and keep a program's tensors until a garbage collection.
    """
    if isinstance(value, (list, tuple)):
        return [_map_leaves(item, change) for item in value]
    return change(value)


def _format_argument(value: Any) -> str:
    """Return the text that `parse` reads back as this value."""
    if isinstance(value, TensorArgument):
        keywords = {
            field.name: getattr(value, field.name)
            for field in fields(value)
            if field.name != "shape" and getattr(value, field.name) != field.default
        }
        return f"tensor({Arguments(value.shape, keywords)})"
    if isinstance(value, complex):
        return f"complex({value.real!r},{value.imag!r})"
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(_format_argument, value))}]"
    if isinstance(value, Symbol):
        return str(value)
    return ascii(value).replace(";", r"\x3b")  # a semicolon would end the axis's value


def _is_list_of(values: Any, kinds: tuple[type, ...], count: int | None = None) -> bool:
    """Return whether `values` is a list of exactly these types, and of this length if one is given."""
    fits = isinstance(values, (list, tuple)) and count in (None, len(values))
    return fits and all(type(value) in kinds for value in values)


def _is_size_list(values: Any, count: int | None = None) -> bool:
    return _is_list_of(values, (int,), count) and all(0 <= size < 2**63 for size in values)


def _parse_tensor(shape: tuple[Any, ...], keywords: dict[str, Any]) -> TensorArgument:
    """Return the tensor that the arguments of `tensor(...)` describe, or raise LabError."""
    if len(shape) == 1 and isinstance(shape[0], list):
        shape = tuple(shape[0])
    if not _is_size_list(shape):
        raise LabError("a tensor's sizes are whole numbers, as in tensor(3, 4)")
    kinds = (bool, int, float, complex) if is_floating(str(keywords.get("dtype", "float"))) else (bool, int)
    pair = (
        lambda v: _is_list_of(v, (int, float), 2) and all(abs(n) < 1e300 for n in v),
        "two finite numbers",
    )
    rules: dict[str, tuple[Callable[[Any], bool], str]] = {
        "dtype": (lambda v: isinstance(v, Symbol) and v in ITEM_BYTES, f"one of {', '.join(ITEM_BYTES)}"),
        "strides": (lambda v: _is_size_list(v, len(shape)), "a whole number for each size"),
        "uniform": pair,
        "normal": pair,
        "values": (
            lambda v: _is_list_of(v, kinds, math.prod(shape)),
            "a flat list, with a number for each element",
        ),
        **dict.fromkeys(("on_cpu", "requires_grad"), (lambda v: isinstance(v, bool), "True or False")),
    }
    for name, value in keywords.items():
        if name not in rules:
            raise unknown_name("argument of tensor()", name, rules)
        is_valid, requirement = rules[name]
        if not is_valid(value):
            raise LabError(f"a tensor's {name} must be {requirement}")
    if len(keywords.keys() & {"uniform", "normal", "values"}) > 1:
        raise LabError("a tensor takes only one of uniform, normal and values")
    keywords.update(
        {name: tuple(keywords[name]) for name in keywords.keys() & {"strides", "uniform", "normal"}}
    )
    return TensorArgument(shape, **keywords)


def _parse_value(node: ast.expr) -> Any:
    """Return the value of one argument's syntax. Raise LabError for anything that is not plain data."""
    if isinstance(node, ast.Constant) and not isinstance(node.value, (bytes, type(...))):
        return node.value
    if isinstance(node, (ast.List, ast.Tuple)):
        return [*map(_parse_value, node.elts)]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        if type(number := _parse_value(node.operand)) in (int, float, complex):
            return -number
    elif isinstance(node, (ast.Name, ast.Attribute)):
        name = ast.unparse(node).removeprefix("torch.")
        if name not in (*_SYMBOLS, *_NUMBERS):
            raise unknown_name("name in arguments:", name, _SYMBOLS)
        return _NUMBERS.get(name, Symbol(name))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        positional, keywords = _parse_call(node)
        if node.func.id == "tensor":
            return _parse_tensor(positional, dict(keywords))
        if node.func.id == "complex" and _is_list_of(positional, (int, float), 2):
            return complex(*positional)
    raise LabError(
        f"arguments take numbers, text, lists, x and tensor(...), and not {ast.unparse(node)[:60]!r}"
    )


def _parse_call(call: ast.Call) -> Arguments:
    names = [keyword.arg or "" for keyword in call.keywords]
    if not all(name and name.isascii() for name in names) or len(set(names)) < len(names):
        raise LabError("each named argument needs a plain name of its own")
    return Arguments(
        tuple(map(_parse_value, call.args)), {n: _parse_value(k.value) for n, k in zip(names, call.keywords)}
    )


@lru_cache(256)
def parse(text: str) -> Arguments:
    """Read the text between a call's brackets, without running any of it. Raise LabError if it is invalid."""
    if len(text) > LONGEST_TEXT:
        raise LabError(f"arguments may have {LONGEST_TEXT:,} characters; give large tensors as `data`")
    try:
        call = ast.parse(f"f({text}\n)", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            return _parse_call(call)
        problem = "its brackets do not match"
    except LabError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        problem = getattr(error, "msg", "") or str(error)
    raise LabError(f"cannot read the arguments {text[:60]!r}: {problem}")
