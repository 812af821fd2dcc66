"""The known failures: one file each in `data/failures/`, named after its id."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Union

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rocmlab.diagnosis.memory import Shortage
from rocmlab.diagnosis.phrases import phrase
from rocmlab.diagnosis.shared import completed, expanded
from rocmlab.knowledge.files import Entry, read_folder
from rocmlab.model.errors import unknown_name
from rocmlab.model.resources import DATA


def _phrase(text: str) -> str:
    phrase(text)
    return text


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(str(error)) from None
    return text


def _versions(text: str) -> str:
    SpecifierSet(text)
    return text


Phrase = Annotated[str, AfterValidator(_phrase)]
Phrases = Annotated[tuple[Phrase, ...], BeforeValidator(expanded)]
Versions = Annotated[str, AfterValidator(_versions)]
Releases = tuple[Union[Literal["unknown"], Versions], ...]  # any of these; none means every release
Url = Annotated[str, Field(pattern=r"^https://\S+$")]
Target = Annotated[str, Field(pattern=r"^(gfx[0-9a-c]*(\*|\[[0-9a-c-]+\])?|unknown)$")]
Targets = Annotated[tuple[Target, ...], BeforeValidator(expanded)]
Systems = tuple[Literal["linux", "windows", "wsl", "unknown"], ...]
Variable = Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]*$")]
Severity = Literal["error", "warning"]


class Rule(Entry):
    """One way to recognise a failure. An empty condition always holds."""

    score: int = Field(ge=1, le=100)
    any: Phrases = Field(min_length=1)  # one of these is in the log
    also: tuple[Phrases, ...] = ()  # and one of each of these groups
    unless: Phrases = ()  # and none of these
    nearby: Annotated[str, AfterValidator(_regex)] | None = None  # for what a phrase ignores: spacing
    os: Systems = ()
    gfx: Targets = ()
    platform: tuple[Literal["amd", "other-build", "unknown"], ...] = ()
    rocm: Releases = ()
    torch: Releases = ()
    mixed_gpus: bool = False  # the machine has an integrated GPU and a card
    memory: tuple[Shortage, ...] = ()  # what the numbers of an out-of-memory message show
    severity: Severity | None = None  # where it differs from the failure's

    @property
    def phrases(self) -> tuple[str, ...]:
        return (*self.any, *(text for group in self.also for text in group), *self.unless)


class Step(Entry):
    """Something to do. `commands` work in every shell; a shell's own list replaces them."""

    text: str
    commands: tuple[str, ...] = ()
    powershell: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: dict[Variable, str] = Field(default_factory=dict)
    unset: tuple[Variable, ...] = ()
    python: str = ""
    warning: str = ""  # how it can harm the machine; a variable brings its own from variables.toml

    @model_validator(mode="before")
    @classmethod
    def _with_shared(cls, step: Any) -> Any:
        return completed(step)


class Remedy(Step):
    status: Literal["maintainer-confirmed", "reporter-confirmed", "unconfirmed"]
    note: str = ""
    source: Url | None = None
    os: Literal["linux", "windows"] | None = None
    gfx: Targets = ()
    rocm: Releases = ()
    torch: Releases = ()


class Fixed(Entry):
    """Which releases have the upstream fix. A version in neither list is not judged."""

    text: str
    of: Literal["rocm", "torch"] = "rocm"
    has: tuple[Versions, ...] = ()
    lacks: tuple[Versions, ...] = ()


class Failure(Entry):
    title: str
    severity: Severity = "error"
    cause: str
    sources: tuple[Url, ...] = Field(min_length=1)
    rules: tuple[Rule, ...] = Field(min_length=1)
    fixes: tuple[Remedy, ...] = Field(min_length=1)
    verify: Step
    settle: Step | None = None  # tells this failure from its look-alikes, where the log cannot
    fixed: Fixed | None = None


@cache
def catalog(folder: Path = DATA / "failures") -> dict[str, Failure]:
    return read_folder(folder, Failure)


def failure(name: str) -> Failure:
    if name not in catalog():
        raise unknown_name("failure", name, catalog())
    return catalog()[name]
