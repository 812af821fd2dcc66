"""Lines of a repro script that draw the same tensors as the worker does, in the same order."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rocmlab.investigation.source import literal
from rocmlab.model.case import Case
from rocmlab.ops.conv.geometry import Geometry
from rocmlab.ops.core.tensors import OFFSET, strides_of


def _sizes(shape: Sequence[int]) -> str:
    return ", ".join(map(str, shape))


def _affine(values: str, scale: float, shift: float) -> str:
    terms = (f" * {scale!r}" if scale != 1 else "") + (f" + {shift!r}" if shift else "")
    return f"({values}{terms})" if terms else values


def _sample(case: Case) -> list[str]:
    shape, values, scale, shift = case["shape"], case["values"], case.get("scale", 1), case.get("shift", 0)
    if values == "constant":
        levels = _affine(f"(torch.rand({shape[1]}) * {OFFSET!r})", scale, shift)
        return [f"x = {levels}.view(-1{', 1' * (len(shape) - 2)}).expand({_sizes(shape)}).contiguous()"]
    if values == "huge":
        scale *= 1e4 if case["dtype"] == "float16" else 1e30
    shift += OFFSET * scale if values == "offset" else 0
    drawn = _affine(f"torch.{'rand' if values == 'uniform' else 'randn'}({_sizes(shape)})", scale, shift)
    if values == "huge":
        return [f"x = {drawn}.to(dtype).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)"]
    return [f"x = {drawn.removeprefix('(').removesuffix(')') if drawn[0] == '(' else drawn}"] + (
        ["x.view(-1)[0] = torch.nan"] if values == "nan" else []
    )


def _placed(values: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> str:
    if strides == strides_of(shape, "contiguous"):
        return f"{values}.to(device, {dtype})"
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if strides == strides_of(shape, "channels_last") and len(shape) in (4, 5) and 1 not in shape:
        return f"{values}.to(device, {dtype}, memory_format=torch.channels_last{'_3d' * (len(shape) == 5)})"
    where = f"dtype={dtype}, device=device"
    if span == math.prod(shape) and 0 not in strides:
        return f"torch.empty_strided({shape}, {strides}, {where}).copy_({values})"
    if 0 not in strides:
        return f"torch.zeros({span}, {where}).as_strided({shape}, {strides}).copy_({values})"
    once = tuple(size if stride else 1 for size, stride in zip(shape, strides))
    first = ", ".join(":" if stride else ":1" for stride in strides)
    filled = f"torch.zeros({span}, {where}).as_strided({once}, {strides}).copy_({values}[{first}])"
    return f"{filled}.as_strided({shape}, {strides})"


def _tensor(
    case: Case, name: str, values: str, shape: tuple[int, ...], layout: str, dtype: str = "dtype"
) -> str:
    saved_as = "input" if name == "x" else name
    if case.get("data"):
        values = f"saved.get({saved_as!r}, {values}).contiguous()"
    strides = (name == "x" and case.get("strides")) or strides_of(shape, layout)
    return f"{name} = {_placed(values, shape, strides, dtype)}"


def _input(case: Case, drawn: list[str]) -> list[str]:
    load = f"saved = torch.load({literal(case.get('data'))}, map_location='cpu', weights_only=True)"
    return [*[load] * bool(case.get("data")), *drawn, _tensor(case, "x", "x", case["shape"], case["layout"])]


def _gradient(case: Case, shape: tuple[int, ...]) -> str:
    layout = case["layout" if case["grad_layout"] == "same" else "grad_layout"]
    draw = "rand" if case["values"] == "uniform" else "randn"
    return _tensor(case, "grad", f"torch.{draw}({_sizes(shape)})", shape, layout)


def parameter_dtype(case: Case) -> str:
    return "torch.float32" if case["param_dtype"] == "mixed" and case["dtype"].endswith("16") else "dtype"


def batchnorm(case: Case) -> list[str]:
    channels = case["shape"][1]
    positive, normal = f"(torch.rand({channels}) + 0.5)", f"torch.randn({channels})"
    drawn = {"weight": positive, "bias": normal, "running_mean": normal, "running_var": positive}
    # An unused tensor is still drawn if a used one follows it.
    needed = 4 if case["running_stats"] or case["backward"] else 2 if case["affine"] else 0
    parameters = [
        _tensor(case, name, values, (channels,), case["buffers"], parameter_dtype(case))
        for name, values in drawn.items()
    ]
    gradient = [_gradient(case, case["shape"])] if case["backward"] else []
    return [*_input(case, _sample(case)), *parameters[:needed], *gradient]


def batchnorm_stats(case: Case) -> list[str]:
    return _input(case, _sample(case))


def conv(case: Case) -> list[str]:
    g, training = Geometry.of(case), case["mode"] == "train"
    layout = case["layout" if case["weight_layout"] == "same" else "weight_layout"]
    weight = f"(torch.randn({_sizes(g.weight)}) / {g.terms['output']} ** 0.5)"
    bias = _tensor(case, "bias", f"torch.randn({g.output[1]})", g.output[1:2], "contiguous")
    return [
        *_input(case, _sample(case)),
        _tensor(case, "weight", weight, g.weight, layout),
        *([bias] if case["bias"] or training else []),
        *([_gradient(case, g.output)] if training else []),
    ]


def _matrix(values: str, n: int, hermitian: bool) -> list[str]:
    index = f"index = torch.arange({n}, dtype=torch.float64)"
    if values in ("repeated", "defective", "singular"):
        core = f"index.ge({n // 2}) * (1 + index)" if values == "singular" else "1 + index // 4"
        chain = f" + torch.diag((index[1:] % 4 != 0).double(), 1){' * 1e-6' * hermitian}"
        return [
            index,
            f"core = torch.diag({core}){chain * (values == 'defective')}",
            "basis = torch.linalg.qr(x).Q",
            "x = basis @ core.to(x.dtype) @ basis.mH",
        ]
    if values == "scaled":
        grade = f"grade = torch.logspace(-6, 6, {n}, dtype=torch.float64)"
        return [grade, "x = x * (grade[:, None] * grade).sqrt()" if hermitian else "x = x * grade[:, None]"]
    return {
        "constant": [f"x = torch.full_like(x, {OFFSET!r})"],
        "offset": [f"x = x + {OFFSET!r}"],
        "huge": ["x = x * 1e30"],
        "nan": ["x = x * torch.nan"],
    }.get(values, [])


def eig(case: Case) -> list[str]:
    hermitian, wide = case.op.endswith("h"), "complex128" if "complex" in case["dtype"] else "float64"
    lines = [f"x = torch.randn({_sizes(case['shape'])}, dtype=torch.{wide})"]
    lines += _matrix(case["values"], case["shape"][-1], hermitian)
    if (moved := _affine("x", case.get("scale", 1), case.get("shift", 0))) != "x":
        lines.append(f"x = {moved}")
    return _input(case, lines + ["x = ((x + x.mH) / 2).contiguous()"] * hermitian)
