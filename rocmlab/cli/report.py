"""`rocmlab report`."""

from pathlib import Path
from typing import Annotated

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import leave, say


def report(
    run: options.RunFile,
    out: Annotated[Path, typer.Option(metavar="FILE", help=".html: a page. .md: an issue. .xml: JUnit.")],
    redact: options.Redact = True,
    form: Annotated[str, typer.Option(help=".md: the issue form, pytorch or rocm.")] = "pytorch",
    finding: options.Finding = 0,
    rerun: Annotated[bool, typer.Option(help=".md: run the repro script and try workarounds here.")] = True,
    python: options.Python = None,
    device: options.Device = None,
    allow_env: options.AllowEnv = False,
    fail_on: options.FailOn = "any",
) -> None:
    """Write a run as one offline page, an issue ready to file, or JUnit XML."""
    from rocmlab.api import reports
    from rocmlab.api.sweeps import load
    from rocmlab.views.run import machine_lines
    from rocmlab.views.summary import verdict

    loaded = load(run)
    issue = {
        "form": form,
        "finding": finding,
        "rerun": rerun,
        "python": python,
        "device": device,
        "allow_env": allow_env,
    }
    reports.report(
        loaded, out, redact=redact, fail_on=fail_on, **(issue if out.suffix.lower() == ".md" else {})
    )
    lead = verdict(loaded)
    notes = (note for note in loaded.notes if not lead.startswith(note))
    say("\n".join((lead, *notes, *machine_lines(loaded), f"Wrote {out}")))
    leave(loaded.standing, fail_on)


def register(app: typer.Typer) -> None:
    app.command()(report)
