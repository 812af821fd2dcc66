"""What MIOpenDriver's commands share. A letter's meaning depends on the operator, so each has its table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable

from rocmlab.model.errors import LabError
from rocmlab.ops.core.logs import Flag, Flags, MakeCase, Meaning, Program

DRIVER = "MIOpenDriver"
_TYPES = {"": "float32", "fp16": "float16", "bfp16": "bfloat16"}  # by the ending of the base name
LAYOUTS = {
    2: {"contiguous": "NCHW", "channels_last": "NHWC"},
    3: {"contiguous": "NCDHW", "channels_last": "NDHWC"},
}


def codes(**letters: str) -> dict[str, Flag]:
    return {name: Flag(letter, kind="code") for name, letter in letters.items()}


def sizes(prefix: str, letters: str, default: str) -> dict[str, Flag]:
    return {f"{prefix}_{axis}": Flag(letter, default) for axis, letter in zip("dhw", letters)}


_SHARED = codes(forw="F", iter="i", verify="V", time="t", wall="w", printconv="P", tuning_policy="&")


def program(
    base: str, flags: Mapping[str, Flag], meaning: Callable[[Flags, MakeCase], Meaning], *words: str
) -> Program:
    layouts = ("NCHW", "NHWC", "NCDHW", "NDHWC", "CHWN")
    return Program(
        DRIVER, "MIOPEN_ENABLE_LOGGING_CMD=1", {**_SHARED, **flags}, (*layouts, *words), meaning, base
    )


def read_layout(flags: Flags, name: str, dimensions: int) -> str:
    word = flags.word(name) or LAYOUTS[dimensions]["contiguous"]
    for layout, spelling in LAYOUTS[dimensions].items():
        if word == spelling:
            return layout
    raise LabError(f"PyTorch has no {word} layout for {dimensions} spatial dimensions")


def read_dtype(flags: Flags, base: str, ignored: str = "") -> str:
    ending = flags.base.removeprefix(base).removesuffix(ignored)
    if ending not in _TYPES:
        raise LabError(f"PyTorch does not run {base} in {ending} ({flags.base})")
    return _TYPES[ending]


def command(base: str, dtype: str) -> str:
    """The start of one."""
    for ending, known in _TYPES.items():
        if known == dtype:
            return f"{DRIVER} {base}{ending}"
    raise LabError(f"MIOpen has no {dtype}")
