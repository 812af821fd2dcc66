"""False alarms and the cost of judging, on liger-kernel's Triton kernels and torch's block-sparse product.

    python -m benchmarks.triton_kernels [DTYPE ...]

It needs a GPU and liger-kernel. Each layer makes one forward and one backward pass, at a small model's sizes.
LIGER_FUSED_MOE_AUTOTUNE=0 spares minutes of tuning.
"""

import sys
import time
from collections import Counter

import torch
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
from liger_kernel.transformers import LigerMHC
from liger_kernel.transformers import functional as liger
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from liger_kernel.transformers.grpo_loss import triton_grpo_loss
from torch.sparse._triton_ops import bsr_dense_mm

import rocmlab

TOKENS, WIDTH, WORDS = 1000, 2048, 32000


def layers(dtype):
    """Return each layer's forward pass by name."""

    def randn(*shape, scale=1.0):
        return (torch.randn(shape, device="cuda") * scale).to(dtype).requires_grad_()

    def indexes(limit, *shape):
        return torch.randint(limit, shape, device="cuda")

    def labels():
        return indexes(WORDS, TOKENS).where(indexes(10, TOKENS) > 0, -100)

    def hidden():
        return randn(TOKENS, WIDTH)

    def logs():
        return randn(200, WORDS).log_softmax(-1)

    def heads(count):
        return randn(2, 250, count, 64).transpose(1, 2)

    def head():
        return randn(WORDS, WIDTH, scale=0.02)

    def block_sparse():
        is_kept = (indexes(3, 32, 32) == 0).repeat_interleave(32, 0).repeat_interleave(32, 1)
        return bsr_dense_mm(
            (randn(1024, 1024).detach() * is_kept).to_sparse_bsr(32), randn(1024, 512).detach()
        )

    def experts():
        weights, chosen = randn(256, 8).softmax(-1).topk(2)
        up, down = randn(8, 512, 256, scale=0.05), randn(8, 256, 256, scale=0.05)
        return LigerFusedMoEFunction.apply(randn(256, 256), up, down, chosen.int(), weights)

    def streams():
        layer = LigerMHC(torch.nn.Linear(256, 256), hc=4, c=256, phi_dtype=dtype, allow_fp32=True).cuda()
        layer.layer.to(dtype)
        return layer(randn(2, 64, 4, 256))

    def grpo():
        old = -10 + randn(4, 50).detach().float()
        logits, advantages = randn(4, 51, WORDS) * 1, randn(4).detach().float()
        return triton_grpo_loss(logits, old, old, indexes(WORDS, 4, 50), advantages, inplace=False)

    angles = torch.randn(3, 2, 250, 64, device="cuda")
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return {
        "rms_norm": lambda: liger.liger_rms_norm(hidden(), randn(WIDTH), 1e-6),
        "gemma_norm": lambda: liger.liger_rms_norm(hidden(), randn(WIDTH), 1e-6, 1.0, "gemma"),
        "uncast_norm": lambda: liger.liger_rms_norm(hidden(), randn(WIDTH), 1e-6, 0.0, "none"),
        "head_norm": lambda: liger.liger_rms_norm(randn(40000, 128), randn(128), 1e-6),
        "add_norm": lambda: liger.liger_fused_add_rms_norm(hidden(), hidden(), randn(WIDTH), 1e-6),
        "layer_norm": lambda: liger.liger_layer_norm(hidden(), randn(WIDTH), randn(WIDTH), 1e-6),
        "group_norm": lambda: liger.liger_group_norm(randn(8, 64, 1024), randn(64), randn(64), 64, 8, 1e-6),
        "poly_norm": lambda: liger.liger_poly_norm(hidden(), randn(3), randn()),
        "dyt": lambda: liger.liger_dyt(hidden(), randn(1), randn(WIDTH), randn(WIDTH)),
        "swiglu": lambda: liger.liger_swiglu(hidden() * 1, hidden() * 1),
        "geglu": lambda: liger.liger_geglu(hidden() * 1, hidden() * 1),
        "relu_squared": lambda: liger.liger_relu_squared(hidden()),
        "rope": lambda: liger.liger_rope(heads(32) * 1, heads(8) * 1, cos[0], sin[0]),
        "mrope": lambda: liger.liger_qwen2vl_mrope(heads(32) * 1, heads(8) * 1, cos, sin, [8, 12, 12]),
        "softmax": lambda: liger.liger_softmax(hidden()),
        "sparsemax": lambda: liger.liger_sparsemax(hidden()),
        "cross_entropy": lambda: liger.liger_cross_entropy(randn(TOKENS, WORDS) * 1, labels()),
        "smoothed_entropy": lambda: liger.liger_cross_entropy(
            randn(TOKENS, WORDS) * 1, labels(), label_smoothing=0.1, lse_square_scale=1e-4, softcap=30.0
        ),
        "linear_entropy": lambda: liger.liger_fused_linear_cross_entropy(hidden(), head(), labels()),
        "linear_jsd": lambda: liger.liger_fused_linear_jsd(
            hidden(), head(), hidden().detach(), head().detach()
        ),
        "jsd": lambda: liger.liger_jsd(logs(), logs().detach()),
        "kl_div": lambda: liger.liger_kl_div(logs(), logs().detach().exp(), reduction="batchmean"),
        "tvd": lambda: liger.liger_tvd(logs().exp(), logs().detach().exp()),
        "grpo": grpo,
        "embedding": lambda: LigerEmbedding(WORDS, 512).to("cuda", dtype)(indexes(500, TOKENS)),
        "token_attention": lambda: liger.liger_multi_token_attention(
            randn(2, 4, 100, 100), randn(4, 4, 3, 3, scale=0.1), padding=1
        ),
        "neighborhood": lambda: liger.liger_fused_neighborhood_attention(
            *(randn(2, 4, 128, 64) for _ in "qkv")
        ),
        "attention_residual": lambda: liger.liger_attn_res(
            randn(4, 2, 100, 512), randn(512, scale=0.05), randn(512)
        ),
        "streams": streams,
        "experts": experts,
        "block_sparse": block_sparse,
    }


def step(forward):
    """Make a forward and a backward pass, and return the seconds that they took."""
    torch.manual_seed(0)
    start, outputs = time.perf_counter(), forward()
    outputs = [one for one in (outputs if isinstance(outputs, tuple) else [outputs]) if torch.is_tensor(one)]
    if outputs := [one for one in outputs if one.requires_grad]:
        torch.autograd.backward(outputs, [torch.randn_like(one) for one in outputs])
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main(*dtypes):
    for name in dtypes or ("float32", "bfloat16", "float16"):
        forwards = layers(getattr(torch, name)).values()
        first_s = sum(map(step, forwards))
        with rocmlab.watch() as seen:
            watched_s = sum(map(step, forwards))
        launches = [result for result in seen.call_summary.results if result.details.get("work") == "triton"]
        kernels = {result.details["function"] for result in launches}
        verdicts = dict(Counter(result.shown for result in launches))
        print(f"{name}: {seen.outcome}, {len(kernels)} kernels, {verdicts}")
        print(f"  {first_s:.1f} s at first, with Triton's compiling; then {watched_s:.1f} s, watched")
        for result in (result for result in launches if result.verdict != "pass"):
            print(f"  {result.details['function']}: {result.shown}: {result.message}")


if __name__ == "__main__":
    main(*sys.argv[1:])
