"""What to judge in place of outputs that are not unique, or that are only scratch. Scripts print these."""

from __future__ import annotations

from typing import Any, Callable

from rocmlab.ops.aten.arguments import Arguments
from rocmlab.ops.core.budget import wide
from rocmlab.ops.core.lazy import torch


def gram(vectors: Any) -> Any:
    """Plus 1, so that its zeros are judged on the scale of its ones."""
    return vectors.mH @ vectors + 1


def from_eigh(output: Any) -> Any:
    values, vectors = map(wide, output)
    return (
        [values, vectors * values.unsqueeze(-2) @ vectors.mH, gram(vectors)] if vectors.numel() else [values]
    )


def spectrum(values: Any) -> Any:
    """Eigenvalues come in any order."""
    return torch.view_as_real(wide(values)).sort(-2).values.flatten(-2)


def from_eig(output: Any, matrix: Any) -> Any:
    values, vectors, a = *map(wide, output), wide(matrix).to(torch.complex128)
    return [spectrum(values), a + a @ vectors - vectors * values.unsqueeze(-2), vectors.norm(dim=-2)]


def from_svd(output: Any) -> Any:
    u, values, vh = map(wide, output)
    if not u.numel():
        return [values]
    rank = values.shape[-1]
    return [values, u[..., :rank] * values.unsqueeze(-2) @ vh[..., :rank, :], gram(u), gram(vh.mH)]


def from_qr(output: Any) -> Any:
    q, r = map(wide, output)
    return [r.abs(), q @ r, gram(q)] if q.numel() else [r.abs()]


def picked(output: Any, source: Any, dim: int, in_order: bool = True) -> Any:
    """Among equal elements any index is right, so judge what the indices point to."""
    values, indices, source = (t.detach().cpu().reshape(t.shape or 1) for t in (*output, source))
    if values.numel() != indices.numel() or not source.numel():
        return output
    sizes = [*source.shape]
    sizes[dim] = -1
    both = [values.reshape(sizes), source.gather(dim, indices.reshape(sizes))]
    return both if in_order else [t.sort(dim).values for t in both]


# The number of outputs that mean something. The rest are for the backward pass, and differ between devices.
MEANINGFUL_OUTPUTS = {
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss", "miopen_ctc_loss", "log_sigmoid_forward"), 1),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "_embedding_bag"), 1),
    **dict.fromkeys(("_embedding_bag_forward_only", "_linalg_det", "_linalg_solve_ex", "linalg_lstsq"), 1),
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm", "native_batch_norm"), 1),
    **dict.fromkeys(("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"), 1),
    **dict.fromkeys(("_batch_norm_with_update", "_batch_norm_no_update", "_fused_rms_norm"), 1),
    **{f"_scaled_dot_product_{name}_attention": 1 for name in ("flash", "efficient", "cudnn")},
    "_scaled_dot_product_efficient_attention_backward": 3,
    "_linalg_slogdet": 2,
}
_FACTORS: dict[str, tuple[Callable[..., Any], str]] = {
    "_linalg_eigh": (from_eigh, ""),
    "linalg_eigh": (from_eigh, ""),
    "linalg_eig": (from_eig, ", {}"),
    "linalg_eigvals": (spectrum, ""),
    "_linalg_eigvals": (spectrum, ""),
    "_linalg_svd": (from_svd, ""),
    "linalg_svd": (from_svd, ""),
    "linalg_qr": (from_qr, ""),
}
ALWAYS_COMPLEX = ("linalg_eig", "linalg_eigvals", "_linalg_eigvals")  # whatever the input
_FLAGS_POSITION = {"unique_consecutive": 1, "unique_dim_consecutive": 2, "_unique2": 2, "unique_dim": 3}
_DIM_POSITION = {"sort": 1, "mode": 1, "median": 1, "nanmedian": 1, "topk": 2, "kthvalue": 2}


def judged_form(function: str, given: Arguments, first: str) -> tuple[str, tuple[Callable[..., Any], ...]]:
    """An expression of `output`, and the functions that it needs. `first` names the first tensor."""
    _, name, overload = function.split(".")
    if name in MEANINGFUL_OUTPUTS:
        return f"output[:{MEANINGFUL_OUTPUTS[name]}]", ()
    if name in _FACTORS and first:
        helper, more = _FACTORS[name]
        return f"{helper.__name__}(output{more.format(first)})", (helper,)
    if name in _FLAGS_POSITION:  # the CPU returns the others too
        flags = (*given.positional[_FLAGS_POSITION[name] :], False, False)
        wanted = [
            given.keywords.get(key, flag) for key, flag in zip(("return_inverse", "return_counts"), flags)
        ]
        return f"[{', '.join(f'output[{at}]' for at, flag in enumerate((True, *wanted)) if flag)}]", ()
    whole = name.endswith("median") and overload == "default"
    if name in _DIM_POSITION and first and not whole and not given.keywords.get("stable"):
        rest = given.positional[_DIM_POSITION[name] :]
        dim = given.keywords.get("dim", (*rest, -1)[0])
        in_order = bool(given.keywords.get("sorted", rest[2] if name == "topk" and len(rest) > 2 else True))
        if isinstance(dim, int):
            return f"picked(output, {first}, {dim}, {in_order})", (picked,)
    return "", ()
