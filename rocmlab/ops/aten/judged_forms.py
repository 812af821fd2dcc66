"""What to judge in place of outputs that are not unique, or that are only scratch.

An eigenvector's sign is free, for example, so the product of the factors is judged. Repro scripts print the
functions that compute these forms.
"""

from __future__ import annotations

from typing import Any, Callable

from rocmlab.ops.aten.arguments import Arguments
from rocmlab.ops.aten.product_references import OFFSETS_POSITION, written_part
from rocmlab.ops.core.budget import wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.source import literals


def gram(vectors: Any) -> Any:
    """Return the vectors' inner products, plus 1 so that the zeros are judged on the scale of the ones."""
    return vectors.mH @ vectors + 1


def from_eigh(output: Any) -> Any:
    """Return the eigenvalues, the matrix that the factors multiply to, and the vectors' inner products."""
    values, vectors = map(wide, output)
    if not vectors.numel():
        return [values]
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH, gram(vectors)]


def spectrum(values: Any) -> Any:
    """Return the eigenvalues' real and imaginary parts, each sorted, since they come in any order."""
    return torch.view_as_real(wide(values)).sort(-2).values.flatten(-2)


def from_eig(output: Any, matrix: Any) -> Any:
    """Return the spectrum, the matrix plus the residual of the eigenpairs, and the vectors' norms."""
    values, vectors, a = *map(wide, output), wide(matrix).to(torch.complex128)
    return [spectrum(values), a + a @ vectors - vectors * values.unsqueeze(-2), vectors.norm(dim=-2)]


def from_svd(output: Any) -> Any:
    """Return the singular values, the matrix that the factors multiply to, and their inner products."""
    u, values, vh = map(wide, output)
    if not u.numel():
        return [values]
    rank = values.shape[-1]
    return [values, u[..., :rank] * values.unsqueeze(-2) @ vh[..., :rank, :], gram(u), gram(vh.mH)]


def from_qr(output: Any) -> Any:
    """Return the magnitudes of R, the matrix that the factors multiply to, and Q's inner products."""
    q, r = map(wide, output)
    return [r.abs(), q @ r, gram(q)] if q.numel() else [r.abs()]


def picked(output: Any, source: Any, dim: int, in_order: bool = True) -> Any:
    """Return the chosen values, and the elements of `source` that their indices point to.

    Among equal elements any index is right, so the indices themselves are not judged.
    """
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
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer"), 3),
    "_linalg_slogdet": 2,
}
# The function that gives the judged form, and its further arguments; {} is the first tensor.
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
ALWAYS_COMPLEX = ("linalg_eig", "linalg_eigvals", "_linalg_eigvals")  # their outputs are, whatever the input
# Where `return_inverse` and `return_counts` start among the positional arguments.
_FLAGS_POSITION = {"unique_consecutive": 1, "unique_dim_consecutive": 2, "_unique2": 2, "unique_dim": 3}
# Where `dim` stands among the positional arguments.
_DIM_POSITION = {"sort": 1, "mode": 1, "median": 1, "nanmedian": 1, "topk": 2, "kthvalue": 2}


def _asked_outputs(name: str, arguments: Arguments) -> str:
    """Return an expression for the outputs that `unique` was asked for. The CPU returns the others too."""
    flags = (*arguments.positional[_FLAGS_POSITION[name] :], False, False)
    outputs = ["output[0]"]
    if arguments.keywords.get("return_inverse", flags[0]):
        outputs.append("output[1]")
    if arguments.keywords.get("return_counts", flags[1]):
        outputs.append("output[2]")
    return f"[{', '.join(outputs)}]"


def judged_form(
    function: str, arguments: Arguments, first: str
) -> tuple[str, tuple[Callable[..., Any], ...]]:
    """Return the expression of `output` that is judged, and the functions that it needs.

    The expression is empty if the outputs are judged as they are. `first` names the call's first tensor.
    """
    _, name, overload = function.split(".")
    if name in MEANINGFUL_OUTPUTS:
        return f"output[:{MEANINGFUL_OUTPUTS[name]}]", ()
    if name in _FACTORS and first:
        helper, more = _FACTORS[name]
        return f"{helper.__name__}(output{more.format(first)})", (helper,)
    if offsets := arguments.positional[OFFSETS_POSITION[name] :][:1] if name in OFFSETS_POSITION else ():
        return f"written_part(output, {literals((*arguments.positional[:2], *offsets))})", (written_part,)
    if name in _FLAGS_POSITION:
        return _asked_outputs(name, arguments), ()
    has_no_indices = name.endswith("median") and overload == "default"
    if name in _DIM_POSITION and first and not has_no_indices and not arguments.keywords.get("stable"):
        rest = arguments.positional[_DIM_POSITION[name] :]
        dim = arguments.keywords.get("dim", rest[0] if rest else -1)
        in_order = rest[2] if name == "topk" and len(rest) > 2 else True
        in_order = bool(arguments.keywords.get("sorted", in_order))
        if isinstance(dim, int):
            return f"picked(output, {first}, {dim}, {in_order})", (picked,)
    return "", ()
