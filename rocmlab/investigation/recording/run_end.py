"""The record of how a program run ended.

`program/ending.py` fills it in, and the culprits are ranked by it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from rocmlab.investigation.recording.faulted_kernel import FaultedKernel
from rocmlab.investigation.recording.journals import BusyThread
from rocmlab.investigation.recording.rank_wait import RankWait
from rocmlab.model.result import IN_SEARCH, Check

# The values of `RunEnd.cause`: what a failure was, where its verdict does not say it all.
USAGE = "usage"  # the program complained of its command line
CAUGHT = "caught"  # it went on after an error
CHILD = "child"  # a process of its own crashed
CHECK = "check"  # the user's check command failed
REPLY = "reply"  # a server answered a request with an error
PICTURE = "picture"  # a server drew a black picture
COLLECTIVE = "collective"  # its ranks did not all call the same collectives
LAUNCHER = "launcher"  # it only passes on that a process of its own has failed

# The values of `RunEnd.stopped_by`: who or what made rocmlab stop the program.
USER = "user"
LIMIT = "limit"  # it had made as many calls, or run for as long, as was allowed
HANG = "hang"
CALLER = "caller"  # the `until` function of the run
SERVED = "served"  # a server had finished its requests
UNASKED = "unasked"  # an unwatched server waited for requests, and none has been recorded
HELPERS = "helpers"  # only processes that the program had left behind still ran
FILES = "files"  # it was about to change a file whose original cannot be kept

# These two are values of both fields.
KEYBOARD = "keyboard"  # it asked for input that nobody could type
PATTERN = "pattern"  # it printed the user's failure pattern


@dataclass(frozen=True)
class RunEnd:
    """How a program's run ended."""

    message: str  # it follows the program's name
    failure: str = ""  # empty, or the verdict: error, crash, timeout or wrong
    cause: str = ""  # one of the causes above
    reason: str = ""  # the failure, as a table gives it
    status: int | None = None  # None if rocmlab stopped it
    stopped_by: str = ""  # why rocmlab stopped it, if it did
    log: str = ""  # its standard error
    stdout: str = ""
    exception: str = ""  # the one that ended it or a child, or that it caught
    usage: str = ""
    in_flight: tuple[BusyThread, ...] = ()  # the watched calls that crashed or hung, the likeliest first
    in_own_thread: bool = False  # the crash was in the very thread that made the first of those
    in_search: bool = False  # its timeout came during MIOpen's kernel search, so it may only be slow
    limit_s: float | None = None  # the time that this search was allowed
    finished: bool = False  # it ran to its end, or is a server that had nothing more to do
    checks: tuple[Check, ...] = ()  # of the failure pattern and the check command
    unchecked: str = ""  # why the check command gave no verdict, or a server did not get its requests
    time: float = 0.0  # when it was last looked at, by `time.monotonic`
    ranks: RankWait | None = None  # what its ranks waited for, if that bears on how it ended
    kernel: FaultedKernel | None = None  # what AMD's debug agent said, if it was also run under that

    @property
    def details(self) -> dict[str, bool]:
        """What this ending adds to the `details` of the run's result, and of the call that was in flight."""
        return {IN_SEARCH: True} if self.in_search else {}

    @property
    def is_bad_start(self) -> bool:
        """Whether the program lacked its arguments or its input."""
        return self.cause in (USAGE, KEYBOARD)

    @property
    def is_ranks_mistake(self) -> bool:
        """Whether a rank skipped a collective, or called another one than the rest."""
        return self.cause == COLLECTIVE

    def failed(self, failure: str, message: str, reason: str = "", cause: str = "") -> RunEnd:
        """Return this ending as a failure. The `reason` is by default made from the message."""
        return replace(self, failure=failure, message=message, reason=reason or f"it {message}", cause=cause)
