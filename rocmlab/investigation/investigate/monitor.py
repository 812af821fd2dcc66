"""When a watched run has nothing more to show, and what its user is told until then."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from rocmlab.engine import activity
from rocmlab.investigation.investigate.compiled_trials import passes_in_its_place, region_of
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.program.supervision import SETTLE_S, Supervision
from rocmlab.investigation.recording.culprits import Culprit, reached_a_result, unabsorbed_origins
from rocmlab.investigation.recording.journals import Journals
from rocmlab.investigation.serving.server import REST_UNKNOWN_S
from rocmlab.worker.miopen_search import PATIENCE

AFTER_FAULT_S = 20.0  # how long a program may go on, once a fault has shown


@dataclass(frozen=True)
class WorkToRepeat:
    """What a later run has to get through: all that an earlier `run` did, and its faulty call."""

    run: ProgramRun
    culprit: Culprit | None = None

    @property
    def broke_off(self) -> bool:
        """True if a failure cut the work short, so that there is more of it than that run has shown."""
        return self.run.end.failure in ("crash", "timeout", "error")

    def reaches_culprit(self, journals: Journals) -> bool:
        """Return whether a run has passed the culprit's line as often as it took for the fault to show."""
        return not self.culprit or self.passes_in(journals) >= self.culprit.passes

    def passes_in(self, journals: Journals) -> int:
        """Return how often a run has passed the culprit's line, or done its compiled work in another way."""
        if not (culprit := self.culprit):
            return 0
        passes = journals.passes(culprit.site, culprit.backward)
        if region_of(culprit) and passes < culprit.passes:
            return max(passes, passes_in_its_place(journals, self.run.journals, culprit.backward))
        return passes

    def is_done_in(self, journals: Journals, serves: bool = False) -> bool:
        """Return whether a run that has not ended has come far enough. `serves` is as in `Supervision`."""
        earlier = self.run
        if not (self.reaches_culprit(journals) and journals.covers(earlier.journals)):
            return False
        # A run must get beyond a failure that broke the work off. A server need not: if it failed amid a
        # request's calls, then making those calls shows that the request has come.
        has_come_up = serves and not earlier.serves
        return (
            not self.broke_off or earlier.has_served or has_come_up or journals.work > earlier.journals.work
        )


def _faulty_functions(journals: Journals) -> set[str]:
    """Return the operators that have been wrong, or have made a NaN that has reached a result."""
    wrong = [(process, event) for process, event in journals.events("judged") if event["judged"] == "wrong"]
    nonfinite = [origin for origin in unabsorbed_origins(journals, cut=True) if reached_a_result(*origin)]
    return {
        process.steps[event["at"]]["function"]
        for process, event in (*wrong, *nonfinite, *journals.events("stray"))
    }


@dataclass(frozen=True)
class ServerUser:
    """What is asked of a server's user in one run."""

    show_address: Callable[[str], None]  # as in `FrontEnd`
    any_request: bool  # it need not fail, since the question is its speed
    must_repeat: bool  # their earlier request could not be recorded


class RunMonitor:
    """Reports how far a run has come, and ends one that has nothing more to show.

    A run that has done the work `to_repeat` is ended once it has lasted `enough_s`. Before that is known, a
    server is ended once a request has failed, or with `user.any_request` once it has finished one.
    """

    def __init__(self, doing: str, to_repeat: WorkToRepeat | None, enough_s: float, user: ServerUser) -> None:
        self.doing, self.to_repeat, self.enough_s, self.user = doing, to_repeat, enough_s, user
        self.faulty_since = math.inf
        self._shown_address = ""
        self._last_look = 0.0  # the server's last activity when its result was last looked at

    def __call__(self, run: Supervision) -> str:
        """Report the run's progress, and return why it should end now, or nothing."""
        faulty = _faulty_functions(run.journals)
        self.faulty_since = min(self.faulty_since, run.now) if faulty else math.inf
        judged = sum(len(process.events["judged"]) for process in run.journals)
        detail = f"{run.journals.calls:,} calls, {judged:,} judged" + (", a fault found" if faulty else "")
        if not run.serves:
            activity.step(self.doing, detail)
            return self._why_end_script(run, faulty)
        if not run.server.needs_person:  # it is given its requests, and ends with them
            activity.step(self.doing, detail)
            return ""
        if not self.to_repeat or self.user.must_repeat:
            self.show_address("" if run.server.has_worked else run.server.url)
        activity.step(f"{self.doing}. {self._what_user_should_do(run)}", detail)
        return self._why_end_server(run, bool(faulty))

    def show_address(self, address: str) -> None:
        """Tell the front end where the server waits for its user, or with nothing that it no longer does."""
        if address != self._shown_address:
            self._shown_address = address
            self.user.show_address(address)

    def _what_user_should_do(self, run: Supervision) -> str:
        at = f" at {run.server.url}" if run.server.url else ""
        if self.user.must_repeat:
            return f"Its requests could not be recorded, so make it do the same again{at}"
        if self.to_repeat:
            return "It has started"
        if run.server.has_worked and run.server.is_done:
            return "Nothing has failed so far. Make it do what failed, or else press Stop or Ctrl-C"
        if run.server.has_worked:
            return "It is working on your request"
        return f"Make it do {'its work' if self.user.any_request else 'what failed'} once{at}"

    def _why_end_script(self, run: Supervision, faulty_functions: set[str]) -> str:
        to_repeat = self.to_repeat
        same_fault = bool(to_repeat and to_repeat.culprit and to_repeat.culprit.function in faulty_functions)
        wait_s = SETTLE_S if same_fault else AFTER_FAULT_S
        has_waited = run.now > self.faulty_since + wait_s
        if has_waited and (not to_repeat or same_fault or to_repeat.is_done_in(run.journals)):
            return f"was stopped {wait_s:g} s after a fault had shown"
        if to_repeat and run.seconds >= self.enough_s and to_repeat.is_done_in(run.journals):
            return "was stopped once it had come as far as before"
        return ""

    def _why_end_server(self, run: Supervision, has_fault: bool) -> str:
        """Return why a server that waits for a person has nothing more to show. No request is cut short."""
        server, to_repeat = run.server, self.to_repeat
        has_worked = run.journals.calls > run.calls_before_serving
        # Work that no recorded request has asked for ends with a long rest.
        is_over = server.is_done or (not server.owes_work and run.idle_seconds >= REST_UNKNOWN_S)
        if not is_over:
            return ""
        if to_repeat and to_repeat.is_done_in(run.journals, serves=True):
            return "was stopped once it had finished the same work"
        if (has_worked or server.is_done) and server.last_activity > self._last_look:
            self._last_look = server.last_activity
            is_enough = self.user.any_request and has_worked and not to_repeat
            if is_enough or has_fault or _has_failed(run):
                return "finished its request"
        patience_s = run.limits.call_seconds * (PATIENCE if self.user.must_repeat else 1)
        if to_repeat and run.idle_seconds > patience_s:
            return f"was stopped after {patience_s:g} s without a request"
        return ""


def _has_failed(run: Supervision) -> bool:
    """Return whether a server has printed an error, replied with one, or drawn a black picture."""
    if any(stream.caught_error for stream in run.streams) or run.journals.first_kernel_error():
        return True
    picture = run.picture()
    return bool(run.server.workload.failed_reply() or (picture and picture.is_black))
