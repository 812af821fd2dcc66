"""The 60 tests of upstream's `test_batchnorm`, with each side also judged against float64."""

from __future__ import annotations

import itertools
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from rocmlab.model.axes import choice, whole
from rocmlab.model.case import Case
from rocmlab.model.result import Check
from rocmlab.ops.batchnorm.operator import BatchNorm, backend_that_ran
from rocmlab.ops.core import tensors
from rocmlab.ops.core.budget import Comparison, malformed, sum_error, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.moments import PIECE
from rocmlab.ops.core.spec import Operator, Trial

SHAPES = {
    ("2D", "train"): (4, 8, 2, 2),
    ("2D", "inference"): (2, 64, 50, 50),
    ("3D", "train"): (4, 8, 2, 2, 2),
    ("3D", "inference"): (2, 64, 50, 50, 50),
}
PAIRS = (("NCHW", "cpu"), ("NCHW", "native"), ("NHWC", "cpu"), ("NHWC", "native"), ("NHWC", "NCHW"))
# torch.testing's defaults, which go by the dtype of each compared tensor.
ATOL, RTOL = 1e-5, {"torch.float32": 1.3e-6, "torch.float16": 1e-3, "torch.bfloat16": 1.6e-2}
EPS, MOMENTUM = 1e-5, 0.1  # the module's defaults
SIDES = ("tested", "reference")
FURTHER = 2  # of two sides that are both within rounding, one is named only if its error is this much larger


class Test(NamedTuple):
    shape: tuple[int, ...]
    training: bool
    layout: str
    against: str
    dtype: str


TESTS = {
    f"test_batchnorm_{rank}_{mode}_{layout}_vs_{against}_{dtype}": Test(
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
    """The weight, the bias, the input, and in training the upstream gradient."""
    generator, channels = torch.Generator().manual_seed(seed), shape[1]
    data = [torch.randint(1, 10, shape, generator=generator, dtype=torch.uint8) for _ in range(1 + training)]
    if training:
        return (*torch.rand(2, channels, generator=generator), *data)
    return (torch.ones(channels), torch.zeros(channels), *data)


class Side(BatchNorm):
    """Batch norm's call and judge, on upstream's inputs."""

    def __init__(self, test: Test, seed: int, device: torch.device, cleanup: ExitStack, vendor: bool) -> None:
        case = Case("batchnorm", {"eps": EPS, "momentum": MOMENTUM, "vendor": vendor})
        Trial.__init__(self, case, device, cleanup)
        weight, bias, *data = _drawn(test.shape, test.training, seed)
        strides, dtype = tensors.strides_of(test.shape, test.layout), getattr(torch, test.dtype)
        self.x, *grad = (
            torch.empty_strided(test.shape, strides, dtype=dtype, device=device).copy_(drawn.to(device))
            for drawn in data
        )
        self.grad = grad[0] if grad else None
        self.training, self.param_dtype = test.training, torch.float32
        self.x.requires_grad_(test.training)
        self.affine = [drawn.to(device, copy=True).requires_grad_() for drawn in (weight, bias)]
        self.before = [torch.zeros_like(weight, device=device), torch.ones_like(weight, device=device)]
        self.running = [statistic.clone() for statistic in self.before]

    def named(self, outputs: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        """What upstream compares."""
        named = dict(zip(("output", "grad_input", "grad_weight", "grad_bias"), outputs))
        return {**named, **dict(zip(("running_mean", "running_var"), self.running if self.training else ()))}

    def judge(self, outputs: tuple[torch.Tensor, ...]) -> list[Check]:
        if self.training:
            return super().judge(outputs)
        # In a fresh module all channels are alike, so the pieces can follow memory: several times faster.
        x, y = self.x, outputs[0]
        self.backend = backend_that_ran(y) or self.backend
        if wrong := malformed("output", y, x.shape, x.dtype):
            return [wrong]
        comparison, inner = Comparison("output", x.dtype), 1 if x.is_contiguous() else -1
        flat = (tensor.detach().movedim(1, inner).flatten().cpu() for tensor in (x, y))
        for given, got in zip(*(torch.split(tensor, PIECE) for tensor in flat)):
            true = wide(given).div_(math.sqrt(1 + EPS))
            comparison.add(wide(got), true, true * sum_error(0, x.dtype))
        return [comparison.check, *self._layout(y)]


def _mismatch(name: str, got: torch.Tensor | None, wanted: torch.Tensor | None) -> str:
    """How upstream's assertEqual would fail, or nothing."""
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
    """The guilty side (tested, reference, both or neither), and that in words."""
    failed = [next((check for check in checks if not check.passed), None) for checks in judged]
    words = [f"{name} is wrong ({check.name}: {check.note})" for name, check in zip(names, failed) if check]
    if words:
        return "both" if all(failed) else SIDES[failed[0] is None], "; ".join(words)
    errors = [next((c.error or 0.0 for c in checks if c.name == differing), 0.0) for checks in judged]
    further = errors[1] > errors[0]
    which = f"{names[further]} is the further" if max(errors) > FURTHER * min(errors) else "about equally far"
    return (
        "neither",
        f"both sides are within rounding of float64, {which} ({errors[0]:.2g} and {errors[1]:.2g})",
    )


class Matrix(Trial):
    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(case, device, cleanup)
        self.test = TESTS[case["test"]]
        self.tested = Side(self.test, case["seed"], device, cleanup, vendor=True)
        self.backend = ""
        self.bytes_moved = self.tested.x.nbytes * (5 if self.test.training else 2)

    def reset(self) -> None:
        self.tested.reset()

    def call(self) -> tuple[torch.Tensor, ...]:
        return self.tested.call()

    def judge(self, outputs: tuple[torch.Tensor, ...]) -> list[Check]:
        test, tested = self.test, self.tested
        judged = [tested.judge(outputs)]
        self.backend, self.details["output_layout"] = tested.backend, tested.details.get("output_layout")
        other = test._replace(layout="contiguous") if test.against == "NCHW" else test
        device = torch.device("cpu") if test.against == "cpu" else self.device
        self.notes.append("The tested side ran; it is the reference side that raised.")
        with ExitStack() as cleanup:
            reference = Side(other, self.case["seed"], device, cleanup, vendor=test.against != "native")
            wanted = reference.named(reference.call())
            judged.append(reference.judge(tuple(wanted.values())[:4]))
        self.notes.pop()

        got = tested.named(outputs)
        apart = {name: how for name in wanted if (how := _mismatch(name, got.get(name), wanted[name]))}
        if any(check.name == "layout" and not check.passed for checks in judged for check in checks):
            apart["layout"] = "an output loses its input's layout"
        alike = (device, other.layout, reference.backend) == (self.device, test.layout, tested.backend)
        vacuous = alike and not apart
        if vacuous:
            self.notes.append("Upstream's comparison is vacuous here: both sides ran the same kernel.")
        labels = (
            tested.backend,
            f"{reference.backend} on the CPU" if device != self.device else reference.backend,
        )
        names = [f"the {side} side ({label})" for side, label in zip(SIDES, labels)]
        guilty, words = _blame(judged, names, next(iter(apart), ""))
        self.details.update(
            reference_backend=labels[1], vacuous=vacuous, guilty=guilty, differing=list(apart)
        )
        how = next(iter(apart.values()), "")
        return [
            Check("upstream", not apart, note=how and f"{how}; {words}"),
            Check("float64", guilty == "neither", note="" if guilty == "neither" else words),
            *(replace(c, name=f"{side} {c.name}") for side, checks in zip(SIDES, judged) for c in checks),
        ]


def footprint(case: Case) -> int:
    test = TESTS[case["test"]]
    return 4 * math.prod(test.shape) * tensors.ITEM_BYTES[test.dtype]


OPERATORS = (
    Operator(
        "batchnorm_matrix",
        "Upstream's batch norm tests",
        (
            choice("test", "The name of the test upstream.", *TESTS),
            whole("seed", "Seed of the inputs.", 1234, least=0),
        ),
        Matrix,
        validate=lambda case: None,
        footprint=footprint,
        listed=False,
    ),
)
