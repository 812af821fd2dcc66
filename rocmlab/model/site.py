"""Where in a program a call is made."""

from __future__ import annotations

from typing import NamedTuple


class Site(NamedTuple):
    line: str = ""  # file:number of the innermost frame outside torch
    own_line: str = ""  # the same outside every installed package
    module: str = ""  # its path in the model
    kind: str = ""  # that module's class
    model: str = ""  # the class of the outermost module that was called
    layers: tuple[str, ...] = ()  # the paths below that one of the modules that were called, innermost first
