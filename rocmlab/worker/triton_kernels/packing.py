"""Describing a launch to the interpreter's process: the kernel's text, what it names, and its arguments.

Source is sent as text, so a kernel of a script or a notebook needs no import there.
"""

from __future__ import annotations

import ast
import ctypes
import enum
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.triton_kernels import messages
from rocmlab.worker.triton_kernels.messages import PAGE, FunctionSource, Grid, PageRequest

_WHOLE_NUMBERS = {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
TORCH_DTYPES = {  # by Triton's names
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
    "int1": "bool",
    **_WHOLE_NUMBERS,
}
_TRITON_DTYPES = {f"torch.{torch_name}": name for name, torch_name in TORCH_DTYPES.items()}
_PLAIN: tuple[Any, ...] = (bool, int, float, str)
_IMPORTABLE = ("triton", "math", "builtins", "operator", "functools")
_launch_numbers = itertools.count()
Paths = dict[str, Any]  # the attributes that source takes of a name, and those that it takes of them


def _is_importable(module: object) -> bool:
    return str(module).partition(".")[0] in _IMPORTABLE


def _is_jitted(value: Any) -> bool:
    return str(type(value).__module__).startswith("triton.") and inspect.isfunction(
        getattr(value, "fn", None)
    )


def tensor_of(value: Any) -> Any:
    """Return the tensor that an argument is or wraps, as a descriptor does, or else None."""
    while str(type(value).__module__).startswith("triton.") and hasattr(value, "base"):
        value = value.base
    return value if isinstance(value, torch.Tensor) else None


def bytes_of(tensor: Any) -> Any:
    """Return all the memory behind a tensor, as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@cache
def definition_of(jitted: Any) -> tuple[str, int]:
    """Return the text of a jitted function from its `def`, and the number of that line."""
    lines, first = getattr(jitted, "raw_src", None), getattr(jitted, "starting_line_number", 0)
    if not lines:
        lines, first = inspect.getsourcelines(jitted.fn)
    skipped = next(at for at, line in enumerate(lines) if re.match(r"\s*def\s", line))
    return getattr(jitted, "src", None) or textwrap.dedent("".join(lines[skipped:])), first + skipped


@cache
def _names_in(text: str) -> Paths:
    """Return the names that a function's text reads."""

    def note(node: ast.AST) -> Paths:
        if isinstance(node, ast.Attribute):
            return note(node.value).setdefault(node.attr, {})  # type: ignore[no-any-return]
        return paths.setdefault(node.id, {}) if isinstance(node, ast.Name) else {}

    paths: Paths = {}
    for node in ast.walk(ast.parse(text)):
        note(node)
    return paths


def _number_dtype(value: float, annotated: str) -> str:
    """Return the dtype that Triton gives an argument that is a number."""
    if annotated in ("i1", "u1") or (isinstance(value, bool) and not annotated):
        return "int1"
    if annotated:
        return re.sub(r"^i(?=\d)", "int", re.sub(r"^u(?=\d)", "uint", annotated))
    if isinstance(value, float):
        return "fp32"
    return "int32" if -(2**31) <= value < 2**31 else "int64" if value < 2**63 else "uint64"


def constant_names(kernel: Any) -> set[str]:
    """Return the names of a kernel's parameters that are `tl.constexpr`."""
    return {name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)}


class PackedLaunch:
    """A launch as a request to the interpreter, with the memory that the interpreter may ask for."""

    def __init__(self, kernel: Any, arguments: Mapping[str, Any], grid: Grid, is_compiled: bool) -> None:
        """Take all the `arguments` of the kernel, by name. It `is_compiled` but for TRITON_INTERPRET."""
        self.grid, self.language = grid, sys.modules["triton.language"]
        self.functions: list[FunctionSource] = []
        self._function_numbers: dict[int, int] = {}
        self.storages: list[Any] = []  # tensors of bytes
        self.tensors: list[tuple[str, Any, int]] = []  # each tensor argument's name, and its storage's number
        self._layouts: list[messages.StorageLayout] = []
        self._function(kernel)
        constants, parameters = (
            constant_names(kernel),
            {one.name: one for one in getattr(kernel, "params", ())},
        )
        packed = {
            name: self._constant(value)
            if name in constants
            else self._argument(name, value, parameters.get(name))
            for name, value in arguments.items()
        }
        gpu = import_module("triton.runtime").driver.active.get_current_target() if is_compiled else None
        self.target = (gpu.backend, gpu.arch, gpu.warp_size) if gpu else None
        self.request = messages.LaunchRequest(
            next(_launch_numbers), self.functions, packed, self._layouts, grid, self.target
        )

    def _function(self, jitted: Any) -> messages.FunctionNumber:
        """Add a jitted function, and all that it names, unless it is there."""
        if id(jitted) not in self._function_numbers:
            self._function_numbers[id(jitted)] = len(self.functions)
            function, (text, line) = jitted.fn, definition_of(jitted)
            is_constexpr = "Constexpr" in type(jitted).__name__
            source = FunctionSource(text, function.__code__.co_filename, line, is_constexpr)
            self.functions.append(source)
            cells = zip(function.__code__.co_freevars, function.__closure__ or ())
            scope = {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
            for name, paths in _names_in(text).items():
                is_local = name in function.__code__.co_varnames  # then only a default can mean the global
                with suppress(KeyError, Unjudged):  # the kernel may never come to it
                    source.names[name] = self._constant(scope[name], None if is_local else paths)
        return messages.FunctionNumber(self._function_numbers[id(jitted)])

    def _items(self, value: Any, items: list[Any]) -> Any:
        fields = getattr(value, "_fields", None)
        return messages.NamedItems(dict(zip(fields, items))) if fields else tuple(items)

    def _constant(self, value: Any, paths: Paths | None = None) -> Any:
        """Return a value that is known as the kernel is compiled. `paths` are its attributes in use."""
        if isinstance(value, self.language.constexpr):
            return self._constant(value.value, paths)
        if isinstance(value, enum.Enum):
            return self._constant(value.value)
        if value is None or type(value) in _PLAIN:
            return value
        if plain := next(
            (kind for kind in _PLAIN if isinstance(value, kind)), None
        ):  # such as numpy's float64
            return plain(value)
        if isinstance(value, (tuple, list)):
            return self._items(value, [self._constant(item) for item in value])
        if isinstance(value, self.language.dtype):
            return messages.TritonType(f"*{value.element_ty.name}" if value.is_ptr() else value.name)
        if inspect.ismodule(value) and _is_importable(value.__name__):
            return messages.TritonName(value.__name__)
        named = value.fn if _is_jitted(value) else value
        if (
            callable(named)
            and _is_importable(getattr(named, "__module__", ""))
            and hasattr(named, "__name__")
        ):
            return messages.TritonName(named.__module__, named.__name__)
        if _is_jitted(value):
            return self._function(value)
        if not paths:
            raise Unjudged(f"it takes a {type(value).__name__}, which cannot be sent to the interpreter")
        attributes = {}
        for name, further in paths.items():
            with suppress(AttributeError, Unjudged):
                attributes[name] = self._constant(getattr(value, name), further)
        return messages.UsedAttributes(attributes)

    def _argument(self, name: str, value: Any, parameter: Any) -> Any:
        """Return an argument that is no `tl.constexpr`. `parameter` is the compiler's, if there is one."""
        if isinstance(value, (int, float)):
            is_specialized = parameter and not (
                parameter.do_not_specialize or isinstance(value, (bool, float))
            )
            annotated = getattr(parameter, "annotation_type", "")
            if is_specialized and value == 1 and not annotated:
                return 1  # the compiler makes a constant of it
            return messages.TypedNumber(self._constant(value), _number_dtype(value, annotated))
        if isinstance(value, tuple):
            items = [self._argument(f"{name}[{at}]", item, parameter) for at, item in enumerate(value)]
            return self._items(value, items)
        if tensor_of(value) is None:
            return self._constant(value)
        if not hasattr(value, "block_shape"):
            return self._pointer(name, value)
        if getattr(value, "round_f32_to_tf32", False):
            raise Unjudged("a descriptor rounds its numbers to TF32")
        shape, strides, block = (
            tuple(map(int, part)) for part in (value.shape, value.strides, value.block_shape)
        )
        padding = getattr(value, "padding", "zero")
        return messages.DescriptorArgument(self._pointer(name, value.base), shape, strides, block, padding)

    def _pointer(self, name: str, value: Any) -> messages.TensorPointer:
        tensor, dtype = tensor_of(value), _TRITON_DTYPES.get(str(value.dtype), str(value.dtype))
        if (
            dtype not in TORCH_DTYPES
            or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            raise Unjudged(
                f"{name} is a {type(tensor).__name__} of {dtype}, which the interpreter cannot read"
            )
        memory = bytes_of(tensor)
        places = [(storage.data_ptr(), storage.numel()) for storage in self.storages]
        if (place := (memory.data_ptr(), memory.numel())) not in places:
            places.append(place)
            self.storages.append(memory)
            self._layouts.append(messages.StorageLayout(memory.numel(), dtype))
        self.tensors.append((name, tensor, places.index(place)))
        return messages.TensorPointer(places.index(place), tensor.storage_offset() * tensor.itemsize, dtype)

    def read_pages(self, request: PageRequest) -> bytes:
        """Return the bytes of some pages of a storage, as they are now."""
        memory = self.storages[request.storage]
        data = torch.cat([memory[start * PAGE : end * PAGE] for start, end in request.spans]).cpu()
        return ctypes.string_at(data.data_ptr(), data.numel())

    def argument_at(self, storage: int, offset: int) -> tuple[str, Any]:
        """Return the name and the tensor of the argument that a byte of a storage most likely belongs to."""
        own = [(name, tensor) for name, tensor, number in self.tensors if number == storage]
        begun = [pair for pair in own if pair[1].storage_offset() * pair[1].itemsize <= offset]
        return max(begun or own[:1], key=lambda pair: pair[1].storage_offset() * pair[1].itemsize)
