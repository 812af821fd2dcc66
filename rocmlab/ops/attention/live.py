"""A program's fused attention kernels, as calls of attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Aim, Named, Piece, Reader, Reading, present, spaced
from rocmlab.ops.core.watch import dtype_of

SCORES = 4  # judged for each element that a piece may have
KEY_GRADIENTS = 1 << 25  # the most scores that are summed for the gradients of one head's keys and values
_OF_KEYS = ("key", "value", "grad_key", "grad_value")


def _piece(reading: Reading, got: Named, lag: int, batch: slice, shared: slice, rows: slice) -> Piece:
    """Some queries of the heads that some of the keys' heads serve."""
    query, key = reading.tensors["query"], reading.tensors["key"]

    def cut(name: str, tensor: Any) -> Any:
        if name in _OF_KEYS:
            return tensor[batch, shared]
        full = tensor.expand(*query.shape[:3], -1) if name == "mask" else tensor
        return full[batch, :, rows].unflatten(1, (key.shape[1], -1))[:, shared].cpu().flatten(1, 2)

    tensors = {name: cut(name, tensor) for name, tensor in reading.tensors.items()}
    if reading.axes["causal"]:
        seen = torch.arange(key.shape[2]) <= torch.arange(query.shape[2])[rows, None] + lag
        tensors["mask"] = tensors["mask"].where(seen, -torch.inf) if "mask" in tensors else seen
    shape = tuple(tensors["query"].shape)
    axes = {"shape": shape, "kv_heads": tensors["key"].shape[1], "kv_length": key.shape[2], "causal": False}
    axes["mask"] = "bias" if "mask" in tensors else "none"
    return Piece(
        axes, tensors, {name: cut(name, tensor) for name, tensor in got.items()}, shape == query.shape
    )


def _pieces(lag: int, dropout: float, reading: Reading, got: Named, aim: Aim) -> Iterator[Piece]:
    if dropout:
        raise Unjudged("it draws random numbers")
    (batch, heads, length, size), (_, shared, keys, _) = (reading.tensors[n].shape for n in ("query", "key"))
    group, most = heads // shared, SCORES * aim.most
    first = next(iter(got.values()))
    at = aim.through(first)

    def fits(batches: int, own: int, rows: int) -> bool:
        return bool(batches * own * group * keys * max(rows, size // 2) <= most)

    cuts = spaced((batch, shared, length), (at[0], at[1] // group, at[2]), fits)
    if "grad_key" not in got or cuts[2].step == 1:  # the keys' gradients need every query
        yield _piece(reading, got, lag, *cuts)
        return
    yield _piece(reading, {"grad_query": first}, lag, *cuts)
    if aim.thorough and group * length * keys <= KEY_GRADIENTS:
        at = aim.through(got["grad_key"])
        yield _piece(reading, got, lag, slice(at[0], at[0] + 1), slice(at[1], at[1] + 1), slice(None))


def _read(backend: str, ends_at_last_key: bool, given: Named) -> Reading | None:
    query, key, value = given["query"], given["key"], given["value"]
    if query.dim() != 4 or len(query) != len(key) or key.shape[1] != value.shape[1]:
        return None
    grad, mask = given.get("grad_out", given.get("grad_out_")), given.get("attn_mask", given.get("attn_bias"))
    tensors = present(query=query, key=key, value=value, mask=mask, grad=grad)
    optional = {
        "kv_length": key.shape[2] != query.shape[2] and key.shape[2],
        "kv_heads": key.shape[1] != query.shape[1] and key.shape[1],
        "value_size": value.shape[3] != query.shape[3] and value.shape[3],
    }
    axes = {
        "shape": tuple(query.shape),
        "dtype": dtype_of(query),
        "causal": given["is_causal"],
        "mask": "additive" if "mask" in tensors and not given["is_causal"] else "none",
        "layout": "transposed" if query.stride(1) < query.stride(2) else "contiguous",
        "mode": "eval" if grad is None else "train",
        **{name: size for name, size in optional.items() if size},
        **({} if given["scale"] is None else {"softmax_scale": given["scale"]}),
    }
    lag = key.shape[2] - query.shape[2] if ends_at_last_key else 0
    outputs = ("output",) if grad is None else ("grad_query", "grad_key", "grad_value")
    return Reading(axes, tensors, outputs, partial(_pieces, lag, given["dropout_p"]), backend)


READS: dict[str, Reader] = {
    f"_scaled_dot_product_{backend}_attention{device}{part}": partial(
        _read, backend, (backend, device) == ("flash", "")
    )
    for backend, device in (("flash", ""), ("flash", "_for_cpu"), ("efficient", ""), ("cudnn", ""))
    for part in ("", "_backward")
}
