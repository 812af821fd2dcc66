"""`rocmlab report`."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rocmlab.cli import completing, options
from rocmlab.cli.printing import leave, say


def _notebook(path: Path, out: Path, redact: bool, fail_on: str) -> NoReturn:
    from rocmlab.engine.outputs import expanded
    from rocmlab.model.state import parse_fail_on
    from rocmlab.share import export_summary as lead
    from rocmlab.share.notebook_file import export_saved

    fail_on = parse_fail_on(fail_on)
    entries = export_saved(expanded(path), out, redact)
    say(
        "\n".join((*lead.lines(entries), f"Wrote {out}, from the notebook as it was saved; nothing was run."))
    )
    leave(lead.standing(entries), fail_on)


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run file, or a saved notebook (.ipynb).")],
    out: Annotated[Path, typer.Option(metavar="FILE", help=".html: a page. .md: an issue. .xml: JUnit.")],
    redact: options.Redact = True,
    form: Annotated[
        str,
        typer.Option(
            help=".md: the issue form, pytorch or rocm.", autocompletion=completing.among("pytorch", "rocm")
        ),
    ] = "pytorch",
    finding: options.Finding = 0,
    rerun: Annotated[bool, typer.Option(help=".md: run the repro script and try workarounds here.")] = True,
    python: options.Python = None,
    device: options.Device = None,
    allow_env: options.AllowEnv = False,
    fail_on: options.FailOn = "any",
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run as one offline page, an issue ready to file, or JUnit XML; or a notebook as a page."""
    from rocmlab.api import reports
    from rocmlab.api.sweeps import load
    from rocmlab.engine import outputs
    from rocmlab.views.run import machine_lines
    from rocmlab.views.summary import verdict

    outputs.checked_report(out, overwrite)
    if reports.is_notebook(run):
        _notebook(run, out, redact, fail_on)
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
        loaded,
        out,
        redact=redact,
        fail_on=fail_on,
        overwrite=overwrite,
        **(issue if out.suffix.lower() == ".md" else {}),
    )
    lead = verdict(loaded)
    notes = (note for note in loaded.notes if not lead.startswith(note))
    say("\n".join((lead, *notes, *machine_lines(loaded), f"Wrote {out}")))
    leave(loaded.standing, fail_on)


def register(app: typer.Typer) -> None:
    app.command()(report)
