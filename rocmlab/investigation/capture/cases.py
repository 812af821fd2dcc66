"""From a watched run's journal to a workload, with the script's failure laid on the call that was running."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from rocmlab.engine.plan import make_case
from rocmlab.investigation.analysis.workload import WorkloadItem, call_count
from rocmlab.investigation.program.results import watched_result
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.call_summary import CallSummary
from rocmlab.investigation.recording.culprits import in_flight
from rocmlab.investigation.recording.journals import Event, ProcessJournal
from rocmlab.investigation.recording.run_end import RunEnd
from rocmlab.knowledge.variables import find_variable
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Result
from rocmlab.model.words import spell_option
from rocmlab.ops import operator
from rocmlab.worker.recorder import journal

MOST_LINES = 8  # kept for one case
MOST_NOTES = 10  # about calls that no case can stand for, and about exceptions that the script outlived


@dataclass(eq=False)
class RecordedCase:
    """The forward calls that one case stands for, and their backward passes, as the journal has them."""

    event: Event  # the one that introduced it
    hardest: Event  # about its hardest input; empty if the script ended before that was reported
    data: str | None  # the file of that call's tensors
    lines: Counter[str]  # its calls, by the line that made them
    calls: int = 0
    backward_passes: Counter[str] = field(default_factory=Counter)  # by the gradient's layout
    first_s: float = 0.0  # in the script: the first forward pass and the first backward one
    later_s: float = 0.0

    @property
    def label(self) -> str:
        """The case in a few words."""
        return Case(self.event["op"], self.event["axes"]).label()

    def calls_by_gradient(self) -> Counter[str]:
        """Return the calls by their gradient's layout. Those with no backward pass join the commonest."""
        # A retained graph has more backward passes than calls.
        shares = Counter({layout: min(passes, self.calls) for layout, passes in self.backward_passes.items()})
        commonest = shares.most_common(1)[0][0] if shares else ""
        shares[commonest] += max(0, self.calls - shares.total())
        return shares

    def axes(self, grad_layout: str) -> dict[str, Any]:
        """Return the case's axes, with a backward pass if the gradient has a layout."""
        axes = {**self.event["axes"], **self.hardest.get("axes", {})}
        if self.data:
            axes["data"] = self.data
        if grad_layout:
            axes.update(self.event["trained"])
            if any(axis.name == "grad_layout" for axis in operator(self.event["op"]).axes):
                axes["grad_layout"] = grad_layout
        # A list would be read as several values of the axis.
        return {name: tuple(value) if isinstance(value, list) else value for name, value in axes.items()}


class CallOfCase(NamedTuple):
    """One call that counts for a recorded case."""

    case: RecordedCase
    grad_layout: str  # empty in the forward pass
    line: str


class RecordedCases:
    """The cases in a capture's journal. Only the script's own process has any."""

    def __init__(self, run: ProgramRun) -> None:
        self._end, self._ran_ahead, self._cases = run.end, run.ran_ahead, dict[int, RecordedCase]()
        self._process = next((process for process in run.journals if process.events["ranked"]), None)
        if self._process:
            self._read(self._process)

    def _read(self, process: ProcessJournal) -> None:
        hardest = {event["hardest"]: event for event in process.events["hardest"]}
        files = {event["saved"]: event["path"] for event in process.events["saved"]}
        for event in process.events["ranked"]:
            number = event["ranked"]
            lines = Counter(process.case_lines[number])
            self._cases[number] = RecordedCase(event, hardest.get(number, {}), files.get(number), lines)
        for number, call in process.calls.items():
            if not call["part"]:
                continue
            case, grad_layout = self._cases[call["part"][0]], call["part"][1]
            count, first_s, later_s, _ = process.call_figures(number)
            if grad_layout:
                case.backward_passes[grad_layout] += count
            else:
                case.calls += count
            case.first_s += first_s
            case.later_s += later_s

    def __iter__(self) -> Iterator[RecordedCase]:
        """Go through the cases in the order of their first calls. The script's end may forestall the last."""
        return (case for case in self._cases.values() if case.calls)

    def _call(self, process: ProcessJournal, call: int | None, step: int) -> CallOfCase | None:
        if process is not self._process or call not in process.calls or not process.calls[call]["part"]:
            return None
        number, grad_layout = process.calls[call]["part"]
        return CallOfCase(self._cases[number], grad_layout, process.site(step).line)

    def exceptions(self) -> dict[str, CallOfCase]:
        """Return the latest of these cases' calls to raise each exception, by its text.

        A call that only passed on the fault of an earlier kernel on the GPU is left out.
        """
        calls = {}
        if self._process:
            for event in self._process.events["raised"]:
                call = self._call(self._process, event["of"], event["at"])
                if call and event["blame"] != "earlier":
                    calls[event["raised"]] = call
        return calls

    def uncounted_calls(self) -> set[Case]:
        """Return the distinct calls of the script's own process that count for none of these cases."""
        calls = self._process.calls.values() if self._process else ()
        return {Case.from_json(call["case"]) for call in calls if not call["part"]}

    def save_failures(self) -> list[str]:
        """Return each reason for which tensors could not be saved."""
        return [event["unsaved"] for event in self._process.events["unsaved"]] if self._process else []

    def failed_call(self) -> CallOfCase | None:
        """Return the call of these cases in which the script crashed, hung or raised its last exception."""
        end = self._end
        for busy in end.in_flight:
            call = self._call(busy.process, busy.call, busy.step) if busy.doing == journal.CALLING else None
            # Most calls of a frequent operator start while the GPU is still at work on earlier ones.
            if call and not (self._ran_ahead and call.case.event["frequent"]):
                return call
        if end.failure != "error" or not end.status or end.cause:
            return None
        # The exception may have been wrapped in another, or printed by a handler that then gave up.
        raised = self.exceptions()
        shown = (call for text, call in reversed(raised.items()) if text.split(": ", 1)[-1] in end.log)
        return raised.get(end.exception) or next(shown, None)


def _what_was_running(run: ProgramRun, call: CallOfCase | None) -> str:
    if call:
        part = "the backward pass of " if call.grad_layout else ""
        return f"It was running {part}{call.case.label}" + (f", called at {call.line}." if call.line else ".")
    if culprit := next(in_flight(run.journals, run.end), None):
        return f"It was running {culprit.function}, called at {culprit.site.line}."
    if any(busy.doing == journal.WAITING for busy in run.end.in_flight):
        return "The GPU was still at work on something before the next recorded call."
    return ""


def script_result(run: ProgramRun, cases: RecordedCases) -> Result:
    """Return how the script ended, with the call that it was making."""
    result = watched_result(run)
    return replace(result, message=f"{result.message} {_what_was_running(run, cases.failed_call())}".strip())


def _with_scripts_failure(end: RunEnd, result: Result) -> Result:
    """Return the result of the case that the script failed in. It stays a finding even if it has passed."""
    result = replace(result, details={**result.details, "in_flight": True})
    if result.verdict != "pass" or any(check.name == "refuses_nan" for check in result.checks):
        return replace(result, notes=(*result.notes, f"The script {end.message.rstrip('.')}, in this call."))
    advice = f"; it may need the real values, which {spell_option('tensors')} saves"
    if result.case.get("data"):
        advice = ""
    return replace(
        result,
        verdict=end.failure,
        message=f"the script {end.message}",
        log=end.log,
        limit_s=end.limit_s,
        details={**result.details, "only_in_script": True, **end.details},
        notes=(*result.notes, f"It failed in the script, and passes by itself{advice}."),
    )


def _legal_variables(env: dict[str, str | None], notes: list[str]) -> dict[str, str | None]:
    """Return the script's variables without those that a case may not have, and add a note for each."""
    legal = {}
    for name, value in env.items():
        variable = find_variable(name)
        if variable and value is not None and (refusal := variable.refusal(name, value)):
            notes.append(f"The cases run without a variable of the script: {refusal}.")
        else:
            legal[name] = value
    return legal


def _items(
    recorded: RecordedCase, failed: CallOfCase | None, end: RunEnd, notes: list[str]
) -> Iterator[WorkloadItem]:
    """Yield an item for each layout of a recorded case's gradient. Raise LabError if it is no valid case."""
    event = recorded.event
    if event["problem"]:
        raise LabError(event["problem"])
    env = _legal_variables(event["env"], notes)
    lines = [line for line, _ in recorded.lines.most_common(MOST_LINES)]
    shares = recorded.calls_by_gradient()
    line, failed_layout = recorded.hardest["line"] if recorded.hardest.get("axes") else lines[0], None
    if failed and failed.case is recorded:
        line, failed_layout = failed.line, failed.grad_layout or shares.most_common(1)[0][0]
    details = {
        "line": line,
        "lines": lines,
        "autocast": event["autocast"],
        "input": recorded.hardest.get("input", {}),
    }
    for grad_layout, count in shares.most_common():
        case, share = make_case(event["op"], recorded.axes(grad_layout), env), count / shares.total()
        spent = {"first_s": recorded.first_s * share, "later_s": recorded.later_s * share}
        amend = partial(_with_scripts_failure, end) if grad_layout == failed_layout else None
        yield WorkloadItem(case, count, {**details, **spent}, event["device"], amend)


def _merged(items: list[WorkloadItem]) -> list[WorkloadItem]:
    """Return the items with equal cases added up, such as a layer that ran both compiled and not."""
    merged: dict[tuple[Case, str | None], WorkloadItem] = {}
    for item in items:
        if first := merged.get((item.case, item.device)):
            spent = {name: first.details[name] + item.details[name] for name in ("first_s", "later_s")}
            kept = item if item.amend else first
            item = replace(kept, count=first.count + item.count, details={**kept.details, **spent})
        merged[item.case, item.device] = item
    return list(merged.values())


def workload(cases: RecordedCases, end: RunEnd, folder: str) -> tuple[list[WorkloadItem], list[str]]:
    """Return the cases to check, and notes on the rest. `folder` is where tensors were to be saved."""
    items: list[WorkloadItem] = []
    failed, unchecked = cases.failed_call(), []
    notes = [
        f"Some tensors could not be saved in {folder}, so seeded ones stand in: {why}."
        for why in cases.save_failures()
    ]
    for recorded in cases:
        try:
            items.extend(_items(recorded, failed, end, notes))
        except LabError as reason:
            unchecked.append(f"Not checked: {recorded.label} at {next(iter(recorded.lines))}: {reason}.")
    if unchecked[MOST_NOTES:]:
        unchecked[MOST_NOTES:] = [f"Not checked: {len(unchecked) - MOST_NOTES:,} more distinct call(s)."]
    outlived = [(text, call) for text, call in cases.exceptions().items() if call != failed]
    for text, call in outlived[:MOST_NOTES]:
        notes.append(f"The script went on after a call at {call.line} raised {text}")
    return _merged(items), list(dict.fromkeys((*notes, *unchecked)))


def other_calls(
    summary: CallSummary,
    recorded: RecordedCases,
    ranked_ops: Container[str],
    all_ops: bool,
    run_again: bool,
    timing: bool,
) -> list[WorkloadItem]:
    """Return the calls that are no cases, with their verdicts from the script unless they are `run_again`.

    Without `all_ops`, only a call that made NaN or infinity was judged there, and only a finding is kept.
    With it, a ranked operator's call is kept too if nothing has checked it, such as a sparse product.
    """
    uncounted, items = recorded.uncounted_calls() if all_ops else set(), []
    for result in summary.results:
        has_no_case = result.case.op not in ranked_ops or (result.is_unjudged and result.case in uncounted)
        if not (result.is_finding or (all_ops and has_no_case)):
            continue
        details = {name: result.details[name] for name in ("line", "first_s", "later_s")}
        item = WorkloadItem(result.case, call_count(result), details, result.machine)
        if run_again and all_ops and not result.is_unjudged:
            with suppress(LabError):  # such as another library's operator
                items.append(replace(item, case=make_case(result.case.op, result.case.axes)))
                continue
        items.append(replace(item, result=result if timing else replace(result, latency=None)))
    return items
