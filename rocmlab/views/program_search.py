"""The result of a search over a program's switches, and the fixed.py that applies what it found."""

from __future__ import annotations

from collections.abc import Iterator

from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.investigation.program.fixed_py import LauncherFile, shell_lines
from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.model.ending import Ending
from rocmlab.model.record import name_of
from rocmlab.model.result import BAD_START, Result
from rocmlab.model.status import Status
from rocmlab.model.words import is_in_notebook, spell_command, spell_option
from rocmlab.views.blocks import (
    Banner,
    Block,
    ByFormat,
    CodeBox,
    Folded,
    Log,
    Paragraph,
    Span,
    Stack,
    Table,
    in_html,
    in_markdown,
    in_text,
    monospace,
    on_screen,
    prose,
    strong,
)
from rocmlab.views.call_search import LONGEST_SNIPPET_IN_ISSUE, tried_table
from rocmlab.views.document import Document
from rocmlab.views.labels import verdict_badge
from rocmlab.views.phrases import as_sentence, count
from rocmlab.views.program_figures import failure_rate, wall_time
from rocmlab.views.redaction import command_lines

CLUE = "This is a clue, not a cure: it hides a race or a stray memory access, and the fault is still there."
EXAMPLE = "This script is an example that comes with rocmlab."
_SHELL_FILES = {"bat": "In a .bat file", "sh": "In a shell script"}
_MOST_OPEN_ROWS = 8


def program_search_document(search: SearchResult) -> Document:
    """Return the change that mends or speeds up a program, how to apply it, and the changes that did not."""
    headline, machine, example = program_search_headline(search), str(search.machine), _is_example(search)
    evidence = ByFormat(markdown="".join(f" {tried.evidence}" for tried in search.offered))
    remarks = list(_remarks(search))
    banner = Banner(
        (headline, evidence), _tone(search), remarks, [machine], example=example, text_layout="headline"
    )
    blocks: list[Block] = [banner]
    for tried in search.offered:
        offer = _offer(tried)
        blocks += [in_html(Stack(offer, css="rl-card")), in_text(*offer)]
    blocks += [on_screen(_also_tried(search)), in_markdown(*_for_issue(search))]
    if search.baseline and search.reproduced:
        log = Folded("What it printed on standard error, with nothing changed", [Log(search.baseline.log)])
        blocks.append(in_html(log))
    return Document(
        headline,
        blocks,
        Status(search.finding),
        machine=machine,
        example=example,
        label="workaround" if search.workarounds else "",
        command_lines=command_lines([search.case]),
    )


def program_search_headline(search: SearchResult) -> str:
    name, settings = name_of(search.case), count(len(search.failed), "setting")
    if search.workarounds:
        best = search.workarounds[0]
        if search.for_speed:
            return f"{name} runs {1 / (best.cost or 1):.2g} times as fast: {_named(best)}."
        return f"{name} is mended: {_named(best)}."
    if search.clues:
        return f"No cure was found for {name}, but a clue: {_named(search.clues[0])}."
    if search.unproven:
        verb = "speed up" if search.for_speed else "mend"
        return f"Not proven, but it may {verb} {name}: {_named(search.unproven[0])}."
    if search.stopped or not search.baseline:
        return f"The search ended after {settings}, with nothing found yet."
    ending = Ending.of(search.baseline)
    if search.stopped_failing:
        return (
            f"Nothing can be proven: {name} failed in {ending.failures} of {ending.runs} runs, then no more."
        )
    if search.for_speed:
        return f"None of {settings} makes {name} faster and keeps its results."
    if not search.reproduced:
        return f"{name} did not fail in {count(ending.runs, 'run')} here."
    if search.untested and not search.failed:
        return f"No change was tested: no run of {name} came far enough to tell."
    if not search.failed:
        return f"{name} fails for a reason that no switch can mend."
    return f"No switch mends {name}: it failed with each of {settings}."


def why_not_offered(tried: Workaround) -> str:
    """Return what happened with a setting that is not offered."""
    result = tried.result
    if result.verdict == "pass":
        return f"{count(Ending.of(result).runs, 'run')}, {wall_time(result)}"
    return ", ".join(filter(None, (failure_rate(result), result.message)))


def _is_example(search: SearchResult) -> bool:
    return bool(search.baseline and search.baseline.details.get("example"))


def _named(tried: Workaround) -> str:
    return f"{tried.change} ({tried.label})"


def _price(tried: Workaround) -> str:
    return f"Cost: {tried.price}" if tried.price else ""


def _tone(search: SearchResult) -> str:
    if search.workarounds:
        return "good"
    if search.clues or search.unproven or search.stopped_failing or search.stopped:
        return "warn"
    return "bad" if search.reproduced else "plain"


def _remarks(search: SearchResult) -> Iterator[str]:
    baseline = search.baseline
    if baseline:
        yield from _as_it_is(search, baseline)
    if search.untested:
        why = search.untested[0].result.message
        yield f"Not tested, since {why}: {', '.join(tried.label for tried in search.untested)}."
    started_well = baseline and not baseline.details.get(BAD_START)
    if (
        search.reproduced
        and started_well
        and not (search.offered or search.stopped_failing or search.stopped)
    ):
        commands = f"{spell_command('capture')} and {spell_command('doctor')}"
        yield f"The fault may be the program's own. {commands} look further."
    if search.stopped_failing:
        yield "A cache or a file that an early run left may have mended it, or the failure is too rare."
    if search.stopped:
        yield f"The search was stopped, or its time ran out; {spell_option('seconds')} allows more."
    if search.clues:
        yield CLUE
    yield from search.notes


def _as_it_is(search: SearchResult, baseline: Result) -> Iterator[str]:
    """Yield what the program does without any change."""
    if search.reproduced:
        yield as_sentence(f"As it is, {failure_rate(baseline) or 'it failed'}: {baseline.message}")
        if diagnosis := diagnosis_of(baseline, search.machine):
            yield f"Cause: {diagnosis.headline}"
        elif symptom := symptom_of(baseline, search.machine):
            yield f"Symptom: {symptom.title}. {symptom.numbers}".rstrip()
        yield from baseline.notes
    elif not search.for_speed and not search.stopped:
        advice = (
            f"If it is wrong, say how with {spell_option('fail_pattern')} or {spell_option('check')}."
            f" If it is slow, pass {spell_option('slow', True)}."
        )
        if search.machine.kind == "rocm":
            advice += (
                " If it fails outside rocmlab, suspect the folder of MIOpen's database: each trial has its "
                "own copy."
            )
        yield advice
    elif not search.workarounds:
        yield f"As it is, it takes {wall_time(baseline)}."


def _offer(tried: Workaround) -> list[Block]:
    """Return a change with its evidence, its price, and each way to apply it."""
    name = ByFormat(html=(strong(f"{tried.change}."), " "))  # text has it just above, in the headline
    blocks: list[Block] = [Stack([Paragraph((name, tried.evidence)), Paragraph(_price(tried))])]
    change = tried.applied
    if change.on_command_line:
        blocks.append(Paragraph(f"On its command line, {change.on_command_line}.", dim=True))
        blocks.append(CodeBox(" ".join(change.added_arguments), paste_into="the program's command line"))
    if change.python_lines():
        where = (
            "Paste at the top of the script" if tried.before_import else "Paste right after `import torch`"
        )
        launcher = '.launcher("fixed.py")' if is_in_notebook() else "--launcher fixed.py"
        instead = f". Or leave the script as it is, and have a launcher written with `{launcher}`."
        blocks.append(Paragraph((prose(where), ByFormat(html=prose(instead), text=":")), dim=True))
        blocks.append(CodeBox(tried.snippet, language="python"))
    elif not change.on_command_line:
        blocks.append(in_text(Paragraph("Run it plainly.")))
    for kind, lines in shell_lines(tried.applied).items():
        blocks.append(Stack([Paragraph(f"{_SHELL_FILES[kind]}, instead:", dim=True), CodeBox(lines)]))
    return blocks


def _also_tried(search: SearchResult) -> Folded:
    rows = [
        (verdict_badge(tried.result), Span(tried.label, tooltip=tried.change), why_not_offered(tried))
        for tried in search.failed
    ]
    title = ("Also tried", ByFormat(html=f": {len(rows)}"))
    return Folded(title, [tried_table(rows)], is_open=len(rows) <= _MOST_OPEN_ROWS, in_text=True)


def _for_issue(search: SearchResult) -> list[Block]:
    """Return the snippets that are offered, and every other setting in one table."""
    snippets = [tried.snippet for tried in search.offered if len(tried.snippet) <= LONGEST_SNIPPET_IN_ISSUE]
    rows = [(tried.label, tried.result.shown, why_not_offered(tried)) for tried in search.failed]
    rows += [(tried.label, "not tested", tried.result.message) for tried in search.untested]
    table = Table(("setting", "outcome", "what happened"), rows)
    return [*(CodeBox(snippet, language="python") for snippet in snippets), table]


# fixed.py


def fixed_py_header(search: SearchResult, tried: Workaround) -> list[str]:
    """Return the sentences at the head of the fixed.py that applies a change."""
    clue = CLUE if search.clues else ""
    example = EXAMPLE if _is_example(search) else ""
    return list(filter(None, (as_sentence(_named(tried)), clue, tried.evidence, _price(tried), example)))


def fixed_py_document(file: LauncherFile) -> Document:
    """Return where a fixed.py was written, and how to start the program through it."""
    promise = ". It needs no rocmlab, and deleting it undoes the workaround."
    headline, example = f"Wrote {file.path}{promise}", file.is_example
    about = [ByFormat(html=sentence) for sentence in file.about]
    written = "Wrote ", ByFormat(html=str(file.path), text=monospace(str(file.path))), promise
    blocks: list[Block] = [Banner(written, remarks=about, example=example)]
    if file.advice:
        blocks.append(Paragraph(prose(file.advice)))
    for kind, line in file.lines.items():
        where = _SHELL_FILES[kind], ByFormat(html=", start the program with"), ":"
        blocks += [Paragraph(where, dim=True), CodeBox(line)]
    name = file.path.name
    blocks.append(Folded(f"Read, copy or download {name}", [CodeBox(file.source, file_name=name)]))
    return Document(headline, [Stack(blocks)], example=example, label="launcher")
