"""From a faulty Triton kernel to its line, its owner and a proven fix."""

import os

import pytest

from rocmlab.investigation.investigate import steps
from rocmlab.investigation.investigate.fixing import FaultFixer
from tests import with_triton
from tests.target import ON_GPU

pytestmark = with_triton.MARKS

SOFTMAX = """
    import torch, triton, triton.language as tl

    DECORATOR
    @triton.jit
    def softmax(x, y, N: tl.constexpr):
        at = tl.program_id(0) * N + tl.arange(0, N)
        powers = tl.exp(tl.load(x + at))
        tl.store(y + at, powers / tl.sum(powers))

    torch.manual_seed(0)
    x = torch.randn(16, 64).to(DEVICE)
    y = torch.empty_like(x)
    softmax[(16,)](x, y, 64)
    print(torch.allclose(y, x.softmax(1), 1e-4))
"""
# Its timer is fastest with the warps that are compiled wrongly.
AUTOTUNE = (
    "@triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 1, 8)], [], "
    "do_bench=lambda call, quantiles, times=[2, 3, 1]: (call(), [times.pop()])[1])"
)
NORM = """
import triton, triton.language as tl

@triton.jit
def norm(x, y, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(x + at)
    total = tl.sum(values * values)
    tl.store(y + at, values * tl.rsqrt(total.to(tl.float32) / N))
"""
USES_NORM = """
    import torch
    from fastnorm.kernels import norm
    torch.manual_seed(0)
    x = (30 * torch.randn(8, 256)).half().to(DEVICE)
    y = torch.empty_like(x)
    norm[(8,)](x, y, 256)
    print(f"{y.float().square().mean():.2f}")
"""


@pytest.fixture(autouse=True)
def _triton(monkeypatch, tmp_path):
    for name, value in {**with_triton.VARIABLES, "TRITON_TEST_FOLDER": str(tmp_path.parent)}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("decorator", "change"),
    [("", "Launch softmax with num_warps=2"), (AUTOTUNE, "Have the autotuner of softmax take num_warps: 8")],
    ids=["setting", "autotuner"],
)
def test_a_kernel_that_is_compiled_wrongly_gets_another_setting(
    investigate, plant, python, monkeypatch, decorator, change
):
    plant(with_triton.MISCOMPILER)
    found = investigate(SOFTMAX.replace("DECORATOR", decorator))
    assert (found.outcome, found.culprit.op, found.culprit.site.line) == (
        "kernel",
        "softmax",
        "train.py:13",
    ), found
    assert (found.narrowed.fault, found.narrowed.lines) == ("miscompiled", ("train.py:8",))
    assert "not your program's: the kernel's source is right" in repr(found), found
    assert (found.workaround.change, found.workaround.proven) == (change, True), found
    assert "issue.md" not in found.files and python("out/fixed.py") == "True\n"
    # The script has been seen to fail. With a Triton that compiles rightly, it passes.
    assert "tl.exp(" in found.files["repro.py"].read_text(encoding="utf-8"), found
    assert "def main" not in found.files["report.html"].read_text(encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])
    assert "y is off by" in python("out/repro.py")


def test_a_packages_kernel_that_sums_in_float16_gets_wider_inputs(investigate, python, tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "fastnorm"
    package.mkdir(parents=True)
    (package / "kernels.py").write_text(NORM.lstrip())
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    found = investigate(USES_NORM)
    assert (found.outcome, found.culprit.op, found.culprit.owner) == (
        "kernel",
        "fastnorm.kernels.norm",
        "fastnorm",
    ), found
    assert (found.narrowed.fault, found.narrowed.lines) == ("overflow", ("fastnorm/kernels.py:7",))
    assert "fastnorm's: the kernel's source is wrong" in repr(found), found
    assert "total = tl.sum(values * values)" in repr(found), found
    assert found.workaround.proven and python("out/fixed.py") == "1.00\n", found


def test_a_right_kernel_is_healthy_and_computes_what_it_does_unwatched(investigate):
    found = investigate(
        SOFTMAX.replace("DECORATOR", "") + "    assert torch.allclose(y, x.softmax(1), 1e-4)\n"
    )
    assert (found.outcome, found.state, list(found.unseen)) == ("healthy", "pass", []), found


# As ROCm's runtime does at a memory fault, this ends the process inside the launch.
ABORTS = """
    import os, triton
    from triton.runtime.interpreter import GridExecutor
    GridExecutor.__call__ = lambda *args, **kwargs: os.abort()
"""


@pytest.mark.alone
@pytest.mark.parametrize("decorator", ["", AUTOTUNE], ids=["launch", "autotuner's trial"])
def test_a_kernel_that_crashes_by_reading_far_outside_is_named(investigate, plant, monkeypatch, decorator):
    monkeypatch.setattr(FaultFixer, "_changes", lambda self: (change for change in ()))
    monkeypatch.setattr(steps, "SWITCHES_MAY_HELP", ())
    if not ON_GPU:
        plant(ABORTS)
    source = SOFTMAX.replace("x + at", "x + (at.to(tl.int64) << 30)").replace("DECORATOR", decorator)
    found = investigate(source, yes=True)
    assert (found.culprit.op, found.culprit.site.line) == ("softmax", "train.py:13"), found
    if not decorator:
        assert "At train.py:7 it reads element 67,645,734,912 of x, whose memory holds 1,024" in repr(
            found
        ), found
