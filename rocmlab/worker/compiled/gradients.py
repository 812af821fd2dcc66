"""A compiled backward pass: which result each of its gradients belongs to, and the right ones."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Tensors
from rocmlab.worker.compiled.conditions import saves_through_hooks
from rocmlab.worker.compiled.kept_inputs import StandIns
from rocmlab.worker.compiled.python_state import is_programs

_NOT_MATCHED = "its gradients could not be matched to the function's results"


def gradient_name(name: str) -> str:
    """Return the name of an input's gradient."""
    return f"gradient of {name}"


def _nodes_behind(tensors: Sequence[Any], first: int = 0) -> Iterator[Any]:
    """Yield the autograd nodes that lead to these tensors, back to the sequence number `first`."""
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def leaves_behind(outputs: Sequence[Any]) -> list[Any]:
    """Return the tensors that a backward pass from these outputs gives a gradient."""
    return [node.variable for node in _nodes_behind(outputs) if hasattr(node, "variable")]


def compiled_node(tensors: Sequence[Any], first: int) -> Any:
    """Return the node that a compiled graph has made for its backward pass, or None if it has made none."""
    nodes = _nodes_behind(tensors, first)
    return next((node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"), None)


def saved_by(node: Any) -> Sequence[Any]:
    """Return what a compiled node has just saved for its backward pass, if that can be read harmlessly."""
    with suppress(RuntimeError):  # one has been overwritten since
        return () if node is None or saves_through_hooks() else node.saved_tensors
    return ()


class _Part(NamedTuple):
    """A result that is one of a node's outputs, or a view of it."""

    name: str
    layout: tuple[Any, ...]  # its sizes, strides and offset


def register_hook_table(node: Any, tensor: Any) -> None:
    """Do what a node does when one of its outputs gets its first hook, and keep the table of those hooks."""
    vars(node).get("hooks_of_outputs", {})[tensor.output_nr] = tensor._backward_hooks
    torch._C._FunctionBase._register_hook_dict(node, tensor)


class NodeOutputs:
    """Which results of a call the outputs of its compiled node have become."""

    def __init__(self, node: Any, results: Tensors) -> None:
        self._parts: dict[int, list[_Part]] = {}
        self._layouts: dict[int, tuple[Any, ...]] = {}
        self._direct = {name: weakref.ref(t) for name, t in results.items() if t.grad_fn is node}
        self._numbers = {name: results[name].output_nr for name in self._direct}
        self._hooks: dict[int, Any] = {}  # the tables of the outputs' hooks, which outlive the tensors
        node.hooks_of_outputs, type(node)._register_hook_dict = self._hooks, register_hook_table
        for name, tensor in results.items():
            if (found := self._source(node, tensor)) is not None:
                number, whole = found
                self._layouts[number] = _layout(whole)
                self._parts.setdefault(number, []).append(_Part(name, _layout(tensor)))

    @staticmethod
    def _source(node: Any, tensor: Any) -> tuple[int, Any] | None:
        """Return which of the node's outputs a result is made of, and the tensor that has all its numbers."""
        for whole in (tensor, tensor._base):
            if whole is None or whole.grad_fn is None or whole.dtype != tensor.dtype:
                continue
            if whole.grad_fn is node:
                return whole.output_nr, whole
            if type(whole.grad_fn).__name__ == "CopyBackwards":  # into an input that the graph overwrites
                source, number = whole.grad_fn.next_functions[1]
                if source is node:
                    return number, whole
        return None

    def observed(self) -> list[str]:
        """Return the results whose gradients the program asks for, by `retain_grad` or a hook of its own."""

        def is_observed(name: str) -> bool:
            hooks = self._hooks.get(self._numbers[name], {}).values()
            modules = (getattr(getattr(hook, "func", hook), "__module__", None) for hook in hooks)
            return any(map(is_programs, modules)) or getattr(self._direct[name](), "retains_grad", False)

        return list({self._numbers[name]: name for name in self._direct if is_observed(name)}.values())

    def by_result(self, gradients: Sequence[Any]) -> Tensors:
        """Return copies of the gradients that the node was given, shared out among the results."""
        shared: Tensors = {}
        for number, gradient in enumerate(gradients):
            if gradient is None:
                continue
            parts, layout = self._parts.get(number, []), self._layouts.get(number)
            if whole := next((part for part in parts if part.layout == layout), None):
                shared[whole.name] = gradient.detach().clone()
            elif layout:
                shared.update(_shared_among_views(gradient.detach(), layout, parts))
            elif gradient.any():
                raise Unjudged(_NOT_MATCHED)
        return shared


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _shared_among_views(gradient: Any, layout: tuple[Any, ...], views: list[_Part]) -> Tensors:
    """Return gradients for some views of a tensor that add up to its own. Each element goes to one view."""
    sizes, strides, offset = layout
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
    left, places = gradient.new_zeros(length), torch.arange(length, device=gradient.device)
    left.as_strided(*layout).copy_(gradient)
    shared = {}
    for view in views:
        at = places.as_strided(*view.layout)
        shared[view.name] = left[at] / at.flatten().bincount()[at]  # an expanded view has an element often
        left[at] = 0
    if left.any():
        raise Unjudged(_NOT_MATCHED)
    return shared


def seeded_like(results: Mapping[str, Any]) -> Tensors:
    """Return made-up gradients for the results that need one. They are the same each time."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device, tensor.dtype)
        for name, tensor in results.items()
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad
    }


def gradients_of(
    results: Mapping[str, Any], given: Tensors, leaves: Tensors, stand_ins: StandIns | None = None
) -> Tensors:
    """Return the gradient of each leaf, by its `gradient_name`, for the gradients `given` for the results.

    With `stand_ins`, the pass must not reach any tensor of the program's.
    """
    leaves = {name: leaf for name, leaf in leaves.items() if leaf is not None}
    names = [name for name in given if getattr(results.get(name), "requires_grad", False)]
    if any(name not in results for name in given):
        raise Unjudged(_NOT_MATCHED)
    outputs, found = tuple(results[name] for name in names), [None] * len(leaves)
    if stand_ins:
        ours = set(map(id, stand_ins.leaves.values()))
        ends = leaves_behind(outputs)
        if any(id(end) not in ours and stand_ins.of(end) is not end for end in ends):
            raise Unjudged("its uncompiled backward pass would reach the program's own tensors")
    if outputs and leaves:
        # `torch.autograd.grad` would turn the function modes off, and a checkpoint's layers need them.
        engine: Any = torch.autograd.Variable._execution_engine
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
            gradients = tuple(given[name] for name in names)
            found = engine.run_backward(outputs, gradients, False, False, tuple(leaves.values()), True, False)
    return {
        gradient_name(name): torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found)
    }
