"""An answer: its five lines, the remarks and the evidence that follow them, and its files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmlab.investigation.investigate.answer import CUT_GAP, Answer
from rocmlab.investigation.program.keeping import PURPOSES
from rocmlab.investigation.recording.call_summary import CallSummary
from rocmlab.model.layer_trace import TRACE_FILE
from rocmlab.model.words import join_words, relative_if_inside
from rocmlab.views.answer.builds import build_blocks, build_remarks
from rocmlab.views.answer.compiled import compiled_blocks, compiled_remarks, findings_of
from rocmlab.views.answer.debug_agent import kernel_remark
from rocmlab.views.answer.five_lines import WHAT_TO_DO, five_lines, leading_wait
from rocmlab.views.answer.ranks import wait_sentence, wait_table
from rocmlab.views.answer.triton import triton_remarks
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    CodeBox,
    Column,
    Definitions,
    Folded,
    Heading,
    Inline,
    Log,
    NewOutput,
    Only,
    Paragraph,
    Pictures,
    Stack,
    Table,
    dim,
    in_html,
    in_text,
    monospace,
    prose,
    strong,
)
from rocmlab.views.culprit import (
    LATER_WORK_UNCHECKED,
    call_site,
    capitalised,
    growth_remarks,
    nonfinite_name,
    what_happened,
    work_remarks,
)
from rocmlab.views.diagnosis import cause_blocks, symptom_card
from rocmlab.views.document import Document
from rocmlab.views.layers import comparison_remarks
from rocmlab.views.phrases import count, duration_of_seconds, op_name, two_digits
from rocmlab.views.plots.answer import answer_plots
from rocmlab.views.program_search import program_search_headline
from rocmlab.views.ranking import ranking_blocks
from rocmlab.views.redaction import command_lines
from rocmlab.views.view import LAB_ONLY

TENSORS, LAST_RUN = "tensors.safetensors", "last-run"
FILES = {
    **PURPOSES,
    "fixed.py": "runs your program with the workaround, and needs no rocmlab",
    "repro.py": "shows the fault with torch alone",
    TENSORS: "the real inputs, which the fault needs",
    "issue.md": "a report that is ready to file; read it first",
    "report.html": "this answer with its plots, to share",
    "run.jsonl": "every distinct call, for rocmlab's workaround, shrink and compare",
    TRACE_FILE: "a fingerprint of each layer's output, to compare with another machine's; it has no prompt",
    LAST_RUN: "what your program wrote",
}
MOST_TIMES = 8
MOST_OPS = 6  # named for one reason


@dataclass(frozen=True)
class Attachments:
    """What can be copied from an answer."""

    texts: Mapping[str, str] = field(default_factory=dict)  # of its files, by name
    command: str = ""  # that starts fixed.py, from any terminal
    command_here: str = ""  # and from the one that rocmlab was started in
    keeping: str = ""  # how to keep the fix, for a start script or a notebook
    written: str = ""  # the names of the files that the program's last run wrote
    private: tuple[str, ...] = ()  # the names of the texts that a shared page leaves out


def answer_document(answer: Answer, files: Mapping[str, Path], attachments: Attachments) -> Document:
    """Return an answer with its `files`, which are given by their names in FILES."""
    lines = lines_for_terminal(answer, attachments)
    example_note = f"{answer.name} comes with rocmlab. This answer is not about your program."
    origin = [str(answer.machine), f"Example: {example_note}" if answer.is_example else ""]
    remarks = [Paragraph(remark, dim=True) for remark in answer_remarks(answer)]
    blocks: list[Block] = [
        in_html(_banner(answer, attachments, example_note)),
        in_text(Definitions(lines)),
        in_html(_pictures(answer)),
        Stack([in_text(*map(Paragraph, origin)), *remarks]),
        *compiled_blocks(answer),
        *build_blocks(answer),
        *_evidence(answer),
        in_html(_lines_to_paste(answer), _file_boxes(files, attachments)),
        Only(("html",), lambda: answer_plots(answer)),
        NewOutput(),
        in_html(Heading("What was judged")),
        _coverage(answer.call_summary),
        in_html(
            Folded("The distinct calls", ranking_blocks(answer.call_summary.results)),
            Folded("The program's standard error", [Log(answer.ending.log if answer.ending else "")]),
        ),
        Only(("text",), lambda: [_file_list(files, attachments)]),
    ]
    overall_status = answer.overall_status
    if answer.outcome == "slow":
        overall_status = replace(overall_status, finding=True, minor=False)
    _, what = lines[0]
    return Document(
        what,
        blocks,
        overall_status,
        machine=str(answer.machine),
        example=answer.is_example,
        command_lines=(*answer.arguments, *command_lines([answer.ending.case] if answer.ending else [])),
    )


def lines_for_terminal(answer: Answer, attachments: Attachments) -> list[tuple[str, str]]:
    """Return the five lines, with the command that starts fixed.py from the current folder."""
    return five_lines(
        answer, f"`{attachments.command_here}`" if attachments.command_here else "", attachments.keeping
    )


def answer_remarks(answer: Answer) -> list[str]:
    """Return what the five lines leave out: other faults, what was tried in vain, and what was not done."""
    remarks = []
    culprit = answer.culprit
    if culprit and culprit.cause and culprit.result and (known := culprit.result.known):
        remarks.append(f"{known.title}. That accounts for the error, and is {known}.")
    if culprit:
        remarks += work_remarks(culprit) + triton_remarks(culprit, answer.narrowed)
    if found := findings_of(answer):
        remarks += compiled_remarks(found)
    if culprit and culprit.growth:
        remarks += growth_remarks(culprit.growth)
    if answer.picture_before and answer.picture_before.is_black and (after := answer.picture_after):
        remarks.append(
            f"Its picture was black, and with the workaround it {'still is' if after.is_black else 'is not'}."
        )
    if answer.end and answer.end.kernel:
        remarks.append(kernel_remark(answer.end.kernel))
    if answer.end and answer.end.ranks and not leading_wait(answer):
        remarks.append(wait_sentence(answer.end.ranks))
    remarks += comparison_remarks(answer.compared)
    remarks += _fault_remarks(answer)
    for call in answer.harmless:
        value = capitalised(nonfinite_name(call.growth))
        remarks.append(f"{value} arose at {call_site(call)}, but was not seen to reach a result.")
    if others := _other_wrong_operators(answer):
        remarks.append(f"Also wrong in that run: {join_words(map(op_name, others), 'and')}.")
    if answer.missing_file_hint and answer.outcome != "script":
        remarks.append(answer.missing_file_hint)
    if answer.halted and answer.workaround:
        remarks.append(answer.halted)
    if CUT_GAP in answer.gaps:
        remarks.append(LATER_WORK_UNCHECKED)
    if answer.stopped:
        remarks.append("The investigation was stopped before its end.")
    remarks += build_remarks(answer)
    remarks += answer.notes
    if answer.switches:
        remarks.append(f"The search over switches: {program_search_headline(answer.switches)}")
    return remarks


def _fault_remarks(answer: Answer) -> Iterator[str]:
    for fault in answer.faults:
        if fault.culprit is not answer.culprit:
            happened = what_happened(fault.culprit, fault.run.summary)
            mended = f" Mended: {fault.change.words}." if fault.change and fault.is_fixed else ""
            yield f"Another fault, at {call_site(fault.culprit)}. {happened}.{mended}"
        if fault.change and fault.change.cost:
            times = two_digits(fault.change.cost)
            how_long = "about as long" if times == "1" else f"{times} times as long"
            yield f"With the workaround, {op_name(fault.culprit.op)} takes {how_long}."
        elif fault.change and fault.change.price:
            yield f"What it costs: {fault.change.price[:1].lower()}{fault.change.price[1:]}"
        tried = (*fault.failed, *fault.untested, fault.change and fault.change.words)
        others = [
            way.change
            for way in (fault.search.workarounds if fault.search else ())
            if way.change not in tried
        ]
        if fault.change and others:
            yield f"Not tried on the program, though the call by itself passes with it: {others[0]}."
        if fault.failed:
            yield f"The program was also run, in vain, with: {'; '.join(fault.failed)}."
        if fault.untested:
            yield f"Not tested, since no run with it came as far as the fault: {'; '.join(fault.untested)}."
        if fault.stopped_failing:
            yield "Nothing can be proven: the unchanged program has stopped failing."


def _other_wrong_operators(answer: Answer) -> list[str]:
    """Return the operators with a serious finding that the answer has not named."""
    named = {fault.culprit.op for fault in answer.faults}
    if answer.culprit:
        named.add(answer.culprit.op)
    wrong = (result.details["op"] for result in answer.call_summary.results if result.is_serious)
    return [op for op in wrong if op not in named]


def _tone(answer: Answer) -> str:
    """Return the name of the banner's colour. Green is for a program that was watched whole, to its end."""
    if answer.outcome in ("slow", "unknown"):
        return "warn"
    if answer.outcome != "healthy":
        return "bad"
    return "minor" if answer.overall_status.minor else "good"


def _banner(answer: Answer, attachments: Attachments, example_note: str) -> Banner:
    (_, what), *others = five_lines(
        answer, "In a terminal, this command" if attachments.command else "", attachments.keeping
    )
    facts: dict[str, Inline | Stack] = dict(others)
    advice = dict(others)[WHAT_TO_DO]
    facts[WHAT_TO_DO] = Stack([Paragraph(prose(advice)), CodeBox(attachments.command)])
    tone = _tone(answer)
    return Banner(
        what,
        tone,
        machines=[(Badge(answer.outcome, tone, ""), f" {answer.machine}")],
        example=answer.is_example,
        example_note=example_note,
        details=[Definitions(list(facts.items()))],
        css="rl-answer",
    )


def _pictures(answer: Answer) -> Pictures:
    """Return the last picture that the program drew as it is, and the one with the workaround."""
    before, after = answer.picture_before, answer.picture_after
    captioned = []
    if before:
        captioned.append((before.png, "Before" if after else "Its last picture"))
    if after:
        captioned.append(
            (after.png, "With the workaround" + ("" if before else "; without it there was none"))
        )
    return Pictures(captioned, shared=answer.shares_pictures)


def _evidence(answer: Answer) -> Iterator[Block]:
    """Yield what backs the five lines: a usage message, known causes, a symptom, or the operators' times."""
    if answer.end:
        yield Log(answer.end.usage)
        yield from wait_table(answer.end.ranks)
    diagnosis, fix = answer.diagnosis, answer.workaround
    if diagnosis and not (fix and fix.proven and diagnosis.findings[0].confidence == "low"):  # a mere guess
        yield in_html(*cause_blocks(diagnosis.findings, diagnosis.facts))
        yield in_text(*cause_blocks(diagnosis.findings[:1], diagnosis.facts))
    if answer.symptom:
        yield symptom_card(answer.symptom, is_open=True)
    if answer.outcome == "slow":
        yield in_text(_time_table(answer.call_summary))  # HTML has a plot of it


def _time_table(calls: CallSummary) -> Table:
    figures = (Column(title, figures=True) for title in ("first calls", "shapes", "later calls", "calls"))
    rows = []
    for time in calls.times[:MOST_TIMES]:
        later = ("~" if time.estimated else "") + duration_of_seconds(time.later_s)
        rows.append(
            (time.op, duration_of_seconds(time.first_s), f"{time.shapes:,}", later, f"{time.calls:,}")
        )
    return Table(("operator", *figures), rows, plain_titles="unruled")


def _lines_to_paste(answer: Answer) -> Block:
    fix = answer.workaround
    if not (fix and fix.applied.python_lines()):  # a flag is not pasted
        return Stack(())
    where = "at the top of the script" if fix.applied.variables else "right after import torch"
    blocks: list[Block] = [
        Paragraph(f"Paste them {where}.", dim=True),
        CodeBox(fix.snippet, language="python"),
    ]
    return Folded(f"The {'workaround' if fix.proven else 'unproven change'} as lines to paste", blocks)


def _coverage(calls: CallSummary) -> Stack:
    """Return how much was judged, and for each reason what was not."""
    coverage = calls.coverage
    processes = f" in {calls.processes} processes" if calls.processes > 1 else ""
    judged = (
        f"{count(calls.calls, 'call')}{processes} were watched, and {coverage['calls_judged']:,} of them "
        f"judged. That covers {coverage['floating_judged']:,} of {coverage['floating']:,} distinct "
        "floating-point calls."
    )
    if coverage["in_part"]:
        judged += f" {count(coverage['in_part'], 'large one')} had only slices judged."
    blocks = [Paragraph(judged)]
    for reason, ops in calls.reasons.items():
        names = [op.removeprefix("aten.").removesuffix(".default") for op, _ in ops.most_common(MOST_OPS)]
        if len(ops) > MOST_OPS:
            names.append("...")
        blocks.append(Paragraph(f"Not judged, {ops.total():,}: {reason} ({', '.join(names)}).", dim=True))
    return Stack(blocks)


def _purpose(name: str, attachments: Attachments) -> str:
    return f"{FILES[name]}: {attachments.written}" if name == LAST_RUN else FILES[name]


def _file_boxes(files: Mapping[str, Path], attachments: Attachments) -> Stack:
    """Return the files, each opening on its text if it has one."""
    blocks: list[Block] = []
    for name, path in files.items():
        if not blocks:
            blocks.append(Paragraph(("Written to ", monospace(str(path.parent))), dim=True))
        # engine/answer_folder.py knows a folder's own files by these names in bold.
        line = strong(path.name), " ", dim(_purpose(name, attachments))
        if text := attachments.texts.get(name):
            box = Stack([CodeBox(text, file_name=path.name)], css=LAB_ONLY * (name in attachments.private))
            blocks.append(Folded(line, [box]))
        else:
            blocks.append(Paragraph(line, css="rl-file-line"))
    return Stack(blocks, css="rl-files")


def _file_list(files: Mapping[str, Path], attachments: Attachments) -> Stack:
    lines = []
    for name, path in files.items():
        place = monospace(str(relative_if_inside(path, Path.cwd())))
        lines.append(Paragraph((place, f": {_purpose(name, attachments)}")))
    return Stack(lines)
