"""A piece of one of Dynamo's graphs, as a function of plain tensors, and how it is cut down.

Whatever a piece needs from the nodes that were cut away becomes an input, with its real values. So any choice
of nodes is a program of its own, which can be compiled, judged and printed.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.kept_inputs import is_plain, view_of

FUNCTION = "function"  # a piece's name in its source
FEW_UNITS = 16  # a graph with more is not compiled whole, unless no half of it is wrong
PIECE_FILE = "<piece>"
_LAST_USE = re.compile(r";  [\w =]+ = None$", re.MULTILINE)
_SETS_MODE = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}
_SETS_MODE |= {"_enter_inference_mode", "_exit_inference_mode"}
_ENTERS_OR_EXITS = re.compile(r" +\w+ = [\w.]+\._(enter|exit)_(autocast|inference_mode)\((.*)\)")
_NOT_FILLED = re.compile(r"(new_)?empty")


def name_of(node: Any) -> str:
    """Return the name of what a node calls, such as `flip`."""
    return str(getattr(node.target, "__name__", node.target))


def tensors_of(value: Any) -> list[Any]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def executed(source: str) -> dict[str, Any]:
    """Run source as a module of its own, and return its names."""
    module = sys.modules["rocmlab_piece"] = type(sys)("rocmlab_piece")  # Dynamo imports a function's module
    exec(compile(source, PIECE_FILE, "exec", dont_inherit=True), vars(module))
    return vars(module)


class _Copier:
    """Copies tensors with their strides. Those that share memory have copies that do.

    The storages that are `read_only` are shared, since a model's weights may not fit twice.
    """

    def __init__(self, read_only: Collection[Any]) -> None:
        self._storages = {storage: storage for storage in read_only}
        self._copies: dict[int, tuple[Any, Any]] = {}  # each with its original, so that no `id` is used again

    def __call__(self, value: Any) -> Any:
        with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():  # vmap may be under way
            return torch.utils._pytree.tree_map_only(torch.Tensor, self._copy, value)

    def _copy(self, tensor: Any) -> Any:
        if id(tensor) not in self._copies:
            if is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg()):
                if (storage := tensor.untyped_storage()) not in self._storages:
                    self._storages[storage] = storage.clone()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                copy = view_of(self._storages[storage], tensor.dtype, *layout)
            else:
                copy = tensor.detach().clone()
            self._copies[id(tensor)] = tensor, copy.requires_grad_(tensor.requires_grad)
        return self._copies[id(tensor)][1]


def modes_in_force() -> tuple[str, ...]:
    """Return this thread's autocast and grad mode, as expressions for a `with` statement."""
    modes = [
        f"torch.autocast({device!a}, {torch.get_autocast_dtype(device)})"
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    ]
    return tuple(modes) if torch.is_grad_enabled() else ("torch.no_grad()", *modes)


@contextmanager
def in_modes(modes: Sequence[str]) -> Iterator[None]:
    """Run a block in the modes that `modes_in_force` gave, and undo whatever it does to them."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.callback(torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth, 0)
        stack.callback(torch._C._autograd._saved_tensors_hooks_enable)
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        for mode in modes:
            stack.enter_context(eval(mode, {"torch": torch}))
        yield


def _is_symbolic(node: Any) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, (torch.SymInt, torch.SymFloat))


def _with_statements(source: str) -> str:
    """Write the nodes that enter and leave a mode as `with` statements. An older Dynamo traces no other."""
    lines: list[str] = []
    depth = 0
    for line in source.splitlines():
        if not (found := _ENTERS_OR_EXITS.fullmatch(line)):
            lines.append("    " * depth + line)
        elif found[1] == "enter":
            lines.append(f"{'    ' * (depth + 1)}with torch.{found[2]}({found[3]}):")
            depth += 1
        else:
            depth -= 1
            if lines[-1].lstrip().startswith("with "):  # all that it held has been cut away
                lines.pop()
    return "\n".join(lines)


def _source_of_graph(name: str, graph: Any, root: Any) -> tuple[list[str], list[str]]:
    """Return the imports and the functions of a graph. Those that it passes to an operator come first."""
    code, imports, functions = graph.python_code("self"), list[str](), list[str]()
    body = _with_statements(_LAST_USE.sub("", code.src.strip()))
    body = re.sub(r"def forward\(self,? ?", f"def {name}(", re.sub(r" : [\w.]+(?=[,)])", "", body), count=1)
    for node in graph.nodes:
        if node.op == "get_attr":
            inner, inner_name = getattr(root, node.target), f"{name}_{node.target}"
            inner_imports, inner_functions = _source_of_graph(inner_name, inner.graph, inner)
            imports, functions = imports + inner_imports, functions + inner_functions
            body = re.sub(rf"self\.{node.target}\b", inner_name, body)
    for used, value in code.globals.items():
        if used != "torch" and re.search(rf"(?<![\w.]){used}\b(?! ?=)", body):
            imports.append(_import_of(used, value))
    return imports, [*functions, body]


def _import_of(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"from math import {name}"
    if isinstance(value, type(sys)):
        return f"import {value.__name__} as {name}"
    alias = "" if value.__name__ == name else f" as {name}"
    return f"from {value.__module__} import {value.__name__}{alias}"


@dataclass(frozen=True)
class GraphPiece:
    """A graph, and the values to call it with."""

    graph: Any
    root: Any  # the module that holds the graph's attributes
    inputs: Sequence[Any]  # nothing writes to these
    modes: tuple[str, ...] = ()
    is_dynamic: bool = False  # it is compiled for any sizes
    read_only: frozenset[Any] = frozenset()  # storages that the whole graph does not write to

    @property
    def may_write(self) -> set[int]:
        """The ids of the inputs that it may write to."""
        return {
            id(tensor) for tensor in tensors_of(self.inputs) if tensor.untyped_storage() not in self.read_only
        }

    @cached_property
    def units(self) -> list[list[Any]]:
        """The nodes that compute, in the groups that can be cut away.

        Inside a transform such as vmap, a value cannot be an input. So all of a transform is one group.
        """
        units: list[list[Any]] = []
        depth = 0
        for node in self.graph.nodes:
            computes = node.op.startswith("call") and not node.meta.get("copies_input")
            if computes and (depth or name_of(node) not in _SETS_MODE):
                if not depth:
                    units.append([])
                units[-1].append(node)
                depth += name_of(node).endswith("increment_nesting")
                depth -= name_of(node).endswith("decrement_nesting")
        return units

    @property
    def nodes(self) -> list[Any]:
        return [node for unit in self.units for node in unit]

    @property
    def sets_modes(self) -> bool:
        """Whether it turns autocast or gradients on or off, or is called with that done."""
        return bool(self.modes) or any(name_of(node) in _SETS_MODE for node in self.graph.nodes)

    @cached_property
    def source(self) -> str:
        """Python that defines it as FUNCTION, and needs `torch` to be imported."""
        imports, functions = _source_of_graph(FUNCTION, self.graph, self.root)
        return "\n\n\n".join(filter(None, ("\n".join(sorted(set(imports))), *functions)))

    def function(self) -> Callable[..., Any]:
        """Return it as a new function, which Dynamo has never seen."""
        return executed(f"import torch\n{self.source}")[FUNCTION]  # type: ignore[no-any-return]

    def run_eagerly(self, before: Callable[[Any, Any], None], after: Callable[[Any, Any], None]) -> None:
        """Run it on copies. `before` gets each node with the values so far, and `after` with its own."""
        runner: Any = torch.fx.Interpreter(self.root, graph=self.graph)
        run_node = runner.run_node

        def run_and_tell(node: Any) -> Any:
            before(node, runner.env)
            value = run_node(node)
            after(node, value)
            return value

        runner.run_node = run_and_tell
        with in_modes(self.modes):
            # Autograd lets no call write to a leaf that needs a gradient.
            copies, may_write = _Copier(self.read_only)(list(self.inputs)), self.may_write
            has_history = (id(given) in may_write and given.requires_grad for given in self.inputs)
            runner.run(*(copy.clone() if cloned else copy for copy, cloned in zip(copies, has_history)))

    def keeping(self, units: Sequence[Sequence[Any]], with_modes: bool = True) -> GraphPiece:
        """Return the piece that has only these of its `units`."""
        kept = {node for unit in units for node in unit}
        if with_modes:
            kept |= {node for node in self.graph.nodes if name_of(node) in _SETS_MODE}
        cut = _Cut(kept, _Copier(self.read_only))
        self.run_eagerly(cut.take_inputs, cut.note_value)
        graph, inputs = cut.finish(self.graph)
        return replace(self, graph=graph, inputs=inputs, modes=self.modes if with_modes else ())

    def resized(self, old: int, new: int) -> GraphPiece:
        """Return it with every size `old` made `new`, in its inputs and among its numbers."""

        def smaller(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return new if type(value) is int and value == old else value
            part = value.detach()[tuple(slice(new if size == old else None) for size in value.shape)]
            return part.clone().requires_grad_(value.requires_grad)

        graph = copy_of(self.graph)
        for node in graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), smaller)
        return replace(self, graph=graph, inputs=[smaller(value) for value in self.inputs])


def copy_of(graph: Any) -> Any:
    """Return a graph with new nodes that are like those of another."""
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


class _Cut:
    """Follows an eager run of a graph, and then builds the graph of the `kept` nodes."""

    def __init__(self, kept: set[Any], copy: _Copier) -> None:
        self.kept, self.copy = kept, copy
        self.given: dict[Any, Any] = {}  # the values of the other nodes, as the kept ones first met them
        self.with_tensors: set[Any] = set()  # the nodes that give any
        self.on_gpu: set[Any] = set()  # and those that give any there
        self.written: set[int] = set()  # the ids of the copies whose originals a kept node has written to
        self._before: list[tuple[Any, int]] = []

    def take_inputs(self, node: Any, values: dict[Any, Any]) -> None:
        self._before = []
        for source in node.all_input_nodes if node in self.kept else ():
            if source not in self.kept and not isinstance(values[source], torch.nn.Module):
                self.given.setdefault(source, self.copy(values[source]))
                self._before += [(t, t._version) for t in tensors_of(values[source]) if t.requires_grad]

    def note_value(self, node: Any, value: Any) -> None:
        self.written |= {id(self.copy(t)) for t, version in self._before if t._version != version}
        if any(not torch._C._functorch.is_functorch_wrapped_tensor(t) for t in tensors_of(value)):
            self.with_tensors.add(node)
        if any(tensor.is_cuda for tensor in tensors_of(value)):
            self.on_gpu.add(node)

    def _is_output(self, node: Any) -> bool:
        is_used_outside = not node.users or any(user not in self.kept for user in node.users)
        # Between a GPU's operations, a value on the CPU would cost a slow build of a C++ kernel.
        is_aside = self.on_gpu and node not in self.on_gpu and all(user.op != "output" for user in node.users)
        return (
            node in self.with_tensors
            and is_used_outside
            and not is_aside
            and not _NOT_FILLED.match(name_of(node))
        )

    def finish(self, whole: Any) -> tuple[Any, list[Any]]:
        """Return the new graph and its inputs. No name in it is one of the program's."""
        graph = torch.fx.Graph()
        inputs: list[Any] = []
        placeholders: dict[int, Any] = {}

        def stand_in(source: Any, value: Any) -> Any:
            if not (isinstance(value, torch.Tensor) or _is_symbolic(source)):
                return value
            if id(value) not in placeholders or source.op == "placeholder":  # one tensor may be given twice
                with graph.inserting_after(next(reversed(graph.find_nodes(op="placeholder")), graph._root)):
                    node = graph.placeholder(f"x{len(inputs)}")
                node.meta.update(source.meta)
                inputs.append(value)
                if id(value) in self.written:
                    node = graph.call_method("clone", (node,))
                    node.meta["copies_input"] = True
                placeholders[id(value)] = node
            return placeholders[id(value)]

        new = {
            source: torch.fx.node.map_aggregate(value, lambda leaf, source=source: stand_in(source, leaf))  # type: ignore[misc]
            for source, value in self.given.items()
        }
        for node in whole.nodes:
            if node in self.kept or (
                node.op == "get_attr" and node not in new and self.kept & set(node.users)
            ):
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), new.__getitem__)
                new[node] = graph.create_node(node.op, node.target, args, kwargs)
                new[node].meta.update(node.meta)
        graph.output(tuple(new[node] for node in whole.nodes if node in self.kept and self._is_output(node)))
        return graph, inputs


def _windows(count: int) -> list[tuple[int, int]]:
    """Return where the halves of so many units begin and end, and then the half in the middle."""
    half, quarter = count // 2, count // 4
    return [(0, half), (half, count), (quarter, count - quarter)]


def smallest_piece(
    piece: GraphPiece, if_wrong: Callable[[Callable[[], GraphPiece]], GraphPiece | None]
) -> GraphPiece | None:
    """Cut a piece down for as long as it stays wrong. Return what is left, or None if it is not wrong at all.

    `if_wrong` is given what makes a piece, and returns that piece if it is compiled wrongly. A small piece
    compiles sooner, so halves are kept for as long as one is wrong, and only then are ever shorter runs cut.
    """
    tried: set[frozenset[int]] = set()
    numbers = list(range(len(piece.units)))  # of the units that are left

    def keeps(places: Sequence[int]) -> bool:
        nonlocal piece, numbers
        chosen = frozenset(numbers[at] for at in places)
        if not chosen or chosen in tried or len(chosen) == len(numbers):
            return False
        tried.add(chosen)
        if smaller := if_wrong(lambda: piece.keeping([piece.units[at] for at in places])):
            piece, numbers = smaller, sorted(chosen)
        return smaller is not None

    def keeps_half() -> bool:
        return any(keeps(range(*window)) for window in _windows(len(numbers)))

    if not ((len(numbers) > FEW_UNITS and keeps_half()) or if_wrong(lambda: piece)):
        return None
    while keeps_half():
        pass
    length = max(1, len(numbers) // 4)
    while length:
        end = len(numbers)
        while end > 0:
            start = max(0, end - length)
            keeps([*range(start), *range(end, len(numbers))])
            end = start
        length //= 2
    return piece
