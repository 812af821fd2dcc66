"""Arithmetic that only some GPUs do, by design. docs/reference/verdicts.md derives each allowance."""

from __future__ import annotations

import os
import re
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.trial import Trial

MI200 = "gfx90a"
# Cutting a factor to bfloat16 drops bits, so a sum of products leans towards zero by up to two of its last
# places. Around that, the products' errors walk with a deviation of 0.31 places. This is eight deviations.
CUT_ERROR = 2.5 * 2.0**-7
# RDNA 3's 16-bit dot products cut each term short, so a sum leans towards zero by this much for each term.
RDNA3_LEAN = 2.0**-27
ROCBLAS, MIOPEN = "ROCBLAS_INTERNAL_FP16_ALT_IMPL", "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
NOTES = {
    "bfloat16 factors": "The check allows for an MI200's cutting float16 factors to bfloat16, as it does by "
    f"design in backward passes. {ROCBLAS}=0 and {MIOPEN}=0 turn that off.",
    "flushed factors": "The check allows for an MI200's taking float16 factors below 6.1e-5 for zero.",
    "16-bit sums": "The check allows for the transforms and partial sums that MIOpen's kernels keep in 16 "
    "bits on this GPU, by design.",
    "truncated terms": "The check allows for RDNA 3's cutting each term of a 16-bit product short, by "
    "design, which adds up in a long sum.",
    "Jacobi rotations": "The check allows for a GPU's solving by Jacobi rotations, whose error grows with "
    "the size of the matrix.",
}


def arch(device: torch.device) -> str:
    """Such as gfx90a or sm_90, and nothing for a CPU."""
    if device.type != "cuda":
        return ""
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def has_tf32(device: torch.device) -> bool:
    """As `torch.cuda.is_tf32_supported`, which older releases lack. Any other GPU ignores the setting."""
    return bool(re.match(r"gfx9[45]|sm_([89]\d|\d{3})", arch(device)))


def allow(trial: Trial, name: str) -> None:
    """Say that one of NOTES has widened a budget."""
    if name not in trial.details.setdefault("allowances", []):
        trial.details["allowances"].append(name)
        trial.notes.append(NOTES[name])


def rdna3_error(trial: Trial, dtype: torch.dtype, terms: float) -> float:
    """Return the further error of a sum of 16-bit products on gfx11, over the size of its partial sums."""
    if dtype not in (torch.float16, torch.bfloat16) or not arch(trial.device).startswith("gfx11"):
        return 0.0
    allow(trial, "truncated terms")
    return terms * RDNA3_LEAN


def is_mi200_float16(trial: Trial, dtype: torch.dtype) -> bool:
    return dtype == torch.float16 and arch(trial.device) == MI200


def cuts_factors(variable: str, by_default: bool) -> bool:
    """Whether an MI200's library takes its alternate float16 kernels. 1 is always, and 0 never."""
    chosen = {"0": False, "1": True}.get(os.environ.get(variable, "").strip())
    return by_default if chosen is None else chosen


def flushed(product: Callable[[Any, Any], Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """The most that a sum of products loses if float16's subnormal numbers count as zero."""
    a, b, least = a.abs(), b.abs(), torch.finfo(torch.float16).tiny
    return product(a.where(a < least, 0), b) + product(a, b.where(b < least, 0))


def mi200_error(trial: Trial, cut: bool, size: torch.Tensor, lost: Any) -> torch.Tensor:
    """`size` is that of the partial sums. `lost` is from `flushed`, and needed only if they are not `cut`.

    Flushing is excused no further than cutting, its remedy, would be. A result that it ruins is a finding.
    """
    allow(trial, "bfloat16 factors" if cut else "flushed factors")
    return CUT_ERROR * size if cut else (CUT_ERROR * size).minimum(lost)
