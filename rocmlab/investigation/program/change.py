"""A change: anything that is done to a program, without an edit, to make it work or run faster."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce

from rocmlab.knowledge.switch_entries import SwitchValue
from rocmlab.knowledge.switches import active_switches, switches
from rocmlab.model.case import DEFAULT, Case, Env, format_value
from rocmlab.model.side_environment import SideEnvironment
from rocmlab.ops.core.remedies import Remedy
from rocmlab.ops.core.source import env_assignments, printed
from rocmlab.privacy.arguments import without_stand_ins
from rocmlab.worker import launch


@dataclass(frozen=True, eq=False)
class Change:
    """Variables, switches, lines of code and other packages. With none of them it is the program as it is."""

    words: str = ""  # what it does, for a person
    env: Env = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)
    code: str = ""  # runs right after `import torch` and the switches
    price: str = ""  # what it costs, in words
    cost: float | None = None  # the time of the changed call, over the faulty one's
    clue: bool = False  # it can hide a race, and cures nothing
    learns: bool = False  # its first run tunes kernels for the later ones
    packages: SideEnvironment | None = None  # they come before the Python's own

    @classmethod
    def of_packages(cls, side: SideEnvironment) -> Change:
        """Return the change that runs a program in a side environment."""
        return cls(f"Run it with {side.title}", packages=side)

    @classmethod
    def of_case(cls, case: Case) -> Change:
        """Return the variables and switches of a program's case, as a change."""
        return cls(env=case.env, switches=case.switches)

    @classmethod
    def of_remedy(cls, remedy: Remedy) -> Change:
        """Return a change to one call as a change to the whole program."""
        return cls(remedy.change, remedy.env, code="" if remedy.env else remedy.snippet)

    @property
    def active_switches(self) -> dict[str, str]:
        """The switches that the change does not leave at their default."""
        return {name: word for name, word in self.switches.items() if word != DEFAULT}

    @property
    def variables(self) -> dict[str, str | None]:
        """The environment variables that the change sets, itself or through its switches. None unsets one."""
        values = active_switches(self.switches).values()
        return {**self.env, **{name: text for value in values for name, text in value.env.items()}}

    @property
    def added_arguments(self) -> tuple[str, ...]:
        """The words that the change's switches add to the program's command line."""
        return tuple(word for value in active_switches(self.switches).values() for word in value.arguments)

    @property
    def removed_flags(self) -> dict[str, int]:
        """The flags that are first taken off that line, each with the number of values that follow it."""
        values = active_switches(self.switches).values()
        return {flag: count for value in values for flag, count in value.removes.items()}

    @cached_property
    def touches(self) -> set[str]:
        """The names of all the variables and switches that the change sets."""
        return {*self.variables, *self.switches}

    @cached_property
    def key(self) -> str:
        """A text that identifies the change by what it does, whatever its words."""
        folder = self.packages and self.packages.folder
        return json.dumps([dict(self.env), self.active_switches, self.code, folder], sort_keys=True)

    @property
    def label(self) -> str:
        """The change as the NAME=VALUE words that the command line takes, such as `vendor=off`."""
        return " ".join(
            f"{name}={format_value(value)}" for name, value in {**self.switches, **self.env}.items()
        )

    def plus(self, other: Change) -> Change:
        """Return both changes at once. Where they set the same thing, `other` wins."""
        later = other.words
        if self.words:
            later = later[:1].lower() + later[1:]
        return Change(
            "; ".join(filter(None, (self.words, later))),
            {**{name: value for name, value in self.env.items() if name not in other.touches}, **other.env},
            {**self.switches, **other.switches},
            "\n".join(filter(None, (self.code, other.code))),
            " ".join(filter(None, (self.price, other.price))),
            clue=self.clue or other.clue,
            learns=self.learns or other.learns,
            packages=other.packages or self.packages,
        )

    @property
    def lines(self) -> str:
        """The code of the change: that of its switches, and then its own."""
        codes = (*(value.code for value in active_switches(self.switches).values()), self.code)
        return "".join(f"{code.strip()}\n" for code in codes if code)

    @property
    def on_command_line(self) -> str:
        """What the change does to a command line, in words, or nothing if it leaves that as it is."""
        added = " ".join(self.added_arguments)
        removed = ", ".join(flag for flag in self.removed_flags if flag not in self.added_arguments)
        steps = (added and f"add {added}", removed and f"take off any of {removed}")
        return ", and ".join(filter(None, steps))

    def snippet(self, held: bool = False) -> str:
        """Return lines for the top of a script. No line can set a flag, so a comment names those."""
        comment = f"# On the command line, {self.on_command_line}\n" if self.on_command_line else ""
        return comment + self.python_lines(held)

    def python_lines(self, held: bool = False) -> str:
        """Return the variables and the code as Python. `held` is for a script that would undo a switch."""
        lines, variables = self.lines, without_stand_ins(self.variables)
        if held:
            blocks = (
                line
                for name, value in active_switches(self.switches).items()
                for line in held_lines(name, value)
            )
            lines = "\n".join((*printed(launch.hold), "", *blocks, self.code)).strip() + "\n"
        if not variables:
            return lines
        before_torch = f"import os\n{env_assignments(variables)}"
        return f"{before_torch}import torch\n{lines}" if lines else before_torch


def together(changes: Iterable[Change]) -> Change:
    """Return one change that makes all of these. Where they set the same thing, the later one wins."""
    return reduce(Change.plus, changes, Change())


def held_lines(name: str, value: SwitchValue) -> list[str]:
    """Return a switch's lines, and those that keep the program from undoing them."""
    lines = []
    if value.code:
        lines.append(value.code.strip())
    if holds := switches()[name].holds:
        lines += ["hold(", "    torch,", *(f"    {held!a}," for held in holds), ")"]
    return lines
