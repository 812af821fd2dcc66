"""The kinds of failure, and their schema: one file each in `data/symptoms/`, named after its id.

The fields of these classes are the keys of those files.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from rocmlab.diagnosis.known_failures import Phrases, Systems, Targets, Url
from rocmlab.diagnosis.out_of_memory import Shortage
from rocmlab.knowledge.files import DataEntry, read_folder
from rocmlab.model.resources import DATA

# The highest score in a log wins, and among equals the first. From each of these scores up, a sign:
ORIGIN_SCORE = 75  # is where the failure began, whatever errors came before it
FATAL_SCORE = 65  # counts even if the program went on
PLAIN_SCORE = 50  # counts unless the program went on to work
# Below that, a sign is only a hint: any other error outweighs it.

NextCommand = Literal["doctor", "investigate"]
Voice = Literal["warning", "plain", "error"]  # how a line says a thing, the mildest first


class Sign(DataEntry):
    """A family of messages that show a kind of failure."""

    score: int = Field(ge=1, le=100)
    any: Phrases = ()
    line: re.Pattern[str] | None = None  # what the line of such a phrase must hold too
    ending: re.Pattern[str] | None = None  # in the log's last pages: for what is too short, or not ASCII
    traceback: re.Pattern[str] | None = None  # in a traceback's last frame, up to the end of its exception
    raised: tuple[re.Pattern[str], ...] = ()  # all in one exception's line: for wordings that no list has
    voice: Voice = "plain"  # said one step milder, it counts only at the log's end; two, not at all
    lasting: bool = False  # a hint that holds though the program goes on
    usually: str = ""  # a note that goes before the kind's own
    alone: bool = False  # the kind's other notes do not apply
    next: NextCommand | None = None

    @model_validator(mode="after")
    def _matches_something(self) -> Sign:
        if not (self.any or self.ending or self.traceback or self.raised):
            raise ValueError("a sign needs `any`, `ending`, `traceback` or `raised`")
        return self


class SymptomNote(DataEntry):
    """What a kind of failure usually turns out to be, on some machines. An empty condition always holds."""

    text: str
    when: Phrases = ()  # one of these is in the log
    gfx: Targets = ()
    os: Systems = ()
    integrated: bool | None = None
    memory: tuple[Shortage, ...] = ()
    next: NextCommand | None = None


class SymptomKind(DataEntry):
    """A kind of failure: the signs that show it, what it means, and what to run next."""

    title: str
    meaning: str
    next: NextCommand  # unless the sign or a note says otherwise
    warning: str = ""  # how running the program again can harm the machine
    any_gpu: bool = False  # it holds of a message about CUDA too, where the log names no GPU
    sources: tuple[Url, ...] = Field(min_length=1)
    signs: tuple[Sign, ...] = Field(min_length=1)
    usually: tuple[SymptomNote, ...] = Field(min_length=1)


@cache
def symptom_kinds(folder: Path = DATA / "symptoms") -> dict[str, SymptomKind]:
    """Return every kind of failure, by its id."""
    return read_folder(folder, SymptomKind)
