"""Whether E[x^2] - mean^2, which MIOpen takes for the variance, accounts for a wrong batch norm.

That formula loses a few roundings of mean^2. With a large mean, a budget that wide would excuse nearly any
output. So the variance that the kernel used is read from its results. It must be within that loss of the
true one, and every result must then be right for it.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from rocmlab.model.call import Code, TensorSpec
from rocmlab.ops.core import norms
from rocmlab.ops.core.budget import sum_error, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors

THREADS = 256  # the fewest that share a large channel's sums


def _scales(
    prepared: PreparedCall, got: Tensors, cut: slice, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the least and the most that the kernel's inverse deviation can have been, or NaN if unknown."""
    step = sum_error(0, prepared.tensors["input"].dtype)
    if "output" not in got:
        saved = wide(got["invstd"][cut]) if "invstd" in got else torch.full_like(x[:, 0], torch.nan)
        return saved * (1 - step), saved * (1 + step)
    y, centred = wide(got["output"][:, cut]).transpose(0, 1).flatten(1), x - x.mean(1, keepdim=True)
    weight = wide(prepared.input_before("weight")[cut]) if "weight" in prepared.tensors else 1.0
    limits, whole = torch.finfo(got["output"].dtype), centred.square().sum(1) * weight
    noise = (y.abs() + limits.tiny) * limits.eps + step * y.abs().amax(1, keepdim=True)
    slope, doubt = (centred * y).sum(1) / whole, (centred.abs() * noise).sum(1) / whole.abs()
    return slope - doubt, slope + doubt


def as_computed(prepared: PreparedCall, got: Tensors) -> PreparedCall:
    """Return the call with an `eps` for each channel that turns its true variance into the kernel's.

    `doubt` is the relative error of that, and `lost` the most that the formula can lose.
    """
    whole, eps, per_piece = prepared.input_before("input"), prepared.call.arguments[-1], []
    for cut in norms.piece_slices(whole.shape[1], whole.numel()):
        x = wide(whole[:, cut]).transpose(0, 1).flatten(1)
        variance, mean = torch.var_mean(x, 1, correction=0)
        lost = 2 * sum_error(x.shape[1] / THREADS, whole.dtype) * mean.square()
        least, most = (variance + lost + eps).rsqrt(), ((variance - lost).clamp(min=0) + eps).rsqrt()
        low, high = _scales(prepared, got, cut, x)
        low, high = low.fmax(least).fmin(most), high.fmin(most).fmax(least)
        # The input's gradient has the inverse deviation cubed.
        per_piece.append(torch.stack((1 / (low * high) - variance, (high / low) ** 1.5 - 1, lost)))
    vectors = dict(zip(("eps", "doubt", "lost"), torch.cat(per_piece, 1)))
    call = replace(
        prepared.call,
        tensors={**prepared.call.tensors, **dict.fromkeys(vectors, TensorSpec(whole.shape[1:2], "float64"))},
        arguments=(*prepared.call.arguments[:-1], Code("eps")),
    )
    given = {name: prepared.input_before(name) for name in prepared.tensors}
    return PreparedCall(prepared.case, call, prepared.device, ExitStack(), {**given, **vectors})
