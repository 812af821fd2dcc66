"""A large call is judged in slices. A wrong cut would blame a right kernel, or miss a wrong one."""

import pytest

from tests.ops.planting import around_kernel
from tests.target import IS_DEVICE_RUN, ON_GPU

pytestmark = pytest.mark.on_device

LAYERS = {
    "addmm": "nn.Linear(20, 9)",
    "bmm": "lambda x: x @ x.mT",
    "convolution": "nn.Conv2d(6, 12, 3, stride=2, padding=1, groups=2)",
    "native_batch_norm": "nn.BatchNorm2d(6)",
    "native_group_norm": "nn.GroupNorm(3, 6)",
    "native_layer_norm": "nn.LayerNorm(20)",
    # A GPU's only fused kernel for float32 takes no grouped queries.
    "_scaled_dot_product_flash_attention_for_cpu": """lambda x: F.scaled_dot_product_attention(
        x, x[:, :(heads := 6 if x.is_cuda and x.itemsize == 4 else 2)].sin(), x[:, :heads].cos(),
        is_causal=True, **({"enable_gqa": True} if heads == 2 else {}))""",
    "_softmax": "nn.Softmax(2)",
    "_log_softmax": "lambda x: F.cross_entropy(x.flatten(0, 2), arange(480) % 20)",
    "max_pool2d_with_indices": "nn.MaxPool2d(3, 2)",
    "upsample_bilinear2d": "nn.Upsample(scale_factor=2, mode='bilinear')",
    "reflection_pad2d": "nn.ReflectionPad2d(2)",
    "constant_pad_nd": "nn.ZeroPad2d(2)",
    "glu": "nn.GLU()",
    "cumsum": "lambda x: x.cumsum(-1) - x.var(1, keepdim=True) + x.mean((0, 2))[:, None]",
    "tril": "lambda x: torch.cat([x.tril(), x.flip(1).roll(2, 3)], 1)[:, 1::2, 3]",
    "index_select": "lambda x: x.index_select(2, tensor([3, 1, 1])).topk(2).values",
    "embedding": "lambda x: F.embedding(arange(40) % 3, x.flatten(1))",
}
# For these a GPU chooses among kernels, whose names have this in common.
FAMILIES = {
    "native_batch_norm": "_batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_",
}
STEP = """
layer, x = {layer}, randn(5, 6, 16, 20, dtype=torch.{dtype}, requires_grad=True)
layer = layer.to(x) if isinstance(layer, nn.Module) else layer
for _ in range(4):  # each judged repeat takes other slices
    y = layer(x)
    y.backward(torch.randn_like(y))
"""
SMALL_PIECES = {"judging.FIRST": 1024, "judging.REPEAT": 256}


def step(watched, name, dtype="float32", fault=""):
    return watched(STEP.format(layer=LAYERS[name], dtype=dtype), fault, constants=SMALL_PIECES)


def calls_of(name, seen):
    part = FAMILIES.get(name, name) if ON_GPU else name
    calls = [result.details for result in seen.run.results if part in result.details["function"]]
    if not calls and IS_DEVICE_RUN and part.startswith("_scaled_dot_product_"):
        pytest.skip("no fused attention kernel of this build takes the call")
    return calls


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_slices_of_a_right_kernel_pass(watched, name, dtype):
    seen = step(watched, name, dtype)
    assert seen.outcome == "healthy" and seen.coverage["floating_judged"] == seen.coverage["floating"], seen
    assert any(not call["whole"] for call in calls_of(name, seen))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.quick
def test_slices_of_a_wrong_kernel_fail(watched, name):
    function = f"aten.{name}.default"
    if ON_GPU and name in FAMILIES:
        calls = calls_of(name, step(watched, name))
        function = next(call["function"] for call in calls if not call["backward"])
    seen = step(watched, name, fault=around_kernel(function.removeprefix("aten."), "y.mul_(1.01)"))
    assert seen.culprit and seen.culprit.function == function, seen
