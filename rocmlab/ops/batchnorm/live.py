"""A program's batch norm kernels, as calls of batch norm. Each channel is a problem of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from rocmlab.ops.batchnorm.watch import case_of
from rocmlab.ops.core import norms
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Aim, Named, Piece, Reader, Reading, present, shrunk, spaced, wanted
from rocmlab.ops.core.watch import layout

_STATISTICS = ("running_mean", "running_var")


def _pieces(reading: Reading, got: Named, aim: Aim) -> Iterator[Piece]:
    x, first = reading.tensors["input"], next(iter(got.values()))
    fits = shrunk(x.numel(), x.shape[1:2], norms.LIVE * aim.most)
    (channels,) = spaced(x.shape[1:2], [aim.through(first)[first.dim() > 1]], fits)
    tensors, got = (
        {n: t[:, channels] if t.dim() > 1 else t[channels] for n, t in of.items()}
        for of in (reading.tensors, got)
    )
    yield Piece({"shape": tuple(tensors["input"].shape), "strides": None}, tensors, got, channels.step == 1)


def _read(backend: str, training: bool, given: Named) -> Reading | None:
    """`training` is for a kernel that has no such argument."""
    x, grad = given["input"], given.get("grad_out", given.get("grad_output"))
    training = bool(given.get("training", given.get("train", training)))
    vectors = present(**{name: given.get(name) for name in ("weight", "bias", *_STATISTICS)})
    if grad is not None and training:
        vectors = present(weight=vectors.get("weight"))
    if "weight" in vectors:
        vectors.setdefault("bias", torch.zeros_like(vectors["weight"]))
    momentum: Any = given.get("momentum", given.get("exponential_average_factor", 0.1))
    eps = given["eps"] if "eps" in given else given["epsilon"]
    mean, variance, weight, bias = map(vectors.get, (*_STATISTICS, "weight", "bias"))
    call = case_of(x, mean, variance, weight, bias, training, momentum, eps)
    if call.problem or ("bias" in vectors and "weight" not in vectors):
        return None
    axes = {**call.axes, **call.loose, "backward": grad is not None}
    tensors = present(input=x, **vectors, grad=grad)
    if grad is None:
        written = {name: name for name in _STATISTICS if name in vectors and training}
        return Reading(axes, tensors, ("output",), _pieces, backend, True, written)
    named = layout(grad, either=axes["layout"])
    axes["grad_layout"] = "same" if named == axes["layout"] else named
    outputs = wanted(("grad_input", "grad_weight", "grad_bias"), given.get("output_mask"))
    saved = {"invstd": "save_var"} if backend == "miopen" and given.get("save_var") is not None else {}
    return Reading(axes, tensors, outputs[: 3 if "weight" in vectors else 1], _pieces, backend, True, saved)


READS: dict[str, Reader] = {
    **{
        f"{backend}_batch_norm{part}": partial(_read, backend, True)
        for backend in ("native", "cudnn", "miopen")
        for part in ("", "_backward")
    },
    "_native_batch_norm_legit": partial(_read, "native", True),
    "_native_batch_norm_legit_no_training": partial(_read, "native", False),
}
