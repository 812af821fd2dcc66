"""What a capture's cases do not show."""

from __future__ import annotations

from collections.abc import Collection

from rocmlab.investigation.program.program import Program
from rocmlab.investigation.recording.call_summary import Seen
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.model.shell import rocmlab_command
from rocmlab.model.words import in_notebook, listed, option
from rocmlab.views.answer import words
from rocmlab.views.summary import count, sentence

MOST_OPS = 5


def spoilt(culprit: Culprit, seen: Seen) -> str:
    """Of a NaN or an infinity in the script."""
    return sentence(", at ".join(filter(None, (words.happening(culprit, seen), words.place(culprit)))))


def other_operators(seen: Seen, checked: Collection[str]) -> str:
    """The named operators first, and then by the time that each took."""
    floating = {result.details["op"] for result in seen.results if result.details["floating"]}
    others = [one for one in seen.times if one.op in floating and one.op not in checked]
    if not others:
        return ""
    others.sort(key=lambda one: "." in one.op)
    names = list(dict.fromkeys(one.op.split(".")[1] if "." in one.op else one.op for one in others))
    if names[MOST_OPS:]:
        names[MOST_OPS:] = [f"{len(names) - MOST_OPS:,} more"]
    return f"Not checked: {count(sum(one.calls for one in others), 'call')} of {listed(names, 'and')}."


def _investigation(program: Program) -> str:
    """The call or the command, as this user would give it."""
    script = program.path or program.command
    if in_notebook():
        named = [option("module", program.module) if program.module else repr(script)]
        named += [option("cwd", program.cwd)] if program.cwd else []
        return f"rocmlab.investigate({', '.join(named)})"
    given = ["-m", program.module] if program.module else [script]
    return rocmlab_command("investigate", *given, *(["--cwd", program.cwd] if program.cwd else []))


def next_step(program: Program) -> str:
    return f"Next, `{_investigation(program)}` checks every operator in place, and looks for a fix."
