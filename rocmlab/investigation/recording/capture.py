"""From a script's journal to a workload, with its failure laid on the call that was in flight."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rocmlab.engine.plan import make_case
from rocmlab.investigation.analysis.workload import Item, calls
from rocmlab.investigation.program.ending import RunEnd
from rocmlab.investigation.program.results import watched_result
from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.call_summary import Seen
from rocmlab.investigation.recording.capture_journal import Entry, Journal, OpenCall
from rocmlab.investigation.recording.culprits import in_flight
from rocmlab.knowledge.variables import lookup
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.result import Result
from rocmlab.model.words import option
from rocmlab.ops import operator

MOST_LINES = 8  # kept for one case
MOST_NOTES = 10  # about calls that no case can stand for


def _label(entry: Entry) -> str:
    return Case(entry.op, entry.axes).label()


def where(call: OpenCall | None) -> str:
    if call is None:
        return ""
    if call.entry is None:
        return "The GPU was still at work on something before the next recorded call."
    part = "the backward pass of " if call.grad else ""
    return f"It was running {part}{_label(call.entry)}" + (f", called at {call.line}." if call.line else ".")


def script_result(run: ProgramRun) -> Result:
    """Return how the script ended, with the call that it was making."""
    result, flying = watched_result(run), where(run.end.call)
    if not flying and (call := next(in_flight(run.journals, run.end), None)):
        flying = f"It was running {call.function}, called at {call.site.line}."
    return replace(result, message=f"{result.message} {flying}".strip())


def other_calls(seen: Seen, cases: Sequence[Item], every: bool, again: bool, timing: bool) -> list[Item]:
    """With the verdicts that they got in the script, unless they are to be run `again`.

    Without `every`, only a call that made NaN or infinity was judged there, and only a finding is kept.
    """
    covered = {item.case.op for item in cases}
    found = []
    for result in (one for one in seen.results if (every and one.case.op not in covered) or one.is_finding):
        details = {name: result.details[name] for name in ("line", "first_s", "later_s")}
        item = Item(result.case, calls(result), details, result.machine)
        with suppress(LabError):  # such as another library's operator
            if again and every and not result.is_unjudged:
                found.append(replace(item, case=make_case(result.case.op, result.case.axes)))
                continue
        found.append(replace(item, result=result if timing else replace(result, latency=None)))
    return found


def _shares(entry: Entry) -> Counter[str]:
    """The calls by their gradient's layout. Those with no backward pass join the commonest."""
    calls = sum(entry.lines.values())  # a retained graph has more backward passes than that
    shares = Counter({grad: min(passes, calls) for grad, passes in entry.gradients.items()} or {"": 0})
    shares[shares.most_common(1)[0][0]] += max(0, calls - sum(shares.values()))
    return shares


def _blamed(ending: RunEnd, result: Result) -> Result:
    """A failure that was seen stays a finding, even if the call does not fail again by itself."""
    notes = (*result.notes, f"The script {ending.message.rstrip('.')}, in this call.")
    result = replace(result, details={**result.details, "in_flight": True})
    if result.verdict != "pass" or any(check.name == "refuses_nan" for check in result.checks):
        return replace(result, notes=notes)
    real = f"; it may need the real values, which {option('tensors')} saves"
    advice = "" if result.case.get("data") else real
    return replace(
        result,
        verdict=ending.failure,
        message=f"the script {ending.message}",
        log=ending.log,
        details={**result.details, "only_in_script": True, **ending.details},
        notes=(*result.notes, f"It failed in the script, and passes by itself{advice}."),
    )


def _legal(env: dict[str, str | None], notes: list[str]) -> dict[str, str | None]:
    refused = {n: known.refusal(n, v) for n, v in env.items() if v is not None and (known := lookup(n))}
    notes.extend(f"The cases run without a variable of the script: {why}." for why in refused.values() if why)
    return {name: value for name, value in env.items() if not refused.get(name)}


def _items(entry: Entry, ending: RunEnd, notes: list[str]) -> Iterator[Item]:
    if entry.problem:
        raise LabError(entry.problem)
    env, lines = _legal(entry.env, notes), [line for line, _ in entry.lines.most_common(MOST_LINES)]
    call = ending.call if ending.failure and ending.call and ending.call.entry is entry else None
    line = call.line if call else entry.hardest_line if entry.values else lines[0]
    details = {"line": line, "lines": lines, "autocast": entry.autocast, "input": entry.seen}
    shares = _shares(entry)
    watches = operator(entry.op).watches
    trained = watches.trained if watches else {}
    for index, (grad, count) in enumerate(shares.most_common()):
        axes = {
            **entry.axes,
            **entry.values,
            **({"grad_layout": grad, **trained} if grad else {}),
        }
        # A list would be read as several values of the axis.
        case = make_case(entry.op, {k: tuple(v) if isinstance(v, list) else v for k, v in axes.items()}, env)
        part = count / shares.total()
        spent = {"first_s": entry.first_s * part, "later_s": entry.later_s * part}
        item = Item(case, count, {**details, **spent}, entry.device)
        blamed = call and (call.grad == grad if call.grad else index == 0)
        yield replace(item, amend=partial(_blamed, ending)) if blamed else item


def _merged(items: list[Item]) -> list[Item]:
    """A layer that ran both compiled and not, say, comes to the same case twice."""
    merged: dict[tuple[Case, str | None], Item] = {}
    for item in items:
        if first := merged.get((item.case, item.device)):
            spent = {name: first.details[name] + item.details[name] for name in ("first_s", "later_s")}
            kept = item if item.amend else first
            item = replace(kept, count=first.count + item.count, details={**kept.details, **spent})
        merged[item.case, item.device] = item
    return list(merged.values())


def workload(journal: Journal, ending: RunEnd) -> tuple[list[Item], list[str]]:
    """The cases, and what there is to say about the rest."""
    items: list[Item] = []
    notes, unchecked = list(journal.notes), []
    for entry in journal.entries.values():
        try:
            items.extend(_items(entry, ending, notes) if entry.lines else ())
        except LabError as reason:
            unchecked.append(f"Not checked: {_label(entry)} at {next(iter(entry.lines))}: {reason}.")
    if unchecked[MOST_NOTES:]:
        unchecked[MOST_NOTES:] = [f"Not checked: {len(unchecked) - MOST_NOTES:,} more distinct call(s)."]
    survived = [(text, f) for text, f in journal.raised.items() if f.entry and f is not ending.call]
    notes += [
        f"The script went on after a call at {f.line} raised {text}" for text, f in survived[:MOST_NOTES]
    ]
    return _merged(items), list(dict.fromkeys((*notes, *unchecked)))
