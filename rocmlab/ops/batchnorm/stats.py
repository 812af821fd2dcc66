"""`torch.batch_norm_stats`: the per-channel mean and inverse deviation that SyncBatchNorm gathers."""

from __future__ import annotations

from contextlib import ExitStack

from rocmlab.model.axes import real, sizes
from rocmlab.model.case import Case
from rocmlab.model.result import Check
from rocmlab.ops.core import tensors
from rocmlab.ops.core.budget import Comparison, malformed
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.moments import Moments, channel_pieces, channel_size, rows
from rocmlab.ops.core.spec import COMMON_AXES, Operator, Trial
from rocmlab.ops.core.suspects import CHANNELS_LAST_OR_FLAT

AXES = (
    sizes("shape", "N x C, then up to three spatial sizes.", (20, 100, 35, 45)),
    tensors.DTYPE,
    tensors.LAYOUT,
    tensors.VALUES,
    real("eps", "Added to the variance.", 1e-5, least=1e-30),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)


class BatchNormStats(Trial):
    def __init__(self, case: Case, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(case, device, cleanup)
        self.x = tensors.Inputs(case, device).input()
        self.bytes_moved = self.x.nbytes
        if device.type == "cpu":
            self.backend = "native (update_stats)"
            self.notes.append(
                "torch.batch_norm_stats has only a GPU kernel, so this is its CPU counterpart, "
                "torch.batch_norm_update_stats."
            )

    def call(self) -> tuple[torch.Tensor, ...]:
        if self.device.type != "cpu":
            return torch.batch_norm_stats(self.x, self.case["eps"])
        # float32 running statistics make the kernel return float32 for 16-bit input, as the GPU's does.
        running = torch.zeros(2, self.x.shape[1], dtype=torch.promote_types(self.x.dtype, torch.float32))
        mean, variance = torch.batch_norm_update_stats(self.x, running[0], running[1], 0.0)
        return mean, (variance + self.case["eps"]).rsqrt()

    def judge(self, outputs: tuple[torch.Tensor, ...]) -> list[Check]:
        dtype = torch.promote_types(self.x.dtype, torch.float32)
        for name, tensor in zip(("mean", "invstd"), outputs):
            if wrong := malformed(name, tensor, self.x.shape[1:2], dtype):
                return [wrong]
        mean, invstd = Comparison("mean", dtype), Comparison("invstd", dtype)
        for channels in channel_pieces(self.x.shape):
            true = Moments(rows(self.x, channels), self.case["eps"], self.x.dtype)
            mean.add(rows(outputs[0], channels), true.mean, true.mean_error)
            invstd.add(rows(outputs[1], channels), true.invstd, true.invstd * true.invstd_error)
        return [mean.check, invstd.check]


OPERATORS = (
    Operator(
        "batchnorm_stats",
        "Per-channel statistics, as in SyncBatchNorm",
        AXES,
        BatchNormStats,
        lambda case: tensors.validate_input(case, 2, 5, "N x C and up to three spatial sizes"),
        tensors.input_bytes,
        judged_at_once=channel_size,
        panel={"layout": ["contiguous", "channels_last"], "dtype": ["float32", "bfloat16"]},
        suspects=(CHANNELS_LAST_OR_FLAT,),
    ),
)
