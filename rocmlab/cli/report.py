"""`rocmlab report`."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from rocmlab.cli import options
from rocmlab.cli.printing import exit_with, say


def _export_notebook(path: Path, out: Path, redact: bool, fail_on: str) -> NoReturn:
    """Write a saved notebook as a page, and exit with the status of what it holds."""
    from rocmlab.engine.outputs import expand_home
    from rocmlab.model.status import parse_fail_on
    from rocmlab.share.export_summary import notebook_status, summary_lines
    from rocmlab.share.notebook_page import export_saved

    fail_on = parse_fail_on(fail_on)
    entries = export_saved(expand_home(path), out, redact)
    wrote = f"Wrote {out}, from the notebook as it was saved; nothing was run."
    say("\n".join((*summary_lines(entries), wrote)))
    exit_with(notebook_status(entries), fail_on)


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run file, or a saved notebook (.ipynb).")],
    out: Annotated[Path, typer.Option(metavar="FILE", help=".html: a page. .md: an issue. .xml: JUnit.")],
    redact: options.Redact = True,
    form: Annotated[
        str,
        typer.Option(
            help=".md: the issue form, pytorch or rocm.",
            autocompletion=options.complete_from("pytorch", "rocm"),
        ),
    ] = "pytorch",
    finding: options.Finding = 0,
    rerun: Annotated[bool, typer.Option(help=".md: run the repro script and try workarounds here.")] = True,
    python: options.Python = None,
    device: options.Device = None,
    allow_env: options.AllowEnv = False,
    yes: options.YesAfterHang = False,
    fail_on: options.FailOn = "any",
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run as one offline page, an issue ready to file, or JUnit XML; or a notebook as a page."""
    from rocmlab.api import report as api
    from rocmlab.api.load import load
    from rocmlab.engine import outputs
    from rocmlab.share.reports import is_notebook
    from rocmlab.views.headlines import run_headline
    from rocmlab.views.run import machine_lines

    outputs.writable_report_path(out, overwrite)
    if is_notebook(run):
        _export_notebook(run, out, redact, fail_on)
    loaded = load(run)
    issue: dict[str, Any] = {}
    if out.suffix.lower() == ".md":
        issue = {
            "form": form,
            "finding": finding,
            "rerun": rerun,
            "python": python,
            "device": device,
            "allow_env": allow_env,
            "yes": yes,
        }
    api.report(loaded, out, redact=redact, fail_on=fail_on, overwrite=overwrite, **issue)
    headline = run_headline(loaded)
    notes = (note for note in loaded.notes if not headline.startswith(note))
    say("\n".join((headline, *notes, *machine_lines(loaded), f"Wrote {out}")))
    exit_with(loaded.overall_status, fail_on)


def register(app: typer.Typer) -> None:
    app.command()(report)
