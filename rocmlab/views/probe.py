"""A toolchain probe: what the tool does on this installation, and its known failure staged beside that."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from rocmlab.checkup.toolchain.probe import Probe, ProbeStep
from rocmlab.diagnosis.facts import Facts
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    ByFormat,
    Card,
    CodeBox,
    Column,
    Folded,
    Heading,
    Log,
    Paragraph,
    Stack,
    Table,
    in_html,
    in_text,
    monospace,
    strong,
)
from rocmlab.views.diagnosis import advice_blocks, cause_blocks
from rocmlab.views.document import READABLE_WIDTH, Document, Documented
from rocmlab.views.labels import STATUS_BADGES

_OUTPUT_LINES = 24
_LONG_COMMAND = 500  # characters; MIOpen gives some forty settings
_MOST_OPEN_PLACES = 12
_SEARCH_TITLES = {
    "hiprtc": "Where hipRTC was looked for, in order",
    "thrust": "The compiler's search order",
    "cmake": "Where CMake looked, in order",
}
_STATUS_REMARKS = {
    "skip": "Not applicable: this is no pass.",
    "blocked": "Not run: this installation was not checked.",
}


@dataclass(frozen=True, repr=False)
class ProbeReport(Probe, Documented):
    """A probe that shows itself in a notebook, and whose `str()` is its text."""

    def document(self) -> Document:
        return probe_document(self)

    def __str__(self) -> str:
        return self.document().text()


def probe_document(probe: Probe) -> Document:
    """Return a probe's report. HTML leads with what to do; text ends with it, where it stays in sight."""
    tone = "warn" if probe.status == "warn" else probe.overall_status.tone
    remarks, machines = [_STATUS_REMARKS.get(probe.status, "")], [probe.machine, probe.python]
    advice = [
        *cause_blocks(probe.findings, Facts(), folded=bool(probe.actions)),
        *advice_blocks(probe.actions),
    ]
    installation, staged = _installation(probe), _staged_failure(probe)
    blocks = [
        in_html(
            Banner(probe.summary, tone, remarks, machines),
            Heading("What to do" if advice else "", major=True),
            *advice,
            *installation,
            *staged,
        ),
        in_text(
            Banner("", machines=machines),
            *staged,
            *installation,
            Stack([Paragraph(probe.summary)], text_label=f"{STATUS_BADGES[probe.status].text}: "),
            *advice,
        ),
    ]
    return Document(
        probe.summary, blocks, probe.overall_status, machine=probe.machine, text_width=READABLE_WIDTH
    )


def _installation(probe: Probe) -> list[Block]:
    heading = Heading("Your installation", major=True)
    blocks: list[Block] = [heading if probe.steps or probe.search else in_text(heading)]
    blocks += [_step_card(step, is_open=not step.passed) for step in probe.steps]
    if probe.search:
        used = ByFormat(html=(" ", Badge("used", symbol="←")), text=" <- used")
        rows = [
            (str(number), monospace(place.path), (place.holds, used if place.chosen else ""))
            for number, place in enumerate(probe.search, 1)
        ]
        columns = Column(figures=True, css="rl-dim"), Column(wraps=True), Column(wraps=True)
        table = Table(columns, rows, css="rl-places", scrolls=False)
        blocks.append(
            Card(strong(_SEARCH_TITLES[probe.name]), [table], is_open=len(rows) <= _MOST_OPEN_PLACES)
        )
    return blocks


def _staged_failure(probe: Probe) -> list[Block]:
    if not probe.staged:
        return []
    if probe.recorded:
        origin = f"Recorded, not run on this machine: {probe.recorded}. Only the diagnosis is made here."
    else:
        origin = (
            "Staged on purpose in a scratch folder, with the real tool. It is no finding about this machine."
        )
    title = ByFormat(html=(Badge("Example"), " The known failure, and its remedy"), text="The known failure")
    blocks: list[Block] = [Heading(title, major=True), Paragraph(origin, dim=True)]
    for index, step in enumerate(probe.staged):
        is_remedy = index == 1
        blocks.append(
            _step_card(step, not step.passed or is_remedy, staged=True, recorded=bool(probe.recorded))
        )
    return blocks


def _step_card(step: ProbeStep, is_open: bool, staged: bool = False, recorded: bool = False) -> Card:
    """Return one run of the tool. Text gives its output only if it failed."""
    badge = Badge("passes", "good")
    if not step.passed:
        badge = Badge("fails", "warn" if staged else "bad", "✗")
    mark = ByFormat(html=(" ", Badge("recorded")) if recorded else "")
    title = ByFormat(html=badge, text=("[", badge, "]")), " ", strong(step.title), mark

    command: Block = CodeBox(step.command)
    typed = step.command
    if len(typed) > _LONG_COMMAND:
        command = Folded("The command", [command])
        typed = textwrap.shorten(typed, 2 * READABLE_WIDTH - 4, placeholder=" ... (--json has all of it)")
    output = Log(step.output, is_evidence=not step.passed, most_lines=_OUTPUT_LINES)
    html: list[Block] = [Paragraph(step.note), CodeBox(step.source.rstrip()), command, output]
    if staged:
        html += cause_blocks(step.findings, Facts())

    text: list[Block] = [CodeBox(f"  $ {typed}")]
    if not step.passed:
        text.append(output)
    text.append(Paragraph(step.note))
    for finding in step.findings[:1]:
        text.append(Stack([Paragraph(f"{finding.title} ({finding.id})")], text_label="Diagnosis: "))
    return Card(title, [in_html(*html), in_text(*text)], is_open=is_open)
