"""A kind of failure, fitted to one log and its machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import fits_gpu, shell_for
from rocmlab.diagnosis.memory import read_allocation
from rocmlab.diagnosis.scan import Hit
from rocmlab.diagnosis.symptoms.catalog import Command, Note, kinds
from rocmlab.diagnosis.symptoms.next_command import next_command, script_in
from rocmlab.diagnosis.symptoms.signs import Sighting
from rocmlab.knowledge.gpus import is_integrated

_MOST_NOTES = 3


@dataclass(frozen=True)
class Symptom:
    """Not a finding: it says what kind of failure the log shows, and not why."""

    id: str
    command: Command
    next: str  # the command to run, or in a notebook the call
    title: str
    evidence: str
    meaning: str
    numbers: str  # what those of an out-of-memory message show
    usually: tuple[str, ...]  # in public reports from such a GPU and system
    warning: str  # how running it again can harm the machine
    sources: tuple[str, ...]

    @property
    def asks_doctor(self) -> bool:
        return self.command == "doctor"


def phrases() -> list[str]:
    return [text for kind in kinds().values() for note in kind.usually for text in note.when]


def _applies(note: Note, hits: Mapping[str, Hit], facts: Facts, shortage: str) -> bool:
    gfx, system = facts.gfx or "unknown", "wsl" if facts.wsl else facts.os or "unknown"
    return (
        (not note.when or any(text in hits for text in note.when))
        and fits_gpu(note.gfx, facts)
        and (not note.os or system in note.os)
        and note.integrated in (None, is_integrated(gfx))
        and (not note.memory or shortage in note.memory)
    )


def symptom_for(seen: Sighting, hits: Mapping[str, Hit], facts: Facts, ending: str) -> Symptom:
    kind, sign = kinds()[seen.kind], seen.sign
    request = read_allocation(seen.context) if any(note.memory for note in kind.usually) else None
    shortage = request.shortage if request else "unknown"
    notes = [] if sign.alone else [note for note in kind.usually if _applies(note, hits, facts, shortage)]
    command = next(filter(None, (sign.next, *(note.next for note in notes))), kind.next)
    return Symptom(
        id=seen.kind,
        command=command,
        next=next_command(command, script_in(seen.context, ending), shell_for(facts)),
        title=kind.title,
        evidence=seen.lines,
        meaning=kind.meaning,
        numbers=request.meaning if request else "",
        usually=tuple(filter(None, (sign.usually, *(note.text for note in notes))))[:_MOST_NOTES],
        warning=kind.warning,
        sources=kind.sources,
    )
