"""What a reader should know about a run besides its verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rocmlab.investigation.analysis.idle import Idle, fallback, idle_in_program, idle_switches
from rocmlab.investigation.program.builds import first_to_break
from rocmlab.model.case import phrase
from rocmlab.model.record import RunRecord, calls_among, is_captured, only_scripts, unlike
from rocmlab.views import program
from rocmlab.views.dispatch import surprises
from rocmlab.views.labels import library_of
from rocmlab.views.summary import count, script_ending, sentence

MOST_REASONS = 3


def _not_judged(run: RunRecord) -> Iterator[str]:
    reasons = Counter((not r.is_own_error, r.message) for r in run.results if r.is_unjudged)
    ordered = sorted(reasons, key=lambda reason: (reason[0], -reasons[reason]))
    for reason in ordered[:MOST_REASONS]:
        whose = "" if reason[0] else ", through an error in rocmlab"
        yield sentence(f"{count(reasons[reason], 'case')} not judged{whose}: {reason[1]}")
    if rest := sum(reasons[reason] for reason in ordered[MOST_REASONS:]):
        yield f"{rest:,} more not judged, for other reasons."


def _idle(run: RunRecord, idle: Idle) -> str:
    if idle.unmoved:
        return f"{idle.name} changed nothing: {idle.unmoved}."
    if idle.ignored:
        return f"{idle.name} is ignored by this build: {idle.ignored}."
    changed = "at most the timing" if idle.times_differ else "nothing"
    traced = ", kernels" if any(result.kernels for result in run.results) else ""
    name = f"Turning {library_of(run.machine)} off" if idle.name == "vendor" else idle.name
    return f"{name} changed {changed}: the same backend{traced}, layout and errors at each value."


def _fallback(run: RunRecord) -> Iterator[str]:
    if fell := fallback(run):
        library = library_of(run.machine_of(fell.results[0]))
        shared = ", ".join(phrase(name, value) for name, value in fell.shared.items())
        cases, which = count(len(fell.results), "case"), shared and f" (all {shared})"
        yield f"{cases} silently ran on torch's native kernels with {library} on{which}."


def remarks_on(run: RunRecord) -> list[str]:
    told = {script_ending(result) for result in run.results if is_captured(result)}  # by the headline
    remarks = [note for note in run.notes if not any(one.startswith(note) for one in told)]
    if only_scripts(run.results) and not told:
        if broke := first_to_break(run):
            remarks.insert(0, "The first build that breaks is {}; it works under {}.".format(*broke))
        return [*remarks, *(_idle(run, idle) for idle in idle_in_program(run)), *program.remarks(run)]
    run = replace(run, results=tuple(calls_among(run.results)))
    if len(run.results) > 1:  # a single case's reason is in the headline
        remarks += _not_judged(run)
    if dependent := sum(bool(result.depends_on) for result in run.results):
        remarks.append(f"{count(dependent, 'finding')} appeared only after earlier cases had run.")
    if len({result.case.op for result in run.results}) > 1 and unlike(run.results):
        return remarks  # a sample of everything has too few neighbours to say more
    remarks += [*(_idle(run, idle) for idle in idle_switches(run)), *_fallback(run), *surprises(run)]
    if converting := sum(any(kernel.converts for kernel in result.kernels) for result in run.results):
        remarks.append(f"{count(converting, 'case')} spent kernel time on hidden layout conversions.")
    return remarks
