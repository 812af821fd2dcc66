"""Convolution and ROCm's libraries: what torch looks at to choose one, and MIOpenDriver's commands."""

from __future__ import annotations

import math
from typing import Any

from rocmlab.model.call import strides_of
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.conv.geometry import Geometry, Sizes, shortest_form
from rocmlab.ops.core.dispatch import (
    EITHER,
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

INT32_MAX = 2**31 - 1


def _dispatch_facts(case: Case) -> Facts:
    geometry, strides = Geometry.of(case), input_strides(case)
    weight = geometry.weight
    steps = strides_of(weight, case["layout" if case["weight_layout"] == "same" else "weight_layout"])
    if len(weight) == 3:  # torch makes 1-D input contiguous, and gives the weight a height of 1
        weight, steps = (*weight[:2], 1, weight[2]), (*steps[:2], steps[2] * weight[2], steps[2])
    last = suggests_channels_last(geometry.input, strides) or suggests_channels_last(weight, steps)
    return {
        "suggested": "channels_last" if last else "contiguous",
        "grouped": geometry.groups > 1,
        "dilated": max(geometry.dilation) > 1,
        "wide_index": max(math.prod(geometry.input[1:]), math.prod(geometry.output[1:])) > INT32_MAX,
    }


DISPATCH = Dispatch(
    {
        **MIOPEN_FACTS,
        "grouped": EITHER,  # groups is over 1
        "dilated": EITHER,  # a dilation is over 1
        "wide_index": EITHER,  # one sample of the input or the output has over INT32_MAX elements
    },
    _dispatch_facts,
    switch="PYTORCH_MIOPEN_SUGGEST_NHWC",
)


_FLAGS = {
    "batchsize": Flag("n", "100"),
    "in_channels": Flag("c", "3"),
    "out_channels": Flag("k", "32"),
    "group_count": Flag("g", "1"),
    **size_flags("in", "!HW", "32"),
    **size_flags("fil", "@yx", "3"),
    **size_flags("pad", "$pq", "0"),
    **size_flags("conv_stride", "#uv", "1"),
    **size_flags("dilation", "^lj", "1"),
    **size_flags("trans_output_pad", "%YX", "0"),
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
    **code_flags(pad_val="r", bias="b", search="s", tensor_vect="Z", vector_length="L"),
    **code_flags(dump_output="o", gpualloc="G", init_output_nan="N"),
    "solution": Flag("S", "", "text"),
    "in_data": Flag("d", "", "text"),
    "weights": Flag("e", "", "text"),
    "in_bias": Flag("a", "", "text"),
    "dout_data": Flag("D", "", "text"),
    "verification_cache": Flag("C", "", "text"),
}
_WORDS = ("conv", "trans", "default", "same", "valid")
_PASSES = {1: FORWARD, 2: "input gradient", 4: "weight gradient"}  # the bits of -F
_NEEDS_NEWER = "# -M 0 (TF32) needs a newer MIOpen than ROCm 7.2's, which has no TF32: there, leave it out."


def _padding(flags: Flags, sizes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the padding that the driver uses, which its `pad_mode` may overrule."""
    flags.require_one_of("pad_mode", "default", "same", "valid")
    mode, dense = flags.word("pad_mode"), {1} in (set(sizes["dilation"]), set(sizes["fil"]))
    if mode == "default" or flags.word("mode") == "trans" or not dense or min(sizes["conv_stride"]) < 1:
        return sizes["pad"]
    # As the driver does it: an odd total is rounded down, not shared unequally.
    per_dimension = zip(sizes["in"], sizes["fil"], sizes["conv_stride"])
    return tuple(
        max(0, k - (size % step or step)) // 2 if mode == "same" else 0 for size, k, step in per_dimension
    )


def _layouts(flags: Flags, geometry: Geometry) -> dict[str, str]:
    """Return the layout axes of a command.

    The logger may give either name to a tensor with one channel or one position, such as a 1x1 kernel.
    """
    shapes = {"in_layout": geometry.input, "fil_layout": geometry.weight, "out_layout": geometry.output}
    given = {name: read_miopen_layout(flags, name, len(geometry.kernel)) for name in shapes}
    firm = {name: given[name] for name, shape in shapes.items() if 1 not in (shape[1], math.prod(shape[2:]))}
    usual = "channels_last" if "channels_last" in (firm or given).values() else "contiguous"
    x, weight, output = (firm.get(name, usual) for name in shapes)
    if (output == "channels_last") != ("channels_last" in (x, weight)):
        raise LabError(
            "PyTorch chooses the output's layout: channels last exactly when the input or weight is"
        )
    return {"layout": x, "weight_layout": "same" if weight == x else weight}


def _meaning(flags: Flags, make_case: MakeCase) -> LoggedCall:
    """Return the layer and the passes that a command's flags stand for."""
    if flags.logged and "forw" not in flags.given:  # the driver's defaults would make another layer of it
        raise LabError(CUT_SHORT)
    dtype = read_miopen_dtype(flags, "conv")
    flags.refuse("vectorised layouts", "tensor_vect")
    flags.refuse("convolution that casts its operands", "in_cast_type", "wei_cast_type", "out_cast_type")
    flags.refuse("convolution that pads with anything but zero", "pad_val")
    for name, legal in (("mode", ("conv", "trans")), ("spatial_dim", (2, 3)), ("forw", range(8))):
        flags.require_one_of(name, *legal)
    names = ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    sizes = {
        name: tuple(flags[f"{name}_{axis}"] for axis in "dhw"[-flags["spatial_dim"] :]) for name in names
    }
    transposed = flags.word("mode") == "trans"
    per_dimension = {
        "kernel": sizes["fil"],
        "stride": sizes["conv_stride"],
        "padding": _padding(flags, sizes),
        "dilation": sizes["dilation"],
        "output_padding": sizes["trans_output_pad"] if transposed else (0,),
    }
    axes: dict[str, Any] = {
        "shape": (flags["batchsize"], flags["in_channels"], *sizes["in"]),
        "dtype": dtype,
        "mode": "eval",
        "out_channels": flags["out_channels"],
        **{name: shortest_form(values) for name, values in per_dimension.items()},
        "groups": flags["group_count"] or 1,
        "transposed": transposed,
        "bias": bool(flags["bias"]),
        "tf32": dtype == "float32" and flags["math_type"] == 0,
    }
    layer = make_case({**axes, **_layouts(flags, Geometry.of(make_case(axes)))})
    passes = tuple(name for bit, name in _PASSES.items() if (flags["forw"] or 7) & bit)
    return LoggedCall(layer, passes, {} if passes == (FORWARD,) else {"mode": "train"})


def _sizes(prefix: str, values: Sizes) -> str:
    *depth, height, width = values
    letters = [_FLAGS[f"{prefix}_{axis}"].letters for axis in "hw"]
    return "".join(f"--{prefix}_d {d} " for d in depth) + f"-{letters[0]} {height} -{letters[1]} {width}"


def _commands(case: Case) -> list[str]:
    """Return a command for each pass of a case, with the flags in the order of MIOpen's logger."""
    g = Geometry.of(case)
    flat = len(g.kernel) == 1  # PyTorch gives it a height of 1

    def sizes(prefix: str, values: Sizes, height: int) -> str:
        return _sizes(prefix, (height, *values) if flat else values)

    words = [
        miopen_command_start("conv", case["dtype"]),
        f"-n {g.input[0]} -c {g.input[1]} {sizes('in', g.input[2:], 1)} -k {g.output[1]}",
        sizes("fil", g.kernel, 1),
        sizes("pad", g.padding, 0),
        sizes("conv_stride", g.stride, 1),
        sizes("dilation", g.dilation, 1),
    ]
    if any(g.output_padding):
        words.append(sizes("trans_output_pad", g.output_padding, 0))
    if len(g.kernel) == 3:
        words.append("--spatial_dim 3")
    if not flat and "channels_last" in (case["layout"], case["weight_layout"]):  # PyTorch converts the other
        words += [
            f"--{name}_layout {MIOPEN_LAYOUTS[len(g.kernel)]['channels_last']}"
            for name in ("in", "fil", "out")
        ]
    words.append(f"-m {'trans' if g.transposed else 'conv'} -g {g.groups}")
    commands = [
        f"{' '.join(words)} -F {bit} -t 1" for bit in ((1, 2, 4) if case["mode"] == "train" else (1,))
    ]
    if case["tf32"] and case["dtype"] == "float32":
        return [_NEEDS_NEWER, *(f"{command} -M 0" for command in commands)]
    return commands


LOGS = LibraryLogs(
    "a convolution", ("MIOpen",), [miopen_format("conv", _FLAGS, _meaning, *_WORDS)], _commands
)
