"""A repro script, with how its trial run ended."""

from __future__ import annotations

from rocmlab.engine.exits import describe_exit
from rocmlab.investigation.repro.script import Script
from rocmlab.views.summary import count
from rocmlab.views.view import View, render


def headline(script: Script) -> str:
    size = f"The script ({count(len(script.source.splitlines()), 'line')})"
    if script.reproduced:
        return f"{size} was run here, showed the fault and exited 1."
    if script.status is None:
        return f"{size} is unproven: its trial run was cut short."
    if script.status == 0:
        return f"{size} was run here and exited 0: the fault does not show on this machine."
    return f"{size} was run here and failed in another way: {describe_exit(script.status)}."


def terminal(script: Script) -> str:
    """What to say beside the source."""
    return "\n".join((headline(script), *script.notes, *script.output.strip().splitlines()[-1:]))


def view(script: Script) -> View:
    minor = script.reproduced and script.result.is_minor
    tone = "minor" if minor else "bad" if script.reproduced else "plain" if script.status == 0 else "warn"
    title, machine = headline(script), str(script.machine)
    banner = render("banner.html.j2", tone=tone, headline=title, remarks=script.notes, machines=[machine])
    return View(
        title,
        (banner + render("script.html.j2", script=script),),
        bool(script.status),
        machine,
        minor,
        label="script",
    )
