"""A program's real call, judged as any ATen call is; and whose fault it is when one raises."""

from __future__ import annotations

import re
from contextlib import ExitStack

from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.ops.aten import judge, operator
from rocmlab.ops.aten.products import MULTIPLIES
from rocmlab.ops.aten.record import NoCase, case_like
from rocmlab.ops.aten.slicing import Real
from rocmlab.ops.aten.traits import tensors_in
from rocmlab.ops.core import hardware, spread
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import TOO_LARGE, WHOLE, Named, allows_tf32
from rocmlab.ops.core.trial import Trial

_MISUSE = re.compile(
    r"device-side assert|out of (bounds|range)|same device|same dtype|should be the same|LinAlgError"
)


def tensors_of(real: Real, given: Named) -> Named:
    """By the names that the call's case gives them."""
    leaves = (leaf for leaf in real.traits.unbound(given).leaves() if torch.is_tensor(leaf))
    return {f"t{at}": tensor.detach() for at, tensor in enumerate(leaves)}


def trial_of(real: Real, device: torch.device) -> Trial:
    if real.elements > WHOLE:
        raise Unjudged(TOO_LARGE)
    try:
        case = case_like(real.traits.function, real.traits.unbound(real.before), device, measured=False)
        return Trial(case, operator.call(case), device, ExitStack(), tensors_of(real, real.before))
    except (NoCase, LabError) as reason:
        raise Unjudged(str(reason)) from None


def lowered(real: Real, device: torch.device, knows_tf32: bool) -> str:
    """Why a miss proves nothing: the program has asked for rougher arithmetic than the budget allows."""
    dtypes = {tensor.dtype for tensor in tensors_in(real.before.values())}
    gpu, name = torch.backends.cuda.matmul, real.traits.name
    if not MULTIPLIES.search(name):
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


def blame(real: Real, device: torch.device, error: Exception) -> str:
    """For an exception: memory, script or kernel."""
    said = one_line(error)
    if OUT_OF_MEMORY.search(said):
        return "memory"
    if _MISUSE.search(said):
        return "script"
    if judge.LIBRARY.search(said):
        return "kernel"
    if judge.REFUSED.search(said) or not real.traits.is_aten or real.traits.passive:
        return "script"
    try:
        if real.elements > WHOLE or real.traits.random:  # then only the shapes are checked
            given = real.traits.unbound(real.before).map(lambda t: t.to("meta") if torch.is_tensor(t) else t)
            real.traits.function(*given.positional, **given.keywords)
        else:
            trial = trial_of(real, device)
            trial.reference(spread.copies(trial))
    except Exception:
        return "script"
    return "script" if real.traits.random else "kernel"
