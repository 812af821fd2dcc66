"""The calls that went wrong in a recorded run, the one that best explains its symptom first."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.investigation.watching.journals import Event, Journals, Process
from rocmlab.investigation.watching.running import Outcome
from rocmlab.investigation.watching.seen import op_of, result_of
from rocmlab.model.case import Case
from rocmlab.model.result import Result
from rocmlab.model.site import Site
from rocmlab.ops.core.causes import cause_of
from rocmlab.worker.recorder import journal as j

# No wrong number leads to these.
_OWN_ERROR = re.compile(
    r"(FileNotFound|Permission|\w+ADirectory|Import|ModuleNotFound|Name|Syntax|Indentation|Attribute|Type)Error"
)
_OUTCOMES = {
    **dict.fromkeys(("wrong", "crash", "timeout", "error", "compile"), "kernel"),
    **dict.fromkeys(("overflow", "mathematics"), "overflow"),
    **dict.fromkeys(("misuse", "memory", "given"), "script"),
    **dict.fromkeys(("unjudged", "unseen"), "unknown"),
    "slow": "slow",
}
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
    )
    if not call:  # a view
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


def in_flight(journals: Journals, ending: Outcome) -> Iterator[Culprit]:
    for busy in journals.busy[:1] if ending.failure in ("crash", "timeout") else ():
        if busy.doing == j.CALLING:
            process = busy.process
            counts = {
                "repeat": int(process.of_call(busy.call, j.COUNT)),
                "pass": int(process.of_step(busy.step, j.COUNT)),
            }
            event: Event = {"of": busy.call, "at": busy.step, "time": float("inf"), **counts}
            how = "memory" if ending.status == -9 else ending.failure
            yield culprit_at(
                how,
                process,
                event,
                verdict=ending.failure,
                message=f"the program {ending.message}",
                log=ending.log,
                details=ending.details,
            )
    # A server prints the exception and goes on. In a program that ran to its end, it was dealt with.
    for process, event in journals.events("raised")[::-1] if ending.failure or ending.status is None else ():
        said = event["raised"]
        if said == ending.exception or said.split(": ", 1)[-1] in ending.log:
            how = {"script": "misuse", "kernel": "error", "memory": "memory"}[event["blame"]]
            yield culprit_at(how, process, event, verdict="error", message=said, log=ending.log)
            return


def _matters(process: Process, event: Event, cut: bool, scaled: bool) -> bool:
    backward = process.steps[event["at"]]["backward"]
    if event["origin"] == "unseen":
        return not (backward and scaled)
    # One may only have been on its way to the operator that takes it in.
    passing = cut and (event["negative"] or (backward and scaled))
    return process.of_step(event["at"], j.AT_LARGE) > passing


def at_large(journals: Journals, cut: bool) -> list[tuple[Process, Event]]:
    """The NaNs and infinities that matter, the earliest first."""
    scaled = "scaler" in journals.noticed
    return [
        (process, event)
        for process, event in journals.events("origin")
        if _matters(process, event, cut, scaled)
    ]


def culprits(journals: Journals, ending: Outcome) -> list[Culprit]:
    """A minor finding is never one."""
    origins = at_large(journals, ending.status is None)
    made = {(process, e["at"]): _growth(e) for process, e in origins if e["origin"] == "wrong"}
    values = [
        replace(culprit_at("wrong", process, event), growth=made.get((process, event["at"])))
        for process, event in journals.events("judged")
        if event["judged"] == "wrong" and "result" in event
    ]
    # A kernel that makes NaN explains more than one that is merely off. A given NaN may be another rank's.
    others = [
        replace(culprit_at(e["origin"], p, e), growth=_growth(e))
        for p, e in origins
        if e["origin"] != "wrong"
    ]
    others.sort(key=lambda one: one.how == "given")
    values += others[:1]
    values.sort(key=lambda one: (one.how == "given", not (one.how == "wrong" and one.growth), one.time))
    values.sort(key=lambda one: bool(one.cause))  # a healthy library has those, whatever else goes wrong
    flying = list(in_flight(journals, ending))
    if _OWN_ERROR.match(ending.exception) and ending.failure == "error" and not flying:
        return []
    # An operator that refuses a NaN, as a sampler does, only shows the earlier fault.
    refused = (
        flying
        and flying[0].how == "misuse"
        and any(one.growth for one in values)
        and re.search(r"nan|inf|assert|prob|between 0", ending.log[-4000:], re.IGNORECASE)
    )
    return [*values, *flying] if refused else [*flying, *values]
