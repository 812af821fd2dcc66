"""The two upstream tests that fail where eig has no library: under torch.compile, and under vmap."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from rocmlab.model.axes import choice, whole_number
from rocmlab.model.call import Call, Code, TensorSpec
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError, one_line
from rocmlab.model.result import Check
from rocmlab.ops.core.budget import malformed_check
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.prepared_call import PreparedCall, Tensors
from rocmlab.ops.core.spec import Backends, ExpectedErrors, Operator
from rocmlab.ops.eig import spectra
from rocmlab.ops.eig.operator import NEEDS_LIBRARY

VMAP, COMPILE = "test_torch_return_types_returns", "test_linalg_eig_stride_consistency"
_NO_COMPILER = re.compile(
    r"No working C\+\+ compiler[^\n]*|Compiler: \S+ is not found|Failed to find C compiler"
    r"|Cannot find a working triton installation|[^\n]*too old to be supported by the triton[^\n]*"
    r"|[^\n]*not (yet )?supported (for|on) (torch\.compile|Python)[^\n]*"
)
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _use_scratch_cache(cleanup: ExitStack) -> None:
    """Give the compiler a cache of its own. The user's would be written to, and could answer for it."""
    scratch = tempfile.mkdtemp(prefix="rocmlab-compile-")
    cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    for name in _CACHES:
        if name in os.environ:
            cleanup.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            cleanup.callback(os.environ.pop, name, None)
        os.environ[name] = scratch


def compiled(eig: Any, a: torch.Tensor) -> Any:
    """Return the eigenvectors in eager mode, and then what the compiled function returns."""
    eager = eig(a)[1]  # first, so that a missing library is not blamed on the compiler
    with ExitStack() as cleanup:
        _use_scratch_cache(cleanup)
        try:
            # Without this the compiler starts a process for every core.
            cleanup.enter_context(import_module("torch._inductor.config").patch(compile_threads=1))
            cleanup.enter_context(import_module("torch._dynamo.config").patch(suppress_errors=False))
            cleanup.callback(torch.compiler.reset)
            return eager, torch.compile(lambda a: tuple(eig(a)), fullgraph=True)(a)
        except Exception as error:
            if missing := _NO_COMPILER.search(str(error)):
                raise LabError(f"torch.compile cannot run here: {missing[0]}") from None
            raise


def call(case: Case) -> Call:
    """Return a test's call of eig, under vmap or under the compiler."""
    mapped = case["test"] == VMAP
    return Call(
        "torch.linalg.eig",
        {"input": TensorSpec((3, 2, 2) if mapped else (5, 5), "float32")},
        (Code("input"),),
        outputs=("solved",) if mapped else ("eager", "solved"),
        called_through="torch.vmap({})" if mapped else "(lambda a: compiled({}, a))",
        helpers=(compiled,),
    )


def backend(prepared: PreparedCall, *arguments: Any) -> None:
    """Record what the call runs under, and that it is not timed."""
    prepared.backend, prepared.timed = "vmap" if prepared.case["test"] == VMAP else "inductor", False


def _as_eager(vectors: torch.Tensor, eager: torch.Tensor) -> list[Check]:
    """Return the checks that compiled eigenvectors have the strides and the values of eager ones."""
    note = f"{vectors.stride()} compiled, {eager.stride()} eager"
    strides = Check("strides", vectors.stride() == eager.stride(), note=note)
    try:
        torch.testing.assert_close(vectors, eager)
    except AssertionError as error:
        return [strides, Check("same_as_eager", False, note=" ".join(str(error).split()))]
    return [strides, Check("same_as_eager", True)]


def judge(prepared: PreparedCall, got: Tensors) -> list[Check]:
    """Return upstream's checks, and also check that the answer is an eigendecomposition."""
    a, kind, (values, vectors) = prepared.tensors["input"], type(got["solved"]), got["solved"]
    if "eager" in got:
        checks = _as_eager(vectors, got["eager"])
    else:
        right = isinstance(got["solved"], torch.return_types.linalg_eig)  # type: ignore[attr-defined]
        checks = [Check("return_type", right, note=f"returns {kind.__module__}.{kind.__name__}")]
    wrong = malformed_check("eigenvalues", values, a.shape[:-1], torch.complex64)
    wrong = wrong or malformed_check("eigenvectors", vectors, a.shape, torch.complex64)
    return [*checks, *([wrong] if wrong else spectra.judge(a, values, vectors))]


OPERATORS = (
    Operator(
        "eig_checks",
        "PyTorch's own tests of eig under vmap and torch.compile",
        (
            choice("test", "The name of the test in PyTorch.", VMAP, COMPILE),
            whole_number("seed", "Seed of the input.", 0, 0),
        ),
        call,
        judge=judge,
        backends=Backends(from_arguments=backend),
        errors=ExpectedErrors(
            unsupported_reason=lambda prepared, error: (
                one_line(error) if NEEDS_LIBRARY.search(str(error)) else ""
            )
        ),
        remedies=lambda result, call, machine: (),
        listed=False,
    ),
)
