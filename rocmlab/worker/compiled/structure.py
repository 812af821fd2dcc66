"""Checks of what a call gives besides numbers in tensors: plain values, shared memory, signs of zeros."""

from __future__ import annotations

import cmath
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import first_true_index
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.kept_inputs import is_plain

ROUNDINGS = 32  # by which a Python float may be off: of float32, or of the dtype that it was read from
FLIPPED_BY_ROUNDING = 0.1  # the share of zeros that may have the other sign, as a dropped tiny number's may


def _is_same_value(got: Any, right: Any, spacing: float) -> bool:
    if isinstance(got, (float, complex)) and isinstance(right, (float, complex)):
        is_close = cmath.isclose(got, right, rel_tol=ROUNDINGS * max(spacing, 2.0**-24), abs_tol=spacing)
        return is_close or (cmath.isnan(got) and cmath.isnan(right))
    return not isinstance(got, torch.Tensor) and bool(got == right)


def check_values(results: Mapping[str, Any], expected: Mapping[str, Any], spacing: float) -> list[Check]:
    """Return the failed checks of the plain values that both runs have, or else one that passes."""
    names = [n for n, value in expected.items() if n in results and _is_plain_value(value)]
    failed = [
        Check(name, False, note=f"{_described(results[name])} where {_described(expected[name])} is right")
        for name in names
        if not _is_same_value(results[name], expected[name], spacing)
    ]
    return failed or [Check("values that are no tensors", True)][: len(names)]


def _is_plain_value(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, complex, str, torch.dtype, torch.device))


def _described(value: Any) -> str:
    """Show a number. Other values may be private, so only their type is named."""
    is_public = value is None or isinstance(value, (int, float, complex, torch.dtype, torch.device))
    return str(value) if is_public else f"a {type(value).__name__}"


def _sharing(tensors: Mapping[str, Any], inputs: Collection[str]) -> set[tuple[str, str]]:
    """Return the pairs that share memory: a result in an input's storage, or two that start at one place."""
    by_storage: dict[Any, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        by_storage[tensor.untyped_storage()].append(name)
    return {
        (name, other)
        for names in by_storage.values()
        for name in names
        for other in names
        if name not in inputs
        and (other in inputs or (name > other and tensors[name].data_ptr() == tensors[other].data_ptr()))
    }


def check_tensors(
    results: Mapping[str, Any], right: Mapping[str, Any], inputs: Collection[str]
) -> list[Check]:
    """Return the failed checks of tensors whose numbers are right. `inputs` has the names of the inputs."""
    names = [
        name
        for name, tensor in right.items()
        if all(isinstance(t, torch.Tensor) and is_plain(t) and t.numel() for t in (tensor, results.get(name)))
    ]
    got, wanted = (_sharing({name: side[name] for name in names}, inputs) for side in (results, right))
    checks = [
        Check(name, False, note=f"it shares its memory with {other}, and should be a copy")
        for name, other in sorted(got - wanted)
    ]
    checks += [
        Check(name, False, note=f"it is a copy, and should share its memory with {other}")
        for name, other in sorted(wanted - got)
    ]
    for name in (name for name in names if name not in inputs):
        actual, expected = results[name], right[name]
        if expected.requires_grad and not actual.requires_grad:
            checks.append(Check(name, False, note="no gradient can flow through it, and one should"))
        elif actual.device != expected.device:
            checks.append(Check(name, False, note=f"it is on {actual.device}, and not on {expected.device}"))
        elif actual.is_floating_point() and actual.dtype.itemsize > 1:
            zeros = (actual == 0) & (expected == 0)
            flipped = zeros & (actual.signbit() != expected.signbit())
            if flipped.sum() > FLIPPED_BY_ROUNDING * zeros.sum():
                at = first_true_index(flipped)
                note = f"{actual[at].item()} where {expected[at].item()} is right"
                checks.append(Check(name, False, note=note, minor=True, at=at))
    return checks
