"""Each public report, and what its cases give on this machine."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.model.record import RunRecord, tally
from rocmlab.model.result import Result
from rocmlab.studies.reported import Report, reports
from rocmlab.views.case_command import commented
from rocmlab.views.document import Badge, Cell, Sheet, Table, time_of, verdict
from rocmlab.views.labels import short_labels


def _outcome(report: Report, results: Sequence[Result], on_cpu: bool) -> tuple[Cell, str]:
    if not results:
        return Badge("not run" if report.op else "not covered"), ""
    if odd := [r for r in results if r.is_finding] or [r for r in results if r.verdict != "pass"]:
        return verdict(odd[0]), odd[0].message
    if report.kind != "slow":
        return verdict(results[0]), ""
    # The answer being right says nothing of a report of slowness.
    labels = short_labels(results) if len(results) > 1 else [results[0].case.label(["shape"])]
    times = "; ".join(f"{label}: {time_of(result)}" for label, result in zip(labels, results))
    same = on_cpu and any(result.case.get("via") == "cpu" for result in results)
    return Badge("timed"), times + (" (with no GPU both are the CPU, so this shows nothing)" if same else "")


def sheet(run: RunRecord) -> Sheet:
    rows: list[list[Cell]] = []
    left, ran, failing = [], 0, 0
    for report in reports():
        found = {
            case: [r for r in run.results if (r.case.op, r.case.axes) == (case.op, case.axes)]
            for case in report.cases
        }
        results = [result for some in found.values() for result in some]
        missing = [case for case, some in found.items() if not some]
        left += [commented(report.id, missing)] if missing else []
        ran += bool(results)
        found_here = any(result.is_finding for result in results)
        badge, seen = _outcome(report, results, run.machine.kind == "cpu")
        share = f"{len(found) - len(missing)} of {len(found)}"
        about = f"{report.title} ({report.where}). {report.note}"
        row: list[Cell] = [Badge(report.id, link=report.sources[0]), badge, share, seen, about]
        rows.insert(failing if found_here else len(rows), row)
        failing += found_here
    parts = [Table("Reports", ("report", "here", "cases", "seen", "what was reported"), rows)]
    if left:
        why = "Their float64 reference would take too long for this study. Each can be run alone."
        parts.append(Table("Cases that were not run", caption=why, code="\n".join(left)))
    return Sheet(
        f"Of {len(rows)} reports, {ran} ran here, and {failing} of those gave a finding "
        f"(cases: {tally(run.results)}).",
        ["A pass clears only this device and build; most of the reports are about others.", *run.notes],
        parts,
    )
