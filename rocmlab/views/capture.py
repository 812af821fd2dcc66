"""A capture's notes on what its cases do not show."""

from __future__ import annotations

from collections.abc import Collection

from rocmlab.investigation.program.program import Program
from rocmlab.investigation.recording.call_summary import CallSummary
from rocmlab.model.shell import rocmlab_command
from rocmlab.model.words import is_in_notebook, join_words, spell_option
from rocmlab.views.phrases import count

MOST_OPS = 5


def other_operators(calls: CallSummary, checked: Collection[str]) -> str:
    """Return a note on the floating-point operators that were not `checked`, or nothing if there are none.

    The named operators come first, and then the others by the time that each took.
    """
    floating = {result.details["op"] for result in calls.results if result.details["floating"]}
    others = [time for time in calls.times if time.op in floating and time.op not in checked]
    if not others:
        return ""
    others.sort(key=lambda time: "." in time.op)
    names = list(dict.fromkeys(time.op.split(".")[1] if "." in time.op else time.op for time in others))
    if len(names) > MOST_OPS:
        names[MOST_OPS:] = [f"{len(names) - MOST_OPS:,} more"]
    return f"Not checked: {count(sum(time.calls for time in others), 'call')} of {join_words(names, 'and')}."


def next_step(program: Program) -> str:
    """Return a note that points to `investigate`."""
    return f"Next, `{_investigate_command(program)}` checks every operator in place, and looks for a fix."


def _investigate_command(program: Program) -> str:
    """Return the call or the command that investigates a program, as this user would give it."""
    program = program.as_named
    script = program.path or program.command
    if is_in_notebook():
        arguments = [spell_option("module", program.module) if program.module else repr(script)]
        if program.cwd:
            arguments.append(spell_option("cwd", program.cwd))
        return f"rocmlab.investigate({', '.join(arguments)})"
    words = ["-m", program.module] if program.module else [script]
    if program.cwd:
        words += ["--cwd", program.cwd]
    return rocmlab_command("investigate", *words)
