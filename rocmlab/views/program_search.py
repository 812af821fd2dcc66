"""The outcome of a search over a program's switches, and a launcher; for a notebook and for a terminal."""

from __future__ import annotations

import textwrap

from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.investigation.program.fixed_py import LauncherFile, shell_lines
from rocmlab.investigation.search.result import SearchResult, Workaround
from rocmlab.model.ending import Ending
from rocmlab.model.record import name_of
from rocmlab.model.result import BAD_START
from rocmlab.model.words import command, in_notebook, option
from rocmlab.views import program
from rocmlab.views.labels import MARKS
from rocmlab.views.sharing import command_lines
from rocmlab.views.summary import count, sentence
from rocmlab.views.view import View, render

CLUE = "This is a clue, not a cure: it hides a race or a stray memory access, and the fault is still there."
EXAMPLE = "This script is an example that comes with rocmlab."
SHELLS = {"bat": "In a .bat file", "sh": "In a shell script"}


def _is_example(found: SearchResult) -> bool:
    return bool(found.baseline and found.baseline.details.get("example"))


def named(tried: Workaround) -> str:
    return f"{tried.change} ({tried.label})"


def headline(found: SearchResult) -> str:
    name, settings = name_of(found.case), count(len(found.failed), "setting")
    for best in found.workarounds:
        if found.for_speed:
            return f"{name} runs {1 / (best.cost or 1):.2g} times as fast: {named(best)}."
        return f"{name} is mended: {named(best)}."
    for clue in found.clues:
        return f"No cure was found for {name}, but a clue: {named(clue)}."
    for lead in found.unproven:
        return f"Not proven, but it may {'speed up' if found.for_speed else 'mend'} {name}: {named(lead)}."
    ending = Ending.of(found.baseline) if found.baseline else None
    if found.stopped or not ending:
        return f"The search ended after {settings}, with nothing found yet."
    if found.faded:
        return (
            f"Nothing can be proven: {name} failed in {ending.failures} of {ending.runs} runs, then no more."
        )
    if found.for_speed:
        return f"None of {settings} makes {name} faster and keeps its results."
    if not found.reproduced:
        return f"{name} did not fail in {count(ending.runs, 'run')} here."
    if found.untested and not found.failed:
        return f"No change was tested: no run of {name} came far enough to tell."
    if not found.failed:
        return f"{name} fails for a reason that no switch can mend."
    return f"No switch mends {name}: it failed with each of {settings}."


def remarks(found: SearchResult) -> list[str]:
    baseline, lines = found.baseline, []
    if baseline and found.reproduced:
        lines.append(sentence(f"As it is, {program.rate(baseline) or 'it failed'}: {baseline.message}"))
        if diagnosis := diagnosis_of(baseline, found.machine):
            lines.append(f"Cause: {diagnosis.headline}")
        elif symptom := symptom_of(baseline, found.machine):
            lines.append(f"Symptom: {symptom.title}. {symptom.numbers}".rstrip())
        lines += baseline.notes
    elif baseline and not found.for_speed and not found.stopped:
        advice = (
            f"If it is wrong, say how with {option('fail_pattern')} or {option('check')}."
            f" If it is slow, pass {option('slow', True)}."
        )
        if found.machine.kind == "rocm":
            advice += (
                " If it fails outside rocmlab, suspect the folder of MIOpen's database: each trial has its "
                "own copy."
            )
        lines.append(advice)
    elif baseline and not found.workarounds:
        lines.append(f"As it is, it takes {program.wall(baseline)}.")
    if found.untested:
        why = found.untested[0].result.message
        lines.append(f"Not tested, since {why}: {', '.join(tried.label for tried in found.untested)}.")
    started_well = baseline and not baseline.details.get(BAD_START)
    if found.reproduced and started_well and not (found.offered or found.faded or found.stopped):
        lines.append(
            f"The fault may be the program's own. {command('capture')} and {command('doctor')} look further."
        )
    if found.faded:
        lines.append(
            "A cache or a file that an early run left may have mended it, or the failure is too rare."
        )
    if found.stopped:
        lines.append(f"The search was stopped, or its time ran out; {option('seconds')} allows more.")
    return [*lines, *([CLUE] if found.clues else []), *found.notes]


def about(found: SearchResult, tried: Workaround) -> list[str]:
    """For the head of its launcher."""
    lines = sentence(named(tried)), CLUE if found.clues else "", tried.evidence, _price(tried)
    return list(filter(None, (*lines, EXAMPLE if _is_example(found) else "")))


def _price(tried: Workaround) -> str:
    return tried.price and f"Cost: {tried.price}"


def reason(tried: Workaround) -> str:
    """Why a setting is not offered."""
    result = tried.result
    if result.verdict == "pass":
        return f"{count(Ending.of(result).runs, 'run')}, {program.wall(result)}"
    return ", ".join(filter(None, (program.rate(result), result.message)))


def _where(tried: Workaround) -> str:
    return "Paste at the top of the script" if tried.before_import else "Paste right after `import torch`"


def terminal(found: SearchResult) -> str:
    """Print it with `cli.printing.say`."""
    blocks = ["\n".join((headline(found), *remarks(found)))]
    for tried in found.offered:
        blocks.append("\n".join(filter(None, (tried.evidence, _price(tried)))))
        # Not indented: a snippet must survive being copied from the terminal.
        blocks.append(f"{_where(tried)}:\n\n{tried.snippet.rstrip()}" if tried.snippet else "Run it plainly.")
        blocks += [f"{SHELLS[kind]}, instead:\n{text}" for kind, text in shell_lines(tried.applied).items()]
    if found.failed:
        rows = "\n".join(f"{tried.label}: {tried.result.shown}, {reason(tried)}" for tried in found.failed)
        blocks.append("Also tried:\n" + textwrap.indent(rows, "  "))
    return "\n\n".join(blocks).replace("µ", "u")


def view(found: SearchResult) -> View:
    unsure = found.clues or found.unproven or found.faded or found.stopped
    tone = "good" if found.workarounds else "warn" if unsure else "bad" if found.reproduced else "plain"
    title, machine = headline(found), str(found.machine)
    example = _is_example(found)
    banner = render(
        "banner.html.j2",
        tone=tone,
        headline=title,
        remarks=remarks(found),
        machines=[machine],
        example=example,
    )
    cards = [
        (tried, _price(tried), _where(tried).replace("`", ""), shell_lines(tried.applied))
        for tried in found.offered
    ]
    log = found.baseline.log if found.baseline and found.reproduced else ""
    body = render(
        "mending.html.j2",
        cards=cards,
        failed=found.failed,
        log=log,
        shells=SHELLS,
        marks=MARKS,
        reason=reason,
        launcher='.launcher("fixed.py")' if in_notebook() else "--launcher fixed.py",
    )
    label = "workaround" if found.workarounds else ""
    lines = command_lines([found.case])
    return View(
        title, (banner + body,), found.finding, machine, example=example, label=label, command_lines=lines
    )


def launcher_headline(file: LauncherFile) -> str:
    return f"Wrote {file.path}. It needs no rocmlab, and deleting it undoes the workaround."


def launcher_terminal(file: LauncherFile) -> str:
    return "\n".join(
        (launcher_headline(file), *(f"{SHELLS[kind]}:\n{line}" for kind, line in file.lines.items()))
    )


def launcher_view(file: LauncherFile) -> View:
    title, example = launcher_headline(file), EXAMPLE in file.about
    banner = render(
        "banner.html.j2", tone="plain", headline=title, remarks=file.about, machines=(), example=example
    )
    body = render("launcher.html.j2", file=file, shells=SHELLS)
    return View(title, (banner + body,), example=example, label="launcher")
