"""Comparing a custom operator's results, of which nothing is known: they may have steps, ties and gaps."""

from __future__ import annotations

from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged, first_true_index, malformed_check, rms, wide
from rocmlab.ops.core.general_judge import CAP
from rocmlab.ops.core.healthy_runs import OWN_NOISES, check_tensor
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Reference, Tensors
from rocmlab.worker.recorder.custom_reruns import blank_of

_ILL_CONDITIONED = "differs from the reference, but one rounding of the inputs changes it as much"


def is_far(got: Any, true: Any) -> bool:
    """Return whether over a tenth of a floating result's numbers are off by over a tenth of their size."""
    true, limits = wide(true), torch.finfo(got.dtype)
    share = CAP + limits.eps  # float8's own rounding is as large
    near = torch.isclose(wide(got), true, share, share * rms(true) + limits.tiny, equal_nan=True)
    return bool((~near).sum() > CAP * near.numel())


def _check_whole_numbers(name: str, got: Any, true: Any, healthy: list[Any]) -> Check:
    """Check whole numbers. Rounding decides some, so a few times as many may differ as in a healthy run."""
    wrong = got != true
    allowed = OWN_NOISES * max((int((other != true).sum()) for other in healthy), default=0)
    if (count := int(wrong.sum())) > allowed:
        at = first_true_index(wrong)
        return Check(name, False, note=f"{got[at].item()} where {true[at].item()} is right", at=at)
    if count > CAP * true.numel():
        raise Unjudged(f"{name} {_ILL_CONDITIONED}")
    return Check(name, True)


def _check_floating(name: str, got: Any, true: Any, healthy: list[Any]) -> Check:
    """Check floating numbers. A large error is never a pass, however ill-conditioned the call."""
    check = check_tensor(name, got, true, [other.to(got.dtype) for other in healthy], is_sampled=True)
    if check.passed and is_far(got, true.to(got.dtype) if got.element_size() > 1 else true):
        raise Unjudged(f"{name} {_ILL_CONDITIONED}")
    # A kernel that misreads a wider input takes its last bits for numbers, and so changes wildly.
    if any(is_far(other, true) for other in healthy):
        raise Unjudged(f"{name} {_ILL_CONDITIONED}")
    return check


def check_custom_results(results: Tensors, reference: Reference) -> list[Check]:
    """Return a check of each result, but for the elements that the reference has left unwritten."""
    checks = []
    for name, true in reference.true.items():
        got: Any = results.get(name)
        is_floating = true.is_floating_point() or true.is_complex()
        healthy = [run[name] for run in reference.healthy if name in run]
        dtype = got.dtype if is_floating and torch.is_tensor(got) else true.dtype
        if malformed := malformed_check(name, got, true.shape, dtype):
            if any(other.shape != true.shape or not (is_floating or other.equal(true)) for other in healthy):
                raise Unjudged(f"{name} {_ILL_CONDITIONED}")
            checks.append(malformed)
            continue
        if not true.numel():
            checks.append(Check(name, True, note="empty"))
            continue
        true = wide(true) if is_floating else true.cpu()
        alike = [other.cpu() for other in healthy if other.shape == true.shape]
        unwritten = true.isnan() if is_floating else true == (2 if dtype == torch.bool else blank_of(dtype))
        if unwritten.all():
            continue
        if unwritten.any():
            got = (wide(got) if is_floating else got.cpu()).masked_fill(unwritten, 0).to(dtype)
            true, alike = (
                true.masked_fill(unwritten, 0),
                [t.to(true).masked_fill(unwritten, 0) for t in alike],
            )
        check = _check_floating if is_floating else _check_whole_numbers
        checks.append(check(name, got.cpu(), true, alike))
        if not checks[-1].passed and len(alike) < len(healthy):
            raise Unjudged(f"{name} {_ILL_CONDITIONED}")
    return checks
