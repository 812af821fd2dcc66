"""A hunt: the likely causes, each with its smallest case, and where the hunt looked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rocmlab.investigation.analysis.groups import Group, by_cause
from rocmlab.model.record import RunRecord, name_of, tally
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.studies.everything import DTYPES
from rocmlab.studies.hunt import probes
from rocmlab.views import summary
from rocmlab.views.case_command import command, commented
from rocmlab.views.document import Badge, Cell, Sheet, Table
from rocmlab.views.grid_layout import GridLayout
from rocmlab.views.labels import tone_of, urgency
from rocmlab.views.plots.case_plot import CasePlot
from rocmlab.views.plots.run import error_plot
from rocmlab.views.remarks import remarks_on
from rocmlab.views.view import Figure

Parts = Sequence[Table | Figure]
LONGEST_COMMAND = 600  # characters; a longer one spells out its tensors


def _smallest(group: Group) -> str:
    def size(result: Result) -> tuple[bool, bool, int]:
        long = len(command(result.case)) > LONGEST_COMMAND
        return result.is_minor, long, operator(result.case.op).footprint(result.case)

    result = min(group.results, key=size)
    title = group.title + (f": {result.message}" if result.verdict == "wrong" else "")
    if size(result)[1]:
        return commented(f"{title}. The case is in the run file: {result.case.label()}", [])
    return commented(title, [result.case])


def _sheet(run: RunRecord, name: str, about: Sequence[str], before: Parts, after: Parts) -> Sheet:
    """The smallest case of each cause stands between these parts."""
    groups = by_cause(run)
    serious = [group for group in groups if group.is_serious]
    headline, rest = summary.headline_parts(run.results)
    if serious:
        causes = summary.count(len(serious), "likely cause")
        headline = f"{len(run.serious):,} of {summary.count(len(run.results), 'case')} fail, from {causes}."
        headline += summary.known_among(run.serious)
    titled = {"cause": serious, "minor cause": groups[len(serious) :]}
    smallest = [
        Table(f"The smallest case of each {kind}", code="\n\n".join(map(_smallest, some)))
        for kind, some in titled.items()
        if some
    ]
    remarks = [*filter(None, [rest]), *about, *remarks_on(run)]
    return Sheet(name + headline, remarks, [*before, *smallest, *after], lists_causes=True)


def _cell(results: Sequence[Result]) -> Cell:
    """How many have the most urgent kind of verdict."""
    if not results:
        return "-"
    first = min(map(urgency, results))
    worst = [result.shown for result in results if urgency(result) == first]
    share = f"{len(worst)} of {len(results)}" if len(worst) < len(results) else len(worst)
    return Badge(f"{share} {' or '.join(dict.fromkeys(worst))}", tone_of(results))


def sheet(run: RunRecord) -> Sheet:
    op = run.results[0].case.op
    rows: list[list[Cell]] = []
    for probe in probes(op):
        own = [dict(case.axes) for case in probe.cases(op, run.machine)]
        if results := [result for result in run.results if result.case.axes in own]:
            rows.append([probe.about, Badge(tally(results), tone_of(results))])
    looked = Table("Where it looked", ("probe", "cases"), rows)
    plot = error_plot(CasePlot(GridLayout(run.results)))
    return _sheet(run, f"{op}: ", (), (), (looked, plot) if plot else (looked,))


def map_sheet(run: RunRecord) -> Sheet:
    """Every operator by dtype. Those with a finding lead, and those that only pass are folded away."""
    by_name: defaultdict[str, list[Result]] = defaultdict(list)
    for result in run.results:
        by_name[name_of(result.case)].append(result)

    def row(title: str, results: Sequence[Result]) -> list[Cell]:
        columns = [r.case["dtype"] if r.case["dtype"] in DTYPES else "others" for r in results]
        return [title, *(_cell([r for r, own in zip(results, columns) if own == name]) for name in dtypes)]

    dtypes = (*DTYPES, "others")
    kinds: dict[str, list[list[Cell]]] = {"findings": [], "unchecked": [], "pass": []}
    for name in sorted(by_name, key=lambda name: (min(map(urgency, by_name[name]))[:3], name)):
        results = by_name[name]
        passes = all(result.verdict == "pass" for result in results)
        kind = "findings" if any(r.is_finding for r in results) else "pass" if passes else "unchecked"
        kinds[kind].append(row(name, results))
    judged = {
        r.case["function"] for r in run.results if "function" in r.case.axes and r.verdict != "unsupported"
    }
    distinct = len({name.split(".")[1] for name in judged})
    coverage = (
        f"{distinct:,} ATen operators were judged, in {len(judged):,} overloads, "
        "each against itself in float64 on the CPU."
    )
    columns = ("operator", *dtypes)
    unchecked = f"{len(kinds['unchecked']):,} operators with cases that were not judged or cannot run"
    parts = [
        Table("Operators with a finding" if kinds["findings"] else "", columns, kinds["findings"]),
        Table(unchecked, columns, kinds["unchecked"], folded=True),
        Table(f"{len(kinds['pass']):,} operators that pass every case", columns, kinds["pass"], folded=True),
    ]
    return _sheet(run, "", [coverage], parts, ())
