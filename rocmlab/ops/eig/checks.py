"""The two upstream tests that fail where eig has no library: under torch.compile, and under vmap."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from rocmlab.model.axes import choice, whole
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import malformed, wide
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.spec import Operator, Trial
from rocmlab.ops.eig import spectra
from rocmlab.ops.eig.operator import NEEDS_LIBRARY

VMAP, COMPILE = "test_torch_return_types_returns", "test_linalg_eig_stride_consistency"
_NO_COMPILER = re.compile(
    r"No working C\+\+ compiler[^\n]*|Compiler: \S+ is not found|Failed to find C compiler"
    r"|Cannot find a working triton installation|[^\n]*too old to be supported by the triton[^\n]*"
    r"|[^\n]*not (yet )?supported (for|on) (torch\.compile|Python)[^\n]*"
)
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class _EigCheck(Trial):
    timed = False
    shape: tuple[int, ...]

    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(case, device, cleanup)
        self.a = torch.randn(self.shape, generator=torch.Generator().manual_seed(case["seed"])).to(device)

    def excuse(self, error: Exception) -> str | None:
        return "unsupported" if NEEDS_LIBRARY.search(str(error)) else None

    def solved(self, values: torch.Tensor, vectors: torch.Tensor) -> list[Check]:
        """More than upstream asks: the answer must also be an eigendecomposition."""
        wrong = malformed("eigenvalues", values, self.shape[:-1], torch.complex64)
        if wrong := wrong or malformed("eigenvectors", vectors, self.shape, torch.complex64):
            return [wrong]
        return spectra.judge(wide(self.a), wide(values), wide(vectors), torch.finfo(self.a.dtype).eps, False)


class UnderVmap(_EigCheck):
    shape = (3, 2, 2)

    def call(self) -> Any:
        self.backend = "vmap"
        return torch.vmap(torch.linalg.eig)(self.a)

    def judge(self, outputs: Any) -> list[Check]:
        kind = type(outputs)
        right = isinstance(outputs, torch.return_types.linalg_eig)  # type: ignore[attr-defined]
        note = f"returns {kind.__module__}.{kind.__name__}"
        return [Check("return_type", right, note=note), *self.solved(*outputs)]


class UnderCompile(_EigCheck):
    shape = (5, 5)

    def _use_scratch_cache(self) -> None:
        """The user's cache would be written to, and could answer in place of the compiler."""
        scratch = tempfile.mkdtemp(prefix="rocmlab-compile-")
        self.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        for name in _CACHES:
            if name in os.environ:
                self.cleanup.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self.cleanup.callback(os.environ.pop, name, None)
            os.environ[name] = scratch

    def call(self) -> Any:
        self.backend = "inductor"
        eig = torch.linalg.eig  # the compiler cannot trace through the lazy import
        eager = eig(self.a)  # first, so that a missing library is not blamed on the compiler
        self._use_scratch_cache()
        try:
            # Without this the compiler starts a process for every core.
            self.override(import_module("torch._inductor.config"), "compile_threads", 1)
            self.override(import_module("torch._dynamo.config"), "suppress_errors", False)
            self.cleanup.callback(torch.compiler.reset)
            return eager, torch.compile(lambda a: tuple(eig(a)), fullgraph=True)(self.a)
        except Exception as error:
            if missing := _NO_COMPILER.search(str(error)):
                raise LabError(f"torch.compile cannot run here: {missing[0]}") from None
            raise

    def judge(self, outputs: Any) -> list[Check]:
        (_, eager), (values, vectors) = outputs
        note = f"{vectors.stride()} compiled, {eager.stride()} eager"
        checks = [Check("strides", vectors.stride() == eager.stride(), note=note)]
        try:
            torch.testing.assert_close(vectors, eager)
        except AssertionError as error:
            checks.append(Check("same_as_eager", False, note=" ".join(str(error).split())))
        else:
            checks.append(Check("same_as_eager", True))
        return [*checks, *self.solved(values, vectors)]


_TRIALS = {VMAP: UnderVmap, COMPILE: UnderCompile}

OPERATORS = (
    Operator(
        "eig_checks",
        "Upstream's tests of eig under vmap and torch.compile",
        (
            choice("test", "The name of the test upstream.", *_TRIALS),
            whole("seed", "Seed of the input.", 0, 0),
        ),
        lambda case, device, cleanup: _TRIALS[case["test"]](case, device, cleanup),
        validate=lambda case: None,
        footprint=lambda case: 0,
        listed=False,
    ),
)
