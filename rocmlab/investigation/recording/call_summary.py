"""What a recorded run showed: each distinct call's verdict and time, and the values by layer."""

from __future__ import annotations

import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.investigation.recording.journals import Event, Journals, Process, is_foreign
from rocmlab.knowledge.faults import known_fault
from rocmlab.model.case import Case
from rocmlab.model.codec import decode_result
from rocmlab.model.machine import Machine
from rocmlab.model.result import Latency, Result
from rocmlab.model.site import Site
from rocmlab.ops.core.causes import cause_of
from rocmlab.worker.recorder import journal as j

NEVER_RETURNED = "it raised, or the program ended inside it"
MOST_NAMES = 4  # of one kind of unseen work
NOTICES = {
    "unread": "Some outputs could not be searched for NaN, probably for want of memory.",
    "unsaved": "A faulty call's real inputs could not be saved, probably for want of disk space.",
    "eager": "It uses torch.compile, which this torch cannot do while watched: that code ran uncompiled.",
    "graph": "It records a GPU graph, whose replays cannot be seen. "
    "vLLM runs without them under --enforce-eager.",
}
# The kinds of work that cannot be watched, with a place for their names.
UNSEEN = {
    "triton": "Triton kernels ({})",
    "extension": "a compiled extension's functions ({})",
    "custom": "custom operators ({})",
    "compiled": "code that torch.compile compiled",
    "eager": "code that torch.compile would compile",
    "graph": "the replays of a GPU graph",
    "threads": "threads that began before the watching ({})",
    "child": "child processes that Python started without rocmlab's hook ({})",
    "helpers": "{} process(es) that it left running",
    "lost": "calls for whose journal {} had no room",
}
GPU_WORK = ("triton", "extension", "custom", "compiled", "graph")  # it can fault, or write anywhere


def op_of(call: Event) -> str:
    """A named operator, or else the ATen name."""
    return str(call["function"] if call["case"]["op"] == "aten" else call["case"]["op"])


def _badness(result: Result) -> tuple[bool, ...]:
    unexplained = result.is_finding and not cause_of(result)
    return result.is_serious, unexplained, result.is_finding, result.verdict == "pass", result.is_own_error


@dataclass(frozen=True)
class Time:
    """Seconds in one operator. The first call of each shape is apart: that is when a library searches."""

    op: str
    first_s: float
    later_s: float
    shapes: int
    calls: int
    estimated: bool  # not every later call was timed

    @property
    def total_s(self) -> float:
        return self.first_s + self.later_s


@dataclass(frozen=True)
class Layer:
    """The calls of one module, or of one line outside any."""

    name: str
    backward: bool
    peak: float | None  # the largest finite value
    ratio: float | None  # the worst error over its budget
    shown: str  # that verdict, or empty if none of its calls was judged
    op: str  # the operator with it


def layer_name(site: Site) -> str:
    return site.module or site.kind or site.line


@dataclass(frozen=True)
class Seen:
    results: tuple[Result, ...]  # one for each distinct call
    layers: tuple[Layer, ...]
    calls: int
    processes: int
    notes: tuple[str, ...]
    unseen: Mapping[str, str] = field(default_factory=dict)  # what ran and could not be watched, by its kind

    @property
    def unseen_kernels(self) -> list[str]:
        return [text for kind, text in self.unseen.items() if kind in GPU_WORK]

    @property
    def operators(self) -> list[str]:
        return sorted({result.case.op for result in self.results})

    @property
    def judged(self) -> int:
        return sum(not result.is_unjudged for result in self.results)

    @property
    def reasons(self) -> dict[str, Counter[str]]:
        """Why calls were not judged, the commonest first, with their operators."""
        found: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for result in self.results:
            if result.is_unjudged:
                found[result.message][result.details["op"]] += 1
        return dict(sorted(found.items(), key=lambda item: -item[1].total()))

    @property
    def coverage(self) -> dict[str, Any]:
        """Of the distinct calls."""
        floating = [result for result in self.results if result.details["floating"]]
        return {
            "judged": self.judged,
            "unjudged": len(self.results) - self.judged,
            "in_part": sum(
                result.details.get("whole") is False for result in self.results if not result.is_unjudged
            ),
            "floating": len(floating),
            "floating_judged": sum(not result.is_unjudged for result in floating),
            "calls": self.calls,
            "calls_judged": sum(result.details["judged"] for result in self.results),
            "processes": self.processes,
            "reasons": {reason: dict(ops) for reason, ops in self.reasons.items()},
        }

    @property
    def times(self) -> list[Time]:
        """The longest first."""
        by_op: defaultdict[str, list[Any]] = defaultdict(list)
        for result in self.results:
            by_op[result.details["op"]].append(result.details)
        sums = {
            op: [sum(one[n] for one in calls) for n in ("first_s", "later_s", "count", "untimed")]
            for op, calls in by_op.items()
        }
        times = (
            Time(op, first, later, len(by_op[op]), count, bool(untimed))
            for op, (first, later, count, untimed) in sums.items()
        )
        return sorted(times, key=lambda one: -one.total_s)

    @property
    def devices(self) -> list[str]:
        """A GPU first."""
        return sorted({result.machine for result in self.results}, key=lambda name: (name == "cpu", name))


def result_of(process: Process, call: int, verdict: Event | None) -> Result:
    """`verdict` is an event with a result. Without one the call has none."""
    told, step = process.calls[call], (verdict or process.calls[call])["at"]
    case = Case.from_json((verdict or {}).get("cases", [told["case"]])[0])
    unknown = Result(case, "unsupported", message=NEVER_RETURNED, unjudged="method")
    result = decode_result(verdict["result"]) if verdict else unknown
    site = process.site(step)
    where = {"line": site.line, "module": site.module, "backward": process.steps[step]["backward"]}
    more = {"op": op_of(told), "function": told["function"], "floating": told["floating"]}
    details = {**result.details, **where, **more, "whole": (verdict or {}).get("whole", True), "live": True}
    result = replace(result, case=case, machine=told["device"], details=details)
    # A journal does not describe its machine, but only AMD's kernels get a cause.
    return replace(result, known=known_fault(result, Machine(kind="rocm"))) if cause_of(result) else result


def _results(journals: Journals) -> list[Result]:
    worst: dict[str, Result] = {}
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for process in journals:
        verdicts = {event["of"]: event for event in process.events["judged"] if "result" in event}
        judged = Counter(event["of"] for event in process.events["judged"] if event["judged"] != "not judged")
        for number, call in process.calls.items():
            result = result_of(process, number, verdicts.get(number))
            worst[call["name"]] = max(worst.get(call["name"], result), result, key=_badness)
            count, first, timed, seconds = (process.of_call(number, field) for field in range(j.ONE_CALL))
            later = seconds * max(0, count - 1) / timed if timed else 0.0
            figures: Any = {"count": int(count), "first_s": first, "later_s": later, "judged": judged[number]}
            sums[call["name"]].update(figures, firsts=1, untimed=int(max(0, count - 1 - timed)))
    results = []
    for name, result in worst.items():
        total = dict(sums[name])
        firsts = total.pop("firsts")
        first, repeats = total["first_s"] / firsts, total["count"] - firsts
        each = total["later_s"] / repeats if repeats > 0 and total["later_s"] else first
        timing = (
            {"first_us": round(first * 1e6, 1), "latency": Latency(round(each * 1e6, 1))} if first else {}
        )
        results.append(replace(result, details={**result.details, **total}, **timing))  # type: ignore[arg-type]
    return results


def _layers(journals: Journals) -> list[Layer]:
    """In the order of their first calls, the forward pass first."""
    layers: dict[tuple[str, bool], Layer] = {}
    order = ("", "pass", "minor", "wrong")
    for process in journals:
        keys = {n: (layer_name(process.site(n)), step["backward"]) for n, step in process.steps.items()}
        for number, key in keys.items():
            layer = layers.get(key, Layer(*key, None, None, "", ""))
            layers[key] = replace(layer, peak=max(layer.peak or 0, process.of_step(number, j.PEAK)) or None)
        for event in process.events["judged"]:
            layer, shown = layers[keys[event["at"]]], event["judged"]
            if shown in order and (order.index(shown), event["ratio"] or 0) > (
                order.index(layer.shown),
                layer.ratio or 0,
            ):
                op = op_of(process.calls[event["of"]])
                layers[keys[event["at"]]] = replace(layer, ratio=event["ratio"], shown=shown, op=op)
    return sorted(
        (layer for layer in layers.values() if layer.peak or layer.shown), key=lambda one: one.backward
    )


def _unseen(journals: Journals, children: Sequence[str], left_running: int) -> dict[str, str]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for _, event in journals.events("noticed"):
        names[event["noticed"]].append(event["name"])
    for function in (call["function"] for process in journals for call in process.calls.values()):
        if is_foreign(function):
            names["custom"].append("::".join(function.split(".")[:2]))
    for script in children:
        names["child"].append(Path(script).name or "python")
    if left_running:
        names["helpers"].append(str(left_running))
    if journals.lost:
        names["lost"].append(tempfile.gettempdir())

    def few(given: list[str]) -> str:
        distinct = list(dict.fromkeys(given))
        return ", ".join(distinct[:MOST_NAMES]) + (", ..." if distinct[MOST_NAMES:] else "")

    return {kind: text.format(few(names[kind])) for kind, text in UNSEEN.items() if kind in names}


def seen_in(journals: Journals, children: Sequence[str] = (), left_running: int = 0) -> Seen:
    """Sum up a run's journals.

    `children` ran without a recorder, and `left_running` processes were cut short.
    """
    notes = [text for name, text in NOTICES.items() if name in journals.noticed]
    if unlisted := int(sum(process.header[j.UNLISTED] for process in journals)):
        notes.append(
            f"It has more than {j.MOST_CALLS:,} distinct calls. {unlisted:,} calls beyond those were "
            "taken for repeats of their operator."
        )
    return Seen(
        tuple(_results(journals)),
        tuple(_layers(journals)),
        journals.calls,
        sum(process.stands_for for process in journals if process.calls),
        tuple(notes),
        _unseen(journals, children, left_running),
    )
