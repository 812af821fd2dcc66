"""A program's real call, judged as any ATen call is; and whose fault it is when one raises."""

from __future__ import annotations

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Callable

from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.ops.aten import judge, operator
from rocmlab.ops.aten.judge import PRODUCT_NAME
from rocmlab.ops.aten.to_case import NoCase, similar_case
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core import general_judge, hardware
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import TOO_LARGE, WHOLE, Named, allows_tf32
from rocmlab.ops.core.prepared_call import PreparedCall

_MISUSE = re.compile(
    r"device-side assert|out of (bounds|range)|same device|same dtype|should be the same|LinAlgError"
)


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(one, change) for one in value])
    return change(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class RealCall:
    traits: Traits
    before: Named  # the arguments, with copies of those that the call overwrites
    after: Named
    output: Any = None
    whole: bool = True

    @property
    def results(self) -> list[Any]:
        return self.traits.results(self.after, self.output)

    @property
    def elements(self) -> int:
        """Of its largest tensor."""
        tensors = tensors_in([*self.before.values(), *self.results])
        return max((tensor.numel() for tensor in tensors), default=0)

    @property
    def overwritten(self) -> dict[int, Any]:
        """The inputs that it loses, by `id`: those in the memory that it writes."""
        written = tensors_in([self.after.get(name) for name in self.traits.writes])
        storages = {tensor.untyped_storage().data_ptr() for tensor in written}
        lost = self.traits.read(self.after)
        return {id(t): t for t in lost if t.untyped_storage().data_ptr() in storages}

    def returning(self, output: Any) -> RealCall:
        """A part that was cut before the call writes its results into its own arguments."""
        if self.whole:
            return replace(self, output=output)
        return replace(self, output=None if output is None else self.after[self.traits.writes[0]])

    def kept(self) -> RealCall:
        """Call this before the operator."""
        copies = {key: tensor.clone() for key, tensor in self.overwritten.items()}
        before = {n: map_tensors(value, lambda t: copies.get(id(t), t)) for n, value in self.after.items()}
        return replace(self, before=before)


def named_tensors(real: RealCall, given: Named) -> Named:
    """By the names that the call's case gives them."""
    leaves = (leaf for leaf in real.traits.unbound(given).leaves() if torch.is_tensor(leaf))
    return {f"t{at}": tensor.detach() for at, tensor in enumerate(leaves)}


def prepare_real_call(real: RealCall, device: torch.device) -> PreparedCall:
    if real.elements > WHOLE:
        raise Unjudged(TOO_LARGE)
    try:
        case = similar_case(real.traits.function, real.traits.unbound(real.before), device, measured=False)
        return PreparedCall(case, operator.call(case), device, ExitStack(), named_tensors(real, real.before))
    except (NoCase, LabError) as reason:
        raise Unjudged(str(reason)) from None


def lowered_precision_reason(real: RealCall, device: torch.device, knows_tf32: bool) -> str:
    """Why a miss proves nothing: the program has asked for rougher arithmetic than the budget allows."""
    dtypes = {tensor.dtype for tensor in tensors_in(real.before.values())}
    gpu, name = torch.backends.cuda.matmul, real.traits.name
    if not PRODUCT_NAME.search(name):
        return ""
    if not hardware.arch(device):
        parts = (getattr(torch.backends.mkldnn, part, None) for part in ("matmul", "conv"))
        rough = any(getattr(part, "fp32_precision", "") in ("bf16", "tf32") for part in parts)
        return "the program allows 16-bit arithmetic in float32" if rough and torch.float32 in dtypes else ""
    if torch.float16 in dtypes and getattr(gpu, "allow_fp16_accumulation", False):
        return "the program allows sums in float16"
    tf32 = allows_tf32(torch.backends.cudnn, "conv") if re.search("conv|rnn", name) else allows_tf32(gpu)
    used = tf32 and torch.float32 in dtypes and hardware.has_tf32(device)
    return "TF32 is allowed" if used and not knows_tf32 else ""


def blame_exception(real: RealCall, device: torch.device, error: Exception) -> str:
    """For an exception: memory, script or kernel."""
    said = one_line(error)
    if OUT_OF_MEMORY.search(said):
        return "memory"
    if _MISUSE.search(said):
        return "script"
    if judge.LIBRARY_FAILURE.search(said):
        return "kernel"
    if judge.NO_SUCH_KERNEL.search(said) or not real.traits.is_aten or real.traits.passive:
        return "script"
    try:
        if real.elements > WHOLE or real.traits.random:  # then only the shapes are checked
            given = real.traits.unbound(real.before).map(lambda t: t.to("meta") if torch.is_tensor(t) else t)
            real.traits.function(*given.positional, **given.keywords)
        else:
            prepared = prepare_real_call(real, device)
            prepared.reference(general_judge.reference_inputs(prepared))
    except Exception:
        return "script"
    return "script" if real.traits.random else "kernel"
