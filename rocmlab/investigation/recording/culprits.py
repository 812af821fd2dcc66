"""The calls that went wrong in a recorded run, the one that best explains its symptom first."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.investigation.program.ending import CAUGHT, CHECK, PATTERN, RunEnd
from rocmlab.investigation.program.supervision import HANG
from rocmlab.investigation.recording.call_summary import op_of, result_of
from rocmlab.investigation.recording.journals import Busy, Event, Journals, Process, is_foreign
from rocmlab.model.case import Case
from rocmlab.model.result import Result
from rocmlab.model.site import Site
from rocmlab.ops.core.causes import cause_of
from rocmlab.worker.recorder import journal as j

_OUTCOMES = {
    **dict.fromkeys(("wrong", "crash", "timeout", "error", "compile"), "kernel"),
    **dict.fromkeys(("overflow", "mathematics", "underflow"), "overflow"),
    **dict.fromkeys(("misuse", "memory", "given", "swallowed"), "script"),
    **dict.fromkeys(("unjudged", "unseen"), "unknown"),
    "slow": "slow",
}
_DEVICE_ASSERTION = re.compile(r"HSA_STATUS_ERROR_EXCEPTION|[Dd]evice-side assert(ion .* failed| triggered)")
_TOLD = ("wrong", "crash", "timeout", "error", "misuse", "memory")  # by their result


@dataclass(frozen=True)
class Growth:
    """Of a NaN or an infinity. Each size is a largest magnitude."""

    nan: bool = False
    dtype: str = ""
    limit: float | None = None  # of that dtype
    true: float | None = None  # the call's result in float64
    fed: float | None = None  # its finite inputs
    trail: tuple[tuple[str, float], ...] = ()  # the layers before it
    history: tuple[float, ...] = ()  # its own last outputs


@dataclass(frozen=True)
class Culprit:
    how: str  # a key of _OUTCOMES
    op: str  # a named operator, or an ATen name
    function: str = ""  # the ATen name
    site: Site = field(default_factory=Site)
    backward: bool = False
    rank: str = ""
    repeat: int = 0  # which call of this shape it was
    passes: int = 0  # and which at this site
    result: Result | None = None
    cases: tuple[Case, ...] = ()  # like the call; a named operator's first
    data: str = ""  # a file of its inputs, for the first of those
    growth: Growth | None = None
    time: float = 0.0
    message: str = ""  # what was wrong, or what it raised
    owner: str = ""  # triton, extension or a custom operator's library; empty for PyTorch's own operators
    certain: bool = True  # that the failure came from this call, and did not only happen during it

    @property
    def outcome(self) -> str:
        return _OUTCOMES[self.how]

    @property
    def cause(self) -> str:
        """The vendor's known method that accounts for a wrong result, if one does."""
        return cause_of(self.result) if self.how == "wrong" else ""

    @property
    def device(self) -> str:
        return self.result.machine if self.result else ""

    def to_dict(self) -> dict[str, Any]:
        site, result = self.site, self.result
        return {
            **{"op": self.op, "function": self.function, "how": self.how},
            **{
                "line": site.line,
                "own_line": site.own_line,
                "module": site.module,
                "backward": self.backward,
            },
            **{
                "rank": int(self.rank) if self.rank.isdigit() else None,
                "device": self.device,
                "call": self.repeat,
            },
            "owner": self.owner or "torch",
            "message": self.message,
            "case": result.case.to_json() if result else None,
            "growth": vars(self.growth) if self.growth else None,
        }


def culprit_at(how: str, process: Process, event: Event, **changes: Any) -> Culprit:
    """`changes` are to its result."""
    step, call = process.steps[event["at"]], process.calls.get(event["of"])
    where = (step["function"], process.site(event["at"]), step["backward"], process.rank)
    found = Culprit(
        how,
        op_of(call) if call else step["function"],
        *where,
        event["repeat"],
        event["pass"],
        time=event["time"],
        owner=step.get("outside")
        or (step["function"].partition(".")[0] if is_foreign(step["function"]) else ""),
    )
    if not call:  # a view, or no ATen call
        return replace(found, message=changes.get("message", ""))
    result = result_of(process, event["of"], event if "result" in event else None)
    if changes:
        details = {**result.details, **changes.pop("details", {})}
        result = replace(result, unjudged="", details=details, **changes)
    cases = tuple(dict.fromkeys(map(Case.from_json, event.get("cases", [call["case"]]))))
    return replace(
        found,
        result=result,
        cases=cases,
        message=result.message if how in _TOLD else "",
        data=event.get("data", ""),
    )


def _growth(event: Event) -> Growth:
    true = event.get("true")
    sizes = (event.get("limit"), true if event["origin"] == "overflow" else None, event.get("fed"))
    return Growth(
        event["nan"],
        event.get("dtype", ""),
        *sizes,
        tuple(map(tuple, event["trail"])),
        tuple(event["history"]),
    )


def _died_in(busy: Busy, end: RunEnd) -> Culprit:
    """Return the call that was in flight at a crash or a hang."""
    process, is_call = busy.process, busy.doing != j.OUTSIDE
    event: Event = {
        "of": busy.call if is_call else None,
        "at": busy.step,
        "time": float("inf"),
        "repeat": int(process.of_call(busy.call, j.COUNT)) if is_call else 0,
        "pass": int(process.of_step(busy.step, j.COUNT)),
    }
    how, message = "memory" if end.status == -9 else end.failure, f"the program {end.message}"
    if busy.doing == j.INVALID:
        how = "misuse"
        message = [one["invalid"] for one in process.events["invalid"] if one["of"] == busy.call][-1]
    found = culprit_at(
        how, process, event, verdict=end.failure, message=message, log=end.log, details=end.details
    )
    if end.failure == "timeout":
        certain = end.stopped_by == HANG and not busy.is_collective
    else:  # a GPU's runtime aborts from a thread of its own, and does so for a failed check of the input too
        certain = (end.in_own_thread or busy.on_gpu) and not _DEVICE_ASSERTION.search(end.log)
    return replace(found, certain=certain or how not in ("crash", "timeout"))


def in_flight(journals: Journals, end: RunEnd) -> Iterator[Culprit]:
    """Yield the call that crashed, hung or raised the run's failure, if one did."""
    for busy in end.in_flight[:1]:
        if busy.doing in (j.CALLING, j.INVALID, j.OUTSIDE):
            yield _died_in(busy, end)
    if end.failure != "error":
        return
    for process, event in journals.events("invalid"):
        if event["refused"] and event["invalid"] in end.exception + end.log:
            yield culprit_at("misuse", process, event, verdict="error", message=event["invalid"], log=end.log)
            return
    raised = journals.events("raised")
    own = [pair for pair in raised if pair[1]["raised"] == end.exception]
    # A launcher or a server wraps the exception in another, or only prints it.
    shown = [pair for pair in raised if pair[1]["raised"].split(": ", 1)[-1] in end.log]
    for process, event in (own or (shown if end.cause == CAUGHT else shown[::-1]))[:1]:
        # A GPU's error stays, and every later call raises it again.
        process, event = next(pair for pair in raised if pair[1]["raised"] == event["raised"])
        if how := {"script": "misuse", "kernel": "error", "memory": "memory"}.get(event["blame"]):
            yield culprit_at(how, process, event, verdict="error", message=event["raised"], log=end.log)


def _is_at_large(process: Process, event: Event, cut: bool, scaled: bool) -> bool:
    backward = process.steps[event["at"]]["backward"]
    if event["origin"] == "unseen":
        return not (backward and scaled)
    # One may only have been on its way to the operator that takes it in.
    passing = cut and (event["negative"] or (backward and scaled))
    return process.of_step(event["at"], j.AT_LARGE) > passing


def at_large(journals: Journals, cut: bool) -> list[tuple[Process, Event]]:
    """Return the NaNs and infinities that no operator has taken in as meant, the earliest first."""
    scaled = "scaler" in journals.noticed
    return [pair for pair in journals.events("origin") if _is_at_large(*pair, cut, scaled)]


def reached_a_result(process: Process, event: Event) -> bool:
    return event["origin"] == "unseen" or bool(process.of_step(event["at"], j.REACHED))


def origin_of(process: Process, event: Event) -> Culprit:
    """Return the call at which a NaN or an infinity began."""
    how = event["origin"]
    if event.get("in_optimizer") and event["dtype"] == "float16" and how == "mathematics":
        how = "underflow"  # its squared gradients and its eps have become zero
    return replace(culprit_at(how, process, event), growth=_growth(event))


def culprits(journals: Journals, end: RunEnd, has_results: bool = False) -> list[Culprit]:
    """Rank the calls that could explain a failure, the likeliest first. A minor finding is never one.

    If the program `has_results`, such as output or files, a NaN that reached none of them is no fault.
    """
    origins = at_large(journals, end.status is None)
    made = {(process, e["at"]): _growth(e) for process, e in origins if e["origin"] == "wrong"}
    values = [
        replace(culprit_at("wrong", process, event), growth=made.get((process, event["at"])))
        for process, event in journals.events("judged")
        if event["judged"] == "wrong" and "result" in event
    ]
    others = [pair for pair in origins if pair[1]["origin"] != "wrong"]
    reached = [pair for pair in others if reached_a_result(*pair)]
    # If the user's own test has failed, a NaN may have taken a way that was not followed.
    unexplained = end.cause in (PATTERN, CHECK) and not values
    counted = reached or (others if unexplained or (end.status == 0 and not has_results) else [])
    # A kernel that makes NaN explains more than one that is merely off. A given NaN may be another rank's.
    counted = sorted(counted, key=lambda pair: pair[1]["origin"] == "given")
    values += [origin_of(*pair) for pair in counted[:1]]
    values.sort(key=lambda one: (one.how == "given", not (one.how == "wrong" and one.growth), one.time))
    values.sort(key=lambda one: bool(one.cause))  # a healthy library has those, whatever else goes wrong
    flying = list(in_flight(journals, end))
    # An operator that refuses a NaN, as a sampler does, only shows the earlier fault.
    refused = (
        flying
        and flying[0].how == "misuse"
        and any(one.growth for one in values)
        and re.search(r"nan|inf|assert|prob|between 0", flying[0].message + end.log[-4000:], re.IGNORECASE)
    )
    return [*values, *flying] if refused else [*flying, *values]
