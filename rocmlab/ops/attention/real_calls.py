"""A program's fused attention kernels, as calls of attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rocmlab.ops.attention.dropout import Dropout
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import (
    Named,
    Piece,
    RankedReader,
    Reader,
    Reading,
    SliceChoice,
    dtype_of,
    present,
    spaced_slices,
)

SCORES = 4  # judged for each element that a piece may have
KEY_GRADIENTS = 1 << 25  # the most scores that are summed for the gradients of one head's keys and values
_ALONG_KEYS = ("key", "value", "grad_key", "grad_value")


def _piece(reading: Reading, got: Named, lag: int, dropout: Dropout | None, cuts: Sequence[slice]) -> Piece:
    """Return the piece with some queries of the heads that some of the keys' heads serve.

    Under a causal mask, the first query sees `lag` keys after the first one.
    """
    query, key = reading.tensors["query"], reading.tensors["key"]
    batch, key_heads, rows = cuts

    def cut(name: str, tensor: Any) -> Any:
        if name in _ALONG_KEYS:
            return tensor[batch, key_heads]
        full = tensor.expand(*query.shape[:3], -1) if name == "mask" else tensor
        return full[batch, :, rows].unflatten(1, (key.shape[1], -1))[:, key_heads].cpu().flatten(1, 2)

    tensors = {name: cut(name, tensor) for name, tensor in reading.tensors.items()}
    visible = torch.ones(1, 1, dtype=torch.bool)
    if reading.axes["causal"]:
        visible = torch.arange(key.shape[2]) <= torch.arange(query.shape[2])[rows, None] + lag
        tensors["mask"] = tensors["mask"].where(visible, -torch.inf) if "mask" in tensors else visible
    shape = tuple(tensors["query"].shape)
    axes = {"shape": shape, "kv_heads": tensors["key"].shape[1], "kv_length": key.shape[2], "causal": False}
    axes["mask"] = "bias" if "mask" in tensors else "none"
    results = {name: cut(name, tensor) for name, tensor in got.items()}
    if not dropout:
        return Piece(axes, tensors, results, shape == query.shape)
    kept, checks = dropout.factors(reading.returned, cuts, visible)
    return Piece(axes, tensors, results, shape == query.shape, {"kept": kept}, checks)


def _pieces(
    lag: int, dropout: Dropout | None, reading: Reading, got: Named, choice: SliceChoice
) -> Iterator[Piece]:
    """Yield a piece of some queries and, if the keys' gradients are not in that, one of a whole head."""
    batch, heads, length, size = reading.tensors["query"].shape
    _, key_heads, keys, _ = reading.tensors["key"].shape
    group, most = heads // key_heads, SCORES * choice.most
    first = next(iter(got.values()))
    at = choice.through(first)

    def fits(batches: int, kept_heads: int, rows: int) -> bool:
        return bool(batches * kept_heads * group * keys * max(rows, size // 2) <= most)

    cuts = spaced_slices((batch, key_heads, length), (at[0], at[1] // group, at[2]), fits)
    if "grad_key" not in got or cuts[2].step == 1:  # the keys' gradients need every query
        yield _piece(reading, got, lag, dropout, cuts)
        return
    yield _piece(reading, {"grad_query": first}, lag, dropout, cuts)
    if choice.thorough and group * length * keys <= KEY_GRADIENTS:
        at = choice.through(got["grad_key"])
        yield _piece(
            reading, got, lag, dropout, (slice(at[0], at[0] + 1), slice(at[1], at[1] + 1), slice(None))
        )


def _read(backend: str, ends_at_last_key: bool, arguments: Named) -> Reading | None:
    """Read a forward or a backward call. `ends_at_last_key` says how the kernel aligns its causal mask."""
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    if query.dim() != 4 or len(query) != len(key) or key.shape[1] != value.shape[1]:
        return None
    grad = arguments.get("grad_out", arguments.get("grad_out_"))
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    tensors = present(query=query, key=key, value=value, mask=mask, grad=grad)
    axes = {
        "shape": tuple(query.shape),
        "dtype": dtype_of(query),
        "causal": arguments["is_causal"],
        "mask": "additive" if "mask" in tensors and not arguments["is_causal"] else "none",
        "layout": "transposed" if query.stride(1) < query.stride(2) else "contiguous",
        "mode": "eval" if grad is None else "train",
    }
    for axis, tensor, dim in (("kv_length", key, 2), ("kv_heads", key, 1), ("value_size", value, 3)):
        if tensor.shape[dim] not in (0, query.shape[dim]):
            axes[axis] = tensor.shape[dim]
    if arguments["scale"] is not None:
        axes["softmax_scale"] = arguments["scale"]
    lag = key.shape[2] - query.shape[2] if ends_at_last_key else 0
    outputs = ("output",) if grad is None else ("grad_query", "grad_key", "grad_value")
    dropout = Dropout(backend, arguments) if arguments["dropout_p"] else None
    return Reading(axes, tensors, outputs, partial(_pieces, lag, dropout), backend)


def _forced_backend(reading: Reading) -> dict[str, str]:
    """Return the `backend` axis if the program has turned one off. By itself torch may choose another."""
    cuda: Any = torch.backends.cuda
    if cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled():
        return {}
    return {"backend": reading.backend}


def _with_mask_of_case(tensors: Named) -> Named:
    """Return the tensors with one mask for each sample, as a case has. A mask for each head is left out."""
    others = {name: tensor for name, tensor in tensors.items() if name != "mask"}
    if "mask" not in tensors:
        return others
    mask = tensors["mask"].expand(*tensors["query"].shape[:3], tensors["key"].shape[2])
    is_shared_by_heads = mask.shape[1] == 1 or mask.stride(1) == 0
    return {**others, "mask": mask[:, :1]} if is_shared_by_heads else others


def _reader(backend: str, ends_at_last_key: bool) -> Reader:
    return RankedReader(
        partial(_read, backend, ends_at_last_key),
        "attention",
        trained={"mode": "train"},
        chosen_axes=_forced_backend,
        as_saved=_with_mask_of_case,
        is_frequent=True,
    )


_KERNELS = {
    "_scaled_dot_product_flash_attention": _reader("flash", ends_at_last_key=True),
    "_scaled_dot_product_flash_attention_for_cpu": _reader("flash", ends_at_last_key=False),
    "_scaled_dot_product_efficient_attention": _reader("efficient", ends_at_last_key=False),
    "_scaled_dot_product_cudnn_attention": _reader("cudnn", ends_at_last_key=False),
}
READS = {name + part: reader for name, reader in _KERNELS.items() for part in ("", "_backward")}
