"""Making a kernel and its arguments anew from what the program has sent. None of its modules is imported."""

from __future__ import annotations

import ast
import collections
import importlib
import types
from functools import reduce
from typing import Any, Callable

import triton.language as tl

from rocmlab.worker.triton_kernels import messages
from rocmlab.worker.triton_kernels.interpreter.language import builder, loop, plain, semantic
from rocmlab.worker.triton_kernels.interpreter.memory import address_of
from rocmlab.worker.triton_kernels.messages import FunctionSource, LaunchRequest


def _assigned(value: Any) -> Any:
    """Return what a variable holds after an assignment: a number becomes a tensor."""
    return semantic.to_tensor(plain(value), False)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Return `and` or `or` of the operands. Only a constant ends it early; tensors go by element."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(semantic.logical_and if is_and else semantic.logical_or, tensors) if tensors else value


def _extreme(of_constants: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        has_tensor = any(isinstance(value, tl.tensor) for value in values)
        return reduce(getattr(tl, name), values) if has_tensor else of_constants(*map(plain, values))

    return extreme


# What Python's own words mean in a kernel, and the functions that `_AsCompiled` calls.
_KERNEL_NAMES: dict[str, Any] = {
    "range": loop,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    "print": lambda *_, **__: None,
    "rocmlab_assigned": _assigned,
    "rocmlab_unpacked": lambda values: tuple(map(_assigned, values)),
    "rocmlab_logical": _logical,
    "rocmlab_not": lambda value: value == 0 if isinstance(value, tl.tensor) else not value,
    "rocmlab_value": lambda constant: getattr(constant, "value", constant),
}


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(f"rocmlab_{name}", ast.Load()), list(arguments), [])


def _later(node: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


class _AsCompiled(ast.NodeTransformer):
    """Rewrites a kernel so that Python gives its statements the meaning that Triton's compiler gives them."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        name = "unpacked" if isinstance(node.targets[0], ast.Tuple) else "assigned"
        node.value = _call(name, self.visit(node.value))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = (_later(self.visit(value)) for value in node.values)
        return ast.copy_location(
            _call("logical", ast.Constant(isinstance(node.op, ast.And)), *operands), node
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators)
        each: list[ast.expr] = [ast.Compare(left, [operator], [right]) for left, operator, right in pairs]
        return self.visit_BoolOp(ast.copy_location(ast.BoolOp(ast.And(), each), node))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_call("not", node.operand), node) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(_call("value", node.value), node) if node.attr == "value" else node


def _uses_atomic_result(tree: ast.AST) -> bool:
    """Return whether a function uses what an atomic operation returns, as a lock or a counter does."""
    discarded = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node not in discarded)
    return any(ast.unparse(call.func).rpartition(".")[2].startswith("atomic_") for call in calls)


def _dtype(name: str) -> Any:
    return tl.pointer_type(_dtype(name[1:])) if name.startswith("*") else tl.dtype(name)


class RebuiltKernel:
    """A launch's kernel as a Python function, with the functions that it calls."""

    def __init__(self, launch: LaunchRequest) -> None:
        self.launch = launch
        self.functions: dict[int, Any] = {}
        self.sources: dict[types.CodeType, FunctionSource] = {}
        self.uses_atomic_result = False

    def _function(self, number: int) -> Callable[..., Any]:
        """Return a function of the launch. It is made at its first call, since it may name itself."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if number not in self.functions:
                self.functions[number] = self._define(self.launch.functions[number])
            return self.functions[number](*map(plain, args), **{n: plain(v) for n, v in kwargs.items()})

        return call

    def _define(self, source: FunctionSource) -> Any:
        tree = ast.increment_lineno(ast.parse(source.text), source.line - 1)
        definition = tree.body[0]
        assert isinstance(definition, ast.FunctionDef)
        definition.returns = None
        for parameter in ast.walk(definition.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        names = {name: self._value(value) for name, value in source.names.items()}
        self.uses_atomic_result |= _uses_atomic_result(tree)
        if not source.is_constexpr:
            tree, names = ast.fix_missing_locations(_AsCompiled().visit(tree)), {**_KERNEL_NAMES, **names}
        defined: dict[str, Any] = {}
        exec(compile(tree, source.path, "exec"), names, defined)
        self.sources[defined[definition.name].__code__] = source
        return defined[definition.name]

    def _value(self, value: Any) -> Any:
        """Return what a value that the program has sent stands for."""
        if isinstance(value, messages.FunctionNumber):
            return self._function(value.number)
        if isinstance(value, messages.TritonName):
            module = importlib.import_module(value.module)
            return getattr(module, value.name) if value.name else module
        if isinstance(value, messages.TritonType):
            return _dtype(value.name)
        if isinstance(value, messages.UsedAttributes):
            return types.SimpleNamespace(**{name: self._value(one) for name, one in value.values.items()})
        if isinstance(value, messages.NamedItems):
            return collections.namedtuple("Items", list(value.values))(
                *map(self._value, value.values.values())
            )
        if isinstance(value, messages.TypedNumber):
            return tl.tensor(builder.constant(value.value, _dtype(value.dtype)), _dtype(value.dtype))
        if isinstance(value, messages.TensorPointer):
            return self._value(
                messages.TypedNumber(address_of(value.storage, value.offset), f"*{value.dtype}")
            )
        if isinstance(value, messages.DescriptorArgument):
            sizes = (list(value.shape), list(value.strides), list(value.block_shape))
            padding = {"padding_option": value.padding} if value.padding != "zero" else {}
            return tl.make_tensor_descriptor(self._value(value.base), *sizes, **padding)
        return tuple(map(self._value, value)) if isinstance(value, tuple) else value

    def run_program(self, place: int) -> None:
        """Run the program at one place of the grid."""
        width, height, _ = self.launch.grid
        builder.set_grid_dim(*self.launch.grid)
        builder.set_grid_idx(place % width, place // width % height, place // (width * height))
        self._function(0)(**{name: self._value(value) for name, value in self.launch.arguments.items()})
