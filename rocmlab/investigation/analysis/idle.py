"""Where a run did not do what its switches asked for: ignored variables, idle switches and fallbacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rocmlab.investigation.analysis.noise import HOST_RATIO
from rocmlab.knowledge.variables import ignored
from rocmlab.model.case import DEFAULT, SCRIPT
from rocmlab.model.record import RunRecord, settings, varying
from rocmlab.model.result import Result
from rocmlab.ops import operators

ALREADY = "it was so already"


class Idle(NamedTuple):
    """A variable or an axis that never changed what ran."""

    name: str
    ignored: str = ""  # why this build does not read it, if that is known
    times_differ: bool = False
    unmoved: str = ""  # why a switch of a program changed nothing


class Fallback(NamedTuple):
    """The cases that ran on torch's native kernels although MIOpen or cuDNN was on."""

    results: list[Result]
    shared: dict[str, str]  # by all of these, and by few of the cases that the library took


def fallback(run: RunRecord) -> Fallback | None:
    asked = [result for result in run.results if result.case.get("vendor")]
    fell = [r for r in asked if r.backend == "native" and run.machine_of(r).kind != "cpu"]
    if not fell:
        return None
    axes, inside, row = varying(run.results), varying(fell), settings(fell[0])
    rest = [settings(result) for result in asked if result.backend != "native"]
    shared = {
        name: row[name]
        for name in axes
        if name in row and name not in inside and 2 * sum(r.get(name) == row[name] for r in rest) < len(rest)
    }
    return Fallback(fell, shared)


def _what_ran(result: Result) -> Hashable:
    kernels = frozenset(kernel.name for kernel in result.kernels)
    layout, errors = str(result.details.get("output_layout")), [check.error for check in result.checks]
    return result.verdict, result.backend, layout, kernels, result.threads, bool(result.log), *errors


def _times_differ(results: Sequence[Result]) -> bool:
    times = [result.latency.median_us for result in results if result.latency]
    return bool(times) and max(times) > HOST_RATIO * min(times)


def _flips(run: RunRecord, name: str) -> list[list[Result]]:
    """The sets of results that differ in this switch alone."""
    groups = defaultdict(list)
    for result in run.results:
        groups[tuple(item for item in settings(result).items() if item[0] != name)].append(result)
    return [results for results in groups.values() if len({settings(r).get(name) for r in results}) > 1]


def idle_in(result: Result) -> dict[str, str]:
    """The switches of a program's result that changed nothing, and why. A run file may hold anything."""
    idle = result.details.get("idle")
    return (
        {name: str(why) for name, why in idle.items() if name in result.case.switches}
        if isinstance(idle, dict)
        else {}
    )


def idle_in_program(run: RunRecord) -> Iterator[Idle]:
    """What the tables and the trials say, unless the verdicts show that a toggle mattered after all."""

    def mattered(name: str) -> bool:
        return any(len({result.verdict for result in results}) > 1 for results in _flips(run, name))

    for name in sorted({name for result in run.results for name in result.case.env}):
        reasons = [machine.torch and ignored(name, machine, SCRIPT) for machine in run.machines]
        if all(reasons) and not mattered(name):
            yield Idle(name, ignored=reasons[0])
    for name in dict.fromkeys(name for result in run.results for name in result.case.switches):
        reasons_by_word = defaultdict(set)
        for result in run.results:
            if (word := result.case.switches.get(name, DEFAULT)) != DEFAULT:
                reasons_by_word[str(word)].add(idle_in(result).get(name, ""))
        idle = {word: min(reasons) for word, reasons in reasons_by_word.items() if all(reasons)}
        if len(idle) < len(reasons_by_word):  # beside a value that works, the default is no news
            idle = {word: why for word, why in idle.items() if why != ALREADY}
        elif mattered(name):
            continue
        for why in dict.fromkeys(idle.values()):
            yield Idle(f"{name}={','.join(word for word in idle if idle[word] == why)}", unmoved=why)


def idle_switches(run: RunRecord) -> Iterator[Idle]:
    variables = {name for result in run.results for name in result.case.env}
    axes, ops = varying(run.results), sorted({result.case.op for result in run.results})
    own = (name for op in ops if op in operators() for name in operators()[op].backend_axes)
    for name in dict.fromkeys((*sorted(variables), "vendor", *own)):
        reasons = [ignored(name, machine, op) for machine in run.machines for op in ops]
        if name in variables and all(reasons):
            yield Idle(name, ignored=reasons[0])
        elif name in axes:
            flips = _flips(run, name)
            if flips and all(len(set(map(_what_ran, results))) == 1 for results in flips):
                yield Idle(name, times_differ=all(map(_times_differ, flips)))
