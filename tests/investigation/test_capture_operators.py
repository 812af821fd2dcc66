"""How calls become a capture's cases: attention, products, backward passes, and the vendors' copies."""

import textwrap
from collections import Counter

import pytest

from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.run import Watch
from rocmlab.investigation.program.supervision import Limits
from tests.capturing import captured
from tests.target import machine_of, placed

pytestmark = pytest.mark.on_device
IMPORTS = "import torch\nfrom torch import nn\nimport torch.nn.functional as F\n"


@pytest.fixture
def capture(pool, tmp_path, monkeypatch):
    machine_of(pool)
    monkeypatch.chdir(tmp_path)

    def run(source, calls=None, tensors=""):
        (tmp_path / "train.py").write_text(placed(IMPORTS + textwrap.dedent(source)), encoding="utf-8")
        watch, limits = Watch(capture="default", tensors=tensors), Limits(call_seconds=120, calls=calls)
        run = captured(pool, Program("train.py"), CaseOptions(False), watch=watch, limits=limits)
        assert not run.failure, run.stderr
        assert {result.verdict for result in run.results} == {"pass"}
        return run

    return run


def counts(run, op, *axes):
    """The calls of an operator, by the values of some axes."""
    calls = Counter()
    for result in run.results:
        if result.case.op == op:
            calls[tuple(result.case.get(axis) for axis in axes)] += result.details["count"]
    return calls


@pytest.mark.quick
def test_a_transformer_step_has_its_attention_and_every_product(capture, tmp_path):
    source = """
        project, norm = nn.Linear(32, 96).to(DEVICE), nn.LayerNorm(32).to(DEVICE)
        for step in range(5):
            with torch.autocast(DEVICE.partition(":")[0], torch.bfloat16):
                x = norm(torch.randn(2, 8, 32, device=DEVICE))
                q, k, v = project(x).view(2, 8, 3, 2, 16).permute(2, 0, 3, 1, 4)
                y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            y.float().square().sum().backward()
        with torch.no_grad():
            F.scaled_dot_product_attention(q, k, v, torch.ones(8, 8, device=DEVICE).tril().bool())
    """
    run = capture(source, tensors=str(tmp_path))
    assert counts(run, "attention", "shape", "dtype", "mode", "causal", "mask") == {
        ((2, 2, 8, 16), "bfloat16", "train", True, "none"): 5,
        ((2, 2, 8, 16), "bfloat16", "eval", False, "additive"): 1,
    }
    # The layer itself, its input's gradient, and its weight's.
    assert counts(run, "matmul", "shape", "bias") == {
        ((16, 32, 96), True): 5,
        ((16, 96, 32), False): 5,
        ((96, 16, 32), False): 5,
    }
    assert all(result.case["data"] for result in run.results)
    assert len({result.details["line"] for result in run.results if result.case.op == "matmul"}) == 1
    assert "layernorm" in run.left_out and "matmul" not in run.left_out


def test_many_shapes_are_a_case_each_and_only_forward_calls_count_towards_the_limit(capture):
    source = """
        weight = torch.randn(4, 4, device=DEVICE, requires_grad=True)
        for step in range(1000):
            (torch.randn(5 + step % 20, 4, device=DEVICE) @ weight).square().sum().backward()
    """
    calls = counts(capture(source, calls=60), "matmul", "shape")
    assert calls == {(shape,): 3 for rows in range(5, 25) for shape in ((rows, 4, 4), (4, rows, 4))}


def test_a_products_hardest_input_is_found_in_any_layer_and_a_forced_backend_is_kept(capture):
    run = capture("""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))).to(DEVICE)
        with torch.no_grad():
            layers[1].weight *= 1000
            for step in range(3):
                layers(torch.randn(64, 8, device=DEVICE))
        q = torch.randn(1, 2, 8, 16, device=DEVICE, dtype=torch.bfloat16)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            F.scaled_dot_product_attention(q, q, q)
    """)
    product, attention = run.results
    assert product.details["count"] == 9 and product.case["scale"] >= 100
    assert attention.case["backend"] == "flash"


def test_a_backward_call_joins_its_own_forward_call_in_any_order(capture):
    run = capture("""
        x = torch.randn(2, 4, 5, 5, device=DEVICE)
        first, second = (nn.BatchNorm2d(4, eps=eps).to(DEVICE)(x) for eps in (0.5, 0.25))
        first.backward(torch.randn_like(x).contiguous(memory_format=torch.channels_last))
        second.backward(torch.randn_like(x))
    """)
    assert counts(run, "batchnorm", "eps", "grad_layout") == {(0.5, "channels_last"): 1, (0.25, "same"): 1}


def test_layouts_are_those_from_before_torchs_copy_but_after_the_programs(capture):
    run = capture("""
        class LikeAVendor(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y, *ctx.saved = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
                ctx.x = x
                return y
            @staticmethod
            def backward(ctx, grad):
                rest = None, None, None, *ctx.saved, True, 1e-5, [True, False, False]
                return torch.ops.aten.native_batch_norm_backward(grad.contiguous(), ctx.x, *rest)[0]

        def strided(rows):
            return torch.randn(rows, 4, 5, 10, device=DEVICE)[..., ::2]
        LikeAVendor.apply(torch.randn(2, 4, 5, 5, device=DEVICE, requires_grad=True)).backward(strided(2))
        norm = nn.BatchNorm2d(4).to(DEVICE)
        norm(strided(3)).backward(strided(3).contiguous())
        F.batch_norm(strided(4).contiguous(), None, None, training=True)
    """)
    assert counts(run, "batchnorm", "shape", "layout", "grad_layout") == {
        ((2, 4, 5, 5), "contiguous", "strided"): 1,
        ((3, 4, 5, 5), "strided", "contiguous"): 1,
        ((4, 4, 5, 5), "contiguous", "same"): 1,
    }
