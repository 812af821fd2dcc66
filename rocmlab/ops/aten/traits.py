"""What the recorder needs to know of an ATen operator: its traits, and how to take a composite one apart."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rocmlab.ops.aten.arguments import Arguments
from rocmlab.ops.aten.judge import ADDS_INPUT, why_unjudged
from rocmlab.ops.aten.judged_forms import MEANINGFUL_OUTPUTS
from rocmlab.ops.aten.product_references import OFFSETS_POSITION, written_part
from rocmlab.ops.aten.rnn_references import LAYER_REFERENCES
from rocmlab.ops.core.custom_operators import package_of
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named

# Each pattern matches whole stems: names without `_foreach_`, and without an in-place form's underscore.
# These compute nothing.
_PASSIVE = (
    r"(new_)?empty\w*|_?resize\w*|set_|_unsafe_view|unsafe_(split|chunk)\w*|_reshape_alias|lift\w*|sym_\w+"
    r"|record_stream|is_(pinned|same_size|set_to|contiguous)|_pin_memory|_has_\w+|_fused_sdp_choice|_use_\w+"
    r"|_efficientzerotensor|_assert_tensor_metadata"
)
# These leave no arithmetic for the backward pass either.
_PLAIN_VIEWS = (
    r"_?(unsafe_)?view|_reshape_alias|t|transpose|permute|detach|alias|(un)?squeeze|(new_)?empty\w*"
)
# These work element by element, though torch's tags may not say so.
_POINTWISE = (
    r"_to_copy|clone|copy|fill|zero|(new_)?(zeros|ones|full)|(zeros|ones|full|rand(n|int)?)_like|rand(n|int)?|random|normal|uniform"
    r"|bernoulli|native_dropout|masked_fill|where|lerp|floor_divide|rsub|_fused_(adamw?|sgd|adagrad)"
    r"|(gelu|silu|mish|elu|relu|leaky_relu|threshold|softplus|hard\w+|sigmoid|tanh)(_backward)?"
)
# These replace all of `self`, without reading it.
_OVERWRITES = r"copy|fill|zero|normal|uniform|bernoulli|random|exponential"
# These use only the shape of their tensor.
_SHAPE_ONLY = r"\w+_like|new_\w+"
# These only copy numbers from one place to another.
_MOVES = r"_to_copy|clone|copy|cat|stack|index(_select|_copy|_put)?|repeat|flip|roll|\w*pad\w*|_pin_memory"
# These can take a NaN out on purpose.
_CLEANS = r"nan\w+|where|masked_(fill|select|scatter)|index\w*|gather|scatter|f(max|min)|tri[lu]"
# These ask a question about their input.
_TESTS = r"is(nan|inf|finite|posinf|neginf|close)|eq|ne|lt|le|gt|ge|equal"
_DIVIDES = r"rsqrt|reciprocal|div"
# These return statistics for the backward pass, after their real output.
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
_TORCHS_NAMESPACES = (
    r"aten|(debug|rng)?prims?|profiler|_?quantiz\w+|_?inductor\w*|mkl\w*|onednn|prepacked|sparse|symm_mem|fsdp"
    r"|_dtensor|export|onnx\w*|static_runtime|flex_lib"
)
_SCALER = "_amp_foreach_non_finite_check_and_unscale"
# These take lists of tensors too, but reduce each tensor.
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
    """The facts about one operator, worked out once from its schema and its name."""

    is_custom = False  # a library or the program has added it

    def __init__(self, function: Any) -> None:
        self.function, self.run, self.label = function, function._op, str(function)
        namespace, self.name, self.overload = self.label.split(".")
        self.is_aten = namespace == "aten"
        self.is_collective = "c10d" in namespace  # its tensors are not ready when it returns
        self.is_custom = not (self.is_collective or re.fullmatch(_TORCHS_NAMESPACES, namespace))
        self.owner = package_of(function) if self.is_custom else ""
        self.stem = self.name.removeprefix("_foreach_").rstrip("_") if self.is_aten else ""
        tags = {tag.name for tag in function.tags}
        self._read_kernels(namespace, tags)
        self._read_schema()
        self._classify(tags)

    def _is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self.stem))

    def _read_kernels(self, namespace: str, tags: set[str]) -> None:
        """Work out whether the operator computes anything, and whether it is made of other operators."""
        function, schema = self.function, self.function._schema
        # Above autograd a composite operator would have arrived in parts. Inference mode has no autograd to
        # take it apart.
        self.composite = _has_kernel(function, "CompositeImplicitAutograd") and not any(
            _has_kernel(function, f"CompositeExplicitAutograd{kind}") for kind in ("", "NonFunctional")
        )
        # The devices on which a composite operator has a kernel of its own all the same.
        self.own_kernels = {
            key.lower() for key in ("CPU", "CUDA") if self.composite and _has_kernel(function, key)
        }
        has_tensors = any("Tensor" in str(value.type) for value in (*schema.arguments, *schema.returns))
        no_numbers = namespace in ("prim", "profiler") or not has_tensors
        self.passive = function.is_view or "inplace_view" in tags or self._is_named(_PASSIVE) or no_numbers
        self.leaves_no_work = self._is_named(_PLAIN_VIEWS) or no_numbers  # for the backward pass

    def _read_schema(self) -> None:
        """Work out the arguments' names and defaults, which of them are written, and which outputs count."""
        function, schema = self.function, self.function._schema
        self.arguments = arguments = list(schema.arguments)
        self.names = [argument.name for argument in arguments]
        self.defaults = {arg.name: arg.default_value for arg in arguments if arg.has_default_value()}
        self.keywords = {argument.name for argument in arguments if argument.kwarg_only}
        # Numbers that are data, and not a size or a choice, do not make a call distinct.
        self.is_data = [bool(re.search("Tensor|number|float|Generator", str(arg.type))) for arg in arguments]

        marked = [arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write]
        self.outs = [name for name in marked if name in self.keywords]
        self.mutates = bool(marked) or self.is_collective
        if marked and not _has_kernel(function, "ADInplaceOrView"):
            self.run = functools.partial(_counting_versions, function._op)
        self.writes = marked
        if self._is_named(r"\w+_batch_norm"):
            self.writes = [*marked, *(name for name in _STATISTICS if name in self.names)]

        self.meaningful = MEANINGFUL_OUTPUTS.get(self.name)
        # The argument that says which of a backward kernel's outputs are wanted.
        self.mask = next((name for name in self.names if name.endswith(("output_mask", "input_mask"))), "")
        flat = all(str(value.type) == "Tensor" for value in schema.returns) and not (
            self.outs or self.meaningful
        )
        # The mask's place among the arguments, if it alone picks the results.
        self.mask_at = self.names.index(self.mask) if self.mask and flat else 0

    def _classify(self, tags: set[str]) -> None:
        """Work out what kind of arithmetic the operator does, mostly from the patterns above."""
        named = self._is_named
        self.lists = self.name.startswith("_foreach_") or named(r"_fused_(adamw?|sgd|adagrad)")
        self.pointwise = (
            "pointwise" in tags or named(_POINTWISE) or self.lists
        ) and self.name not in _WHOLE_LISTS
        self.random = "nondeterministic_seeded" in tags and self.name not in LAYER_REFERENCES
        self.adds_input = named(ADDS_INPUT)
        self.is_tf32_by_default = named(r"_?convolution(_backward)?") or self.name in LAYER_REFERENCES
        self.is_grouped = self.name in OFFSETS_POSITION
        self.overwrites = named(_OVERWRITES)
        self.shape_only = named(_SHAPE_ONLY)
        self.moves = named(_MOVES)
        self.cleans = named(_CLEANS)
        self.tests = named(_TESTS)
        self.divides = named(_DIVIDES)
        self.saturates = self.stem == "exp"  # 1 / (1 + exp(x)) is right even where exp(x) overflows
        self.has_statistics = named(_WITH_STATISTICS) and not self.outs
        self.solves = named(_SOLVES)
        self.keeps_nan = self.solves or (named(_KEEPS_NAN) and not self.lists)
        self.is_scaler = self.stem == _SCALER
        self.returns_python_number = (
            self.stem == "_local_scalar_dense"
        )  # it gives the program a Python number
        self.reads_back = named("_local_scalar_dense|_to_copy|copy")  # it may copy numbers to the CPU
        if not self.is_aten:
            self.unjudged = "" if self.is_custom else "it is not an ATen operator"
        elif named(r"_amp_\w+"):
            self.unjudged = "it is the loss scaler's own"
        else:
            self.unjudged = why_unjudged(self.label)

    def by_name(self, args: Any, kwargs: Any) -> Named:
        """Return a call's arguments by name, without the defaults."""
        return {**dict(zip(self.names, args)), **kwargs}

    def as_arguments(self, arguments: Named) -> Arguments:
        """Split arguments by name into the positional ones and the keywords again."""
        positional = tuple(value for name, value in arguments.items() if name not in self.keywords)
        return Arguments(
            positional, {name: value for name, value in arguments.items() if name in self.keywords}
        )

    def results(self, arguments: Named, output: Any) -> list[Any]:
        """Return the tensors that a call has computed, without scratch.

        Their places among the outputs are kept, so some may be None.
        """
        if output is None:
            return tensors_in([arguments.get(name) for name in self.writes])
        # Reading the offsets waits for the GPU, which would break the capture of a graph.
        if self.is_grouped and not (output.is_cuda and torch.cuda.is_current_stream_capturing()):
            return [written_part(output, arguments["self"], arguments["mat2"], arguments.get("offs"))]
        if not isinstance(output, (tuple, list)):
            return [output]
        if self.mask:
            output = [item if asked else None for item, asked in zip(output, arguments[self.mask])]
        nested = any(isinstance(item, list) for item in output)
        return tensors_in(output) if nested else list(output[: self.meaningful])

    def tensors_read(self, arguments: Named) -> list[Any]:
        """Return the tensors whose numbers a call uses."""
        if self.shape_only:
            return []
        skips_self = (self.overwrites and self.writes) or (self.adds_input and arguments.get("beta") == 0)
        unread = ("self", *self.outs) if skips_self else self.outs
        return tensors_in([value for name, value in arguments.items() if name not in unread])

    def numbers_used(self, arguments: Named) -> list[Any]:
        """Return the numbers that a call's result depends on.

        They are those of `read`, but a solver for symmetric matrices uses only one triangle.
        """
        tensors, choices = self.tensors_read(arguments), {**self.defaults, **arguments}
        if self.solves and ("UPLO" in choices or "upper" in choices):
            upper = choices.get("upper") or str(choices.get("UPLO")).upper() == "U"
            return [tensors[0].triu() if upper else tensors[0].tril()]
        return tensors


def tensors_in(values: Any) -> list[Any]:
    """Return the tensors among these values, and in those of them that are lists."""
    flat = (item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


# torch takes these operators apart differently while a dispatch mode is on. It cannot know that the mode
# wants no gradient, so it has them compute the vectors too, with another kernel. This is their usual way.
_USUAL_DECOMPOSITIONS: dict[str, Any] = {
    "linalg_eigvals": lambda a: torch.ops.aten._linalg_eigvals(a),
    "linalg_eigvalsh": lambda a, UPLO="L": torch.ops.aten._linalg_eigh(a, UPLO, False)[0],
    "linalg_svdvals": lambda a, driver=None: torch.ops.aten._linalg_svd(a, False, False, driver=driver)[1],
}


def call_decomposed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a composite operator, as the calls that it is made of when no dispatch mode is on."""
    usual = _USUAL_DECOMPOSITIONS.get(function.name().removeprefix("aten::"))
    learning = usual and torch.is_grad_enabled() and args[0].requires_grad
    if usual and not learning and torch.autograd.forward_ad._current_level < 0:
        return usual(*args, **kwargs)
    return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def usual_decomposition() -> Iterator[None]:
    """Keep the operators above to their usual parts, within this block.

    Outside inference mode they are taken apart at autograd's key, before a mode sees them.
    """
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in _USUAL_DECOMPOSITIONS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, functools.partial(call_decomposed, getattr(torch.ops.aten, name).default), key)
    try:
        yield
    finally:
        library._destroy()
