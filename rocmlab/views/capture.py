"""A captured script that failed: how it ended, and its calls."""

from __future__ import annotations

from rocmlab.diagnosis.findings import Diagnosis
from rocmlab.model.record import RunRecord
from rocmlab.views import summary
from rocmlab.views.diagnosis import diagnosis_html
from rocmlab.views.plots import run_plots
from rocmlab.views.ranking import ranking_html
from rocmlab.views.remarks import remarks_on
from rocmlab.views.run import machine_lines, view_of
from rocmlab.views.view import Part, View, render


def failure_view(run: RunRecord, stderr: str, diagnosis: Diagnosis | None) -> View:
    """The first of the run's notes says how the script ended."""
    remarks = [summary.headline(run.results)] if run.results else []
    top = render(
        "banner.html.j2",
        tone="bad",
        headline=run.notes[0],
        remarks=remarks + remarks_on(run)[1:],
        machines=machine_lines(run),
    )
    cause = diagnosis_html(diagnosis, compact=True) if diagnosis else ""
    top += render("capture.html.j2", diagnosis=cause, log=stderr)
    parts: list[Part] = [top + ranking_html(run.results), *run_plots(run.results)]
    return view_of(run, run.notes[0], parts, failed=True)
