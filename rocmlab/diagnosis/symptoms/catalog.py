"""The kinds of failure: one file each in `data/symptoms/`, named after its id."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from rocmlab.diagnosis.catalog import Phrases, Systems, Targets, Url
from rocmlab.diagnosis.memory import Shortage
from rocmlab.knowledge.files import Entry, read_folder
from rocmlab.model.resources import DATA

# The highest score in a log wins, and among equals the first. From each of these scores up, a sign:
ORIGIN = 75  # is where the failure began, whatever errors came before it
FATAL = 65  # counts even if the program went on
PLAIN = 50  # counts unless the program went on to work. Below, it is a hint: any other error outweighs it

Command = Literal["doctor", "investigate"]
Voice = Literal["warning", "plain", "error"]


class Sign(Entry):
    """A family of messages."""

    score: int = Field(ge=1, le=100)
    any: Phrases = ()
    line: re.Pattern[str] | None = None  # what the line of such a phrase must hold too
    ending: re.Pattern[str] | None = None  # in the log's last pages: for what is too short, or not ASCII
    traceback: re.Pattern[str] | None = None  # in the last frame of one, up to the end of its exception
    raised: tuple[re.Pattern[str], ...] = ()  # all in one exception's line: for wordings that no list has
    voice: Voice = "plain"  # one step milder, it counts only as the log's last words; two, not at all
    lasting: bool = False  # a hint that holds though the program goes on
    usually: str = ""
    alone: bool = False  # the kind's other notes do not apply
    next: Command | None = None

    @model_validator(mode="after")
    def _matches_something(self) -> Sign:
        if not (self.any or self.ending or self.traceback or self.raised):
            raise ValueError("a sign needs `any`, `ending`, `traceback` or `raised`")
        return self


class Note(Entry):
    """What it usually turns out to be. An empty condition always holds."""

    text: str
    when: Phrases = ()  # one of these is in the log
    gfx: Targets = ()
    os: Systems = ()
    integrated: bool | None = None
    memory: tuple[Shortage, ...] = ()
    next: Command | None = None


class Kind(Entry):
    title: str
    meaning: str
    next: Command  # unless the sign or a note says otherwise
    warning: str = ""  # how running the program again can harm the machine
    any_gpu: bool = False  # it holds of a message about CUDA too, where the log names no GPU
    sources: tuple[Url, ...] = Field(min_length=1)
    signs: tuple[Sign, ...] = Field(min_length=1)
    usually: tuple[Note, ...] = Field(min_length=1)


@cache
def kinds(folder: Path = DATA / "symptoms") -> dict[str, Kind]:
    return read_folder(folder, Kind)
