"""MIOpenDriver's flags. A letter means one thing to `conv` and another to `bnorm`, so each has its table."""

from __future__ import annotations

from typing import NamedTuple


class Flag(NamedTuple):
    letters: str
    default: str = "0"
    kind: str = "size"  # size; code, which is one digit or has no bearing on the case; word; or text


WORDS = ("NCHW", "NHWC", "NCDHW", "NDHWC", "CHWN", "conv", "trans", "default", "same", "valid")
TYPES = {"": "float32", "fp16": "float16", "bfp16": "bfloat16"}  # by the ending of the base name
LAYOUTS = {
    2: {"contiguous": "NCHW", "channels_last": "NHWC"},
    3: {"contiguous": "NCDHW", "channels_last": "NDHWC"},
}


def _codes(**letters: str) -> dict[str, Flag]:
    return {name: Flag(letter, kind="code") for name, letter in letters.items()}


def _sizes(prefix: str, letters: str, default: str) -> dict[str, Flag]:
    return {f"{prefix}_{axis}": Flag(letter, default) for axis, letter in zip("dhw", letters)}


_SHARED = _codes(forw="F", iter="i", verify="V", time="t", wall="w", printconv="P", tuning_policy="&")

FLAGS = {
    "bnorm": {
        **_SHARED,
        "batchsize": Flag("n", "32"),
        "in_channels": Flag("c", "3"),
        **_sizes("in", "DHW", "32"),
        "in_d": Flag("D"),
        "layout": Flag("L", "", "word"),
        "alpha": Flag("A", "1"),
        "beta": Flag("B"),
        **_codes(mode="mM", back="b", save="s", run="r"),  # ROCm 6.0 to 6.2 log the mode as -M
        **_codes(activ_mode="f", activ_alpha="x", activ_beta="y", activ_gamma="z"),
        **_codes(inverse_variance="I", ping_pong_buffers="Q"),
    },
    "conv": {
        **_SHARED,
        "batchsize": Flag("n", "100"),
        "in_channels": Flag("c", "3"),
        "out_channels": Flag("k", "32"),
        "group_count": Flag("g", "1"),
        **_sizes("in", "!HW", "32"),
        **_sizes("fil", "@yx", "3"),
        **_sizes("pad", "$pq", "0"),
        **_sizes("conv_stride", "#uv", "1"),
        **_sizes("dilation", "^lj", "1"),
        **_sizes("trans_output_pad", "%YX", "0"),
        "spatial_dim": Flag("_", "2", "code"),
        "mode": Flag("m", "conv", "word"),
        "pad_mode": Flag("z", "default", "word"),
        "in_layout": Flag("I", "", "word"),
        "fil_layout": Flag("f", "", "word"),
        "out_layout": Flag("O", "", "word"),
        "in_cast_type": Flag("U", "-1", "text"),
        "wei_cast_type": Flag("R", "-1", "text"),
        "out_cast_type": Flag("T", "-1", "text"),
        "math_type": Flag("M", "-1", "code"),
        **_codes(pad_val="r", bias="b", search="s", tensor_vect="Z", vector_length="L"),
        **_codes(dump_output="o", gpualloc="G", init_output_nan="N"),
        "solution": Flag("S", "", "text"),
        "in_data": Flag("d", "", "text"),
        "weights": Flag("e", "", "text"),
        "in_bias": Flag("a", "", "text"),
        "dout_data": Flag("D", "", "text"),
        "verification_cache": Flag("C", "", "text"),
    },
}
