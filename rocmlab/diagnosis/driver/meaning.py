"""What one command asks for, in a case's axes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from rocmlab.diagnosis.driver.finding import Command, family
from rocmlab.diagnosis.driver.flags import FLAGS, LAYOUTS, TYPES
from rocmlab.engine.plan import make_case, vary
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.conv.geometry import Geometry

FORWARD = "forward"
CONV_PASSES = {1: FORWARD, 2: "input gradient", 4: "weight gradient"}  # the bits of -F


@dataclass(frozen=True)
class Meaning:
    layer: Case  # the same for the forward and the backward commands of one layer
    passes: tuple[str, ...]
    running_stats: bool | None = None  # only a training forward pass tells
    layout_known: bool = True


class _Flags:
    def __init__(self, command: Command) -> None:
        self.given = dict(command.flags)
        self._table = FLAGS[family(command.base)]

    def word(self, name: str) -> str:
        return self.given.get(name, self._table[name].default)

    def __getitem__(self, name: str) -> int:
        try:
            return int(self.word(name))
        except ValueError:
            raise LabError(f"--{name} must be a whole number, not {self.word(name):.40}") from None

    def one_of(self, name: str, *legal: object) -> None:
        if self.word(name) not in map(str, legal):
            raise LabError(
                f"--{name} is {self.word(name):.40}, and must be one of {', '.join(map(str, legal))}"
            )

    def refuse(self, reason: str, *names: str) -> None:
        for name in names:
            word, default = self.word(name), self._table[name].default
            if word != default and word.rstrip("0") != default + ".":
                raise LabError(f"PyTorch has no {reason} (--{name} {word})")

    def layout(self, name: str, dimensions: int) -> str:
        word = self.word(name) or LAYOUTS[dimensions]["contiguous"]
        for layout, spelling in LAYOUTS[dimensions].items():
            if word == spelling:
                return layout
        raise LabError(f"PyTorch has no {word} layout for {dimensions} spatial dimensions")


def _dtype(base: str, ending: str) -> str:
    if ending not in TYPES:
        raise LabError(f"PyTorch does not run {family(base)} in {ending} ({base})")
    return TYPES[ending]


def _batchnorm(base: str, flags: _Flags) -> Meaning:
    # The 16-bit names changed meaning twice, but PyTorch sends only float32 parameters.
    dtype = _dtype(base, base.removeprefix("bnorm").removesuffix("fp32"))
    flags.refuse("batch norm with a fused activation", "activ_mode")
    flags.refuse("batch norm that blends with its old output", "alpha", "beta")
    flags.refuse("batch norm from an inverse variance", "inverse_variance")
    for name, legal in (("mode", (0, 1)), ("forw", (0, 1, 2)), ("back", (0, 1))):
        flags.one_of(name, *legal)
    spatial = tuple(flags[f"in_{axis}"] for axis in ("dhw" if flags["in_d"] else "hw"))
    layout = flags.layout("layout", len(spatial))
    if flags["mode"] == 0:
        if math.prod(spatial) != 1:
            raise LabError(
                "PyTorch has no per-activation batch norm (-m 0, the driver's default); it uses -m 1"
            )
        spatial, layout = (), "contiguous"
    shape = (flags["batchsize"], flags["in_channels"], *spatial)
    mode = "eval" if flags["forw"] == 2 else "train"
    axes = {"shape": shape, "dtype": dtype, "layout": layout, "mode": mode, "backward": False}
    backward = flags["back"] and not flags["forw"]
    # Older loggers swap -s and -r. PyTorch always saves, so one of the two alone means no running statistics.
    running = None if backward or mode == "eval" else bool(flags["save"] and flags["run"])
    return Meaning(
        make_case("batchnorm", axes), ("backward" if backward else FORWARD,), running, "layout" in flags.given
    )


def _padding(flags: _Flags, sizes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    flags.one_of("pad_mode", "default", "same", "valid")
    mode, dense = flags.word("pad_mode"), {1} in (set(sizes["dilation"]), set(sizes["fil"]))
    if mode == "default" or flags.word("mode") == "trans" or not dense or min(sizes["conv_stride"]) < 1:
        return sizes["pad"]
    # As the driver does it: an odd total is rounded down, not shared unequally.
    each = zip(sizes["in"], sizes["fil"], sizes["conv_stride"])
    return tuple(max(0, k - (size % step or step)) // 2 if mode == "same" else 0 for size, k, step in each)


def _layouts(flags: _Flags, geometry: Geometry) -> dict[str, str]:
    """The logger may give either name to a tensor with one channel or one position, such as a 1x1 kernel."""
    shapes = {"in_layout": geometry.input, "fil_layout": geometry.weight, "out_layout": geometry.output}
    given = {name: flags.layout(name, len(geometry.kernel)) for name in shapes}
    firm = {name: given[name] for name, shape in shapes.items() if 1 not in (shape[1], math.prod(shape[2:]))}
    usual = "channels_last" if "channels_last" in (firm or given).values() else "contiguous"
    x, weight, output = (firm.get(name, usual) for name in shapes)
    if (output == "channels_last") != ("channels_last" in (x, weight)):
        raise LabError(
            "PyTorch chooses the output's layout: channels last exactly when the input or weight is"
        )
    return {"layout": x, "weight_layout": "same" if weight == x else weight}


def _conv(base: str, flags: _Flags) -> Meaning:
    dtype = _dtype(base, base.removeprefix("conv"))
    flags.refuse("vectorised layouts", "tensor_vect")
    flags.refuse("convolution that casts its operands", "in_cast_type", "wei_cast_type", "out_cast_type")
    flags.refuse("convolution that pads with anything but zero", "pad_val")
    for name, legal in (("mode", ("conv", "trans")), ("spatial_dim", (2, 3)), ("forw", range(8))):
        flags.one_of(name, *legal)
    names = ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    sizes = {
        name: tuple(flags[f"{name}_{axis}"] for axis in "dhw"[-flags["spatial_dim"] :]) for name in names
    }
    transposed = flags.word("mode") == "trans"
    each = {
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
        **{name: values[:1] if len(set(values)) == 1 else values for name, values in each.items()},
        "groups": flags["group_count"] or 1,
        "transposed": transposed,
        "bias": bool(flags["bias"]),
        "tf32": dtype == "float32" and flags["math_type"] == 0,
    }
    case = make_case("conv", axes)
    passes = tuple(name for bit, name in CONV_PASSES.items() if (flags["forw"] or 7) & bit)
    return Meaning(vary(case, None, **_layouts(flags, Geometry.of(case))), passes)


def meaning(command: Command, logged: bool) -> Meaning:
    """Raises LabError with the reason, if no case can stand for the command."""
    name = family(command.base)
    if not name:
        raise LabError(f"{command.base} is neither a batch norm nor a convolution")
    if command.problem:
        raise LabError(command.problem)
    flags = _Flags(command)
    # The driver's defaults would make another layer of it.
    if logged and ("forw" if name == "conv" else "back") not in flags.given:
        raise LabError("the line is cut short")
    return (_conv if name == "conv" else _batchnorm)(command.base, flags)
