"""Batch norm and ROCm's libraries: what torch looks at to choose one, and MIOpenDriver's commands."""

from __future__ import annotations

import math

from rocmlab.model.call import strides_of
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.conv import libraries as conv
from rocmlab.ops.core.dispatch import (
    EITHER,
    FLOATS,
    MIOPEN_FACTS,
    Dispatch,
    Facts,
    input_strides,
    suggests_channels_last,
)
from rocmlab.ops.core.logs import (
    CUT_SHORT,
    FORWARD,
    MIOPEN_LAYOUTS,
    Flag,
    Flags,
    LibraryLogs,
    LoggedCall,
    MakeCase,
    code_flags,
    miopen_command_start,
    miopen_format,
    read_miopen_dtype,
    read_miopen_layout,
    size_flags,
)


def _dispatch_facts(case: Case) -> Facts:
    strides = input_strides(case)
    suggested = "channels_last" if suggests_channels_last(case["shape"], strides) else "contiguous"
    mixed = case["param_dtype"] == "mixed" and case["dtype"] != "float64"
    return {
        "suggested": suggested,
        "plain": strides == strides_of(case["shape"], suggested),
        "weight_dtype": "float32" if mixed else case["dtype"],
        "conv_switch_set": case.env.get(conv.DISPATCH.switch) is not None,
    }


DISPATCH = Dispatch(
    {
        **MIOPEN_FACTS,
        "affine": EITHER,
        "backward": EITHER,
        "weight_dtype": FLOATS,  # of the parameters
        "plain": EITHER,  # the input has exactly the strides of the suggested layout
        "conv_switch_set": EITHER,  # convolution's variable is set
    },
    _dispatch_facts,
    switch="PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM",
    compiles="batchnorm",
)


_FLAGS = {
    "batchsize": Flag("n", "32"),
    "in_channels": Flag("c", "3"),
    **size_flags("in", "DHW", "32"),
    "in_d": Flag("D"),
    "layout": Flag("L", "", "word"),
    "alpha": Flag("A", "1"),
    "beta": Flag("B"),
    **code_flags(mode="mM", back="b", save="s", run="r"),  # ROCm 6.0 to 6.2 log the mode as -M
    **code_flags(activ_mode="f", activ_alpha="x", activ_beta="y", activ_gamma="z"),
    **code_flags(inverse_variance="I", ping_pong_buffers="Q"),
}
_NO_LAYOUT = "batch norm case(s) have no layout in the log, and are taken as contiguous"


def _meaning(flags: Flags, make_case: MakeCase) -> LoggedCall:
    """Return the layer and the pass that a command's flags stand for."""
    if flags.logged and "back" not in flags.given:  # the driver's defaults would make another layer of it
        raise LabError(CUT_SHORT)
    # The 16-bit names changed meaning twice, but PyTorch sends only float32 parameters.
    dtype = read_miopen_dtype(flags, "bnorm", ignored="fp32")
    flags.refuse("batch norm with a fused activation", "activ_mode")
    flags.refuse("batch norm that blends with its old output", "alpha", "beta")
    flags.refuse("batch norm from an inverse variance", "inverse_variance")
    for name, legal in (("mode", (0, 1)), ("forw", (0, 1, 2)), ("back", (0, 1))):
        flags.require_one_of(name, *legal)
    spatial = tuple(flags[f"in_{axis}"] for axis in ("dhw" if flags["in_d"] else "hw"))
    layout = read_miopen_layout(flags, "layout", len(spatial))
    if flags["mode"] == 0:
        if math.prod(spatial) != 1:
            raise LabError(
                "PyTorch has no per-activation batch norm (-m 0, the driver's default); it uses -m 1"
            )
        spatial, layout = (), "contiguous"
    shape = (flags["batchsize"], flags["in_channels"], *spatial)
    mode = "eval" if flags["forw"] == 2 else "train"
    axes = {"shape": shape, "dtype": dtype, "layout": layout, "mode": mode, "backward": False}
    layer, guesses = make_case(axes), () if "layout" in flags.given else (_NO_LAYOUT,)
    if flags["back"] and not flags["forw"]:
        return LoggedCall(layer, ("backward",), {"backward": True}, guesses=guesses)
    # Older loggers swap -s and -r. PyTorch always saves, so one of the two alone means no running statistics.
    running = mode == "eval" or bool(flags["save"] and flags["run"])
    return LoggedCall(layer, (FORWARD,), {"running_stats": running}, guesses=guesses)


def _commands(case: Case) -> list[str]:
    """Return a command for each pass of a case, with the flags in the order of MIOpen's logger."""
    start = miopen_command_start("bnorm", case["dtype"])
    if case["param_dtype"] == "same" and case["dtype"] != "float32":
        raise LabError("PyTorch sends MIOpen only float32 batch norm parameters")
    batch, channels, *spatial = case["shape"]
    last = case["layout"] == "channels_last" and len(spatial) > 1
    layout = f" --layout {MIOPEN_LAYOUTS[len(spatial)]['channels_last']}" if last else ""
    spatial += [1] * (2 - len(spatial))
    sizes = " ".join(f"-{letter} {size}" for letter, size in zip("DHW"[-len(spatial) :], spatial))
    passes = ["--forw 2 -b 0 -r 1"]  # MIOpen has no backward pass for inference
    if case["mode"] == "train":
        passes = [f"--forw 1 -b 0{' -r 1' if case['running_stats'] else ''} -s 1"]
        if case["backward"]:
            passes.append("--forw 0 -b 1 -s 1")
    return [f"{start} -n {batch} -c {channels} {sizes} -m 1 {flags}{layout}" for flags in passes]


LOGS = LibraryLogs("a batch norm", ("MIOpen",), [miopen_format("bnorm", _FLAGS, _meaning)], _commands)
