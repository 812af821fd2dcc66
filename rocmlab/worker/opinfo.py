"""The ATen calls that the samples of torch's own test database make, forward and backward, as cases."""

from __future__ import annotations

import itertools
import json
import math
import sys
import types
import unittest
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from rocmlab.model.errors import LabError
from rocmlab.ops.aten.to_case import NoCase, exact_case
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.timing import synchronize

LOOKED_AT = 48  # an entry's first samples, among which the chosen ones are spread
LARGEST = 1 << 16  # elements of a sample; the hunt has large sizes of its own
MOST_GUESTS = 2  # entries that may supply an operator other than their own, such as `mul` in a backward pass

_drawn: dict[tuple[int, float], tuple[float, float]] = {}  # the range of each uniform sample, by fingerprint
_guests: defaultdict[tuple[str, str], set[str]] = defaultdict(set)


def _fingerprint(tensor: torch.Tensor) -> tuple[int, float]:
    """Return what identifies a tensor's values, also after a copy or a transpose."""
    return tensor.numel(), round(float(tensor.detach().cpu().double().sum()), 9)


def _remembering_uniform(
    tensor: torch.Tensor, low: float = 0, high: float = 1, **options: Any
) -> torch.Tensor:
    """Fill a tensor as `uniform_` does, and remember the range that it was drawn from."""
    filled: torch.Tensor = torch._C.TensorBase.uniform_(tensor, low, high, **options)
    if tensor.is_floating_point() and tensor.numel() > 1:
        _drawn[_fingerprint(tensor)] = (float(f"{low:.6g}"), float(f"{high:.6g}"))
    return filled


@cache
def _database() -> dict[str, Any]:
    """Return the entries of torch's test database, by name.

    Importing it freezes torch's backend flags, so a worker that has done so runs no case.
    """
    # The database imports expecttest only as the base class of its tests.
    sys.modules["expecttest"] = stand_in = types.ModuleType("expecttest")
    stand_in.__dict__.update(TestCase=unittest.TestCase, ACCEPT=False)
    warnings.simplefilter("ignore")
    try:
        entries = import_module("torch.testing._internal.common_methods_invocations").op_db
    except ModuleNotFoundError as error:
        raise LabError(f"torch's test database needs {error.name}, and {sys.executable} has none") from None
    torch.Tensor.uniform_ = _remembering_uniform  # type: ignore[assignment]
    return {f"{entry.name}.{entry.variant_test_name}".rstrip("."): entry for entry in entries}


def names() -> list[str]:
    """Return the names of the database's entries."""
    return list(_database())


def _sample_recorder(name: str, dtype: str, device: torch.device, most: float, journal: IO[str]) -> Any:
    """Return a dispatch mode that writes up to `most` calls of each ATen function to `journal`."""
    recorded: Counter[str] = Counter()
    words = [word for word in name.split(".") if word not in ("nn", "functional", "special", "linalg")]

    def is_wanted(function: str, args: Any, kwargs: Any) -> bool:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        if not function.startswith("aten.") or recorded[function] >= most:
            return False
        if most == math.inf:
            return True
        if not any(getattr(leaf, "dtype", leaf) is getattr(torch, dtype) for leaf in leaves):
            return False
        is_its_own, guests = words[0].strip("_") in function, _guests[function, dtype]
        if not is_its_own and len(guests) < MOST_GUESTS:
            guests.add(name)
        return is_its_own or name in guests

    class SampleRecorder(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
        """Records each wanted ATen call that a sample makes, as a case."""

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if is_wanted(str(func), args, kwargs or {}):
                recorded[str(func)] += 1
                try:
                    case = exact_case(
                        func,
                        args,
                        kwargs or {},
                        dtype,
                        device,
                        lambda tensor: _drawn.get(_fingerprint(tensor)),
                    )
                    line: dict[str, Any] = {"case": case.to_json()}
                except NoCase as why:
                    line = {"function": str(func), "skipped": str(why)}
                print(json.dumps(line), file=journal, flush=True)  # first: the call may end the process
            output = func(*args, **(kwargs or {}))
            # Else what was in that memory would reach a later case, and differ in each run.
            return output.zero_() if "empty" in str(func) else output

    return SampleRecorder()  # type: ignore[no-untyped-call]


def _run_both_passes(entry: Any, sample: Any, recorder: Any) -> None:
    """Run a sample forward and backward under `recorder`."""
    with recorder:
        output = entry.op(sample.input, *sample.args, **sample.kwargs)
    leaves = torch.utils._pytree.tree_leaves(sample.output_process_fn_grad(output))
    outputs = [
        tensor
        for tensor in leaves
        if torch.is_tensor(tensor) and tensor.requires_grad and tensor.layout == torch.strided
    ]
    grads = [torch.empty_like(tensor).uniform_(-1, 1) for tensor in outputs]
    with recorder:
        torch.autograd.backward(outputs, grads)


def _has_useful_size(sample: Any) -> bool:
    return not torch.is_tensor(sample.input) or 1 < sample.input.numel() <= LARGEST


def _spread(samples: list[Any], count: int) -> list[Any]:
    """Return at most `count` of the samples, evenly spaced."""
    if not samples:
        return []
    indices = {(2 * part + 1) * len(samples) // (2 * count) for part in range(count)}
    return [samples[index] for index in sorted(indices)]


def harvest(name: str, dtype: str, device: str, samples: int, first: int, again: bool, journal: str) -> None:
    """Append each call to `journal`, for one entry's samples from number `first` on.

    Calls that others stand for are passed over, but not `again`: sample `first` has ended a worker before.
    An exception is left for the call's own case to meet. Only one that leaves the device unusable is raised.
    """
    entry, where, kind = _database()[name], torch.device(device), getattr(torch, dtype)
    if kind not in entry.supported_dtypes(where.type):
        return
    has_backward = entry.supports_autograd and kind in entry.supported_backward_dtypes(where.type)
    _drawn.clear()
    torch.manual_seed(0)
    candidates: list[Any] = []
    with Path(journal).open("a", encoding="utf-8") as file:
        try:
            candidates.extend(
                itertools.islice(entry.sample_inputs(device, kind, requires_grad=has_backward), LOOKED_AT)
            )
        except Exception:
            print(json.dumps({"function": name, "skipped": "torch could not make its samples"}), file=file)
        chosen = _spread(list(filter(_has_useful_size, candidates)) or candidates, samples)
        record_some, record_all = (
            _sample_recorder(name, dtype, where, most, file) for most in (samples, math.inf)
        )
        for number, sample in list(enumerate(chosen))[first:]:
            print(json.dumps({"sample": number}), file=file, flush=True)
            with suppress(Exception):
                _run_both_passes(entry, sample, record_all if again and number == first else record_some)
            synchronize(where)
