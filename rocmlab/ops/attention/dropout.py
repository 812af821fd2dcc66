"""Which weights a fused attention kernel has dropped, as its own backward kernel tells.

That kernel is given the forward call's seed, and draws nothing from torch's generator. With queries of zero
and saved sums of zero every weight is 1, so for an upstream gradient with one 1 in each column, the values'
gradient is some rows of the mask. A forward kernel that drops other weights than the backward one is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rocmlab.model.errors import one_line
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged, check_mean, slices_of
from rocmlab.ops.core.custom_operators import span_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named

SHARE_STEP = 2.0**-7  # a kernel may compare random bytes, and so round the share that it keeps
# Some of cuDNN's kernels round it to this: https://github.com/pytorch/pytorch/pull/174245
CUDNN_STEP = 2.0**-4
# What the backward kernel calls the forward kernel's outputs, by the backend.
_SEED, _LENGTHS = ("philox_seed", "philox_offset"), ("cum_seq_q", "cum_seq_k", "max_q", "max_k")
_SAVED = {"efficient": _SEED, "flash": (*_LENGTHS, *_SEED), "cudnn": (*_LENGTHS, *_SEED)}


def _zeros_as(tensor: Any) -> Any:
    """Return zeros with a tensor's very strides, since a kernel may depend on their alignment."""
    return tensor.new_zeros(span_of(tensor)).as_strided(tensor.shape, tensor.stride())


@dataclass(frozen=True)
class Dropout:
    """The dropout of one forward or backward call of a fused kernel."""

    backend: str
    arguments: Named

    @property
    def is_backward(self) -> bool:
        """Whether the call is one of the backward kernel."""
        return "logsumexp" in self.arguments

    def _probe_arguments(self, returned: Any) -> Named:
        """Return the backward kernel's arguments, but for the gradient, with which every weight is 1."""
        given = dict(self.arguments)
        if not self.is_backward:
            learns = any(given[name].requires_grad for name in ("query", "key", "value"))
            if not (learns and returned[1] is not None and returned[1].numel()):
                raise Unjudged("it draws random numbers, and has no backward pass to tell which")
            given.update(zip(("out", "logsumexp", *_SAVED[self.backend]), returned))
        given = {name: value.detach() if torch.is_tensor(value) else value for name, value in given.items()}
        for name in ("query", "logsumexp", "attn_bias"):
            if given.get(name) is not None:
                given[name] = _zeros_as(given[name])
        return {**given, "grad_input_mask": [True, True, True, False]}

    def _probe(self, returned: Any, cuts: Sequence[slice]) -> Any:
        """Return the kernel's factor for each weight of some samples, heads of the keys, and queries."""
        given, (batch, key_heads, rows) = self._probe_arguments(returned), cuts
        kernel = getattr(torch.ops.aten, f"_scaled_dot_product_{self.backend}_attention_backward").default
        names = [argument.name for argument in kernel._schema.arguments]
        out, key_count = given["out"], given["key"].shape[1]
        queries, group = torch.arange(out.shape[2], device=out.device)[rows], out.shape[1] // key_count
        # The heads that share their values add into one gradient, so each needs columns of its own.
        pairs = torch.cartesian_prod(torch.arange(group, device=out.device), queries)
        parts = []
        for part in slices_of(len(pairs), out.shape[3]):
            (members, places), grad = pairs[part].T, torch.zeros_like(out)
            columns = torch.arange(len(places), device=out.device)
            torch.unflatten(grad, 1, (key_count, group))[:, :, members, places, columns] = 1
            grad_value = kernel(grad, **{name: given.get(name) for name in names[1:]})[2]
            parts.append(grad_value[batch, key_heads, :, : len(places)].cpu())
        return torch.unflatten(torch.cat(parts, -1).mT, 2, (group, -1)).flatten(1, 2)

    def factors(self, returned: Any, cuts: Sequence[slice], visible: Any) -> tuple[Any, list[Check]]:
        """Return dropout's factor for each weight of a piece, and the check that the right share is kept.

        `returned` is the call's whole output, and `visible` the piece's causal mask.
        """
        try:
            found = self._probe(returned, cuts)
        except RuntimeError as error:
            raise Unjudged(f"it draws random numbers, and asking which raises {one_line(error)}") from None
        kept, share, step = found > 0.5, 1 - self.arguments["dropout_p"], SHARE_STEP
        drawn, divisor = kept[visible.expand_as(kept)].double(), share
        if self.backend == "cudnn" and share % CUDNN_STEP and kept.any():
            step, used = CUDNN_STEP, 1 / float(found[kept].float().median())
            below = share - share % step
            divisor = min((share, below, below + step), key=lambda near: abs(near - used))
        checks = []
        if len(drawn):
            checks.append(check_mean("share kept", drawn, share, math.sqrt(share * (1 - share)), step))
        if not self.is_backward:  # the share is the backward kernel's, and is laid on that one
            if not all(check.passed for check in checks):
                raise Unjudged("it draws random numbers, and its backward kernel keeps a wrong share")
            checks = []
        return kept.double() / (divisor or math.inf), checks
