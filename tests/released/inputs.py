"""A digest of the tensors that each seeded case hands to torch, seen from inside torch's own functions."""

import hashlib

from rocmlab.engine.plan import expand
from rocmlab.engine.workers import CaseOptions

WATCH = """
import hashlib

def show(*tensors):
    for t in tensors:
        if torch.is_tensor(t):
            numbers = torch.view_as_real(t.detach()) if t.is_complex() else t.detach()
            numbers = (numbers.double() + 0.0).nan_to_num(-7).contiguous().numpy()
            print("SEEN", t.dtype, tuple(t.shape), t.stride(), hashlib.sha256(numbers).hexdigest())

def watch(owner, name):
    real = getattr(owner, name)
    def watched(*args, **kwargs):
        show(*args)
        output = real(*args, **kwargs) if owner is not torch.linalg else None
        if torch.is_tensor(output) and output.requires_grad:
            output.register_hook(show)
        return output
    setattr(owner, name, watched)

for name in "batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d".split():
    watch(torch.nn.functional, name)
for name in "eig eigvals eigh eigvalsh".split():
    watch(torch.linalg, name)
# LAPACK and BLAS round differently on each processor. So what qr is given is seen, and its Q is an exact one.
exact = lambda a: (torch.eye(a.shape[-1]).roll(1, 0) + torch.eye(a.shape[-1]) / 2).to(a).expand_as(a)
torch.linalg.qr = lambda a: show(a) or torch.return_types.linalg_qr((exact(a), None))
real_stats = torch.batch_norm_update_stats
torch.batch_norm_update_stats = lambda x, *rest: show(x) or real_stats(x, *rest)
"""
VALUES = "normal,offset,constant,huge,nan"
LAYOUTS = {"layout": "contiguous,channels_last,strided", "seed": 3}
MATRICES = {"shape": "2x6x6", "values": f"{VALUES},repeated,defective,scaled,singular", "shift": "0,1"}
SWEEPS = {
    "batchnorm values": (
        "batchnorm",
        {"shape": "2x3x4x5", "values": f"{VALUES},uniform", "dtype": "half,double"},
    ),
    "batchnorm layouts": (
        "batchnorm",
        {"shape": "6x3,2x1x5x5,2x3x2x3x4", "grad_layout": "same,strided", **LAYOUTS},
    ),
    "batchnorm forms": (
        "batchnorm",
        {"shape": "6x3", "affine": "on,off", "backward": "on,off", "running_stats": "on,off"},
    ),
    "batchnorm parameters": (
        "batchnorm",
        {"shape": "6x3", "dtype": "bf16", "param_dtype": "same,mixed", "buffers": "strided"},
    ),
    "stats large": (
        "batchnorm_stats",
        {"shape": "3x5x271x271,3x5x1061x1061", "dtype": "bf16", "values": "offset"},
    ),
    "stats strides": (
        "batchnorm_stats",
        {"shape": "2x3x4", "strides": "0x4x1,50x1x3", "values": VALUES, "scale": 0.3},
    ),
    "stats shift": ("batchnorm_stats", {"shape": "2x3x4", "values": VALUES, "shift": -2.5}),
    "conv": ("conv", {"shape": "2x4x5x5", "bias": "on,off", "transposed": "on,off", "groups": 2, **LAYOUTS}),
    "conv 1-D and 3-D": (
        "conv",
        {"shape": "2x4x5,1x2x3x4x5", "mode": "eval,train", "weight_layout": "strided", "dtype": "bf16"},
    ),
    "eig": ("eig", {**MATRICES, "dtype": "float32,complex64", "layout": "contiguous,column_major"}),
    "eigvalsh": ("eigvalsh", {**MATRICES, "dtype": "float32,complex64", "layout": "strided"}),
    "matrix": ("batchnorm_matrix", {"test": "test_batchnorm_2D_train_NHWC_vs_NCHW_mixed_float16"}),
}
# torch's vectorised sampler rounds differently from its plain one.
PLAIN = {"ATEN_CPU_CAPABILITY": "default"}


def digest(pool, name):
    machine, options = pool.machines("cpu")[0], CaseOptions(False, prelude=WATCH)
    seen = []
    for case in expand(*SWEEPS[name], PLAIN):
        lines = [
            line for line in pool.run(case, machine, options).log.splitlines() if line.startswith("SEEN")
        ]
        assert lines, case.label()
        seen += [case.key, *lines]
    return hashlib.sha256("\n".join(seen).encode()).hexdigest()[:16]
