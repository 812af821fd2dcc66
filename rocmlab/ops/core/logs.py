"""How an operator's calls stand in the logs of ROCm's libraries, for replay and for a case's commands.

The second half is what all of MIOpenDriver's commands share. A letter's meaning there depends on the
operator, so each operator has its own table of flags.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError

FORWARD = "forward"
CUT_SHORT = "the line is cut short"
MakeCase = Callable[[Mapping[str, Any]], Case]  # parses, adds the defaults and validates


class Flag(NamedTuple):
    """One flag of a command: its short forms, its default, and the kind of its value.

    The kind says how the value is found where lines are wrapped. size: a whole number. code: one digit, a
    fraction, or without bearing on the case. word: one of the format's `words`. text: anything. switch: a
    single character, or no value, which reads as 1.
    """

    letters: str
    default: str = "0"
    kind: str = "size"


class Flags:
    """The flags of one command, under their long names and in its order."""

    def __init__(self, base: str, given: Mapping[str, str], table: Mapping[str, Flag], logged: bool) -> None:
        self.base, self.given, self._table = base, given, table
        self.logged = logged  # MIOpen's logger wrote it, so it names every flag that matters

    def word(self, name: str) -> str:
        """Return a flag's value as text, or its default."""
        return self.given.get(name, self._table[name].default)

    def __getitem__(self, name: str) -> int:
        """Return a flag's value as a whole number."""
        try:
            return int(self.word(name))
        except ValueError:
            raise LabError(f"--{name} must be a whole number, not {self.word(name):.40}") from None

    def require_one_of(self, name: str, *legal: object) -> None:
        """Raise LabError unless a flag has one of these values."""
        if self.word(name) not in map(str, legal):
            raise LabError(
                f"--{name} is {self.word(name):.40}, and must be one of {', '.join(map(str, legal))}"
            )

    def refuse(self, reason: str, *names: str) -> None:
        """Raise LabError if one of these flags is not at its default. `reason` names what PyTorch lacks."""
        for name in names:
            word, default = self.word(name), self._table[name].default
            if word != default and word.rstrip("0") != default + ".":
                raise LabError(f"PyTorch has no {reason} (--{name} {word})")


@dataclass(frozen=True)
class LoggedCall:
    """The call that one line of a log asks for.

    Each remark continues a sentence that begins with the number of calls that it holds for.
    """

    layer: Case  # the same for the forward and the backward lines of one layer
    passes: tuple[str, ...] = (FORWARD,)
    axes: Mapping[str, Any] = field(default_factory=dict)  # what only this pass tells; the greatest wins
    caveats: tuple[str, ...] = ()  # remarks on how the case differs from the line
    guesses: tuple[str, ...] = ()  # remarks on what the line leaves open, unless another line tells


@dataclass(frozen=True, eq=False)
class CommandFormat:
    """The format of a log's lines that are commands of one program.

    `read_call` reads a line. It raises LabError with the reason, if no case can stand for that line.
    """

    name: str
    variable: str  # the setting that makes a library log them
    flags: Mapping[str, Flag]
    words: Sequence[str]
    read_call: Callable[[Flags, MakeCase], LoggedCall]
    base: str = ""  # how the first argument of MIOpenDriver starts; other programs may have unknown flags


@dataclass(frozen=True, eq=False)
class RowFormat:
    """The format of a file that lists each distinct call once. `rest` matches what follows a start."""

    name: str
    starts: Sequence[str]
    rest: re.Pattern[str]  # its groups, joined by commas, are the row; a line break may fall anywhere
    read_call: Callable[[str, MakeCase], LoggedCall]


@dataclass(frozen=True)
class LibraryLogs:
    """How to read an operator's calls from logs, and how to write a case as the libraries' commands."""

    title: str  # as a sentence names one call
    libraries: tuple[str, ...]
    formats: Sequence[CommandFormat | RowFormat]
    commands: Callable[[Case], list[str]]  # one for each pass; raises LabError with why there are none


MIOPEN_DRIVER = "MIOpenDriver"
_MIOPEN_DTYPES = {"": "float32", "fp16": "float16", "bfp16": "bfloat16"}  # by the ending of the base name
MIOPEN_LAYOUTS = {
    2: {"contiguous": "NCHW", "channels_last": "NHWC"},
    3: {"contiguous": "NCDHW", "channels_last": "NDHWC"},
}


def code_flags(**letters: str) -> dict[str, Flag]:
    """Return flags of the kind `code`, from their long names and letters."""
    return {name: Flag(letter, kind="code") for name, letter in letters.items()}


def size_flags(prefix: str, letters: str, default: str) -> dict[str, Flag]:
    """Return the three flags for a depth, a height and a width, such as `pad_d`, `pad_h` and `pad_w`."""
    return {f"{prefix}_{axis}": Flag(letter, default) for axis, letter in zip("dhw", letters)}


_MIOPEN_SHARED_FLAGS = code_flags(
    forw="F", iter="i", verify="V", time="t", wall="w", printconv="P", tuning_policy="&"
)


def miopen_format(
    base: str, flags: Mapping[str, Flag], meaning: Callable[[Flags, MakeCase], LoggedCall], *words: str
) -> CommandFormat:
    """Return the format of the MIOpenDriver commands whose first argument starts with `base`."""
    layouts = ("NCHW", "NHWC", "NCDHW", "NDHWC", "CHWN")
    return CommandFormat(
        MIOPEN_DRIVER,
        "MIOPEN_ENABLE_LOGGING_CMD=1",
        {**_MIOPEN_SHARED_FLAGS, **flags},
        (*layouts, *words),
        meaning,
        base,
    )


def read_miopen_layout(flags: Flags, name: str, dimensions: int) -> str:
    """Return the layout that a flag such as `--in_layout NHWC` asks for."""
    word = flags.word(name) or MIOPEN_LAYOUTS[dimensions]["contiguous"]
    for layout, spelling in MIOPEN_LAYOUTS[dimensions].items():
        if word == spelling:
            return layout
    raise LabError(f"PyTorch has no {word} layout for {dimensions} spatial dimensions")


def read_miopen_dtype(flags: Flags, base: str, ignored: str = "") -> str:
    """Return the dtype that the first argument ends in, as `convfp16` does. `ignored` may follow it."""
    ending = flags.base.removeprefix(base).removesuffix(ignored)
    if ending not in _MIOPEN_DTYPES:
        raise LabError(f"PyTorch does not run {base} in {ending} ({flags.base})")
    return _MIOPEN_DTYPES[ending]


def miopen_command_start(base: str, dtype: str) -> str:
    """Return the program and its first argument, such as `MIOpenDriver convfp16`."""
    for ending, known in _MIOPEN_DTYPES.items():
        if known == dtype:
            return f"{MIOPEN_DRIVER} {base}{ending}"
    raise LabError(f"MIOpen has no {dtype}")
