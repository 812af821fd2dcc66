"""What the torch under test does, asked in plain torch, for the marks `torch_fault` and `needs`.

No probe uses rocmlab's judge: a judge that had gone blind would skip the very tests that show it.
"""

import platform
import sys
from dataclasses import dataclass
from functools import cache

import pytest

from tests.target import machine_of, placed

_ANSWER = "the probe says "
_PROGRAM = """
import torch.nn.functional as F
torch.manual_seed(0)
def off(function, *tensors):
    wide = function(*(t.double().contiguous() for t in tensors))
    return (function(*tensors).double() - wide).abs().nan_to_num(torch.inf).max()
def grad(y, x, upstream):
    return torch.autograd.grad(y, x, upstream)[0]
def norm(x, weight=None):
    return F.batch_norm(x, None, None, weight, None, True)
def norm_grad(x, upstream, weight=None):
    return grad(norm(x.requires_grad_(), weight), x, upstream)
def last(x):
    return x.contiguous(memory_format=torch.channels_last)
{source}
print({answer!r} + str(bool(found)))
"""


@dataclass(frozen=True)
class Fault:
    source: str  # sets `found`
    kinds: tuple[str, ...] = ("cpu",)  # where it was seen
    crashes: bool = False


# The builds on which every fault of their kind was seen, on x86-64 Linux. There, a probe must find it.
SEEN_IN = {"cpu": "2.13.0", "cuda": "2.11.0"}
# By their names in data/faults.toml.
FAULTS = {
    "cpu-batchnorm-drift": Fault("found = off(norm, last(torch.randn(16, 3, 224, 224) + 1000)) > 0.05"),
    "cpu-batchnorm-16-bit-backward": Fault("""
        x, upstream = torch.randn(2, 6, 4, 9, 7).bfloat16()
        def bias_grad(x):
            bias = torch.zeros(4, requires_grad=True)
            return grad(F.batch_norm(x, None, None, torch.ones(4), bias, True), bias, upstream)
        found = (bias_grad(last(x)) - upstream.double().sum((0, 2, 3))).abs().max() > 1e-3
    """),
    "cpu-batchnorm-size-1-view": Fault("""
        x = torch.randn(72).as_strided((3, 4, 6, 1), (24, 1, 4, 1))
        found = off(norm_grad, x, torch.randn(3, 4, 6, 1)) > 0.01
    """),
    "cpu-batchnorm-strided-weight": Fault("""
        x, upstream = map(last, torch.randn(2, 3, 4, 5, 5))
        found = off(norm_grad, x, upstream, torch.randn(8)[::2]) > 0.01
    """),
    "batchnorm-variance-overflow": Fault(
        "found = off(norm, torch.randn(8, 6, 7, 5, device=DEVICE) * 1e30) > 0.1", ("cpu", "cuda")
    ),
    "cpu-eigvals-nan-crash": Fault(
        """
        a, found = torch.randn(4, 16, 16), False
        a[0, 1, 2] = torch.nan
        try:
            torch.linalg.eigvals(a), torch.linalg.eigvals(torch.full((3, 3), torch.nan))
        except RuntimeError:
            pass
        """,
        crashes=True,
    ),
    "cpu-layernorm-16-bit-sums": Fault("""
        def bias_grad(x, upstream):
            weight, bias = x.new_ones(64), x.new_zeros(64).requires_grad_()
            return grad(F.layer_norm(x, (64,), weight, bias), bias, upstream)
        found = off(bias_grad, torch.randn(4096, 64).bfloat16(), torch.rand(4096, 64).bfloat16()) > 100
    """),
    "cpu-groupnorm-channels-last-variance": Fault(
        "found = off(lambda x: F.group_norm(x, 4), last(torch.randn(2, 32, 128, 128) + 100)) > 0.005"
    ),
    "cpu-attention-swallows-nan": Fault("""
        query, key, value = torch.randn(3, 1, 2, 4, 8)
        query[0, 0, 1, 2] = torch.nan
        found = not F.scaled_dot_product_attention(query, key, value).isnan().any()
    """),
    "matrix-exp-16-bit": Fault(
        """
        x = torch.randn(5, 5, device=DEVICE)
        try:
            found = not any(x.to(t).matrix_exp().isfinite().all() for t in (torch.half, torch.bfloat16))
        except RuntimeError:  # to refuse these dtypes would mend it too
            found = False
        """,
        ("cpu", "cuda"),
    ),
    "cuda-interpolate-16-bit-backward": Fault(
        """
        def x_grad(x):
            y = F.interpolate(x.requires_grad_(), scale_factor=32, mode="bilinear")
            return grad(y, x, torch.ones_like(y))
        found = off(x_grad, torch.ones(1, 2, 4, 4, dtype=torch.bfloat16, device=DEVICE)) > 512
        """,
        ("cuda",),
    ),
}
# What a build may lack, with the reason to give.
ABILITIES = {
    "eig": (
        """
        try:
            found = len(torch.linalg.eig(torch.randn(4, 4, device=DEVICE)))
        except RuntimeError as error:  # any other error is for the tests to show
            found = "compiling PyTorch with" not in str(error)
        """,
        "this build has no library for linalg.eig on this device",
    ),
    "triton": (
        "from torch.utils._triton import has_triton; found = has_triton()",
        "torch.compile needs Triton on a GPU, and this Python has none that works",
    ),
    "accelerate": (
        "from importlib.util import find_spec; found = find_spec('accelerate') and find_spec('transformers')",
        "this Python lacks transformers or accelerate",
    ),
    "own memory": (
        """
        import os, sys
        shared = getattr(torch.cuda.get_device_properties(DEVICE), "is_integrated", False)
        found = not (shared or sys.platform == "win32" or os.path.exists("/dev/dxg"))
        """,
        "it fills the GPU's memory, which on Windows and on an integrated GPU would fill the machine's",
    ),
    "get_kernel": (
        "found = hasattr(torch.library, 'get_kernel')",
        "its fault is planted with torch.library.get_kernel, which came with torch 2.9",
    ),
    "PYTHONPATH": (
        "import sys; found = not sys.flags.ignore_environment",
        "this Python ignores PYTHONPATH, as an embedded one does, so no fault can be planted in its programs",
    ),
}


@cache
def finds(pool, source, crashes=False):
    """In a worker of its own. A probe that breaks is an error, never an answer."""
    reply = pool.call("execute.paste", source=_PROGRAM.format(source=placed(source), answer=_ANSWER))
    if crashes and reply.failure == "crash":
        return True
    assert not reply.failure, f"the probe failed: {reply.message}\n{reply.log}\n{source}"
    return f"{_ANSWER}True" in reply.log


def was_seen_on(machine, fault):
    here = sys.platform == "linux" and platform.machine() == "x86_64"
    return here and machine.kind in fault.kinds and machine.torch.partition("+")[0] == SEEN_IN[machine.kind]


def has_fault(pool, name):
    fault, machine = FAULTS[name], machine_of(pool)
    found = finds(pool, fault.source, fault.crashes)
    if not found and was_seen_on(machine, fault):
        pytest.fail(f"torch {machine.torch} has the fault {name}, but its probe does not find it")
    return found


def require_fault(pool, name):
    if not has_fault(pool, name):
        machine = machine_of(pool)
        pytest.skip(f"torch {machine.torch} does not have the fault {name} on {machine.device}")


def real(fault, op, **axes):
    """A test's parameters, for a case that shows this fault."""
    return pytest.param(fault, op, axes, marks=pytest.mark.torch_fault(fault), id=fault)


def require(pool, ability):
    source, reason = ABILITIES[ability]
    if not finds(pool, source):
        pytest.skip(reason)
