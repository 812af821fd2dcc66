"""What a recorded run showed: each distinct call's verdict and time, and the values by layer."""

from __future__ import annotations

import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.investigation.recording.journals import Event, Journals, ProcessJournal, work_kind
from rocmlab.knowledge.faults import known_fault
from rocmlab.model.call import Site
from rocmlab.model.case import Case
from rocmlab.model.codec import decode_result
from rocmlab.model.machine import Machine
from rocmlab.model.result import Latency, Result
from rocmlab.model.work_kinds import COMPILED, CUSTOM
from rocmlab.ops.core.hardware import cause_of
from rocmlab.worker.compiled.works import AGAINST_FUNCTION
from rocmlab.worker.recorder import journal

NEVER_RETURNED = "it raised, or the program ended inside it"
MOST_NAMES = 4  # of one kind of unseen work
NOTICES = {
    "unread": "Some outputs could not be searched for NaN, probably for want of memory.",
    "unsaved": "A faulty call's real inputs could not be saved, probably for want of disk space.",
    "eager": "It uses torch.compile, which this torch cannot do while watched: that code ran uncompiled.",
}
# The kinds of work that may go unjudged, with a place for their names.
UNSEEN = {
    "triton": "Triton kernels ({})",
    "extension": "a compiled extension's functions ({})",
    "custom": "custom operators ({})",
    "compiled": "code that torch.compile compiled ({})",
    "eager": "code that torch.compile would compile",
    "graph": "the replays of a GPU graph",
    "threads": "threads that began before the watching ({})",
    "child": "child processes that Python started without rocmlab's hook ({})",
    "helpers": "{} process(es) that it left running",
    "lost": "calls for whose journal {} had no room",
}
GPU_WORK = ("triton", "extension", "custom", "compiled", "graph")  # it can fault, or write anywhere


def op_of(call: Event) -> str:
    """Return a distinct call's named operator, or else its ATen name."""
    return str(call["function"] if call["case"]["op"] == "aten" else call["case"]["op"])


def _badness(result: Result) -> tuple[bool, ...]:
    unexplained = result.is_finding and not cause_of(result)
    return result.is_serious, unexplained, result.is_finding, result.verdict == "pass", result.is_own_error


@dataclass(frozen=True)
class OperatorTime:
    """Seconds in one operator. The first call of each shape is apart: that is when a library searches."""

    op: str
    first_s: float
    later_s: float
    shapes: int
    calls: int
    estimated: bool  # not every later call was timed

    @property
    def total_s(self) -> float:
        """The seconds in all of its calls."""
        return self.first_s + self.later_s


@dataclass(frozen=True)
class LayerSummary:
    """The calls of one module, or of one line outside any."""

    name: str
    backward: bool
    peak: float | None  # the largest finite value
    ratio: float | None  # the worst error over its budget
    shown: str  # that verdict, or empty if none of its calls was judged
    op: str  # the operator with it


def layer_name(site: Site) -> str:
    """Return what to call a site's layer: its module's path, its class, or its line."""
    path = site.module.removeprefix("_orig_mod").lstrip(".")  # torch.compile's name for the model
    return path or site.kind or site.line


@dataclass(frozen=True)
class CallSummary:
    """What the journals of one run add up to."""

    results: tuple[Result, ...]  # one for each distinct call
    layers: tuple[LayerSummary, ...]
    calls: int
    processes: int
    notes: tuple[str, ...]
    unseen: Mapping[str, str] = field(default_factory=dict)  # what ran and could not be judged, by its kind

    @property
    def unseen_kernels(self) -> list[str]:
        """The descriptions of the unseen work that can fault on a GPU."""
        return [text for kind, text in self.unseen.items() if kind in GPU_WORK]

    @property
    def work_kinds(self) -> set[str]:
        """The kinds of work that ran and are no ATen calls, judged or not."""
        kinds = {result.details["work"] for result in self.results if "work" in result.details}
        return kinds | self.unseen.keys() & set(GPU_WORK)

    def unjudged_work(self, kind: str) -> int:
        """Return how many distinct calls of a kind of work were not judged."""
        return sum(result.is_unjudged and result.details.get("work") == kind for result in self.results)

    @property
    def operators(self) -> list[str]:
        """The operators that were called."""
        return sorted({result.case.op for result in self.results})

    @property
    def judged(self) -> int:
        """The number of distinct calls that were judged."""
        return sum(not result.is_unjudged for result in self.results)

    @property
    def reasons(self) -> dict[str, Counter[str]]:
        """Why calls were not judged, the commonest first, with their operators."""
        reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for result in self.results:
            if result.is_unjudged:
                reasons[result.message][result.details["op"]] += 1
        return dict(sorted(reasons.items(), key=lambda item: -item[1].total()))

    @property
    def coverage(self) -> dict[str, Any]:
        """How many of the distinct calls were judged, and why the others were not."""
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
    def times(self) -> list[OperatorTime]:
        """The time in each operator, the longest first."""
        by_op: defaultdict[str, list[Any]] = defaultdict(list)
        for result in self.results:
            by_op[result.details["op"]].append(result.details)
        times = []
        for op, calls in by_op.items():
            first_s, later_s, count, untimed = (
                sum(details[name] for details in calls) for name in ("first_s", "later_s", "count", "untimed")
            )
            times.append(OperatorTime(op, first_s, later_s, len(calls), count, bool(untimed)))
        return sorted(times, key=lambda time: -time.total_s)

    @property
    def devices(self) -> list[str]:
        """The devices that calls ran on, a GPU first."""
        return sorted({result.machine for result in self.results}, key=lambda name: (name == "cpu", name))


def result_of(process: ProcessJournal, number: int, verdict: Event | None) -> Result:
    """Return a distinct call's result, from the event with its verdict. Without one it is not judged."""
    call = process.calls[number]
    event = verdict or call
    case, step = Case.from_json(event.get("cases", [call["case"]])[0]), event["at"]
    if verdict:
        result = decode_result(verdict["result"])
    else:
        result = Result(case, "unsupported", message=NEVER_RETURNED, unjudged="method")
    site = process.site(step)
    details = {
        **result.details,
        "line": site.line,
        "module": site.module,
        "backward": process.steps[step]["backward"],
        "op": op_of(call),
        "function": call["function"],
        "floating": call["floating"],
        "whole": event.get("whole", True),
        "live": True,
    }
    if kind := work_kind(process.steps[step]):
        details["work"] = kind
    result = replace(result, case=case, machine=call["device"], details=details)
    # A journal does not describe its machine, but only AMD's kernels get a cause.
    return replace(result, known=known_fault(result, Machine(kind="rocm"))) if cause_of(result) else result


def _with_figures(result: Result, sums: Counter[str]) -> Result:
    """Return a distinct call's result with its counts and times, which are summed over its processes."""
    figures = dict(sums)
    firsts = figures.pop("firsts")
    first_s, repeats = figures["first_s"] / firsts, figures["count"] - firsts
    result = replace(result, details={**result.details, **figures})
    if not first_s:
        return result
    each_s = figures["later_s"] / repeats if repeats > 0 and figures["later_s"] else first_s
    return replace(result, first_us=round(first_s * 1e6, 1), latency=Latency(round(each_s * 1e6, 1)))


def _results(journals: Journals) -> list[Result]:
    """Return the worst result that each distinct call got in any process."""
    worst: dict[str, Result] = {}
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for process in journals:
        verdicts = {event["of"]: event for event in process.events["judged"] if "result" in event}
        judged = Counter(event["of"] for event in process.events["judged"] if event["judged"] != "not judged")
        for number, call in process.calls.items():
            result = result_of(process, number, verdicts.get(number))
            worst[call["name"]] = max(worst.get(call["name"], result), result, key=_badness)
            count, first_s, later_s, untimed = process.call_figures(number)
            figures: Any = {"count": count, "first_s": first_s, "later_s": later_s, "judged": judged[number]}
            sums[call["name"]].update(figures, firsts=1, untimed=untimed)
    return [_with_figures(result, sums[name]) for name, result in worst.items()]


def _layers(journals: Journals) -> list[LayerSummary]:
    """Return the layers in the order of their first calls, the forward pass first."""
    layers: dict[tuple[str, bool], LayerSummary] = {}
    order = ("", "pass", "minor", "wrong")
    for process in journals:
        keys = {n: (layer_name(process.site(n)), step["backward"]) for n, step in process.steps.items()}
        for number, key in keys.items():
            layer = layers.get(key, LayerSummary(*key, None, None, "", ""))
            layers[key] = replace(
                layer, peak=max(layer.peak or 0, process.of_step(number, journal.PEAK)) or None
            )
        for event in process.events["judged"]:
            key, shown = keys[event["at"]], event["judged"]
            worst_so_far = order.index(layers[key].shown), layers[key].ratio or 0
            if shown in order and (order.index(shown), event["ratio"] or 0) > worst_so_far:
                op = op_of(process.calls[event["of"]])
                layers[key] = replace(layers[key], ratio=event["ratio"], shown=shown, op=op)
    measured = (layer for layer in layers.values() if layer.peak or layer.shown)
    return sorted(measured, key=lambda layer: layer.backward)


def _first_few(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:MOST_NAMES]) + (", ..." if distinct[MOST_NAMES:] else "")


def _unseen(
    journals: Journals, results: Sequence[Result], children: Sequence[str], left_running: int
) -> dict[str, str]:
    """Return a description of each kind of work that ran and could not be judged."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for _, event in journals.events("noticed"):
        names[event["noticed"]].append(event["name"])
    for result in results:
        if result.is_unjudged and (kind := result.details.get("work")):
            function = result.details["function"]
            names[kind].append("::".join(function.split(".")[:2]) if kind == CUSTOM else function)
    for script in children:
        names["child"].append(Path(script).name or "python")
    if left_running:
        names["helpers"].append(str(left_running))
    if journals.lost:
        names["lost"].append(tempfile.gettempdir())

    return {kind: text.format(_first_few(names[kind])) for kind, text in UNSEEN.items() if kind in names}


def _notes_on_graphs(results: Sequence[Result]) -> list[str]:
    """Return a note on the compiled functions that passed, though only against Dynamo's graphs of them."""
    by_graph = [
        result
        for result in results
        if result.details.get("work") == COMPILED
        and result.verdict == "pass"
        and AGAINST_FUNCTION not in result.notes
    ]
    names = _first_few([result.details["function"] for result in by_graph])
    return [f"{names}: {result.notes[0]}" for result in by_graph[:1] if result.notes]


def summarize_calls(journals: Journals, children: Sequence[str] = (), left_running: int = 0) -> CallSummary:
    """Sum up a run's journals.

    `children` ran without a recorder, and `left_running` processes were cut short.
    """
    notes = [text for name, text in NOTICES.items() if name in journals.noticed]
    if unlisted := int(sum(process.header[journal.UNLISTED] for process in journals)):
        notes.append(
            f"It has more than {journal.MOST_CALLS:,} distinct calls. {unlisted:,} calls beyond those were "
            "taken for repeats of their operator."
        )
    results = tuple(_results(journals))
    notes += _notes_on_graphs(results)
    return CallSummary(
        results,
        tuple(_layers(journals)),
        journals.calls,
        sum(process.stands_for for process in journals if process.calls),
        tuple(notes),
        _unseen(journals, results, children, left_running),
    )
