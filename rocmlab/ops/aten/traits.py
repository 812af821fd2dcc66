"""What the recorder needs to know of an operator, worked out once from its schema and its name."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rocmlab.ops.aten.arguments import Arguments
from rocmlab.ops.aten.judge import why_unjudged
from rocmlab.ops.aten.judged_forms import MEANINGFUL_OUTPUTS
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import Named

# They compute nothing.
_PASSIVE = (
    r"(new_)?empty\w*|_?resize\w*|set_|_unsafe_view|unsafe_(split|chunk)\w*|_reshape_alias|lift\w*|sym_\w+"
    r"|record_stream|is_(pinned|same_size|set_to|contiguous)|_pin_memory|_has_\w+|_fused_sdp_choice|_use_\w+"
    r"|_efficientzerotensor|_assert_tensor_metadata"
)
_PLAIN_VIEWS = (
    r"_?(unsafe_)?view|_reshape_alias|t|transpose|permute|detach|alias|(un)?squeeze|(new_)?empty\w*"
)
_POINTWISE = (
    r"_to_copy|clone|copy|fill|zero|(new_)?(zeros|ones|full)|(zeros|ones|full|rand(n|int)?)_like|rand(n|int)?|random|normal|uniform"
    r"|bernoulli|native_dropout|masked_fill|where|lerp|floor_divide|rsub|_fused_(adamw?|sgd|adagrad)"
    r"|(gelu|silu|mish|elu|relu|leaky_relu|threshold|softplus|hard\w+|sigmoid|tanh)(_backward)?"
)
_OVERWRITES = r"copy|fill|zero|normal|uniform|bernoulli|random|exponential"
_SHAPE_ONLY = r"\w+_like|new_\w+"
_MOVES = r"_to_copy|clone|copy|cat|stack|index(_select|_copy|_put)?|repeat|flip|roll|\w*pad\w*|_pin_memory"
# They can take a NaN out on purpose.
_CLEANS = r"nan\w+|where|masked_(fill|select|scatter)|index\w*|gather|scatter|f(max|min)|tri[lu]"
_TESTS = r"is(nan|inf|finite|posinf|neginf|close)|eq|ne|lt|le|gt|ge|equal"
_DIVIDES = r"rsqrt|reciprocal|div"
_WITH_STATISTICS = r"(native|cudnn|miopen)_(batch|layer|group)_norm|_scaled_dot_product_\w+_attention"
# Each number of these operators' inputs has a part in the output, so a NaN among them must show there.
_SOLVES = (
    r"_?linalg_(eigh?|eigvals|svd|det|slogdet|qr|inv_ex|solve_ex|lu_factor_ex|lu|cholesky_ex|lstsq|pinv)"
    r"|geqrf"
)
_KEEPS_NAN = (
    r"b?mm|mv|dot|sum|mean|prod|cumsum|var|std|_(log_)?softmax|native_(layer|group)_norm|_fft_\w+"
    r"|add|sub|mul|div|neg|abs|exp|log|sin|cos|tanh|sigmoid|r?sqrt|relu|gelu|silu|mish|softplus"
)
_SCALER = "_amp_foreach_non_finite_check_and_unscale"
_WHOLE_LISTS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")
_STATISTICS = ("running_mean", "running_var")  # batch norm's schemas do not say that they are written


def _has_kernel(function: Any, key: str) -> bool:
    name = function.name()
    return bool(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def _counting_versions(run: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator whose inner calls raise a tensor's version, which a mode would turn off."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return run(*args, **kwargs)


class Traits:
    def __init__(self, function: Any) -> None:
        schema, tags = function._schema, {tag.name for tag in function.tags}
        self.function, self.run, self.label = function, function._op, str(function)
        space, self.name, self.overload = self.label.split(".")
        self.is_aten = space == "aten"
        self.stem = stem = self.name.removeprefix("_foreach_").rstrip("_") if self.is_aten else ""

        def named(pattern: str) -> bool:
            return bool(re.fullmatch(pattern, stem))

        # Above autograd it would have arrived in parts. Inference mode has no autograd to take it apart.
        self.composite = _has_kernel(function, "CompositeImplicitAutograd") and not any(
            _has_kernel(function, f"CompositeExplicitAutograd{kind}") for kind in ("", "NonFunctional")
        )
        self.own_kernels = {
            key.lower() for key in ("CPU", "CUDA") if self.composite and _has_kernel(function, key)
        }
        has_tensors = any("Tensor" in str(one.type) for one in (*schema.arguments, *schema.returns))
        no_numbers = space in ("prim", "profiler") or not has_tensors
        self.passive = function.is_view or "inplace_view" in tags or named(_PASSIVE) or no_numbers
        self.leaves_no_work = named(_PLAIN_VIEWS) or no_numbers  # for the backward pass
        self.is_collective = "c10d" in space  # its tensors are not ready when it returns

        self.arguments = arguments = list(schema.arguments)
        self.names = [one.name for one in arguments]
        self.defaults = {one.name: one.default_value for one in arguments if one.has_default_value()}
        self.keywords = {one.name for one in arguments if one.kwarg_only}
        marked = [one.name for one in arguments if one.alias_info and one.alias_info.is_write]
        self.outs = [name for name in marked if name in self.keywords]
        self.mutates = bool(marked) or self.is_collective
        if marked and not _has_kernel(function, "ADInplaceOrView"):
            self.run = functools.partial(_counting_versions, function._op)
        hidden = _STATISTICS if named(r"\w+_batch_norm") else ()
        self.writes = [*marked, *(name for name in hidden if name in self.names)]
        # Numbers that are data, and not a size or a choice, do not make a call distinct.
        self.is_data = [bool(re.search("Tensor|number|float|Generator", str(one.type))) for one in arguments]
        self.meaningful = MEANINGFUL_OUTPUTS.get(self.name)
        self.mask = next((name for name in self.names if name.endswith(("output_mask", "input_mask"))), "")
        flat = all(str(one.type) == "Tensor" for one in schema.returns) and not (self.outs or self.meaningful)
        # The mask's place among the arguments, if it alone picks the results.
        self.mask_at = self.names.index(self.mask) if self.mask and flat else 0

        self.lists = self.name.startswith("_foreach_") or named(r"_fused_(adamw?|sgd|adagrad)")
        self.pointwise = "pointwise" in tags or named(_POINTWISE) or self.lists
        self.pointwise &= self.name not in _WHOLE_LISTS
        self.random = "nondeterministic_seeded" in tags
        self.overwrites, self.shape_only, self.moves = named(_OVERWRITES), named(_SHAPE_ONLY), named(_MOVES)
        self.cleans, self.tests, self.divides = named(_CLEANS), named(_TESTS), named(_DIVIDES)
        self.saturates = stem == "exp"  # 1 / (1 + exp(x)) is right even where exp(x) overflows
        self.has_statistics = named(_WITH_STATISTICS) and not self.outs
        self.solves = named(_SOLVES)
        self.keeps_nan = self.solves or (named(_KEEPS_NAN) and not self.lists)
        self.is_scaler = stem == _SCALER
        self.prints = stem == "_local_scalar_dense"
        self.reads_back = named("_local_scalar_dense|_to_copy|copy")  # perhaps to the CPU
        self.unjudged = why_unjudged(self.label) if self.is_aten else "it is not an ATen operator"
        if named(r"_amp_\w+"):
            self.unjudged = "it is the loss scaler's own"

    def bound(self, args: Any, kwargs: Any) -> Named:
        """By name, without the defaults."""
        return {**dict(zip(self.names, args)), **kwargs}

    def unbound(self, given: Named) -> Arguments:
        positional = tuple(value for name, value in given.items() if name not in self.keywords)
        return Arguments(positional, {name: value for name, value in given.items() if name in self.keywords})

    def results(self, given: Named, output: Any) -> list[Any]:
        """The tensors that it has computed, without scratch. Their places are kept, so some may be None."""
        if output is None:
            return tensors_in([given.get(name) for name in self.writes])
        if not isinstance(output, (tuple, list)):
            return [output]
        if self.mask:
            output = [one if asked else None for one, asked in zip(output, given[self.mask])]
        nested = any(isinstance(one, list) for one in output)
        return tensors_in(output) if nested else list(output[: self.meaningful])

    def read(self, given: Named) -> list[Any]:
        """The tensors whose numbers it uses."""
        if self.shape_only:
            return []
        unread = ("self", *self.outs) if self.overwrites and self.writes else self.outs
        return tensors_in([value for name, value in given.items() if name not in unread])

    def counted(self, given: Named) -> list[Any]:
        """Return the numbers that its result depends on.

        A solver for symmetric matrices reads one triangle.
        """
        tensors, choices = self.read(given), {**self.defaults, **given}
        if self.solves and ("UPLO" in choices or "upper" in choices):
            upper = choices.get("upper") or str(choices.get("UPLO")).upper() == "U"
            return [tensors[0].triu() if upper else tensors[0].tril()]
        return tensors


def tensors_in(values: Any) -> list[Any]:
    flat = (one for value in values for one in (value if isinstance(value, (list, tuple)) else (value,)))
    return [one for one in flat if isinstance(one, torch.Tensor)]


_USUAL_DECOMPOSITIONS: dict[str, Any] = {
    "linalg_eigvals": lambda a: torch.ops.aten._linalg_eigvals(a),
    "linalg_eigvalsh": lambda a, UPLO="L": torch.ops.aten._linalg_eigh(a, UPLO, False)[0],
    "linalg_svdvals": lambda a, driver=None: torch.ops.aten._linalg_svd(a, False, False, driver=driver)[1],
}


def call_decomposed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a composite operator, as the calls that it is made of."""
    usual = _USUAL_DECOMPOSITIONS.get(function.name().removeprefix("aten::"))
    learning = usual and torch.is_grad_enabled() and args[0].requires_grad
    if usual and not learning and torch.autograd.forward_ad._current_level < 0:
        return usual(*args, **kwargs)
    return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def usual_decomposition() -> Iterator[None]:
    """Outside inference mode they are taken apart at autograd's key, before a mode sees them."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in _USUAL_DECOMPOSITIONS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, functools.partial(call_decomposed, getattr(torch.ops.aten, name).default), key)
    try:
        yield
    finally:
        library._destroy()
