"""The outcomes of an investigation, each a word for whose fault it is. A new one starts here."""

from __future__ import annotations

from typing import Literal

Outcome = Literal[
    "healthy",  # all of the program's work was seen, and nothing serious was found
    "kernel",  # a call to torch failed on valid input
    "overflow",  # torch was right, and the dtype or the mathematics made the NaN
    "precision",  # each kernel was right, and the dtype is too coarse for the result
    "script",  # the program's own error
    "setup",  # a known fault of the installation
    "slow",  # the user asked where the time goes
    "unknown",  # nothing explains the failure, or not everything was checked
]

# A failure with one of these may end under other settings of torch, so the switches are searched for it.
SWITCHES_MAY_HELP: tuple[Outcome, ...] = ("kernel", "setup", "unknown")
# Another build of torch can change only these.
BUILDS_MAY_HELP: tuple[Outcome, ...] = ("kernel", "setup", "unknown")
