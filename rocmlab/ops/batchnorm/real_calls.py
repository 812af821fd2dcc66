"""A program's batch norm kernels, as calls of batch norm. Each channel is a problem of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from rocmlab.ops.core import norms
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import (
    Named,
    Piece,
    RankedReader,
    Reader,
    Reading,
    SliceChoice,
    fits_within,
    gradient_layout,
    input_axes,
    layout_name,
    present,
    spaced_slices,
    wanted_outputs,
)

STATISTICS = ("running_mean", "running_var")


def _pieces(reading: Reading, got: Named, choice: SliceChoice) -> Iterator[Piece]:
    """Yield one piece, of evenly spaced channels."""
    x, first = reading.tensors["input"], next(iter(got.values()))
    place = choice.through(first)
    channel = place[1] if first.dim() > 1 else place[0]
    fits = fits_within(x.numel(), x.shape[1:2], norms.LIVE_PIECE_FACTOR * choice.most)
    (channels,) = spaced_slices(x.shape[1:2], [channel], fits)

    def cut(tensors: Named) -> Named:
        return {name: t[:, channels] if t.dim() > 1 else t[channels] for name, t in tensors.items()}

    inputs = cut(reading.tensors)
    yield Piece(
        {"shape": tuple(inputs["input"].shape), "strides": None}, inputs, cut(got), channels.step == 1
    )


def _has_narrow_vectors(x: torch.Tensor, vectors: Named) -> bool:
    return x.element_size() == 2 and any(vector.dtype == x.dtype for vector in vectors.values())


def _problem(x: torch.Tensor, vectors: Named) -> str:
    """Return why no case has these parameters and statistics, or nothing."""
    if any(vector.shape != x.shape[1:2] for vector in vectors.values()):
        return f"its parameters have {next(iter(vectors.values())).numel()} channels"
    is_mixed = x.element_size() == 2 and not _has_narrow_vectors(x, vectors)
    for vector in vectors.values():
        if vector.dtype != (torch.float32 if is_mixed else x.dtype):
            return f"it has a {vector.dtype} parameter beside {x.dtype} input"
    return ""


def _axes(arguments: Named, vectors: Named, training: bool) -> dict[str, Any]:
    x = arguments["input"]
    axes = {
        **input_axes(x, layout_name(x)),
        "mode": "train" if training else "eval",
        "vendor": torch.backends.cudnn.enabled,
        "param_dtype": "same" if _has_narrow_vectors(x, vectors) else "mixed",
        "affine": "weight" in vectors or "bias" in vectors,
        "backward": False,
        "running_stats": "running_mean" in vectors,
        "buffers": "contiguous" if all(vector.is_contiguous() for vector in vectors.values()) else "strided",
        "eps": float(arguments["eps"] if "eps" in arguments else arguments["epsilon"]),
    }
    if training:
        momentum: Any = arguments.get("momentum", arguments.get("exponential_average_factor", 0.1))
        axes["momentum"] = float(momentum)
    return axes


def _read(backend: str, training: bool, arguments: Named) -> Reading:
    """Read a forward or a backward kernel's call. `training` is for a kernel that has no such argument."""
    x, grad = arguments["input"], arguments.get("grad_out", arguments.get("grad_output"))
    training = bool(arguments.get("training", arguments.get("train", training)))
    vectors = present(**{name: arguments.get(name) for name in ("weight", "bias", *STATISTICS)})
    if grad is not None and training:
        vectors = present(weight=vectors.get("weight"))
    if "weight" in vectors and "bias" not in vectors:
        vectors["bias"] = torch.zeros_like(vectors["weight"])
    axes, tensors = _axes(arguments, vectors, training), present(input=x, **vectors, grad=grad)
    problem = _problem(x, vectors)
    if problem or ("bias" in vectors and "weight" not in vectors):  # the judge takes no bias by itself
        return Reading(axes, tensors, by_channel=True, problem=problem)
    if grad is None:
        written = {name: name for name in STATISTICS if name in vectors and training}
        return Reading(axes, tensors, ("output",), _pieces, backend, by_channel=True, written=written)
    axes.update(backward=True, grad_layout=gradient_layout(grad, axes["layout"]))
    gradients = ("grad_input", "grad_weight", "grad_bias") if "weight" in vectors else ("grad_input",)
    outputs = wanted_outputs(gradients, arguments.get("output_mask"))
    saved = {"invstd": "save_var"} if backend == "miopen" and arguments.get("save_var") is not None else {}
    return Reading(axes, tensors, outputs, _pieces, backend, by_channel=True, written=saved)


def _reader(backend: str, training: bool = True) -> Reader:
    return RankedReader(
        partial(_read, backend, training),
        "batch norm",
        trained={"backward": True},
        drifting=("momentum",),  # with momentum=None a layer passes 1/n on its nth call
        gets_copies=True,  # the vendor libraries get every tensor in one dense layout
        builtins={"batch_norm": "_C._VariableFunctions.batch_norm"},
    )


READS: dict[str, Reader] = {
    **{
        f"{backend}_batch_norm{part}": _reader(backend)
        for backend in ("native", "cudnn", "miopen")
        for part in ("", "_backward")
    },
    "_native_batch_norm_legit": _reader("native"),
    "_native_batch_norm_legit_no_training": _reader("native", training=False),
}
