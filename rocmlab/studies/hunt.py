"""The hunt of one operator: sweeps over the axes where reported bugs hid, and the findings by cause."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from rocmlab.engine.plan import expand
from rocmlab.investigation.analysis.groups import Group, by_cause
from rocmlab.knowledge import files
from rocmlab.model.case import Case
from rocmlab.model.errors import unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, tally
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from rocmlab.ops import operator, operators
from rocmlab.studies.recipe import Recipe
from rocmlab.views.blocks import Badge, Block, CodeBox, Inline, Table, titled
from rocmlab.views.case_command import command_for, commented_commands
from rocmlab.views.document import Document
from rocmlab.views.grid_layout import GridLayout
from rocmlab.views.headlines import headline_parts, known_among
from rocmlab.views.labels import tone_of
from rocmlab.views.phrases import count
from rocmlab.views.plots.case_plot import CasePlot
from rocmlab.views.plots.run import error_plot
from rocmlab.views.remarks import remarks_on
from rocmlab.views.run import run_document_of

# A quick hunt samples this many cases from each probe, among those that take a fraction of a second.
QUICK_CASES, QUICK_BYTES = 6, 20 << 20
LONGEST_COMMAND = 600  # characters; a longer one spells out its tensors


class HuntProbe(files.DataEntry):
    """One place to look: an entry of data/studies/hunts.toml, whose head explains the fields."""

    ops: tuple[str, ...]
    about: str
    axes: dict[str, Any]
    gpu: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    each: tuple[dict[str, Any], ...] = ({},)
    always: bool = False
    reports: tuple[str, ...] = ()

    def cases(self, op: str, machine: Machine) -> list[Case]:
        """Return its cases for one of its operators, without combinations that are impossible."""
        shared = dict(self.axes)
        if machine.kind != "cpu":
            shared |= self.gpu
        return [case for axes in self.each for case in expand(op, shared | axes, skip_impossible=True)]


class _HuntsFile(files.DataEntry):
    probes: tuple[HuntProbe, ...]


@cache
def probes(op: str) -> tuple[HuntProbe, ...]:
    """Return an operator's probes. One that has none yet gets the sweep that its panel starts with."""
    listed = [spec.name for spec in operators().values() if spec.listed]
    if op not in listed:
        raise unknown_name("operator", op, [*listed, "all"])
    hunts = files.read(DATA / "studies" / "hunts.toml", _HuntsFile)
    written = tuple(probe for probe in hunts.probes if op in probe.ops)
    return written or (HuntProbe(ops=(op,), about="the main settings", axes=dict(operator(op).panel)),)


def recipe_for(op: str) -> Recipe:
    """Return the recipe of an operator's hunt. An unknown operator is refused before a worker starts."""
    probes(op)
    return Recipe(f"hunt of {op}", (op,), partial(plan, op), document, timed_on=())


def plan(op: str, machine: Machine, quick: bool, sampled: int = QUICK_CASES) -> list[Case]:
    """Return the distinct cases of an operator's probes; if `quick`, `sampled` small ones of each."""
    cases: list[Case] = []
    for probe in probes(op):
        of_probe = probe.cases(op, machine)
        if quick and not probe.always:
            small = [case for case in of_probe if operator(op).footprint(case) <= QUICK_BYTES]
            chosen = set(random.Random(0).sample(small, min(sampled, len(small))))
            of_probe = [case for case in of_probe if case in chosen]
        cases += of_probe
    return list(dict.fromkeys(cases))


# The document


def document(run: RunRecord) -> Document:
    """Return the likely causes, then where the hunt looked, and a plot of the errors."""
    op = run.results[0].case.op
    rows: list[list[Inline]] = []
    for probe in probes(op):
        probed = [dict(case.axes) for case in probe.cases(op, run.machine)]
        if results := [result for result in run.results if result.case.axes in probed]:
            rows.append([probe.about, Badge(tally(results), tone_of(results))])
    blocks: list[Block] = [titled("Where it looked", Table(("probe", "cases"), rows))]
    if plot := error_plot(CasePlot(GridLayout(run.results))):
        blocks.append(plot)
    return causes_document(run, prefix=f"{op}: ", after=blocks)


def causes_document(
    run: RunRecord,
    *,
    prefix: str = "",
    remarks: Sequence[str] = (),
    before: Sequence[Block] = (),
    after: Sequence[Block] = (),
) -> Document:
    """Return a document that counts a run's likely causes, and gives the smallest case of each.

    `prefix` starts the headline. The cases stand between the blocks `before` and `after`.
    """
    groups = by_cause(run)
    serious = [group for group in groups if group.is_serious]
    minor = [group for group in groups if not group.is_serious]
    headline, rest_of_headline = headline_parts(run.results)
    if serious:
        causes = count(len(serious), "likely cause")
        headline = f"{len(run.serious):,} of {count(len(run.results), 'case')} fail, from {causes}."
        headline += known_among(run.serious)
    blocks = list(before)
    for kind, of_kind in (("cause", serious), ("minor cause", minor)):
        if of_kind:
            commands = "\n\n".join(map(_smallest_case, of_kind))
            blocks.append(titled(f"The smallest case of each {kind}", CodeBox(commands)))
    blocks += after
    all_remarks = [remark for remark in (rest_of_headline, *remarks, *remarks_on(run)) if remark]
    return run_document_of(run, prefix + headline, all_remarks, blocks)


def _smallest_case(group: Group) -> str:
    """Return the command of a cause's smallest case, under a comment that names the cause."""

    def preference(result: Result) -> tuple[bool, bool, int]:
        return result.is_minor, _has_long_command(result), operator(result.case.op).footprint(result.case)

    result = min(group.results, key=preference)
    title = group.title
    if result.verdict == "wrong":
        title += f": {result.message}"
    if _has_long_command(result):
        return commented_commands(f"{title}. The case is in the run file: {result.case.label()}", [])
    return commented_commands(title, [result.case])


def _has_long_command(result: Result) -> bool:
    return len(command_for(result.case)) > LONGEST_COMMAND
