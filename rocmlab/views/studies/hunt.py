"""A hunt: the likely causes, each with its smallest case, and where the hunt looked."""

from __future__ import annotations

from rocmlab.investigation.groups import Group, by_cause
from rocmlab.investigation.studies.hunt import probes
from rocmlab.model.record import RunRecord, tally
from rocmlab.ops import operator
from rocmlab.views import summary
from rocmlab.views.labels import tone_of
from rocmlab.views.plots import error_plot
from rocmlab.views.remarks import remarks_on
from rocmlab.views.studies.commands import commented
from rocmlab.views.studies.sheet import Badge, Cell, Sheet, Table


def _smallest(group: Group) -> str:
    result = min(group.results, key=lambda result: operator(result.case.op).footprint(result.case))
    seen = f": {result.message}" if result.verdict == "wrong" else ""
    return commented(group.title + seen, [result.case])


def sheet(run: RunRecord) -> Sheet:
    op, groups = run.results[0].case.op, by_cause(run)
    rows: list[list[Cell]] = []
    for probe in probes(op):
        own = [dict(case.axes) for case in probe.cases(op, run.machine)]
        if results := [result for result in run.results if result.case.axes in own]:
            rows.append([probe.about, Badge(tally(results), tone_of(results))])
    parts = [Table("Where it looked", ("probe", "cases"), rows)]
    headline = summary.headline(run.results) if not groups else ""
    if groups:
        causes = summary.count(len(groups), "likely cause")
        headline = f"{len(run.findings):,} of {summary.count(len(run.results), 'case')} fail, from {causes}."
        parts.insert(0, Table("The smallest case of each cause", code="\n\n".join(map(_smallest, groups))))
    return Sheet(f"{op}: {headline}", remarks_on(run), [*parts, error_plot(run.results)], lists_causes=True)
