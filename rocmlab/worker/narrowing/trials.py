"""Compile a call in one way after another, and have each judged, until the time is up."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Callable

from rocmlab.ops.core.lazy import torch
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.narrowing.pieces import GraphPiece, in_modes


class OutOfTime(BaseException):
    """A step has used up its time. Nothing inside torch catches this."""


@dataclass(frozen=True)
class CallToCompile:
    """A call to be compiled: the program's own, or that of a `piece` of its graph."""

    call: RegionCall
    options: Mapping[str, Any]  # of torch.compile, with which it is wrong
    piece: GraphPiece | None = None
    earlier: Sequence[RegionCall] = ()  # calls that the compiled function must have had before

    @classmethod
    def of_piece(cls, piece: GraphPiece, options: Mapping[str, Any]) -> CallToCompile:
        with in_modes(piece.modes):
            call = RegionCall(piece.function(), piece.inputs, written=piece.may_write)
        options = {name: value for name, value in options.items() if name != "dynamic"}
        return cls(call, {**options, "dynamic": True} if piece.is_dynamic else options, piece)

    def with_backend(self, backend: str) -> CallToCompile:
        """Return it with another backend. Only inductor takes options."""
        kept = {name: v for name, v in self.options.items() if name != "options" or backend == "inductor"}
        return replace(self, options={**kept, "backend": backend})


@dataclass
class Compilations:
    """Judges compiled versions of calls. Each is run `runs` times, since a fault may not always show."""

    backward: bool
    on_compile: Callable[[], None]
    deadline: float = 0.0  # by `time.monotonic`
    runs: int = 1

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def is_right(self, call: RegionCall, compiled: Callable[..., Any]) -> bool | None:
        """Return whether one run of compiled code is right, or None if it raises or cannot be judged."""
        try:
            return all(check.passed or check.minor for check in call.judge(compiled, self.backward))
        except Exception:
            return None

    def passes(self, subject: CallToCompile) -> bool | None:
        """Compile a call anew, and return whether it is right each time, or None if that cannot be told."""
        self.check_time()
        self.on_compile()
        torch._dynamo.reset()
        counts = torch._dynamo.utils.counters["stats"]
        graphs = counts["unique_graphs"]
        compiled = torch.compile(subject.call.function, **subject.options)
        for call in subject.earlier:
            with suppress(Exception), call.as_before() as (args, kwargs):
                compiled(*args, **kwargs)
        verdicts = (self.is_right(subject.call, compiled) for _ in range(self.runs))
        verdict = next((verdict for verdict in verdicts if not verdict), True)
        return verdict if counts["unique_graphs"] > graphs else None  # Dynamo may leave a call to eager

    def wrong_piece(self, make: Callable[[], GraphPiece], options: Mapping[str, Any]) -> CallToCompile | None:
        """Return the piece that `make` gives, if it can be made and is then compiled wrongly."""
        self.check_time()
        try:
            subject = CallToCompile.of_piece(make(), options)
        except Exception:  # a value that cannot be copied, or code that cannot be printed
            return None
        return subject if self.passes(subject) is False else None
