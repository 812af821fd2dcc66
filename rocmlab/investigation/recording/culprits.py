"""The calls that went wrong in a recorded run, the one that best explains its symptom first."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.investigation.recording.call_summary import op_of, result_of
from rocmlab.investigation.recording.journals import (
    BusyThread,
    Event,
    Journals,
    ProcessJournal,
    work_kind,
    work_owner,
)
from rocmlab.investigation.recording.run_end import CAUGHT, CHECK, HANG, PATTERN, RunEnd
from rocmlab.investigation.serving.nodes import Node
from rocmlab.model.call import Site
from rocmlab.model.case import Case
from rocmlab.model.outcome import Outcome
from rocmlab.model.result import Result
from rocmlab.ops.core.hardware import cause_of
from rocmlab.worker.recorder import journal

# By how the culprit failed. `_failure` in views/culprit.py has the words for each of these ways.
_OUTCOMES: dict[str, Outcome] = {
    **dict.fromkeys(("wrong", "crash", "timeout", "error", "compile", "stray"), "kernel"),
    **dict.fromkeys(("overflow", "mathematics", "underflow"), "overflow"),
    **dict.fromkeys(("misuse", "memory", "given", "swallowed"), "script"),
    **dict.fromkeys(("unjudged", "unseen", "parts"), "unknown"),
    "coarse": "precision",
    "slow": "slow",
}
_DEVICE_ASSERTION = re.compile(r"HSA_STATUS_ERROR_EXCEPTION|[Dd]evice-side assert(ion .* failed| triggered)")
_WITH_MESSAGE = ("wrong", "stray", "crash", "timeout", "error", "misuse", "memory")  # their result has one


@dataclass(frozen=True)
class Growth:
    """How the values grew before a NaN or an infinity. Each size is a largest magnitude."""

    nan: bool = False
    dtype: str = ""
    limit: float | None = None  # of that dtype
    true: float | None = None  # the call's result in float64
    fed: float | None = None  # the largest of its finite inputs
    trail: tuple[tuple[str, float], ...] = ()  # the layers before it
    history: tuple[float, ...] = ()  # its own last outputs


@dataclass(frozen=True)
class Culprit:
    """A recorded call that explains a failure."""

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
    work: str = ""  # its kind, such as COMPILED, if it is no ATen call
    owner: str = ""  # the package that such work belongs to, or PROGRAM; empty for PyTorch's own
    facts: Mapping[str, Any] = field(default_factory=dict)  # from `Work.evidence`, or from comparing runs
    node: Node | None = None  # of the user's workflow, in an application such as ComfyUI
    certain: bool = True  # that the failure came from this call, and did not only happen during it

    @property
    def outcome(self) -> Outcome:
        """The outcome of an investigation that ends at this culprit."""
        return _OUTCOMES[self.how]

    @property
    def cause(self) -> str:
        """The vendor's known method that accounts for a wrong result, if one does."""
        return cause_of(self.result) if self.how == "wrong" else ""

    @property
    def device(self) -> str:
        """Where the call ran, if that is known."""
        return self.result.machine if self.result else ""

    def to_dict(self) -> dict[str, Any]:
        """Return the culprit as the answer's JSON has it."""
        site, result = self.site, self.result
        return {
            "op": self.op,
            "function": self.function,
            "how": self.how,
            "line": site.line,
            "own_line": site.own_line,
            "module": site.module,
            "node": vars(self.node) if self.node else None,
            "backward": self.backward,
            "rank": int(self.rank) if self.rank.isdigit() else None,
            "device": self.device,
            "call": self.repeat,
            "work": self.work or "aten",
            "owner": self.owner or "torch",
            "message": self.message,
            "case": result.case.to_json() if result else None,
            "growth": vars(self.growth) if self.growth else None,
        }


def _foreseen(process: ProcessJournal, event: Event) -> Mapping[str, Any]:
    """Return what was known against the work that an event is about, just before it ran."""
    same = (
        one for one in process.events["foreseen"] if (one["at"], one["pass"]) == (event["at"], event["pass"])
    )
    return next((one["foreseen"] for one in same), {})


def culprit_at(how: str, process: ProcessJournal, event: Event, **changes: Any) -> Culprit:
    """Return the call that an event is about as a culprit. `changes` are made to its result."""
    step, call = process.steps[event["at"]], process.calls.get(event["of"])
    where = (step["function"], process.site(event["at"]), step["backward"], process.rank)
    culprit = Culprit(
        how,
        op_of(call) if call else step["function"],
        *where,
        event["repeat"],
        event["pass"],
        time=event["time"],
        work=work_kind(step),
        owner=work_owner(step),
        facts=event.get("facts") or (_foreseen(process, event) if how in ("crash", "error") else {}),
    )
    if not call:  # a view, or no ATen call
        return replace(culprit, message=changes.get("message", ""))
    result = result_of(process, event["of"], event if "result" in event else None)
    if changes:
        details = {**result.details, **changes.pop("details", {})}
        result = replace(result, unjudged="", details=details, **changes)
    cases = tuple(dict.fromkeys(map(Case.from_json, event.get("cases", [call["case"]]))))
    return replace(
        culprit,
        result=result,
        cases=cases,
        message=result.message if how in _WITH_MESSAGE else "",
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


def _died_in(busy: BusyThread, end: RunEnd) -> Culprit:
    """Return the call that was in flight at a crash or a hang."""
    process, is_call = busy.process, busy.doing != journal.OUTSIDE
    event: Event = {
        "of": busy.call if is_call else None,
        "at": busy.step,
        "time": float("inf"),
        "repeat": int(process.of_call(busy.call, journal.COUNT)) if is_call else 0,
        "pass": int(process.of_step(busy.step, journal.COUNT)),
    }
    how, message = "memory" if end.status == -9 else end.failure, f"the program {end.message}"
    if busy.doing == journal.INVALID:
        how = "misuse"
        message = {event["of"]: event["invalid"] for event in process.events["invalid"]}[busy.call]
    culprit = culprit_at(
        how,
        process,
        event,
        verdict=end.failure,
        message=message,
        log=end.log,
        details=end.details,
        limit_s=end.limit_s,
    )
    if end.failure == "timeout":
        certain = end.stopped_by == HANG and not busy.is_collective
    else:  # a GPU's runtime aborts from a thread of its own, and does so for a failed check of the input too
        certain = (end.in_own_thread or busy.on_gpu) and not _DEVICE_ASSERTION.search(end.log)
    return replace(culprit, certain=certain or how not in ("crash", "timeout"))


def in_flight(journals: Journals, end: RunEnd) -> Iterator[Culprit]:
    """Yield the call that crashed, hung or raised the run's failure, if one did."""
    for busy in end.in_flight[:1]:
        if busy.doing in (journal.CALLING, journal.INVALID, journal.OUTSIDE):
            yield _died_in(busy, end)
    if end.failure != "error":
        return
    for process, event in journals.events("invalid"):
        if event["refused"] and event["invalid"] in end.exception + end.log:
            yield culprit_at("misuse", process, event, verdict="error", message=event["invalid"], log=end.log)
            return
    raised = journals.events("raised")
    matching = [pair for pair in raised if pair[1]["raised"] == end.exception]
    if not matching:  # a launcher or a server wraps the exception in another, or only prints it
        matching = [pair for pair in raised if pair[1]["raised"].split(": ", 1)[-1] in end.log]
        if end.cause != CAUGHT:
            matching.reverse()
    if not matching:
        return
    # A GPU's error stays, and every later call raises it again.
    process, event = next(pair for pair in raised if pair[1]["raised"] == matching[0][1]["raised"])
    if how := {"script": "misuse", "kernel": "error", "memory": "memory"}.get(event["blame"]):
        yield culprit_at(how, process, event, verdict="error", message=event["raised"], log=end.log)


def _is_unabsorbed(process: ProcessJournal, event: Event, cut: bool, has_scaler: bool) -> bool:
    backward = process.steps[event["at"]]["backward"]
    if event["origin"] == "unseen":
        return not (backward and has_scaler)
    # One may only have been on its way to the operator that takes it in.
    may_be_passing = cut and (event["negative"] or (backward and has_scaler))
    return process.of_step(event["at"], journal.UNABSORBED) > (1 if may_be_passing else 0)


def unabsorbed_origins(journals: Journals, cut: bool) -> list[tuple[ProcessJournal, Event]]:
    """Return the NaNs and infinities that no operator has taken in as meant, the earliest first.

    `cut` says that the program was stopped before its end.
    """
    has_scaler = "scaler" in journals.noticed
    return [pair for pair in journals.events("origin") if _is_unabsorbed(*pair, cut, has_scaler)]


def reached_a_result(process: ProcessJournal, event: Event) -> bool:
    """Return whether an origin's NaN or infinity has reached a result, or may have done so unseen."""
    return event["origin"] == "unseen" or bool(process.of_step(event["at"], journal.REACHED))


def origin_of(process: ProcessJournal, event: Event) -> Culprit:
    """Return the call at which a NaN or an infinity began."""
    how = event["origin"]
    if event.get("in_optimizer") and event["dtype"] == "float16" and how == "mathematics":
        how = "underflow"  # its squared gradients and its eps have become zero
    return replace(culprit_at(how, process, event), growth=_growth(event))


def _counted_origin(
    origins: list[tuple[ProcessJournal, Event]], end: RunEnd, has_results: bool, has_wrong_call: bool
) -> Culprit | None:
    """Return the earliest of these origins that matters, one that was given from outside last."""
    counted = [pair for pair in origins if reached_a_result(*pair)]
    # If the user's own test has failed, a NaN may have taken a way that was not followed.
    is_unexplained = end.cause in (PATTERN, CHECK) and not has_wrong_call
    if not counted and (is_unexplained or (end.status == 0 and not has_results)):
        counted = origins
    if not counted:
        return None
    return origin_of(*min(counted, key=lambda pair: pair[1]["origin"] == "given"))


def _stray_write(process: ProcessJournal, event: Event) -> Culprit:
    """Return a kernel that has changed a tensor which it was not given."""
    message = f"changes a tensor that it was not given: {event['stray']}"
    culprit = culprit_at("stray", process, event, verdict="wrong", impact="serious", message=message)
    return replace(culprit, facts={"tensor": event["stray"], "intact_after": event["after"]})


def _order(culprit: Culprit) -> tuple[bool, bool, bool, float]:
    """Return the key that sorts the culprits with wrong values, the likeliest first.

    A healthy library has errors with a known cause, whatever else goes wrong. A given NaN may be another
    rank's. And a kernel that makes NaN explains more than one that is merely off.
    """
    made_nan = culprit.how == "wrong" and culprit.growth
    return bool(culprit.cause), culprit.how == "given", not made_nan, culprit.time


def culprits(journals: Journals, end: RunEnd, has_results: bool = False) -> list[Culprit]:
    """Rank the calls that could explain a failure, the likeliest first. A minor finding is never one.

    If the program `has_results`, such as output or files, a NaN that reached none of them is no fault.
    """
    origins = unabsorbed_origins(journals, cut=end.status is None)
    growths = {
        (process, event["at"]): _growth(event) for process, event in origins if event["origin"] == "wrong"
    }
    with_wrong_values = [
        replace(culprit_at("wrong", process, event), growth=growths.get((process, event["at"])))
        for process, event in journals.events("judged")
        if event["judged"] == "wrong" and "result" in event
    ]
    of_right_kernels = [pair for pair in origins if pair[1]["origin"] != "wrong"]
    if origin := _counted_origin(of_right_kernels, end, has_results, bool(with_wrong_values)):
        with_wrong_values.append(origin)
    with_wrong_values.sort(key=_order)
    failed = list(in_flight(journals, end))
    # An operator that refuses a NaN, as a sampler does, only shows the earlier fault.
    has_refused_nan = (
        failed
        and failed[0].how == "misuse"
        and any(culprit.growth for culprit in with_wrong_values)
        and re.search(r"nan|inf|assert|prob|between 0", failed[0].message + end.log[-4000:], re.IGNORECASE)
    )
    # Spoilt memory can lead to anything.
    strays = [_stray_write(*pair) for pair in journals.events("stray")]
    return strays + ([*with_wrong_values, *failed] if has_refused_nan else [*failed, *with_wrong_values])
