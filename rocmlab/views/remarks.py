"""What a reader should know about a run besides its verdicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rocmlab.engine.variables import ignored
from rocmlab.investigation.noise import HOST_RATIO
from rocmlab.model.case import phrase
from rocmlab.model.record import RunRecord, settings, varying
from rocmlab.model.result import Result
from rocmlab.views.dispatch import surprises
from rocmlab.views.summary import count


def _fallbacks(run: RunRecord) -> list[str]:
    fell = [
        result
        for result in run.results
        if result.case.get("vendor") and result.backend == "native" and run.machine_of(result).kind != "cpu"
    ]
    if not fell:
        return []
    library = run.machine_of(fell[0]).vendor_library.partition(" ")[0] or "the vendor library"
    axes, inside = varying(run.results), varying(fell)
    row = settings(fell[0])
    rest = [settings(r) for r in run.results if r.case.get("vendor") and r.backend != "native"]
    shared = [  # by all of these, and by few of the cases that the library took
        phrase(name, row[name])
        for name in axes
        if name in row and name not in inside and 2 * sum(r.get(name) == row[name] for r in rest) < len(rest)
    ]
    which = f" (all {', '.join(shared)})" if shared else ""
    return [f"{count(len(fell), 'case')} silently ran on torch's native kernels with {library} on{which}."]


def _what_ran(result: Result) -> Hashable:
    kernels = frozenset(kernel.name for kernel in result.kernels)
    layout, errors = str(result.details.get("output_layout")), [check.error for check in result.checks]
    return result.verdict, result.backend, layout, kernels, result.threads, bool(result.log), *errors


def _times_differ(results: Sequence[Result]) -> bool:
    times = [result.latency.median_us for result in results if result.latency]
    return bool(times) and max(times) > HOST_RATIO * min(times)


def _idle_switch(run: RunRecord, name: str) -> str:
    """What to say if flipping this switch alone never changed what ran."""
    groups = defaultdict(list)
    for result in run.results:
        groups[tuple(item for item in settings(result).items() if item[0] != name)].append(result)
    flips = [results for results in groups.values() if len(results) > 1]
    if not flips or any(len(set(map(_what_ran, results))) > 1 for results in flips):
        return ""
    changed = "at most the timing" if all(map(_times_differ, flips)) else "nothing"
    traced = ", kernels" if any(result.kernels for result in run.results) else ""
    return f"{name} changed {changed}: the same backend{traced}, layout and errors at each value."


def _idle_switches(run: RunRecord) -> Iterator[str]:
    variables = {name for result in run.results for name in result.case.env}
    axes, ops = varying(run.results), {result.case.op for result in run.results}
    for name in (*sorted(variables), "vendor", "library", "tf32"):
        reasons = [ignored(name, machine, op) for machine in run.machines for op in ops]
        if name in variables and all(reasons):
            yield f"{name} is ignored by this build: {reasons[0]}."
        elif name in axes and (note := _idle_switch(run, name)):
            yield note


def remarks_on(run: RunRecord) -> list[str]:
    converting = sum(any(kernel.converts for kernel in result.kernels) for result in run.results)
    dependent = sum(bool(result.depends_on) for result in run.results)
    return [
        *run.notes,
        *([f"{count(dependent, 'finding')} appeared only after earlier cases had run."] if dependent else []),
        *_idle_switches(run),
        *_fallbacks(run),
        *surprises(run),
        *(
            [f"{count(converting, 'case')} spent kernel time on hidden layout conversions."]
            if converting
            else []
        ),
    ]
