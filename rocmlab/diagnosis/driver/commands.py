"""A case's own MIOpenDriver commands, with the flags in the order of MIOpen's logger."""

from __future__ import annotations

from rocmlab.diagnosis.driver.flags import FLAGS, LAYOUTS, TYPES
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops import operator
from rocmlab.ops.conv.geometry import Geometry, Sizes

_BASES = {"batchnorm": "bnorm", "conv": "conv"}
_ENDINGS = {dtype: ending for ending, dtype in TYPES.items()}


def _sizes(prefix: str, values: Sizes) -> str:
    *depth, height, width = values
    letters = [FLAGS["conv"][f"{prefix}_{axis}"].letters for axis in "hw"]
    return "".join(f"--{prefix}_d {d} " for d in depth) + f"-{letters[0]} {height} -{letters[1]} {width}"


def _batchnorm(case: Case) -> list[str]:
    if case["param_dtype"] == "same" and case["dtype"] != "float32":
        raise LabError("PyTorch sends MIOpen only float32 batch norm parameters")
    batch, channels, *spatial = case["shape"]
    last = case["layout"] == "channels_last" and len(spatial) > 1
    layout = f" --layout {LAYOUTS[len(spatial)]['channels_last']}" if last else ""
    spatial += [1] * (2 - len(spatial))
    sizes = " ".join(f"-{letter} {size}" for letter, size in zip("DHW"[-len(spatial) :], spatial))
    passes = ["--forw 2 -b 0 -r 1"]  # MIOpen has no backward pass for inference
    if case["mode"] == "train":
        passes = [f"--forw 1 -b 0{' -r 1' if case['running_stats'] else ''} -s 1"]
        passes += ["--forw 0 -b 1 -s 1"] if case["backward"] else []
    return [f"-n {batch} -c {channels} {sizes} -m 1 {one}{layout}" for one in passes]


def _conv(case: Case) -> list[str]:
    g = Geometry.of(case)
    flat = len(g.kernel) == 1  # PyTorch gives it a height of 1

    def sizes(prefix: str, values: Sizes, height: int) -> str:
        return _sizes(prefix, (height, *values) if flat else values)

    words = [
        f"-n {g.input[0]} -c {g.input[1]} {sizes('in', g.input[2:], 1)} -k {g.output[1]}",
        sizes("fil", g.kernel, 1),
        sizes("pad", g.padding, 0),
        sizes("conv_stride", g.stride, 1),
        sizes("dilation", g.dilation, 1),
    ]
    words += [sizes("trans_output_pad", g.output_padding, 0)] if any(g.output_padding) else []
    words += ["--spatial_dim 3"] if len(g.kernel) == 3 else []
    if not flat and "channels_last" in (case["layout"], case["weight_layout"]):  # PyTorch converts the other
        words += [
            f"--{name}_layout {LAYOUTS[len(g.kernel)]['channels_last']}" for name in ("in", "fil", "out")
        ]
    words.append(f"-m {'trans' if g.transposed else 'conv'} -g {g.groups}")
    math = " -M 0" if case["tf32"] and case["dtype"] == "float32" else ""
    return [
        f"{' '.join(words)} -F {bit} -t 1{math}" for bit in ((1, 2, 4) if case["mode"] == "train" else (1,))
    ]


def driver_commands(case: Case) -> list[str]:
    """One command for each pass, or a `#` comment that says why there is none. Empty for eig."""
    if case.op not in _BASES:
        return []
    try:
        # Read again, since a case from a stranger's run file must not put its own words in a command.
        spec = operator(case.op)
        given = ((axis, case.get(axis.name, axis.default)) for axis in spec.axes)
        case = Case(case.op, {axis.name: axis.parse(v) for axis, v in given if v is not None})
        spec.validate(case)
    except (LabError, KeyError):
        return ["# No MIOpenDriver command: the case is not valid."]
    try:
        if case["dtype"] not in _ENDINGS:
            raise LabError(f"MIOpen has no {case['dtype']}")
        each = _conv(case) if case.op == "conv" else _batchnorm(case)
    except LabError as reason:
        return [f"# No MIOpenDriver command: {reason}."]
    return [f"MIOpenDriver {_BASES[case.op]}{_ENDINGS[case['dtype']]} {flags}" for flags in each]
