"""Arithmetic that only some GPUs do, by design. docs/reference/verdicts.md derives each allowance."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from rocmlab.model.result import Check, Result
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall

MI200 = "gfx90a"
# Cutting a factor to bfloat16 drops bits, so a sum of products leans towards zero by up to two of its last
# places. Around that, the products' errors walk with a deviation of 0.31 places. This is eight deviations.
CUT_ERROR = 2.5 * 2.0**-7
# RDNA 3's 16-bit dot products cut each term short, so a sum leans towards zero by this much for each term.
RDNA3_LEAN = 2.0**-27
ROCBLAS_ALT_VARIABLE, MIOPEN_ALT_VARIABLE = (
    "ROCBLAS_INTERNAL_FP16_ALT_IMPL",
    "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL",
)
ALLOWANCE_NOTES = {
    "bfloat16 factors": "The check allows for an MI200's cutting float16 factors to bfloat16, as it does by "
    f"design in backward passes. {ROCBLAS_ALT_VARIABLE}=0 and {MIOPEN_ALT_VARIABLE}=0 turn that off.",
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


def note_allowance(prepared: PreparedCall, name: str) -> None:
    """Say that one of NOTES has widened a budget."""
    if name not in prepared.details.setdefault("allowances", []):
        prepared.details["allowances"].append(name)
        prepared.notes.append(ALLOWANCE_NOTES[name])


def rdna3_error(prepared: PreparedCall, dtype: torch.dtype, terms: float) -> float:
    """Return the further error of a sum of 16-bit products on gfx11, over the size of its partial sums."""
    if dtype not in (torch.float16, torch.bfloat16) or not arch(prepared.device).startswith("gfx11"):
        return 0.0
    note_allowance(prepared, "truncated terms")
    return terms * RDNA3_LEAN


def is_mi200_float16(prepared: PreparedCall, dtype: torch.dtype) -> bool:
    return dtype == torch.float16 and arch(prepared.device) == MI200


def cuts_factors(variable: str, by_default: bool) -> bool:
    """Whether an MI200's library takes its alternate float16 kernels. 1 is always, and 0 never."""
    chosen = {"0": False, "1": True}.get(os.environ.get(variable, "").strip())
    return by_default if chosen is None else chosen


def flush_loss(product: Callable[[Any, Any], Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """The most that a sum of products loses if float16's subnormal numbers count as zero."""
    a, b, least = a.abs(), b.abs(), torch.finfo(torch.float16).tiny
    return product(a.where(a < least, 0), b) + product(a, b.where(b < least, 0))


def mi200_error(prepared: PreparedCall, cut: bool, size: torch.Tensor, lost: Any) -> torch.Tensor:
    """`size` is that of the partial sums. `lost` is from `flushed`, and needed only if they are not `cut`.

    Flushing is excused no further than cutting, its remedy, would be. A result that it ruins is a finding.
    """
    note_allowance(prepared, "bfloat16 factors" if cut else "flushed factors")
    return CUT_ERROR * size if cut else (CUT_ERROR * size).minimum(lost)


ONE_PASS_VARIANCE, SPLIT_SUMS = "one-pass variance", "bfloat16 split sums"
CAUSE_NOTES = {
    ONE_PASS_VARIANCE: "MIOpen's formula for the variance, E[x^2] - mean^2, accounts for the error.",
    SPLIT_SUMS: "Adding the parts of a split sum in bfloat16, as MIOpen may, accounts for the error.",
}


def explain_failures(
    prepared: PreparedCall, checks: Sequence[Check], cause: str, judged_as_so: Callable[[], Sequence[Check]]
) -> list[Check]:
    """The checks again. Failures that `cause` does not account for come first, and so tell the result."""
    if all(check.passed for check in checks) or any(check.form for check in checks):
        return list(checks)
    fitting = {check.name for check in judged_as_so() if check.passed}
    failed = {check.name for check in checks if not check.passed}
    prepared.details["explained"] = explained = dict.fromkeys(sorted(failed & fitting), cause)
    if failed <= fitting:
        prepared.notes.append(CAUSE_NOTES[cause])
        return list(checks)
    return sorted(checks, key=lambda check: check.name in explained)


def causes_by_check(result: Result) -> Mapping[str, str]:
    found = result.details.get("explained")  # from a run file, perhaps a stranger's
    return found if isinstance(found, dict) else {}


def cause_of(result: Result | None) -> str:
    """The one that accounts for every failed check, if there is one."""
    found = {str(causes_by_check(result).get(name, "")) for name in result.failed_checks} if result else set()
    return found.pop() if len(found) == 1 else ""


MIOPEN = MIOPEN_ALT_VARIABLE  # FORWARD
NOTES = ALLOWANCE_NOTES  # FORWARD
ROCBLAS = ROCBLAS_ALT_VARIABLE  # FORWARD
allow = note_allowance  # FORWARD
flushed = flush_loss  # FORWARD
