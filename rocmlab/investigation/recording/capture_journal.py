"""The recorder's events about capture's cases."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Entry:
    """One distinct forward call."""

    op: str
    axes: dict[str, Any]
    env: dict[str, str | None]
    device: str
    autocast: bool
    problem: str
    values: dict[str, Any] = field(default_factory=dict)  # the axes that give its input's scale
    seen: dict[str, float] = field(default_factory=dict)
    hardest_line: str = ""  # where those values were met
    lines: Counter[str] = field(default_factory=Counter)
    gradients: Counter[str] = field(default_factory=Counter)  # backward passes, by the gradient's layout
    first_s: float = 0.0  # in the script: the first forward pass and the first backward one
    later_s: float = 0.0


@dataclass(frozen=True)
class OpenCall:
    """A call that has begun. `entry` is None while the script waits for the GPU to finish earlier work."""

    entry: Entry | None
    line: str
    grad: str  # the gradient's layout, in a backward pass
    began: float

    @property
    def is_first(self) -> bool:
        """Of its shape, which is when a library compiles and searches."""
        entry = self.entry
        return bool(entry and (entry.gradients[self.grad] if self.grad else entry.lines.total()) == 1)


class Journal:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.open_calls: dict[int, OpenCall] = {}
        self.raised: dict[str, OpenCall] = {}  # the latest call to raise each message
        self.notes: dict[str, None] = {}

    def apply(self, event: dict[str, Any]) -> None:
        if "begin" in event:
            entry, line, grad = self.entries.get(event["begin"]), event.get("line", ""), event.get("grad", "")
            self.open_calls[event["thread"]] = OpenCall(entry, line, grad, time.monotonic())
            if entry:
                (entry.gradients if grad else entry.lines)[grad or line] += 1
        elif "end" in event:
            call = self.open_calls.pop(event["end"], None)
            if call and "error" in event:
                self.raised[event["error"]] = call
            elif call and call.entry and call.is_first:
                call.entry.first_s += event["seconds"]
            elif call and call.entry:
                call.entry.later_s += event["seconds"]
        elif "new" in event:
            rest = (event[name] for name in ("env", "device", "autocast", "problem"))
            self.entries[event["new"]] = Entry(event["op"], {**event["axes"], **event["loose"]}, *rest)
        elif "values" in event:
            entry = self.entries[event["values"]]
            entry.values, entry.seen, entry.hardest_line = event["axes"], event["seen"], event["line"]
        elif "saved" in event:
            self.entries[event["saved"]].axes["data"] = event["path"]
        elif "note" in event:
            self.notes[event["note"]] = None
