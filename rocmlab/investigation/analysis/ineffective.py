"""Where a run did not do what was asked: ignored variables, switches with no effect, and fallbacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rocmlab.investigation.analysis.noise import HOST_RATIO
from rocmlab.knowledge.variables import why_variable_is_ignored
from rocmlab.model.case import DEFAULT, SCRIPT
from rocmlab.model.record import RunRecord, settings, varying_settings
from rocmlab.model.result import Result
from rocmlab.ops import operators

ALREADY = "it was so already"


class IneffectiveSetting(NamedTuple):
    """A variable or an axis that never changed what ran."""

    name: str
    ignored: str = ""  # why this build does not read it, if that is known
    times_differ: bool = False
    why_no_effect: str = ""  # why a switch of a program changed nothing


class Fallback(NamedTuple):
    """The cases that ran on torch's native kernels although MIOpen or cuDNN was on."""

    results: list[Result]
    shared: dict[str, str]  # by all of these, and by few of the cases that the library took


def native_fallback(run: RunRecord) -> Fallback | None:
    """Return the GPU cases of a run that the vendor's library did not take, if there are any."""
    asked = [result for result in run.results if result.case.get("vendor")]
    fell_back = [
        result for result in asked if result.backend == "native" and run.machine_of(result).kind != "cpu"
    ]
    if not fell_back:
        return None
    varies_among_them, first = varying_settings(fell_back), settings(fell_back[0])
    others = [settings(result) for result in asked if result.backend != "native"]
    shared = {}
    for name in varying_settings(run.results):
        if name in first and name not in varies_among_them:
            others_with_it = sum(other.get(name) == first[name] for other in others)
            if 2 * others_with_it < len(others):
                shared[name] = first[name]
    return Fallback(fell_back, shared)


def _what_ran(result: Result) -> Hashable:
    """Return all that a result shows of the code that ran, other than its time."""
    kernels = frozenset(kernel.name for kernel in result.kernels)
    layout, errors = str(result.details.get("output_layout")), [check.error for check in result.checks]
    return result.verdict, result.backend, layout, kernels, result.threads, bool(result.log), *errors


def _times_differ(results: Sequence[Result]) -> bool:
    times = [result.latency.median_us for result in results if result.latency]
    return bool(times) and max(times) > HOST_RATIO * min(times)


def _results_differing_in(run: RunRecord, name: str) -> list[list[Result]]:
    """Return the sets of results that differ in this one setting alone."""
    groups = defaultdict(list)
    for result in run.results:
        groups[tuple(item for item in settings(result).items() if item[0] != name)].append(result)
    return [results for results in groups.values() if len({settings(r).get(name) for r in results}) > 1]


def ineffective_switches(result: Result) -> dict[str, str]:
    """Return the switches of a program's result that changed nothing, and why."""
    reasons = result.details.get("idle", {})
    return {name: why for name, why in reasons.items() if name in result.case.switches}


def ineffective_in_program(run: RunRecord) -> Iterator[IneffectiveSetting]:
    """Yield the variables and switches of a program's run that had no effect.

    That is what the tables and the runs' reports say, unless the verdicts show that one mattered after all.
    """

    def mattered(name: str) -> bool:
        return any(
            len({result.verdict for result in results}) > 1 for results in _results_differing_in(run, name)
        )

    for name in sorted({name for result in run.results for name in result.case.env}):
        reasons = [
            machine.torch and why_variable_is_ignored(name, machine, SCRIPT) for machine in run.machines
        ]
        if all(reasons) and not mattered(name):
            yield IneffectiveSetting(name, ignored=reasons[0])
    for name in dict.fromkeys(name for result in run.results for name in result.case.switches):
        reasons_by_word = defaultdict(set)
        for result in run.results:
            if (word := result.case.switches.get(name, DEFAULT)) != DEFAULT:
                reasons_by_word[str(word)].add(ineffective_switches(result).get(name, ""))
        why_by_word = {word: min(reasons) for word, reasons in reasons_by_word.items() if all(reasons)}
        if len(why_by_word) < len(reasons_by_word):  # beside a value that works, the default is no news
            why_by_word = {word: why for word, why in why_by_word.items() if why != ALREADY}
        elif mattered(name):
            continue
        for why in dict.fromkeys(why_by_word.values()):
            yield IneffectiveSetting(
                f"{name}={','.join(word for word in why_by_word if why_by_word[word] == why)}",
                why_no_effect=why,
            )


def ineffective_in_sweep(run: RunRecord) -> Iterator[IneffectiveSetting]:
    """Yield the variables and backend axes of an operator's sweep that never changed what ran."""
    variables = {name for result in run.results for name in result.case.env}
    axes, ops = varying_settings(run.results), sorted({result.case.op for result in run.results})
    operator_axes = (axis for op in ops if op in operators() for axis in operators()[op].axes)
    backend_axes = (axis.name for axis in operator_axes if axis.selects_kernels)
    for name in dict.fromkeys((*sorted(variables), "vendor", *backend_axes)):
        reasons = [why_variable_is_ignored(name, machine, op) for machine in run.machines for op in ops]
        if name in variables and all(reasons):
            yield IneffectiveSetting(name, ignored=reasons[0])
        elif name in axes:
            groups = _results_differing_in(run, name)
            if groups and all(len(set(map(_what_ran, results))) == 1 for results in groups):
                yield IneffectiveSetting(name, times_differ=all(map(_times_differ, groups)))
