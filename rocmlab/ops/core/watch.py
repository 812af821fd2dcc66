"""What capture needs from an operator: where its calls pass, and how a live one becomes a case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Callable

from rocmlab.model.call import strides_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.tensors import layout_of


@dataclass
class LiveCall:
    op: str
    axes: dict[str, Any]  # what makes it distinct
    tensors: dict[str, Any]  # under the names that the `data` axis reads; None where there is none
    loose: dict[str, Any] = field(default_factory=dict)  # axes that drift from call to call
    problem: str = ""  # why no case can stand for it
    backward: bool = False  # whether autograd may come back for it
    by_channel: bool = False  # each channel is a problem of its own, so the hardest one speaks for all


CaseOf = Callable[..., LiveCall]  # takes the arguments of the function that it watches


@dataclass(frozen=True, eq=False)
class Watches:
    """Operators that are told apart only by a call's arguments share one."""

    title: str  # as a sentence names its calls
    forward: Mapping[str, CaseOf]  # by ATen operator, as `name` or `name.overload`; torch may lack some
    # By ATen operator, where the gradient, the input and the weight are among its arguments.
    backward: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    trained: Mapping[str, Any] = field(default_factory=dict)  # the axes that give a case a backward pass
    copies_gradient: bool = False  # the backward kernel may get a copy of it, in another layout
    # Functions below `torch` that change their input on the way to the dispatcher.
    functions: Mapping[str, CaseOf] = field(default_factory=dict)
    # Functions below `torch` that a start-up hook may replace, and where torch's own remains.
    builtins: Mapping[str, str] = field(default_factory=dict)


def layout(tensor: torch.Tensor, either: str = "contiguous") -> str:
    """Where size-1 dimensions make both layouts fit, torch goes by their strides, and so does this."""
    found = layout_of(tensor)
    if found != "either":
        return found
    exact = [n for n in ("contiguous", "channels_last") if strides_of(tensor.shape, n) == tensor.stride()]
    return exact[0] if len(exact) == 1 else either


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def input_axes(x: torch.Tensor, named: str) -> dict[str, Any]:
    axes = {"shape": tuple(x.shape), "dtype": dtype_of(x), "layout": named}
    return axes if x.stride() == strides_of(x.shape, named) else {**axes, "strides": x.stride()}


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
