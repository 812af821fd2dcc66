"""A captured script: how it ended, and its calls."""

from __future__ import annotations

from dataclasses import dataclass, replace

from markupsafe import Markup

from rocmlab.diagnosis.findings import Diagnosis
from rocmlab.views import summary
from rocmlab.views.diagnosis import diagnosis_html
from rocmlab.views.ranking import Ranking
from rocmlab.views.remarks import remarks_on
from rocmlab.views.run import banner, machine_lines
from rocmlab.views.view import View, render


@dataclass(frozen=True, repr=False)
class Capture(Ranking):
    """A run, and how its script ended. The first of its `notes` says so in words."""

    failure: str = ""  # error, crash or timeout, if the script failed
    status: int | None = None  # its exit status; None if rocmlab stopped it
    stderr: str = ""
    diagnosis: Diagnosis | None = None  # of `stderr`, if the script failed in a known way

    def lead(self) -> Markup:
        if not self.failure:
            return banner(self)
        remarks = [summary.headline(self.results)] if self.results else []
        top = render(
            "banner.html.j2",
            tone="bad",
            headline=self.notes[0],
            remarks=remarks + remarks_on(self)[1:],
            machines=machine_lines(self),
        )
        diagnosis = diagnosis_html(self.diagnosis, compact=True) if self.diagnosis else ""
        return top + render("capture.html.j2", diagnosis=diagnosis, log=self.stderr)

    def view(self) -> View:
        view = super().view()
        return replace(view, headline=self.notes[0], finding=True) if self.failure else view
