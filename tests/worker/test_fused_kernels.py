"""Kernels that the same call in float64 cannot judge: grouped and scaled products, RNNs, large losses."""

from textwrap import dedent

import pytest

from tests.ops.planting import KEY, around_kernel
from tests.target import ON_GPU, gpu_only

pytestmark = pytest.mark.on_device
SMALL_PIECES = {"judging.FIRST": 1024, "judging.REPEAT": 256}
ONE_SEQUENCE = {"judging.FIRST": 1, "judging.REPEAT": 1}


def verdicts(seen, function):
    """The verdicts of the distinct calls of an operator."""
    results = [result for result in seen.run.results if result.details["function"] == f"aten.{function}"]
    assert results, f"it never called {function}"
    return {result.message if result.is_unjudged else result.shown for result in results}


@pytest.fixture
def passes_and_is_caught(watched):
    """Checks that `work` passes, and that each of the functions is found wrong once it has the `fault`."""

    def check(work, functions, fault="y.mul_(1.2)", key=KEY, **options):
        options = {"constants": SMALL_PIECES, **options}
        seen = watched(work, **options)
        assert seen.outcome == "healthy", seen
        for function in functions:
            assert verdicts(seen, function) == {"pass"}, seen
        for function in functions:
            found = watched(work, around_kernel(function, fault, key=key), **options)
            assert found.culprit and found.culprit.function == f"aten.{function}", found
        return seen

    return check


def require(watched, name):
    watched(f"ones(1); print(hasattr(torch.ops.aten, {name!r}))")
    if "True" not in watched.printed:
        pytest.skip(f"this torch has no {name}")


# Products.

GROUPED = {
    "rows": "randn(96, 64), randn(4, 48, 64).mT",
    "columns": "randn(4, 48, 64), randn(96, 64).mT",
    "terms": "randn(48, 96), randn(32, 96).mT",
    "none": "randn(4, 48, 64), randn(4, 32, 64).mT",
}
OFFSETS = "tensor([16, 16, 48, 80], dtype=torch.int32)"  # an empty group, and rows after the last


@pytest.mark.parametrize("ragged", GROUPED)
def test_a_grouped_product(watched, passes_and_is_caught, ragged):
    require(watched, "_grouped_mm")
    before = (
        f"a, b = (t.bfloat16() for t in ({GROUPED[ragged]}))\noffs = {None if ragged == 'none' else OFFSETS}"
    )
    one_element = "y[(2, 20, 9)[-y.dim():] if x.dim() <= y.dim() else (9, 20)] += 9"
    passes_and_is_caught("torch._grouped_mm(a, b, offs)", ["_grouped_mm.default"], one_element, before=before)


def test_what_follows_the_last_group_may_hold_anything(watched):
    require(watched, "_grouped_mm")
    before = f"a, b = (t.bfloat16() for t in ({GROUPED['rows']}))"
    fault = around_kernel("_grouped_mm.default", "y[80:] = torch.nan")
    seen = watched(f"print(torch._grouped_mm(a, b, {OFFSETS})[:80].sum().item())", fault, before)
    assert seen.outcome == "healthy" and verdicts(seen, "_grouped_mm.default") == {"pass"}, seen


FLOAT8 = """
is_mi300 = torch.version.hip and DEVICE != "cpu" and "gfx94" in str(torch.cuda.get_device_properties(0))
float8 = torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn
a, b, bias = randn(256, 512).to(float8), randn(384, 512).to(float8).mT, randn(384).bfloat16()
scales = lambda *shape: rand(*shape) + 0.5
Kind, out = getattr(F, "ScalingType", None), dict(out_dtype=torch.bfloat16)
"""
SCALED = {
    "for all": "torch._scaled_mm(a, b, scales(1)[0], scales(1)[0], bias, **out)",
    "fast": "torch._scaled_mm(a, b, scales(1), scales(1), use_fast_accum=True, **out)",
    "by row": "torch._scaled_mm(a, b, scales(256, 1), scales(1, 384), **out)",
    "newer": "F.scaled_mm(a, b, scales(256, 1), Kind.RowWise, scales(1, 384), Kind.RowWise, bias=bias)",
    "by block": "torch._scaled_mm(a, b, scales(4, 256).mT, scales(3, 4).mT, **out)",
    "newer, by block": "F.scaled_mm(a, b, scales(4, 256).mT, Kind.BlockWise1x128, scales(3, 4).mT,"
    " Kind.BlockWise128x128)",
    "grouped": f"torch._scaled_grouped_mm(a, b.mT.view(4, 96, 512).mT, scales(256), scales(4, 96), {OFFSETS},"
    " **out)",
    "grouped terms": f"torch._scaled_grouped_mm(a, b, scales(4 * 256), scales(4 * 384), {OFFSETS}, **out)",
    "grouped, newer": "F.scaled_grouped_mm(a, b.mT.view(4, 96, 512).mT, scales(256), Kind.RowWise,"
    f" scales(4, 96), Kind.RowWise, offs={OFFSETS})",
}


@pytest.mark.parametrize("form", SCALED)
def test_a_float8_product(watched, passes_and_is_caught, form):
    name = f"_scaled{'_grouped' * ('grouped' in form)}_mm{'_v2' * ('newer' in form)}"
    require(watched, name)
    watched(
        f"try: {SCALED[form]}\nexcept (RuntimeError, TypeError, ValueError): print('refused')", before=FLOAT8
    )
    if "refused" in watched.printed:
        pytest.skip("this device has no such kernel")
    passes_and_is_caught(SCALED[form], [f"{name}.default"], "y[..., 40, 77] += 30", before=FLOAT8)


@gpu_only
def test_what_fast_accumulation_loses_by_design_is_allowed(watched):
    before = f"{FLOAT8}a, b = scales(64, 4096).to(float8), scales(64, 4096).to(float8).mT"
    call = "torch._scaled_mm(a, b, ones(1), ones(1), use_fast_accum=True, **out)"
    seen = watched(f"try: {call}\nexcept (RuntimeError, TypeError): print('refused')", before=before)
    if "refused" in watched.printed:
        pytest.skip("this device has no such kernel")
    assert verdicts(seen, "_scaled_mm.default") == {"pass"}, seen


# A kernel for scales of 8 bits, which only the newest GPUs have. It is given the scales as they mean, too.
MICROSCALED = """
def tiled(scales):
    rows, blocks = torch.meshgrid(arange(len(scales)), arange(scales.shape[1]), indexing="ij")
    tile = rows // 128 * (scales.shape[1] // 4) + blocks // 4
    places = tile * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + blocks % 4
    return empty(scales.numel()).index_put_((places,), scales)

def side(rows):
    scales, codes = 2.0 ** randint(-3, 3, (rows, 8)), randint(16, (rows, 256), dtype=torch.uint8)
    numbers = tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[(codes % 8).long()] * (1 - 2.0 * (codes // 8))
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.float4_e2m1fn_x2)
    stored = (tiled(scales) if {swizzle} else scales).to(torch.float8_e8m0fnu)
    meant = numbers * scales.repeat_interleave(32, 1)
    return packed if {float4} else numbers.to(torch.float8_e4m3fn), stored, meant

(a, scale_a, left), (b, scale_b, right) = side(256), side(128)
library = torch.library.Library("aten", "IMPL")
library.impl("_scaled_mm_v2", lambda *_: (left @ right.T * {factor}).bfloat16(), "CPU")
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "wrong")])
@pytest.mark.parametrize(("swizzle", "float4"), [(0, False), (1, False), (1, True)])
def test_scales_of_8_bits(watched, swizzle, float4, factor, verdict):
    require(watched, "_scaled_mm_v2")
    before = MICROSCALED.format(swizzle=swizzle, float4=float4, factor=factor)
    work = (
        f"torch._scaled_mm_v2(a, b.T, [scale_a], [3], [{swizzle}], [scale_b], [3], [{swizzle}], None, None)"
    )
    seen = watched(work, before=before, after="library._destroy()", constants=SMALL_PIECES)
    assert verdicts(seen, "_scaled_mm_v2.default") == {verdict}, seen


# Kernels that only a GPU has, with their results computed beforehand.
STOOD_FOR = {
    "_scaled_grouped_mm": """
        row, column, w = scales(256), scales(4, 96), b.mT.view(4, 96, 512).mT
        group = torch.bucketize(arange(256), tensor([16, 16, 48]), right=True)
        true = (a.float()[:, None] @ w.float()[group])[:, 0] * row[:, None] * column[group]
        call = lambda: torch._scaled_grouped_mm(a, w, row, column, tensor([16, 16, 48, 80]).int(), **out)
    """,
    "_scaled_mm_v2": """
        row, block = scales(256, 4), scales(4, 3)
        right = b.float() * block.repeat_interleave(128, 0).repeat_interleave(128, 1)
        true = (a.float() * row.repeat_interleave(128, 1)) @ right
        call = lambda: F.scaled_mm(a, b, row, Kind.BlockWise1x128, block, Kind.BlockWise128x128)
    """,
}


@pytest.mark.cpu_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "wrong")])
@pytest.mark.parametrize("name", STOOD_FOR)
def test_scales_by_group_and_by_block(watched, name, factor, verdict):
    require(watched, name)
    before = f"{FLOAT8}{dedent(STOOD_FOR[name])}library = torch.library.Library('aten', 'IMPL')\n"
    before += f"library.impl({name!r}, lambda *_: (true * {factor}).bfloat16(), 'CPU')"
    seen = watched("call()", before=before, after="library._destroy()", constants=SMALL_PIECES)
    assert verdicts(seen, f"{name}.default") == {verdict}, seen


@pytest.mark.parametrize("garbage", ["torch.nan", "1e37"])
@pytest.mark.parametrize("call", ["baddbmm(c, a, b", "addbmm(c[0], a, b", "addmm(c[0], a[0], b[0]"])
def test_what_a_product_ignores_may_hold_anything(passes_and_is_caught, watched, call, garbage):
    before = f"a, b, c = randn(3, 40, 16), randn(3, 16, 40), full((3, 40, 40), {garbage})"
    work, function = f"torch.{call}, beta=0, alpha=0.25)", f"{call.partition('(')[0]}.default"
    passes_and_is_caught(work, [function], "y.mul_(1.01)", before=before)
    reads_it = watched(work, around_kernel(function, "y.add_(x, alpha=1e-30)"), before)
    assert (reads_it.outcome, reads_it.culprit.function) == ("kernel", f"aten.{function}"), reads_it


# Recurrent layers.

RECURRENT = """
torch.backends.cudnn.enabled = {vendor}
layer = nn.{layer}.to(DEVICE, torch.{dtype})
x = randn(7, 6, 24, dtype=torch.{dtype}, requires_grad=True)
packed = lambda x: nn.utils.rnn.pack_padded_sequence(x, [7, 7, 5, 4, 2, 1])
"""
STEP = """
y, state = layer({})
y, h = y.data if isinstance(y, tuple) else y, state[-1]
torch.autograd.backward([y, h], [torch.randn_like(y), torch.randn_like(h)])
"""
LAYERS = [
    ("LSTM(24, 32, 2, bidirectional=True)", "x"),
    ("LSTM(24, 32, bias=False, batch_first=True)", "x"),
    pytest.param("LSTM(24, 32, 2)", "packed(x)", marks=gpu_only),
    pytest.param("GRU(24, 32, 2, batch_first=True)", "x", marks=gpu_only),
    pytest.param("RNN(24, 32, nonlinearity='relu')", "x", marks=gpu_only),
]


def layer_kernels(watched):
    watched("ones(1); print(torch.version.hip)")
    name = "mkldnn_rnn_layer" if not ON_GPU else "_cudnn_rnn" if "None" in watched.printed else "miopen_rnn"
    return [f"{name}.default", f"{name}_backward.default"]


@pytest.mark.parametrize("constants", [{}, ONE_SEQUENCE], ids=["whole", "cut"])
@pytest.mark.parametrize(("layer", "given"), LAYERS)
def test_a_recurrent_layer(watched, passes_and_is_caught, layer, given, constants):
    before = RECURRENT.format(layer=layer, dtype="float32", vendor=True)
    passes_and_is_caught(STEP.format(given), layer_kernels(watched), before=before, constants=constants)


def test_a_recurrent_layers_weights_have_their_gradients_judged(watched, passes_and_is_caught):
    before = RECURRENT.format(layer="LSTM(24, 32)", dtype="float32", vendor=True)
    fault = "(output[3][1] if x.is_cuda else output[2])[5].mul_(1.2)"
    passes_and_is_caught(STEP.format("x"), layer_kernels(watched)[1:], fault, before=before)


@gpu_only
def test_dropout_between_layers_leaves_the_first_to_judge(watched, passes_and_is_caught):
    before = RECURRENT.format(layer="LSTM(24, 32, 2, dropout=0.5)", dtype="float32", vendor=True)
    forward, backward = layer_kernels(watched)
    seen = passes_and_is_caught(STEP.format("x"), [forward], "output[1].mul_(1.2)", before=before)
    assert "dropout between its layers" in verdicts(seen, backward).pop()


@gpu_only
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_fused_cell(passes_and_is_caught, kind, dtype):
    before = RECURRENT.format(layer=f"{kind.upper()}(24, 32)", dtype=dtype, vendor=False)
    names = ["", "_backward_impl" if kind == "lstm" else "_backward"]
    functions = [f"_thnn_fused_{kind}_cell{name}.default" for name in names]
    after = "torch.backends.cudnn.enabled = True"
    passes_and_is_caught(STEP.format("x"), functions, before=before, after=after)


# A GPU library's two kernels, with the arguments and results that PyTorch's source gives them. The results
# are those of nn.GRU on the CPU.
VENDORS_RNN = """
library, aten, is_cudnn = torch.library.Library("aten", "IMPL"), torch.ops.aten, "cudnn" in "{name}"
layer = nn.GRU(24, 32, 2, batch_first=True, bidirectional=True, dropout={dropout})
x, hx, weights = randn(6, 7, 24), randn(4, 6, 32), [weight.detach() for weight in layer.parameters()]
given = nn.utils.rnn.pack_padded_sequence(x, [7, 7, 5, 4, 2, 1], True) if {packed} else x
x, sizes = (given.data, given.batch_sizes.tolist()) if {packed} else (x, [])
x.requires_grad_()
y, hy = layer(given, hx.requires_grad_())
y = y.data if {packed} else y
grad = torch.randn_like(y)
grad_x, grad_hx, *grads = torch.autograd.grad(y, [x, hx, *layer.parameters()], grad)
x, hx, y, hy, scratch = x.detach(), hx.detach(), y.detach(), hy.detach(), empty(9, dtype=torch.uint8)
library.impl("{name}", lambda *_: (y, hy * {factor}, empty(0), scratch, empty(5)), "CPU")
library.impl("{name}_backward", lambda *_: (grad_x, grad_hx * {factor}, None, grads), "CPU")
settings = (3, 32, *[0] * is_cudnn, 2, not {packed}, {dropout}, True, True, sizes, empty(0))
def step():
    aten.{name}(x, weights, 4, *[None] * is_cudnn, hx, None, *settings)
    aten.{name}_backward(
        x, weights, 4, empty(5), hx, None, y, grad, None, None, *settings, scratch, [True, True, False, True])
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "wrong")])
@pytest.mark.parametrize(
    ("name", "packed", "dropout", "constants"),
    [
        ("miopen_rnn", False, 0.0, {}),
        ("miopen_rnn", True, 0.0, ONE_SEQUENCE),
        ("_cudnn_rnn", True, 0.0, {}),
        ("_cudnn_rnn", False, 0.5, ONE_SEQUENCE),
    ],
)
def test_a_gpu_librarys_recurrent_layer(watched, name, packed, dropout, constants, factor, verdict):
    before = VENDORS_RNN.format(name=name, packed=packed, dropout=dropout, factor=factor)
    seen = watched("step()", before=before, after="library._destroy()", constants=constants)
    assert verdicts(seen, f"{name}.default") == {verdict}, seen
    assert ("dropout between" if dropout else verdict) in verdicts(seen, f"{name}_backward.default").pop()


@pytest.mark.cpu_only
def test_the_fused_cells_definitions_agree_with_torch(watched):
    after = """
        from rocmlab.ops.aten import rnn_references as defined
        close, (x, h, c, grad_h, grad_c) = torch.testing.assert_close, randn(5, 3, 8).unbind()
        for cell in (nn.LSTMCell(8, 8), nn.GRUCell(8, 8)):
            gates, biases = (x @ cell.weight_ih.T, h @ cell.weight_hh.T), (cell.bias_ih, cell.bias_hh)
            if isinstance(cell, nn.LSTMCell):
                true = cell(x, (h, c.requires_grad_()))
                hy, cy, saved = defined.lstm_cell(*gates, c, *biases)
                close((hy, cy), true)
                grads = torch.autograd.grad(true, (c, cell.bias_ih), (grad_h, grad_c))
                close(defined.lstm_cell_backward(grad_h, grad_c, c, cy, saved, True)[1:], grads)
            else:
                hy, saved = defined.gru_cell(*gates, h, *biases)
                close(hy, true := cell(x, h))
                grads = torch.autograd.grad(true, biases, grad_h)
                close(defined.gru_cell_backward(grad_h, saved, True)[3:], grads)
    """
    watched("ones(1)", after=after)


# Losses and convolutions that are too large to judge whole.

LOSSES = {
    "nll_loss": "F.nll_loss(x.flatten(0, 2), labels.flatten()[:800], weight[:32], ignore_index=3)",
    "nll_loss2d": "F.nll_loss(x, labels % 10, weight[:10], reduction='sum')",
    "mse_loss": "F.mse_loss(x, y)",
    "huber_loss": "F.huber_loss(x, y, 'sum', delta=0.5)",
    "binary_cross_entropy": "F.binary_cross_entropy(x, y, weight[:32])",
}
SCORES = "x, y = rand(2, 4, 10, 20, 32).unbind()\nlabels, weight = randint(32, (4, 20, 32)), rand(32)"


@pytest.mark.parametrize("name", LOSSES)
def test_a_large_loss(passes_and_is_caught, name):
    functions = [f"{name}{'_forward' * name.startswith('nll')}.default", f"{name}_backward.default"]
    before = f"{SCORES}\nx.requires_grad_()"
    passes_and_is_caught(f"{LOSSES[name]}.backward()", functions, "y.mul_(1.002)", before=before)


def test_a_large_mean(passes_and_is_caught):
    passes_and_is_caught("F.l1_loss(x, y)", ["mean.default"], "y.mul_(1.002)", before=SCORES)


def test_a_large_sum_that_overflows_is_an_overflow(watched):
    seen = watched("print(x.sum().item())", before="x = full((200, 200), 9.0).half()", constants=SMALL_PIECES)
    assert (seen.outcome, seen.culprit.growth.true) == ("overflow", 360_000), seen


@pytest.mark.parametrize(
    "layer",
    [
        "Conv3d(4, 6, 3, padding=(0, 1, 5))",
        "Conv3d(4, 6, (1, 3, 4), stride=(1, 2, 3), dilation=(1, 2, 1), padding=1, groups=2)",
        "ConvTranspose3d(4, 2, (3, 2, 4), stride=2, padding=(1, 0, 3), output_padding=1)",
    ],
)
def test_a_large_3d_convolution_is_judged_in_windows(passes_and_is_caught, layer):
    before = f"layer, x = nn.{layer}.to(DEVICE), randn(1, 4, 5, 37, 50, requires_grad=True)"
    work = "for _ in range(4): (y := layer(x)).backward(torch.randn_like(y))"
    functions = ["convolution.default", "convolution_backward.default"]
    passes_and_is_caught(work, functions, "y.mul_(1.05)", before=before)


# Attention with dropout.

# The efficient kernels, for a CPU, where torch has none with dropout. The seed alone decides what they drop.
WITH_DROPOUT = """
def weights_of(q, k, sums, causal):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores.where(torch.ones(scores.shape[-2:]).tril().bool() | (not causal), -torch.inf)
    sums = scores.logsumexp(-1) if sums is None else sums
    return (scores - sums[..., None]).exp(), sums

def factors(like, seed, p):
    return (torch.rand(like.shape, generator=torch.Generator().manual_seed(int(seed))) > p) / (1 - p)

def forward(q, k, v, bias, with_sums, p=0.0, causal=False, scale=None):
    (weights, sums), seed = weights_of(q, k, None, causal), torch.randint(1 << 30, ())
    return weights * factors(weights, seed + {other_seed}, p * {share}) @ v, sums, seed, seed.clone()

def backward(grad, q, k, v, bias, out, sums, seed, offset, p, wanted, causal=False, scale=None):
    weights = weights_of(q, k, sums, causal)[0]
    kept = factors(weights, seed, p * {share})
    slopes = weights * (grad @ v.mT * kept - (grad * out).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return slopes @ k, slopes.mT @ q, (weights * kept).mT @ grad, None

library = torch.library.Library("aten", "IMPL")
library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
q, k, v = (t.requires_grad_() for t in randn(3, 2, 3, 70, 16))
"""
EFFICIENT = "_scaled_dot_product_efficient_attention"


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("other_seed", "share", "forward", "backward"),
    [(0, 1, "pass", "pass"), (1, 1, "wrong", "wrong"), (0, 0, "keeps a wrong share", "wrong")],
)
def test_dropouts_mask_is_recovered(watched, other_seed, share, forward, backward):
    work = f"torch.ops.aten.{EFFICIENT}(q, k, v, None, True, 0.25, True)[0].sin().sum().backward()"
    before = WITH_DROPOUT.format(other_seed=other_seed, share=share)
    seen = watched(work, before=before, after="library._destroy()", constants=SMALL_PIECES)
    assert forward in verdicts(seen, f"{EFFICIENT}.default").pop(), seen
    assert verdicts(seen, f"{EFFICIENT}_backward.default") == {backward}, seen


# The flash kernels have other arguments, and let several heads share their keys.
FLASH = """
def shared(t):
    return t.repeat_interleave(3, 1)

def flash(q, k, v, p=0.0, causal=False, *_, scale=None):
    out, sums, seed, offset = forward(q, shared(k), shared(v), None, True, p, causal)
    return out, sums, None, None, 70, 70, seed, offset, empty(0)

def flash_backward(grad, q, k, v, out, sums, at, key_at, queries, keys, p, causal, *seeds, scale=None):
    grad_q, *others, _ = backward(grad, q, shared(k), shared(v), None, out, sums, *seeds, p, None, causal)
    return grad_q, *(t.unflatten(1, (2, 3)).sum(2) for t in others)

library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
library.impl("_scaled_dot_product_flash_attention_backward", flash_backward, "CPU")
q, k, v = (randn(2, heads, 70, 16, requires_grad=True) for heads in (6, 2, 2))
"""


@pytest.mark.cpu_only
def test_dropouts_mask_is_recovered_for_heads_that_share_their_keys(watched):
    name = "_scaled_dot_product_flash_attention"
    work = f"torch.ops.aten.{name}(q, k, v, 0.25)[0].sin().sum().backward()"
    before = WITH_DROPOUT.format(other_seed=0, share=1) + FLASH
    seen = watched(work, before=before, after="library._destroy()")
    assert verdicts(seen, f"{name}.default") == verdicts(seen, f"{name}_backward.default") == {"pass"}, seen


@gpu_only
@pytest.mark.parametrize("options", ["dropout_p=0.1", "dropout_p=0.125, is_causal=True"])
@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_attention_with_dropout(watched, passes_and_is_caught, backend, options):
    before = f"""
        q, k, v = (t.requires_grad_() for t in randn(3, 2, 4, 200, 64).half())
        def step():
            torch.manual_seed(1)
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.{backend.upper()}_ATTENTION):
                y = F.scaled_dot_product_attention(q, k, v, {options})
            y.backward(torch.randn_like(y))
            return y.detach(), rand(4)
    """
    watched("try: step()\nexcept RuntimeError: print('refused')", before=before)
    if "refused" in watched.printed:
        pytest.skip("this build has no such kernel")
    functions = [f"_scaled_dot_product_{backend}_attention{part}.default" for part in ("", "_backward")]
    passes_and_is_caught("step()", functions, "y.mul_(1.05)", before=before)
    watched("seen = step()", before=before, after="assert all(map(torch.equal, seen, step()))")
