"""What one run of a kernel has been asked, has spent and has noticed so far."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from rocmlab.worker.triton_kernels.messages import FunctionSource, KernelLine, RunReply, RunRequest

STEP_EFFORT = 10_000  # Python's own time for one operation is that of so many elements


class CannotInterpret(BaseException):
    """The kernel cannot be run here, for the reason given. Triton would catch an ordinary exception."""


class TooMuchEffort(CannotInterpret):
    """The run was given up."""


class RunState:
    """One run of some programs of a launch."""

    def __init__(self, request: RunRequest, sources: dict[CodeType, FunctionSource]) -> None:
        self.request, self.sources = request, sources
        self.reply = RunReply()
        self.program = 0

    def spend(self, elements: float) -> None:
        """Count one operation on so many elements, and give the run up if that is too much."""
        self.reply.effort += STEP_EFFORT + elements
        if self.reply.effort > self.request.most_effort:
            raise TooMuchEffort("one program of its grid is too much work for the interpreter")

    def line(self) -> KernelLine:
        """Return the line that is running, in the innermost function that is not Triton's own."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code not in self.sources:
            frame = frame.f_back
        assert frame
        return self.line_of(frame.f_code, frame.f_lineno)

    def line_of(self, code: CodeType, number: int) -> KernelLine:
        """Return a line of one of the launch's functions."""
        source = self.sources[code]
        return KernelLine(source.path, number, source.text.split("\n")[number - source.line].strip())

    def note_line(self, lines: list[KernelLine]) -> int:
        """Add the running line to a list of the reply, if it is new there, and return its place."""
        if (line := self.line()) not in lines:
            lines.append(line)
        return lines.index(line)

    def doubt(self, reason: str) -> None:
        """Note why a right kernel might write something else than this run does."""
        self.reply.doubt = self.reply.doubt or reason
