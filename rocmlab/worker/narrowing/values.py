"""Write the values of a call as Python: its tensors, and the program's own functions, classes and objects."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import linecache
import math
import sys
import sysconfig
from collections import OrderedDict
from types import CodeType
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.source import literal, printed
from rocmlab.worker.compiled.kept_inputs import is_plain, view_of

MOST_LINES = 120  # that make the values


class Unwritable(Exception):
    """A value cannot be written as Python that needs only torch."""


def rebuilt(kind: Any, **attributes: Any) -> Any:
    """Return an object with these attributes, without a call of its class's `__init__`."""
    instance = kind.__new__(kind)
    if isinstance(instance, torch.nn.Module):
        torch.nn.Module.__init__(instance)
    vars(instance).update(attributes)
    return instance


def _rounded(number: float) -> float:
    return float(f"{number:.1g}")


def _made_up(real: Any) -> str:
    """Return an expression for a tensor like this one, that tells no more of it than its range."""
    shape, dtype = literal(tuple(real.shape)), real.dtype
    where = "" if real.device.type == "cpu" else f", device={real.device.type!a}"
    if not real.numel():
        return f"torch.empty({shape}, dtype={dtype}{where})"
    if dtype == torch.bool:
        return f"(torch.rand({shape}{where}) < {_rounded(float(real.float().mean()))})"
    if dtype.is_complex:
        return f"torch.randn({shape}, dtype={dtype}{where})"
    if not dtype.is_floating_point:
        low, high, count = int(real.min()), int(real.max()), real.numel()
        typed = f"{'' if dtype == torch.int64 else f', dtype={dtype}'}{where}"
        view = "" if real.dim() == 1 else f".view({shape})"
        if torch.equal(real.flatten().cpu().long(), torch.arange(count)):
            return f"torch.arange({count}{typed}){view}"
        if low >= 0 and high < 1 << 20 and len(real.unique()) == count:  # as an index may have to be
            return f"torch.randperm({high + 1}{typed})[:{count}].clone(){view}"
        return f"torch.randint({low}, {high + 1}, {shape}{typed})"
    numbers = real.float().nan_to_num(0, 0, 0)
    size = float(numbers.abs().mean())
    scale = 10.0 ** round(math.log10(2 * size)) if 0 < size < math.inf else 1
    text = f"torch.{'randn' if numbers.min() < 0 else 'rand'}({shape}{where})"
    text += "" if scale == 1 else f".mul({scale:g})"
    return text if dtype == torch.float32 else f"{text}.to({dtype})"


def _is_programs(value: Any) -> bool:
    """Return whether a function or a class is the program's own, and no installed package's."""
    path = value.__code__.co_filename if inspect.isfunction(value) else _file_of_class(value)
    return bool(path) and "-packages" not in path and not path.startswith(sysconfig.get_path("stdlib"))


def _file_of_class(kind: type) -> str:
    methods = (inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value))
    files = (method.__code__.co_filename for method in methods)
    of_module = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return of_module or next((path for path in files if linecache.getlines(path)), "")


def _is_compile(decorator: ast.expr) -> bool:
    called = decorator.func if isinstance(decorator, ast.Call) else decorator
    return ast.unparse(called) in ("torch.compile", "compile")


def definition_of(value: Any) -> Any:
    """Return the syntax tree of a function or a class, or raise Unwritable."""
    path = value.__code__.co_filename if inspect.isfunction(value) else _file_of_class(value)
    for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
        if isinstance(node, ast.ClassDef) and inspect.isclass(value) and node.name == value.__name__:
            return node
        if isinstance(node, (ast.FunctionDef, ast.Lambda)) and inspect.isfunction(value):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            code: CodeType = value.__code__
            if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                return node
    raise Unwritable(f"the source of {value.__name__} is not at hand")


def _data_attributes(code: Any) -> list[str]:
    """Return the names of a class's variables, or of the attribute with a function's default arguments."""
    if inspect.isfunction(code):
        return ["__defaults__"] if code.__defaults__ else []
    kinds = (int, float, str, list, dict, torch.Tensor)
    is_enum = issubclass(code, enum.Enum)
    return [n for n, value in vars(code).items() if isinstance(value, kinds) and not (is_enum or n[0] == "_")]


class _AtTopLevel(ast.NodeTransformer):
    """Makes a definition fit for the top level of a script, where the variables that it closed over are."""

    def __init__(self, closed_over: set[str]) -> None:
        self.closed_over = closed_over

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return ast.Global(node.names) if self.closed_over >= set(node.names) else node


class ValueWriter:
    """Writes values as expressions, with the `definitions` and the `statements` that must come before them.

    Tensors get made-up values, unless they are to be `real`: then they are read from `saved`.
    """

    def __init__(self, real: bool) -> None:
        self.real = real
        self.definitions: dict[str, str] = {}  # by name, for the top level
        self.statements: list[str] = []
        self.tensors: list[str] = []  # the names of those that the statements make
        self.containers: list[str] = []  # and of the global ones of plain values, which a call may change
        self.saved: dict[str, Any] = {}
        self._names: dict[int, tuple[Any, str]] = {}
        self._bases: dict[Any, tuple[str, Any]] = {}  # by storage: the name of a tensor that covers it
        self._bound: set[str] = set()
        self._changeable: list[
            tuple[Callable[[], str], str]
        ] = []  # what writes a statement, and its last one

    def __call__(self, value: Any) -> str:
        """Return an expression for a value, or raise Unwritable."""
        if id(value) in self._names:
            return self._names[id(value)][1]
        if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
            return literal(value)
        if isinstance(value, (torch.dtype, torch.memory_format, torch.layout, torch.Size)):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({value.type!a})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if inspect.ismethod(value):
            return f"{self(value.__self__)}.{value.__name__}"
        if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
            return self._code(value)
        if isinstance(value, enum.Enum):
            return f"{self(type(value))}.{value.name}"
        if type(value) in (tuple, slice, range, functools.partial) or hasattr(value, "_fields"):
            return self._immutable(value)
        name = self._assign(value, self._mutable(value))
        self._may_change(lambda: self._refill(name, value), is_made=True)
        return name

    def _may_change(self, statement: Callable[[], str], is_made: bool = False) -> None:
        """Write a statement that gives something its state, unless it `is_made` so, and remember how."""
        text = statement()
        self._changeable.append((statement, text))
        if not is_made:
            self.statements.append(text)

    def write_changes(self) -> None:
        """Write statements for whatever has changed in the objects and the variables so far."""
        for statement, before in list(self._changeable):
            if (now := statement()) != before:
                self.statements.append(now)

    def _refill(self, name: str, value: Any) -> str:
        text = self._mutable(value)
        if isinstance(value, (dict, set)):
            return f"{name}.clear(); {name}.update({text})"
        return f"{name}[:] = {text}" if isinstance(value, list) else f"vars({name}).update(vars({text}))"

    def _assign(self, value: Any, expression: str, name: str = "") -> str:
        if len(self.statements) >= MOST_LINES:
            raise Unwritable("it has too many values")
        name = name or f"value{len(self._names)}"
        self.statements.append(f"{name} = {expression}")
        self._names[id(value)] = value, name
        return name

    def _immutable(self, value: Any) -> str:
        if isinstance(value, (slice, range)):
            return f"{type(value).__name__}({', '.join(map(self, (value.start, value.stop, value.step)))})"
        if isinstance(value, functools.partial):
            return f"{self(functools.partial)}({self.arguments((value.func, *value.args), value.keywords)})"
        items = ", ".join(map(self, value))
        if type(value) is tuple:
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"{self(type(value))}({items})"

    def _mutable(self, value: Any) -> str:
        kind = type(value)
        if kind is list:
            return f"[{', '.join(map(self, value))}]"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(map(self, value))}])"
        if kind in (dict, OrderedDict):
            items = ", ".join(f"{self(key)}: {self(item)}" for key, item in value.items())
            return f"{{{items}}}" if kind is dict else f"{self(kind)}({{{items}}})"
        if not hasattr(value, "__dict__") or isinstance(value, (list, dict, set)):
            raise Unwritable(f"it uses a {kind.__name__}")
        blank = vars(torch.nn.Module()) if isinstance(value, torch.nn.Module) else {}
        state = {
            name: item
            for name, item in vars(value).items()
            if name not in ("_compiled_call_impl", "_is_torch_compile")
            and not (name in blank and blank[name] == item)
        }
        self.definitions.setdefault("rebuilt", "\n\n\n".join(printed(rebuilt)))
        return f"rebuilt({self.arguments((kind,), state)})"

    def arguments(self, args: Any, kwargs: Any) -> str:
        """Return what goes between the brackets of a call."""
        return ", ".join((*map(self, args), *(f"{name}={self(value)}" for name, value in kwargs.items())))

    def _filled(self, tensor: Any, name: str) -> str:
        if not self.real:
            return _made_up(tensor)
        self.saved[name] = tensor.clone()
        return f"saved[{name!a}].to({tensor.device.type!a}, copy=True)"

    def _tensor(self, tensor: Any) -> str:
        if not is_plain(tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise Unwritable("it uses a tensor that is sparse, quantized or of a subclass")
        plain, name = tensor.detach(), f"x{len(self.tensors)}"
        storage = plain.untyped_storage()
        is_whole = plain.is_contiguous() and plain.nbytes == storage.nbytes()
        if is_whole and storage not in self._bases:
            text, self._bases[storage] = self._filled(plain, name), (name, plain)
        else:
            if storage not in self._bases:
                flat, base = view_of(storage, plain.dtype), f"base{len(self._bases)}"
                self._bases[storage] = self._assign(flat, self._filled(flat, base), base), flat
            text, first = self._bases[storage]
            if first.dtype != plain.dtype:
                text += f".view(-1).view({plain.dtype})"
            text += f".as_strided({tuple(plain.shape)}, {plain.stride()}, {plain.storage_offset()})"
            text += ".detach()" if tensor.requires_grad else ""
        if isinstance(tensor, torch.nn.Parameter):
            text = f"torch.nn.Parameter({text}{'' if tensor.requires_grad else ', requires_grad=False'})"
        elif tensor.requires_grad:
            text += ".requires_grad_()"
        self.tensors.append(name)
        return self._assign(tensor, text, name)

    def _code(self, value: Any) -> str:
        """Return the name of a module, a function or a class, after importing or defining it."""
        if inspect.isfunction(value) and _is_programs(inner := inspect.unwrap(value)):
            return self._define(inner)
        if inspect.isclass(value) and _is_programs(value):
            return self._define(value)
        module = value.__name__ if inspect.ismodule(value) else value.__module__ or "torch"
        package, name = module.partition(".")[0], "" if inspect.ismodule(value) else f".{value.__name__}"
        path = getattr(sys.modules.get(package), "__file__", None) or sysconfig.get_path("stdlib")
        if package != "torch" and ("-packages" in path or not path.startswith(sysconfig.get_path("stdlib"))):
            raise Unwritable(f"it needs {package}")
        if package != "torch":
            self.definitions.setdefault(module, f"import {module}")
        return f"{module}{name}"

    def _define(self, value: Any) -> str:
        """Write a function or a class of the program, and whatever it names."""
        node = definition_of(value)
        name = getattr(node, "name", f"function{len(self._names)}")
        self._names[id(value)] = value, name
        members = [value] if inspect.isfunction(value) else vars(value).values()
        functions = [inspect.unwrap(getattr(member, "__func__", member)) for member in members]
        functions = [member for member in functions if inspect.isfunction(member) and _is_programs(member)]
        closed = {
            variable: cell
            for function in functions
            for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
            if variable != "__class__"
        }
        outer = functions[0].__globals__ if functions else vars(sys.modules[value.__module__])
        local = {variable for function in functions for variable in function.__code__.co_varnames}
        for part in ast.walk(node):
            if hasattr(part, "decorator_list"):
                part.decorator_list = [entry for entry in part.decorator_list if not _is_compile(entry)]
        for used in dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name)):
            if used in closed:
                self._bind(used, functools.partial(getattr, closed[used], "cell_contents"))
            elif used in outer and used not in local:
                self._bind(used, functools.partial(outer.get, used))
        text = ast.unparse(_AtTopLevel(set(closed)).visit(node))
        self.definitions[name] = f"{name} = {text}" if isinstance(node, ast.Lambda) else text
        for attribute in _data_attributes(value):
            self._may_change(functools.partial(self._set_attribute, name, value, attribute))
        return name

    def _set_attribute(self, name: str, owner: Any, attribute: str) -> str:
        return f"{name}.{attribute} = {self(getattr(owner, attribute))}"

    def _bind(self, name: str, read: Callable[[], Any]) -> None:
        """Give a global name its value: code at the top level, and data anew before each call."""
        if name in self._bound:
            return
        self._bound.add(name)
        value = read()
        items = torch.utils._pytree.tree_leaves(value)
        if type(value) in (list, dict) and all(isinstance(item, (int, str)) for item in items):
            self.containers.append(name)
        is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
        if is_code and (expression := self(value)) != name:
            self.definitions[name] = f"{name} = {expression}"
        self._may_change(lambda: f"globals()[{name!a}] = {self(read())}", is_made=is_code)
