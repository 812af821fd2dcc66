"""The numbers in torch's out-of-memory message, and what they say about the GPU's memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rocmlab.diagnosis.phrases import VALUES, Squashed
from rocmlab.diagnosis.scan import Hit

Shortage = Literal["full", "fragmented", "taken", "capped", "large", "oversized", "spare", "unknown"]

PHRASES = ("out of memory. Tried to allocate", "would exceed allowed memory")
_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40, "eb": 2**60}
_SIZE = rf"(\d+(?:\.\d+)?)({'|'.join(_UNITS)})"
# On text without spaces. The wordings of today's torch, of older ones, and of cudaMallocAsync.
_WORDINGS = {
    "asked": ("triedtoallocate(?:morethan)?#", "requested:#"),
    "total": ("totalcapaci?tyof#", "#totalcapacity", "devicelimit:#"),
    "free": ("ofwhich#isfree", "#free[;)]", r"free\(accordingto[a-z]+\):#"),
    "used": ("#isallocatedbypytorch", "#alreadyallocated", "currentlyallocated:#"),
    "idle": ("#isreservedbypytorch", r"#cached\)"),
    "reserved": ("#reservedintotal",),
    "allowed": ("#allowed;", r"memoryfraction\):#"),
}
_START = re.compile("outofmemory.?triedtoallocate|wouldexceedallowedmemory")
_LENGTH = 900  # of a message without its spaces; it lists each process that uses the GPU
_SLACK = 0.1  # of the total: the driver and the desktop keep some of what is called free
_MUCH = 0.25  # of the total


def _words(size: float) -> str:
    unit = "GiB" if size >= _UNITS["gib"] else "MiB"
    return f"{round(size / _UNITS[unit.lower()], 1):g} {unit}"


@dataclass(frozen=True)
class Allocation:
    """A request that failed, in bytes. What the message does not give is None."""

    asked: float
    total: float | None = None
    free: float | None = None
    used: float | None = None  # by this program's tensors
    idle: float | None = None  # held by torch's allocator, and unused
    allowed: float | None = None  # by set_per_process_memory_fraction

    @property
    def shortage(self) -> Shortage:
        return self._judged()[0]

    @property
    def meaning(self) -> str:
        """One or two sentences for the reader; none if the numbers do not tell."""
        return self._judged()[1]

    def _judged(self) -> tuple[Shortage, str]:
        if self.asked >= _UNITS["eb"]:
            return "oversized", "No GPU has that much memory: the size of a tensor was computed wrongly."
        if not self.total:
            return "unknown", ""
        asked, total, idle = _words(self.asked), _words(self.total), self.idle or 0
        if self.asked > self.total:
            return "oversized", (
                f"A request for {asked} is larger than all {total} of the GPU: freeing memory cannot help."
            )
        if self.free is None:
            return "unknown", ""
        free, held = _words(self.free), (self.used or 0) + idle
        if self.allowed is not None and self.allowed < held + self.asked and self.asked <= self.free:
            return "capped", (
                f"The GPU has {free} free, but the program has limited itself to {_words(self.allowed)},"
                " as set_per_process_memory_fraction does."
            )
        if self.free - self.asked > _SLACK * self.total:
            return "spare", (
                f"The GPU's memory is not full: a request for {asked} failed with {free} free. The driver"
                " refused it, so a smaller batch is unlikely to help. Look at the driver, and at how much"
                " of the computer's own memory is left."
            )
        said = f"A request for {asked} failed with {free} of {total} free."
        others = self.total - self.free - held
        if self.used is not None and others > max(self.asked, _MUCH * self.total):
            return "taken", f"{said} Other programs, or libraries beside torch, hold {_words(others)}."
        if idle > max(self.asked, _SLACK * self.total):
            return "fragmented", f"{said} torch holds {_words(idle)} more, in pieces too small for it."
        if self.asked > self.total / 2:
            return "large", f"{said} That is over half of the GPU for one tensor."
        return "full", said


def read_allocation(text: str) -> Allocation | None:
    """The first failed request that `text` reports."""
    squashed = Squashed(text, VALUES).data.decode()
    start = _START.search(squashed)
    if start is None:
        return None
    following = _START.search(squashed, start.end())
    message = squashed[start.start() : following.start() if following else None][:_LENGTH]
    sizes: dict[str, float] = {}
    for name, wordings in _WORDINGS.items():
        found = (re.search(wording.replace("#", _SIZE), message) for wording in wordings)
        if match := next(filter(None, found), None):
            sizes[name] = float(match[1]) * _UNITS[match[2]]
    if "reserved" in sizes:
        sizes["idle"] = sizes.pop("reserved") - sizes.get("used", 0)
    if sizes.get("free", 0) > sizes.get("total", 0):  # some runtimes let the count wrap around below zero
        del sizes["free"]
    return Allocation(**sizes) if "asked" in sizes else None


def shortage_in(hits: Mapping[str, Hit]) -> Shortage:
    """Of the first failed request of a log that was scanned for `PHRASES`."""
    found = sorted((hits[text] for text in PHRASES if text in hits), key=lambda hit: hit.position)
    request = read_allocation(found[0].context) if found else None
    return request.shortage if request else "unknown"
