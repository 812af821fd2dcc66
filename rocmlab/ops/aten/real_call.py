"""A call that a program really made: its record, its preparation for the judge, and who is to blame."""

from __future__ import annotations

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Callable

from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.ops.aten import judge, operator
from rocmlab.ops.aten.rnn_references import LAYER_REFERENCES
from rocmlab.ops.aten.to_case import NoCase, similar_case
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core import general_judge, hardware
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall
from rocmlab.ops.core.real_calls import MOST_UNCUT, TOO_LARGE, Named, allows_tf32, products_allow_tf32

_MISUSE = re.compile(
    r"device-side assert|out of (bounds|range)|same device|same dtype|should be the same|LinAlgError"
)


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a tensor, or to each tensor in a nested list. Other values stay as they are."""
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(item, change) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class RealCall:
    """One ATen call that a program made, or a slice of one, with its real tensors."""

    traits: Traits
    before: Named  # the arguments by name, with copies of those that the call overwrites
    after: Named  # the arguments that the operator is really given, and so as it leaves them
    output: Any = None
    whole: bool = True  # False for a slice

    @property
    def results(self) -> list[Any]:
        """The tensors that the call has computed."""
        return self.traits.results(self.after, self.output)

    @property
    def elements(self) -> int:
        """The number of elements in its largest tensor."""
        tensors = tensors_in([*self.before.values(), *self.results])
        return max((tensor.numel() for tensor in tensors), default=0)

    @property
    def overwritten(self) -> dict[int, Any]:
        """The inputs that lie in the memory that the call writes, by `id`."""
        written = tensors_in([self.after.get(name) for name in self.traits.writes])
        storages = {tensor.untyped_storage().data_ptr() for tensor in written}
        lost = self.traits.tensors_read(self.after)
        return {id(t): t for t in lost if t.untyped_storage().data_ptr() in storages}

    def with_output(self, output: Any) -> RealCall:
        """Return this call with its output.

        A slice that was cut before the call has its results in its own arguments, which the call wrote.
        """
        if self.whole:
            return replace(self, output=output)
        return replace(self, output=None if output is None else self.after[self.traits.writes[0]])

    def with_saved_inputs(self) -> RealCall:
        """Return this call with copies of the inputs that it will overwrite.

        Use it before the operator runs.
        """
        copies = {key: tensor.clone() for key, tensor in self.overwritten.items()}
        before = {n: map_tensors(value, lambda t: copies.get(id(t), t)) for n, value in self.after.items()}
        return replace(self, before=before)


def named_tensors(real: RealCall, arguments: Named) -> Named:
    """Return the tensors among `arguments`, by the names that the call's case gives them."""
    leaves = (leaf for leaf in real.traits.as_arguments(arguments).leaves() if torch.is_tensor(leaf))
    return {f"t{number}": tensor.detach() for number, tensor in enumerate(leaves)}


def prepare_real_call(real: RealCall, device: torch.device) -> PreparedCall:
    """Return the call as one of the operator `aten`, with its real inputs, or raise Unjudged."""
    if real.elements > MOST_UNCUT:
        raise Unjudged(TOO_LARGE)
    try:
        case = similar_case(
            real.traits.function, real.traits.as_arguments(real.before), device, measured=False
        )
        tensors = named_tensors(real, real.before)
        prepared = PreparedCall(case, operator.call(case), device, ExitStack(), tensors)
    except (NoCase, LabError) as reason:
        raise Unjudged(str(reason)) from None
    prepared.is_part, prepared.tf32 = not real.whole, _allows_for_tf32(real) and _uses_tf32(real, device)
    return prepared


def _allows_for_tf32(real: RealCall) -> bool:
    """Return whether it is known what TF32 does to this operator: it cuts the factors, and no more."""
    traits = real.traits
    return traits.adds_input or traits.is_grouped or traits.name in LAYER_REFERENCES


def _uses_tf32(real: RealCall, device: torch.device) -> bool:
    """Return whether the program lets a product compute in TF32, and the GPU can."""
    dtypes = {tensor.dtype for tensor in tensors_in(real.before.values())}
    if not (torch.float32 in dtypes and hardware.has_tf32(device)):
        return False
    if part := re.search("conv|rnn", real.traits.name):
        return allows_tf32(torch.backends.cudnn, part[0])
    return products_allow_tf32() and all(dtype.itemsize > 1 for dtype in dtypes)


def lowered_precision_reason(real: RealCall, device: torch.device, knows_tf32: bool) -> str:
    """Return how the program has asked for rougher arithmetic than the budget allows, if it has.

    A failed check then proves nothing. `knows_tf32` says that the judge has allowed for TF32 itself.
    """
    name = real.traits.name
    if not judge.PRODUCT_NAME.search(name):
        return ""
    dtypes = {tensor.dtype for tensor in tensors_in(real.before.values())}
    if not hardware.arch(device):
        parts = (getattr(torch.backends.mkldnn, part, None) for part in ("matmul", "conv", "rnn"))
        rough = any(getattr(part, "fp32_precision", "") in ("bf16", "tf32") for part in parts)
        return "the program allows 16-bit arithmetic in float32" if rough and torch.float32 in dtypes else ""
    if torch.float16 in dtypes and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return "the program allows sums in float16"
    return (
        "TF32 is allowed" if _uses_tf32(real, device) and not (knows_tf32 or _allows_for_tf32(real)) else ""
    )


def blame_exception(real: RealCall, device: torch.device, error: Exception) -> str:
    """Return what is to blame for a call's exception: `memory`, `script` or `kernel`.

    Where the message does not tell, the kernel is blamed only if the same call succeeds in float64 on the
    CPU.
    """
    message = one_line(error)
    if OUT_OF_MEMORY.search(message):
        return "memory"
    if _MISUSE.search(message):
        return "script"
    if judge.LIBRARY_FAILURE.search(message):
        return "kernel"
    if judge.NO_SUCH_KERNEL.search(message) or not real.traits.is_aten or real.traits.passive:
        return "script"
    try:
        if real.elements > MOST_UNCUT or real.traits.random:  # then only the shapes are checked
            on_meta = real.traits.as_arguments(real.before).map(
                lambda t: t.to("meta") if torch.is_tensor(t) else t
            )
            real.traits.function(*on_meta.positional, **on_meta.keywords)
        else:
            prepared = prepare_real_call(real, device)
            prepared.reference(general_judge.reference_inputs(prepared))
    except Exception:
        return "script"
    return "script" if real.traits.random else "kernel"
