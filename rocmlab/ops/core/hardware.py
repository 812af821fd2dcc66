"""The arithmetic that some GPUs and their libraries do by design, and what a judge makes of it.

An *allowance* widens a budget on that hardware alone, and the result says so. docs/reference/verdicts.md
derives each one.

A *cause* is a known method that accounts for a failed check. The check stays failed, and the method is named
in the result's `details["explained"]`, which data/faults.toml matches on.
"""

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
# The variables that turn an MI200's alternate float16 kernels on or off.
ROCBLAS_ALT_VARIABLE = "ROCBLAS_INTERNAL_FP16_ALT_IMPL"
MIOPEN_ALT_VARIABLE = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
ALLOWANCE_NOTES = {
    "bfloat16 factors": "The check allows for an MI200's cutting float16 factors to bfloat16, as it does by "
    f"design in backward passes. {ROCBLAS_ALT_VARIABLE}=0 and {MIOPEN_ALT_VARIABLE}=0 turn that off.",
    "flushed factors": "The check allows for an MI200's taking float16 factors below 6.1e-5 for zero.",
    "16-bit sums": "The check allows for the transforms and partial sums that MIOpen's kernels keep in 16 "
    "bits on this GPU, by design.",
    "truncated terms": "The check allows for RDNA 3's cutting each term of a 16-bit product short, by "
    "design, which adds up in a long sum.",
    "float8 sums": "The check allows for a GPU's keeping about 13 bits of a sum of float8 products.",
    "Jacobi rotations": "The check allows for a GPU's solving by Jacobi rotations, whose error grows with "
    "the size of the matrix.",
}
ONE_PASS_VARIANCE, SPLIT_SUMS = "one-pass variance", "bfloat16 split sums"
CAUSE_NOTES = {
    ONE_PASS_VARIANCE: "MIOpen's formula for the variance, E[x^2] - mean^2, accounts for the error.",
    SPLIT_SUMS: "Adding the parts of a split sum in bfloat16, as MIOpen may, accounts for the error.",
}


def arch(device: torch.device) -> str:
    """Return a GPU's architecture, such as gfx90a or sm_90. It is empty for a CPU."""
    if device.type != "cuda":
        return ""
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def has_tf32(device: torch.device) -> bool:
    """Return whether the GPU can compute in TF32. Any other ignores the setting.

    This is `torch.cuda.is_tf32_supported`, which older releases lack.
    """
    return bool(re.match(r"gfx9[45]|sm_([89]\d|\d{3})", arch(device)))


def note_allowance(prepared: PreparedCall, name: str) -> None:
    """Record in the result that one of ALLOWANCE_NOTES has widened a budget."""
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
    """Return whether this is float16 arithmetic on an MI200, which cuts or flushes its factors."""
    return dtype == torch.float16 and arch(prepared.device) == MI200


def cuts_factors(variable: str, by_default: bool) -> bool:
    """Return whether an MI200's library takes its alternate kernels, which cut float16 to bfloat16.

    The library's `variable` overrides the default: 1 is always, and 0 never.
    """
    chosen = {"0": False, "1": True}.get(os.environ.get(variable, "").strip())
    return by_default if chosen is None else chosen


def flush_loss(product: Callable[[Any, Any], Any], a: torch.Tensor, b: torch.Tensor) -> Any:
    """Return the most that a sum of products loses if float16's subnormal numbers count as zero."""
    a, b, least = a.abs(), b.abs(), torch.finfo(torch.float16).tiny
    return product(a.where(a < least, 0), b) + product(a, b.where(b < least, 0))


def mi200_error(prepared: PreparedCall, cut: bool, size: torch.Tensor, lost: Any) -> torch.Tensor:
    """Return the further error that an MI200 may make in a sum of float16 products.

    `size` is that of the partial sums. `lost` is from `flush_loss`, and is needed only if the factors are not
    `cut`. Flushing is excused no further than cutting, its remedy, would be: a result that it ruins is a
    finding.
    """
    if cut:
        note_allowance(prepared, "bfloat16 factors")
        return CUT_ERROR * size
    note_allowance(prepared, "flushed factors")
    return (CUT_ERROR * size).minimum(lost)


def explain_failures(
    prepared: PreparedCall, checks: Sequence[Check], cause: str, judge_by_cause: Callable[[], Sequence[Check]]
) -> list[Check]:
    """Record which failed checks `cause` accounts for, and return the checks in a new order.

    `judge_by_cause` makes the same checks with that method's error allowed. The failures that it does not
    account for come first, so that the result's message is about one of them.
    """
    if all(check.passed for check in checks) or any(check.form for check in checks):
        return list(checks)
    passed_by_cause = {check.name for check in judge_by_cause() if check.passed}
    failed = {check.name for check in checks if not check.passed}
    prepared.details["explained"] = explained = dict.fromkeys(sorted(failed & passed_by_cause), cause)
    if failed <= passed_by_cause:
        prepared.notes.append(CAUSE_NOTES[cause])
        return list(checks)
    return sorted(checks, key=lambda check: check.name in explained)


def causes_by_check(result: Result) -> Mapping[str, str]:
    """Return the known cause of each failed check that has one, by the check's name."""
    explained = result.details.get("explained")  # from a run file, perhaps a stranger's
    return explained if isinstance(explained, dict) else {}


def cause_of(result: Result | None) -> str:
    """Return the cause that accounts for every failed check. It is empty if no single one does."""
    if result is None:
        return ""
    causes = {str(causes_by_check(result).get(name, "")) for name in result.failed_checks}
    return causes.pop() if len(causes) == 1 else ""
