"""The 60 tests of upstream's `test_batchnorm`, with each side also judged against float64."""

from __future__ import annotations

import itertools
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from rocmlab.model.axes import choice, whole_number
from rocmlab.model.call import Call
from rocmlab.model.case import Case
from rocmlab.model.result import Check
from rocmlab.ops.batchnorm import operator as batchnorm
from rocmlab.ops.core import norms
from rocmlab.ops.core.budget import Comparison, malformed_check, sum_error, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import CallFailed, PreparedCall, Tensors
from rocmlab.ops.core.spec import Costs, Operator

SHAPES = {
    ("2D", "train"): (4, 8, 2, 2),
    ("2D", "inference"): (2, 64, 50, 50),
    ("3D", "train"): (4, 8, 2, 2, 2),
    ("3D", "inference"): (2, 64, 50, 50, 50),
}
PAIRS = (("NCHW", "cpu"), ("NCHW", "native"), ("NHWC", "cpu"), ("NHWC", "native"), ("NHWC", "NCHW"))
# torch.testing's defaults, which go by the dtype of each compared tensor.
ATOL, RTOL = 1e-5, {"torch.float32": 1.3e-6, "torch.float16": 1e-3, "torch.bfloat16": 1.6e-2}
EPS = 1e-5  # the module's default
SIDES = ("tested", "reference")
FURTHER = 2  # of two sides that are both within rounding, one is named only if its error is this much larger


class UpstreamTest(NamedTuple):
    """The settings of one of PyTorch's tests, and what it compares its result `against`."""

    shape: tuple[int, ...]
    training: bool
    layout: str
    against: str
    dtype: str


TESTS = {
    f"test_batchnorm_{rank}_{mode}_{layout}_vs_{against}_{dtype}": UpstreamTest(
        shape,
        mode == "train",
        "channels_last" if layout == "NHWC" else "contiguous",
        against,
        dtype.removeprefix("mixed_"),
    )
    for ((rank, mode), shape), (layout, against), dtype in itertools.product(
        SHAPES.items(), PAIRS, ("float32", "mixed_float16", "mixed_bfloat16")
    )
}


@lru_cache(maxsize=1)  # fifteen tests in a row share one draw of 16 million numbers
def _drawn(shape: tuple[int, ...], training: bool, seed: int) -> tuple[torch.Tensor, ...]:
    """Return the weight, the bias, the input, and in training the upstream gradient."""
    generator, channels = torch.Generator().manual_seed(seed), shape[1]
    data = [torch.randint(1, 10, shape, generator=generator, dtype=torch.uint8) for _ in range(1 + training)]
    if training:
        return (*torch.rand(2, channels, generator=generator), *data)
    return (torch.ones(channels), torch.zeros(channels), *data)


def _call(test: UpstreamTest, vendor: bool = True) -> Call:
    axes = {axis.name: axis.default for axis in batchnorm.AXES if axis.default is not None}
    axes.update(shape=test.shape, dtype=test.dtype, layout=test.layout, vendor=vendor, backward=test.training)
    return batchnorm.call(Case("batchnorm", {**axes, "mode": "train" if test.training else "eval"}))


def _side(case: Case, call: Call, device: torch.device, cleanup: ExitStack) -> PreparedCall:
    """Return batch norm's call, prepared with upstream's inputs."""
    spec = call.tensors["input"]
    weight, bias, *data = _drawn(spec.shape, bool(call.leaves), case["seed"])
    dtype = getattr(torch, spec.dtype)
    given = {
        name: torch.empty_strided(spec.shape, spec.full_strides, dtype=dtype, device=device).copy_(
            drawn.to(device)
        )
        for name, drawn in zip(("input", "grad"), data)
    }
    given["input"].requires_grad_(bool(call.leaves))
    given["weight"], given["bias"] = (
        drawn.to(device, copy=True).requires_grad_() for drawn in (weight, bias)
    )
    given["running_mean"] = torch.zeros_like(weight, device=device)
    given["running_var"] = torch.ones_like(weight, device=device)
    return PreparedCall(case, call, device, cleanup, given)


def _judge_side(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Judge one side of the comparison against float64."""
    if prepared.call.leaves:
        return batchnorm.judge(prepared, got)
    # In a fresh module all channels are alike, so the pieces can follow memory: several times faster.
    x, y = prepared.tensors["input"], got["output"]
    prepared.backend = batchnorm.backend_that_ran(y) or prepared.backend
    if wrong := malformed_check("output", y, x.shape, x.dtype):
        return [wrong]
    comparison, inner = Comparison("output", x.dtype), 1 if x.is_contiguous() else -1
    flat = (tensor.detach().movedim(1, inner).flatten().cpu() for tensor in (x, y))
    for given, seen in zip(*(torch.split(tensor, norms.PIECE) for tensor in flat)):
        true = wide(given).div_(math.sqrt(1 + EPS))
        comparison.add(wide(seen), true, true * sum_error(0, x.dtype))
    return [comparison.check, *batchnorm.layout_checks(prepared, y)]


def _mismatch(name: str, got: torch.Tensor | None, wanted: torch.Tensor | None) -> str:
    """Return how upstream's assertEqual would fail, or nothing."""
    if got is None or wanted is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"{name} differs in shape or dtype"
    got, wanted = got.detach().to(wanted.device), wanted.detach()
    if torch.equal(got, wanted):
        return ""
    apart = ~torch.isclose(got, wanted, RTOL[str(got.dtype)], ATOL, equal_nan=True)
    if not apart.any():
        return ""
    return f"{name} differs by {(wide(got[apart]) - wide(wanted[apart])).abs().max():.2g}"


def _blame(judged: list[list[Check]], names: list[str], differing: str) -> tuple[str, str]:
    """Return the guilty side (tested, reference, both or neither), and that in words."""
    failed = [next((check for check in checks if not check.passed), None) for checks in judged]
    words = [f"{name} is wrong ({check.name}: {check.note})" for name, check in zip(names, failed) if check]
    if words:
        side = SIDES[0] if failed[0] else SIDES[1]
        return "both" if all(failed) else side, "; ".join(words)
    errors = [next((c.error or 0.0 for c in checks if c.name == differing), 0.0) for checks in judged]
    further = names[1] if errors[1] > errors[0] else names[0]
    which = f"{further} is the further" if max(errors) > FURTHER * min(errors) else "about equally far"
    return (
        "neither",
        f"both sides are within rounding of float64, {which} ({errors[0]:.2g} and {errors[1]:.2g})",
    )


def judge(tested: PreparedCall, got: Tensors) -> list[Check]:
    """Run the reference side, compare the two as upstream does, and judge each against float64."""
    test = TESTS[tested.case["test"]]
    judged = [_judge_side(tested, got)]
    other = test._replace(layout="contiguous") if test.against == "NCHW" else test
    device = torch.device("cpu") if test.against == "cpu" else tested.device
    with ExitStack() as cleanup:
        reference = _side(tested.case, _call(other, vendor=test.against != "native"), device, cleanup)
        reference.reset()
        try:
            wanted = reference.run()
        except Exception as error:
            tested.notes.append("The tested side ran; it is the reference side that raised.")
            raise CallFailed(error) from None
        judged.append(_judge_side(reference, wanted))

    compared = wanted if test.training else ("output",)
    apart = {name: how for name in compared if (how := _mismatch(name, got.get(name), wanted[name]))}
    if any(check.name == "layout" and not check.passed for checks in judged for check in checks):
        apart["layout"] = "an output loses its input's layout"
    alike = (device, other.layout, reference.backend) == (tested.device, test.layout, tested.backend)
    vacuous = alike and not apart
    if vacuous:
        tested.notes.append("PyTorch's comparison proves nothing here: both sides ran the same kernel.")
    labels = (
        tested.backend,
        f"{reference.backend} on the CPU" if device != tested.device else reference.backend,
    )
    names = [f"the {side} side ({label})" for side, label in zip(SIDES, labels)]
    guilty, words = _blame(judged, names, next(iter(apart), ""))
    tested.details.update(reference_backend=labels[1], vacuous=vacuous, guilty=guilty, differing=list(apart))
    how, right = next(iter(apart.values()), ""), guilty == "neither"
    minor = all(check.passed or check.minor for checks in judged for check in checks)
    return [
        Check("upstream", not apart, note=how and f"{how}; {words}", minor=minor and bool(apart)),
        Check("float64", right, note="" if right else words, minor=minor and not right),
        *(replace(c, name=f"{side} {c.name}") for side, checks in zip(SIDES, judged) for c in checks),
    ]


OPERATORS = (
    Operator(
        "batchnorm_matrix",
        "PyTorch's own batch norm tests",
        (
            choice("test", "The name of the test in PyTorch.", *TESTS),
            whole_number("seed", "Seed of the inputs.", 1234, least=0),
        ),
        lambda case: _call(TESTS[case["test"]]),
        judge=judge,
        prepare=_side,
        costs=Costs(bytes_moved=norms.bytes_moved),
        remedies=lambda result, call, machine: (),
        listed=False,
    ),
)
