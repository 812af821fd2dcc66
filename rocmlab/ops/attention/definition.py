"""Attention in plain torch, with the arguments of torch's own function."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.core.lazy import torch


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = scores.new_ones(scores.shape[-2:]).tril().bool() if is_causal else attn_mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)  # such a row gives zeros
    return torch.dropout(scores.masked_fill(empty, 0).softmax(-1) * ~empty, dropout_p, True) @ value
