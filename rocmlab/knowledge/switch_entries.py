"""The fields of a switch, which `data/switches.toml` and the files of `data/applications` share."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from rocmlab.knowledge import files
from rocmlab.knowledge.variables import BuildKind

SearchPurpose = Literal["failure", "speed"]
ANY_NUMBER = "N"  # the name of a value that stands for any whole number
KERNEL_FAULTS = (  # the symptoms that a faulty kernel can have
    "wrong-result",
    "library-status",
    "failed-launch",
    "unsupported-operation",
    "native-crash",
    "gpu-memory-fault",
    "gpu-hang",
)


class Bearing(files.DataEntry):
    """Failures that an application's setting bears on. A field that is empty does not narrow them."""

    symptoms: tuple[str, ...] = KERNEL_FAULTS  # ids in data/symptoms
    ops: tuple[str, ...] = ()  # of the faulty call
    dtypes: tuple[str, ...] = ()  # of that call
    parts: tuple[str, ...] = ()  # of the application, in one of which that call is made
    inside: str = ""  # a pattern in that call's file or module; with no call, in the failure's output
    used_by: tuple[BuildKind, ...] = ()


class SwitchValue(files.DataEntry):
    """One position of a switch, and what it does to a program."""

    change: str  # in words
    cost: str
    env: dict[str, str] = Field(default_factory=dict)  # set before Python starts
    arguments: tuple[str, ...] = ()  # added to an application's command line
    removes: dict[str, int] = Field(default_factory=dict)  # flags taken off it, with their numbers of values
    code: str = ""  # runs right after the program's own `import torch`
    in_force: str = ""  # an expression that is true while torch heeds the value
    declines: str = ""  # a pattern in an exception which means only that the value does not suit the program
    used_by: tuple[BuildKind, ...] = ()  # if fewer than the switch's
    tried_for: tuple[SearchPurpose, ...] = ()
    tried_after: str = ""  # a pattern in a failed program's output for which it is tried besides
    clue: bool = False  # it only hides a race or a stray access, so it is never called a cure
    learns: bool = False  # the first run tunes kernels, so speed is judged from the second
    # Of an application's switch:
    bears_on: tuple[Bearing, ...] = ()  # the failures for which it is tried
    unless: str = ""  # a pattern in its command line or its output which shows that the value is of no use
    except_gfx: tuple[str, ...] = ()  # the GPUs on which it changes nothing
    only_with: tuple[str, ...] = ()  # flags, of which the command line must have one
    needs: str = ""  # a pattern in the application's source; by default, each of its flags and variables

    @property
    def flags(self) -> list[str]:
        """The flags among its arguments."""
        return [word for word in self.arguments if word.startswith("--")]


class Switch(files.DataEntry):
    """One entry of `data/switches.toml`. Besides its `values` it has "default", which changes nothing."""

    about: str
    used_by: tuple[BuildKind, ...]  # the builds on which it can change anything
    systems: tuple[Literal["linux", "windows"], ...] = ()  # none means any
    ops: tuple[str, ...] = ()  # the operators that it bears on; none means any
    failures: tuple[str, ...] = ()  # the known failures that it is likely to mend
    signs: str = ""  # a pattern in a failed program's output that makes it likely
    needs_ranks: bool = False  # the search tries it only for a program with several ranks
    holds: tuple[str, ...] = ()  # setters that do nothing afterwards, so that the program cannot undo it
    sources: tuple[str, ...] = Field(min_length=1)
    replaces: dict[str, int] = Field(default_factory=dict)  # the flags that each of its values removes
    values: dict[str, SwitchValue]

    def words(self, numbers: int = 2) -> list[str]:
        """Return the names of its values, with the first few whole `numbers` in place of N."""
        names: list[str] = []
        for name in self.values:
            if name == ANY_NUMBER:
                names += map(str, range(numbers))
            else:
                names.append(name)
        return names
