"""Lines of a repro script that call the operator and repeat the one check that failed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from rocmlab.investigation import script_inputs
from rocmlab.investigation.source import conv_function
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.ops.conv.geometry import Geometry

WRONG = "WRONG:"  # how a script's complaint begins
# For a fault that gave no finite number. The judge never excuses more than this share either.
LOOSE = 0.1
_WIDE = '.detach().to("cpu", torch.float64, memory_format=torch.contiguous_format, copy=True)'
_GRADIENTS = ("grad_input", "grad_weight", "grad_bias")


@dataclass(frozen=True)
class Body:
    inputs: list[str]
    call: list[str]
    reference: list[str]  # runs before the call, which may change its arguments
    check: list[str]


def _tolerance(check: Check, loose: str) -> str:
    """Midway, on a log scale, between what rounding explains and what was seen."""
    if check.error is None or not check.budget:
        return loose
    product = check.budget * (check.budget if check.passed else check.error)
    return f"{math.sqrt(product):.3g}" if 0 < product < math.inf else loose


def _require(condition: str, complaint: str) -> list[str]:
    return [f"if not {condition}:", f'    raise SystemExit({"f" * ("{" in complaint)}"{WRONG} {complaint}")']


def _malformed(check: Check) -> bool:
    return check.note.endswith("is expected")


def _form(name: str, got: str, shape: str, dtype: str) -> list[str]:
    right = f"(torch.is_tensor({got}) and {got}.shape == {shape} and {got}.dtype == {dtype})"
    return _require(right, f"{name} has the wrong shape or dtype")


def _compare(case: Case, check: Check, got: str, dtype: str) -> list[str]:
    if _malformed(check):
        return _form(check.name, got, "true.shape", dtype)
    lines = [
        f"error = ({got}.detach().cpu() - true).abs()",
        f"allowed = {_tolerance(check, f'{LOOSE} * true.nan_to_num(0).abs().max()')}"
        f" + torch.finfo({dtype}).eps * true.abs()",
    ]
    right = "(error <= allowed)"
    if case["values"] == "nan" or case.get("data"):
        # A fast convolution may spread a NaN over its tile.
        right += (
            f" | {got}.isnan().cpu()" if case.op == "conv" else f" | true.isnan() & ~{got}.isfinite().cpu()"
        )
    if case["values"] == "huge" or case["dtype"] == "float16":
        right += f" | true.to({dtype}).isinf()"
    right = f"({right})" if "|" in right else right
    return lines + _require(f"{right}.all()", f"{check.name} is off by {{error.max():.3g}}")


def _widened(names: list[str]) -> list[str]:
    upper = ", ".join(name.upper() for name in names)
    if len(names) == 1:
        return [f"{upper} = {names[0]}{_WIDE}"]
    return [f"{upper} = (", f"    t{_WIDE}", f"    for t in ({', '.join(names)})", ")"]


def _backward(leaves: list[str]) -> tuple[list[str], list[str]]:
    """The lines before the forward call, and after it."""
    names = ", ".join(leaves) + "," * (len(leaves) == 1)
    gradients = ", ".join(_GRADIENTS[: len(leaves)]) + "," * (len(leaves) == 1)
    return (
        [f"leaves = [t.requires_grad_() for t in ({names})]"],
        [f"{gradients} = torch.autograd.grad(output, leaves, grad, allow_unused=True)"],
    )


def _truth(name: str, formula: str) -> list[str]:
    if name not in _GRADIENTS:
        return [f"true = {formula}"]
    leaf = ("X", "WEIGHT", "BIAS")[_GRADIENTS.index(name)]
    return [f"Y = {formula}", f"true = torch.autograd.grad(Y, {leaf}, grad.cpu().double())[0]"]


def _wants_gradient(name: str) -> list[str]:
    leaves = dict(zip(_GRADIENTS, ("X", "WEIGHT", "BIAS")))
    return [f"{leaves[name]}.requires_grad_()"] if name in leaves else []


def _moments(case: Case) -> list[str]:
    dims = (0, *range(2, len(case["shape"])))
    return [f"mean = X.mean({dims}, keepdim=True)", f"var = (X - mean).square().mean({dims}, keepdim=True)"]


def _batchnorm(case: Case, check: Check | None, gpu: bool) -> Body:
    affine = ["weight", "bias"] * case["affine"]
    running = ["running_mean", "running_var"] * case["running_stats"]
    training, momentum, shape = case["mode"] == "train", case["momentum"], case["shape"]
    before, after = _backward(["x", *affine]) if case["backward"] else ([], [])
    arguments = ", ".join(("x", *(running or ["None"] * 2), *(affine or ["None"] * 2)))
    options = f"training={training}, momentum={momentum!r}, eps={case['eps']!r}"
    call = ["output = torch.nn.functional.batch_norm(", f"    {arguments}, {options}", ")", *after]
    inputs = script_inputs.batchnorm(case) + before
    if check is None:
        return Body(inputs, call, [], [])
    name, each = check.name, f".view(-1{', 1' * (len(shape) - 2)})"
    if name == "layout":
        turned = ".movedim(1, -1)" * (case["layout"] == "channels_last")
        return Body(
            inputs, call, [], _require(f"output{turned}.is_contiguous()", "the output lost the layout")
        )
    if name not in ("output", *running, *_GRADIENTS[: (1 + len(affine)) * case["backward"]]):
        raise _unknown(case)
    statistics = _moments(case) if training else [f"mean, var = RUNNING_MEAN{each}, RUNNING_VAR{each}"]
    if name in running:
        count = math.prod(shape) // shape[1]
        batch = "mean.flatten()" if name == "running_mean" else f"var.flatten() * {count} / {count - 1}"
        formula = (
            f"(1 - {momentum!r}) * {name.upper()} + {momentum!r} * {batch}" if training else name.upper()
        )
        reference = [*_widened(["x", *running]), *statistics, f"true = {formula}"]
        # Each call of a loop starts from the same statistics.
        call.insert(0, f"{name}.copy_({name.upper()})")
    else:
        formula = f"(X - mean) / (var + {case['eps']!r}).sqrt()" + f" * WEIGHT{each} + BIAS{each}" * bool(
            affine
        )
        wide = _widened(["x", *affine, *running * (not training)])
        reference = [*wide, *_wants_gradient(name), *statistics, *_truth(name, formula)]
    dtype = "dtype" if name in ("output", "grad_input") else script_inputs.parameter_dtype(case)
    return Body(inputs, call, reference, _compare(case, check, name, dtype))


def _batchnorm_stats(case: Case, check: Check | None, gpu: bool) -> Body:
    eps, dtype = repr(case["eps"]), "torch.float64" if case["dtype"] == "float64" else "torch.float32"
    call = [f"got_mean, got_invstd = torch.batch_norm_stats(x, {eps})"]
    if not gpu:
        call = [
            f"running = torch.zeros(2, {case['shape'][1]}, dtype={dtype})",
            "got_mean, got_var = torch.batch_norm_update_stats(x, running[0], running[1], 0.0)",
            f"got_invstd = (got_var + {eps}).rsqrt()",
        ]
    inputs = script_inputs.batchnorm_stats(case)
    if check is None:
        return Body(inputs, call, [], [])
    formulas = {"mean": "mean.flatten()", "invstd": f"(var.flatten() + {eps}).rsqrt()"}
    if check.name not in formulas:
        raise _unknown(case)
    reference = [*_widened(["x"]), *_moments(case), f"true = {formulas[check.name]}"]
    return Body(inputs, call, reference, _compare(case, check, f"got_{check.name}", dtype))


def _conv(case: Case, check: Check | None, gpu: bool) -> Body:
    g, leaves = Geometry.of(case), ["x", "weight", *["bias"] * case["bias"]]
    before, after = _backward(leaves) if case["mode"] == "train" else ([], [])
    options = f"stride={g.stride}, padding={g.padding}, dilation={g.dilation}, groups={g.groups}"
    extra = f", output_padding={g.output_padding}"
    arguments = f"    {', '.join(leaves)}, {options}{extra * g.transposed}"
    call = [f"output = torch.nn.functional.{conv_function(case)}(", arguments, ")", *after]
    inputs = script_inputs.conv(case) + before
    if check is None:
        return Body(inputs, call, [], [])
    if check.name not in ("output", *_GRADIENTS[: len(leaves) * bool(after)]):
        raise _unknown(case)
    bias = "BIAS" if case["bias"] else None
    reference = [
        *_widened(leaves),
        *_wants_gradient(check.name),
        f"shape = dict({options}{extra})",
        *_truth(check.name, f"torch.convolution(X, WEIGHT, {bias}, transposed={g.transposed}, **shape)"),
    ]
    return Body(inputs, call, reference, _compare(case, check, check.name, "dtype"))


def _eig_errors(n: int) -> dict[str, list[str]]:
    """Each check's error, of the matrix `A`, the eigenvalues `L` and the eigenvectors `V`."""
    shifted = f"A - value[..., None, None] * torch.eye({n})"
    return {
        "residual": ["error = (norm(A @ V - V * L[..., None, :], 1) / norm(A, 1) / norm(V, 1)).max()"],
        "orthogonality": [f"error = norm(V.mH @ V - torch.eye({n}), 1).max()"],
        "unit_vectors": ["error = (V.norm(dim=-2) - 1).abs().max()"],
        "eigenvalues": [
            "# A true eigenvalue makes A - value * I singular.",
            f"gaps = [norm({shifted}, -2) for value in L.nan_to_num(1e30).unbind(-1)]",
            "error = (torch.stack(gaps) / norm(A)).max()",
        ],
        "complete": [
            "first = (L.sum(-1) - A.diagonal(0, -2, -1).sum(-1)).abs() / norm(A)",
            "second = (L.square().sum(-1) - (A * A.mT).sum((-2, -1))).abs() / norm(A) ** 2 / 2",
            "error = torch.maximum(first, second).max()  # against the traces of A and A @ A",
        ],
    }


def _eig(case: Case, check: Check | None, gpu: bool) -> Body:
    hermitian, vectors = case.op.endswith("h"), "vals" not in case.op
    call = [f"values{', vectors' * vectors} = torch.linalg.{case.op}(x{'.cpu()' * (case['via'] == 'cpu')})"]
    if case["values"] == "nan" or case.get("data"):
        refusal = ["    if x.isfinite().all() or not ('NaN' in str(error) or 'converge' in str(error)):"]
        call = ["try:", f"    {call[0]}", "except RuntimeError as error:", *refusal, "        raise"]
        call.append("    raise SystemExit(0) from None  # refusing a NaN is right")
    inputs = script_inputs.eig(case)
    if check is None:
        return Body(inputs, call, [], [])
    name = check.name
    if _malformed(check) and name in ("eigenvalues", *["eigenvectors"] * vectors):
        dtype = "torch.promote_types(dtype, torch.complex64)"
        if hermitian:
            dtype = "x.real.dtype" if name == "eigenvalues" else "dtype"
        shape = "x.shape[:-1]" if name == "eigenvalues" else "x.shape"
        return Body(inputs, call, [], _form(name, name.removeprefix("eigen"), shape, dtype))
    if name == "nan_in_nan_out":
        return Body(
            inputs, call, [], _require("(~values.isfinite()).any()", "a NaN matrix gave finite values")
        )
    errors = _eig_errors(case["shape"][-1])
    if name not in errors:
        raise _unknown(case)
    reference = ["norm = torch.linalg.matrix_norm", 'A = x.to("cpu", torch.complex128, copy=True)']
    if hermitian and case.get("data"):
        reference.append("A = A.tril() + A.tril(-1).mH  # only the lower triangle is read")
    lines = ["L = values.to(A)", *["V = vectors.to(A)"] * vectors, *errors[name]]
    complaint = _require(f"error <= {_tolerance(check, repr(LOOSE))}", f"{name} is off by {{error:.3g}}")
    return Body(inputs, call, reference, lines + complaint)


def _unknown(case: Case) -> LabError:
    return LabError(f"the finding names a check that this {case.op} case does not have")


_FAMILIES: dict[str, Callable[[Case, Check | None, bool], Body]] = {
    "batchnorm": _batchnorm,
    "batchnorm_stats": _batchnorm_stats,
    "conv": _conv,
    **dict.fromkeys(("eig", "eigvals", "eigh", "eigvalsh"), _eig),
}


def body(case: Case, check: Check | None, gpu: bool) -> Body:
    """A check's name enters the source only once it has matched one of the operator's own."""
    if case.op not in _FAMILIES:
        raise LabError(f"there is no script for {case.op}; choose a finding of {', '.join(_FAMILIES)}")
    return _FAMILIES[case.op](case, check, gpu)
