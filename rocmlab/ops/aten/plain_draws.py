"""Random operators, made anew from uniform numbers.

A CPU build with MKL draws these in its own way, but every build draws the same uniform numbers.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named


def _uniform(arguments: Named) -> Any:
    shape = arguments["self" if "self" in arguments else "input"].shape
    return torch.rand(shape, generator=arguments.get("generator"), dtype=torch.float32, device="cpu")


def _bernoulli(arguments: Named) -> Any:
    return (_uniform(arguments) < arguments.get("p", arguments["self"])).to(arguments["self"].dtype)


def _dropout(arguments: Named) -> Any:
    share = 1 - arguments["p"]
    kept = _uniform(arguments) < share
    return arguments["input"] * kept * (share and 1 / share), kept


def _exponential(arguments: Named) -> Any:
    drawn = -torch.log1p(-_uniform(arguments)).clamp(max=-1e-12) / arguments.get("lambd", 1)
    return drawn.to(arguments["self"].dtype)


def _multinomial(arguments: Named) -> Any:
    return (arguments["self"] / _exponential(arguments)).topk(arguments["num_samples"]).indices


_DRAWS = {"bernoulli": _bernoulli, "native_dropout": _dropout, "exponential": _exponential}


def plain_draw(traits: Traits, arguments: Named) -> Callable[[Named], Any] | None:
    """Return the function that makes this call's draw from its arguments on the CPU, if it needs one."""
    if traits.outs:
        return None
    if traits.stem == "multinomial" and (arguments["num_samples"] == 1 or not arguments.get("replacement")):
        return _multinomial
    return _DRAWS.get(traits.stem)


def unfuse_draws() -> None:
    """Have attention with dropout take the math backend, whose dropout is a call of its own.

    Each fused kernel draws in its own way, and float32 gets another kernel than 16 bits do.
    """
    fused, backends = torch.nn.functional.scaled_dot_product_attention, import_module("torch.nn.attention")

    @functools.wraps(fused)
    def unfused(*args: Any, **kwargs: Any) -> Any:
        if not (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return fused(*args, **kwargs)
        with backends.sdpa_kernel(backends.SDPBackend.MATH):
            return fused(*args, **kwargs)

    torch.jit._builtins._register_builtin(unfused, torch.jit._builtins._find_builtin(fused))  # type: ignore[no-untyped-call]
    torch.nn.functional.scaled_dot_product_attention = unfused
