"""A large call is judged in slices. A wrong cut would blame a right kernel, or miss a wrong one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rocmlab.worker.recorder import judging
from tests.worker.test_watch import planted, watched

LAYERS = {
    "addmm": lambda: nn.Linear(20, 9),
    "bmm": lambda: lambda x: x @ x.mT,
    "convolution": lambda: nn.Conv2d(6, 12, 3, stride=2, padding=1, groups=2),
    "native_batch_norm": lambda: nn.BatchNorm2d(6),
    "native_group_norm": lambda: nn.GroupNorm(3, 6),
    "native_layer_norm": lambda: nn.LayerNorm(20),
    "_scaled_dot_product_flash_attention_for_cpu": lambda: (
        lambda x: F.scaled_dot_product_attention(
            x, x[:, :2].sin(), x[:, :2].cos(), is_causal=True, enable_gqa=True
        )
    ),
    "_softmax": lambda: nn.Softmax(2),
    "_log_softmax": lambda: lambda x: F.cross_entropy(x.flatten(0, 2), torch.arange(480) % 20),
    "max_pool2d_with_indices": lambda: nn.MaxPool2d(3, 2),
    "upsample_bilinear2d": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "reflection_pad2d": lambda: nn.ReflectionPad2d(2),
    "constant_pad_nd": lambda: nn.ZeroPad2d(2),
    "glu": lambda: nn.GLU(),
    "cumsum": lambda: lambda x: x.cumsum(-1) - x.var(1, keepdim=True) + x.mean((0, 2))[:, None],
    "tril": lambda: lambda x: torch.cat([x.tril(), x.flip(1).roll(2, 3)], 1)[:, 1::2, 3],
    "index_select": lambda: lambda x: x.index_select(2, torch.tensor([3, 1, 1])).topk(2).values,
    "embedding": lambda: lambda x: F.embedding(torch.arange(40) % 3, x.flatten(1)),
}


def step(name, dtype=torch.float32):
    layer, x = LAYERS[name](), torch.randn(5, 6, 16, 20, dtype=dtype, requires_grad=True)
    layer = layer.to(dtype) if isinstance(layer, nn.Module) else layer
    for _ in range(4):  # each judged repeat takes other slices
        y = layer(x)
        y.backward(torch.randn_like(y))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(judging, "FIRST", 1024)
    monkeypatch.setattr(judging, "REPEAT", 256)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_slices_of_a_right_kernel_pass(name, dtype):
    seen = watched(lambda: step(name, dtype))
    assert seen.outcome == "healthy" and seen.coverage["floating_judged"] == seen.coverage["floating"], seen
    assert any(name in r.details["function"] and not r.details["whole"] for r in seen.run.results)


@pytest.mark.parametrize("name", LAYERS)
def test_slices_of_a_wrong_kernel_fail(name):
    with planted(f"{name}.default", "y.mul_(1.01)"):
        assert watched(lambda: step(name)).culprit.function == f"aten.{name}.default"
