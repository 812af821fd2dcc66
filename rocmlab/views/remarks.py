"""What a reader should know about a run besides its verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rocmlab.diagnosis.prediction import difference_from_prediction
from rocmlab.investigation.analysis.ineffective import (
    IneffectiveSetting,
    ineffective_in_program,
    ineffective_in_sweep,
    ineffective_switches,
    native_fallback,
)
from rocmlab.investigation.program.builds import first_to_break
from rocmlab.model.case import format_setting
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord, are_different_calls, calls_among, is_captured, only_scripts
from rocmlab.model.result import Result
from rocmlab.model.words import spell_option
from rocmlab.views.against_eager import next_step, speed_remark
from rocmlab.views.headlines import script_ending
from rocmlab.views.labels import library_of
from rocmlab.views.phrases import as_sentence, count
from rocmlab.views.program_figures import failure_rate

# Run files hold these two among their notes, and have no other mark of an example.
RECORDED_NOTE = "This run comes with rocmlab. It was recorded on the machine named here, not on this one."
EXAMPLE_LOG = "This log is a written example, not a recording."
MOST_REASONS = 3
MOST_SURPRISES = 3


def remarks_on(run: RunRecord) -> list[str]:
    """Return a run's notes, and what its results show together, such as a switch that changed nothing."""
    in_headline = {script_ending(result) for result in run.results if is_captured(result)}
    notes = [note for note in run.notes if not any(ending.startswith(note) for ending in in_headline)]
    if in_headline or not only_scripts(run.results):
        return [*notes, *_remarks_on_calls(replace(run, results=tuple(calls_among(run.results))))]
    if builds := first_to_break(run):
        notes.insert(0, "The first build that breaks is {}; it works under {}.".format(*builds))
    return [*notes, *_remarks_on_programs(run)]


def idle_switch_notes(result: Result) -> list[str]:
    """Return a sentence for each switch that changed nothing in a program's run."""
    switches = result.case.switches
    return [
        f"{name}={switches[name]} changed nothing: {why}."
        for name, why in ineffective_switches(result).items()
    ]


def _remarks_on_programs(run: RunRecord) -> Iterator[str]:
    yield from (_idle_remark(run, idle) for idle in ineffective_in_program(run))
    if flaky := list(filter(_fails_only_sometimes, run.results)):
        which = f"{count(len(flaky), 'setting')} failed" if len(flaky) > 1 else "It fails"
        example = f"{failure_rate(flaky[0])} with {flaky[0].case.label()}"
        yield f"{which} only sometimes: {example}. A few passes prove little."
    if against_eager := [result for result in run.results if result.case.is_against_eager]:
        yield from _not_judged(run) if len(run.results) > 1 else ()
        yield from filter(None, [next_step(against_eager) or speed_remark(against_eager)])
    if any(result.verdict == "pass" and not result.checks for result in run.results):
        judges = f"{spell_option('fail_pattern')} and {spell_option('check')} judge its results too"
        yield f"A pass means only that it exited with status 0. {judges}."


def _fails_only_sometimes(result: Result) -> bool:
    ending = Ending.of(result)
    return 0 < ending.failures < ending.runs


def _remarks_on_calls(run: RunRecord) -> Iterator[str]:
    if len(run.results) > 1:  # a single case's reason is in the headline
        yield from _not_judged(run)
    if dependent := [result for result in run.results if result.depends_on]:
        yield f"{count(len(dependent), 'finding')} appeared only after earlier cases had run."
    if len({result.case.op for result in run.results}) > 1 and are_different_calls(run.results):
        return  # a sample of everything has too few neighbours to say more
    yield from (_idle_remark(run, idle) for idle in ineffective_in_sweep(run))
    yield from _silent_fallback(run)
    yield from _surprises(run)
    if converting := [result for result in run.results if any(kernel.converts for kernel in result.kernels)]:
        yield f"{count(len(converting), 'case')} spent kernel time on hidden layout conversions."


def _not_judged(run: RunRecord) -> Iterator[str]:
    """Yield why cases were not judged: rocmlab's own errors first, and then the commonest reasons."""
    reasons = Counter((result.is_own_error, result.message) for result in run.results if result.is_unjudged)
    ordered = sorted(reasons.most_common(), key=lambda entry: not entry[0][0])
    for (is_own_error, message), cases in ordered[:MOST_REASONS]:
        whose = ", through an error in rocmlab" if is_own_error else ""
        yield as_sentence(f"{count(cases, 'case')} not judged{whose}: {message}")
    if rest := sum(cases for _, cases in ordered[MOST_REASONS:]):
        yield f"{rest:,} more not judged, for other reasons."


def _idle_remark(run: RunRecord, idle: IneffectiveSetting) -> str:
    if idle.why_no_effect:
        return f"{idle.name} changed nothing: {idle.why_no_effect}."
    if idle.ignored:
        return f"{idle.name} is ignored by this build: {idle.ignored}."
    changed = "at most the timing" if idle.times_differ else "nothing"
    traced = ", kernels" if any(result.kernels for result in run.results) else ""
    name = f"Turning {library_of(run.machine)} off" if idle.name == "vendor" else idle.name
    return f"{name} changed {changed}: the same backend{traced}, layout and errors at each value."


def _silent_fallback(run: RunRecord) -> Iterator[str]:
    if native := native_fallback(run):
        library = library_of(run.machine_of(native.results[0]))
        shared = ", ".join(format_setting(name, value) for name, value in native.shared.items())
        which = f" (all {shared})" if shared else ""
        cases = count(len(native.results), "case")
        yield f"{cases} silently ran on torch's native kernels with {library} on{which}."


def _surprises(run: RunRecord) -> Iterator[str]:
    """Yield a remark for each way in which a run on ROCm differs from the predicted backends and layouts."""
    differences = Counter(
        filter(None, (difference_from_prediction(result, run.machine_of(result)) for result in run.results))
    )
    for text, cases in differences.most_common(MOST_SURPRISES):
        yield f"{count(cases, 'case')} against the prediction. {text}"
    if len(differences) > MOST_SURPRISES:
        yield f"Other differences from the prediction: {len(differences) - MOST_SURPRISES}."
