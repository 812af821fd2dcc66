"""Writing a report to share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine import outputs
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, name_of
from rocmlab.model.state import parse_fail_on
from rocmlab.views.progress import working


def is_notebook(given: object) -> bool:
    return isinstance(given, (str, os.PathLike)) and Path(given).suffix.lower() == ".ipynb"


@working("Writing the report")
def report(
    outcome: Any,
    out: PathLike,
    *,
    redact: bool = True,
    fail_on: str = "any",
    overwrite: bool = False,
    **issue: Any,
) -> Path:
    """Write a run, or a run file, as `.html` (one offline page), `.md` (an issue) or `.xml` (JUnit).

    A diagnosis, a comparison or any other outcome can be written as `.html`, and so can a notebook's file,
    as it was saved: nothing in it is run. Names, home paths and tokens are removed unless `redact` is false.
    For `.md`, the further options are those of `rocmlab report`.
    For `.xml`, `fail_on="serious"` makes minor findings no failures.
    An existing file is replaced only if it is a report of rocmlab's, or with `overwrite`.
    """
    path, fail_on = Path(out), parse_fail_on(fail_on)
    kind = path.suffix.lower()
    if kind not in (".html", ".htm", ".md", ".xml"):
        raise LabError(f"cannot tell the format from {path.name}; end the name with .html, .md or .xml")
    if issue and kind != ".md":
        raise LabError(f"{', '.join(issue)} applies only to a .md report")
    outputs.checked_report(path, overwrite)
    if is_notebook(outcome):
        from rocmlab.share.notebook_file import export_saved

        export_saved(outputs.expanded(outcome), path, redact)
        return outputs.expanded(path)
    subject = outcome if hasattr(outcome, "view") else load(outcome)
    if kind.startswith(".htm"):
        from rocmlab.views.page import view_page

        ops = dict.fromkeys(
            name_of(result.case) if result.case.is_script else result.case.op
            for result in getattr(subject, "results", ())
        )
        what = ", ".join(ops) if len(ops) <= 4 else "many operators"
        text = view_page(subject.view(), f"Report on {what}" if ops else "Report", redact)
    elif not isinstance(subject, RunRecord):
        raise LabError(f"only a run can be written as {kind}; use .html")
    elif kind == ".md":
        from rocmlab.api.issue import issue_markdown

        text = issue_markdown(subject, redact=redact, **issue)
    else:
        from rocmlab.share.junit import junit_xml

        text = junit_xml(subject, redact=redact, fail_on=fail_on)
    return outputs.replace(path, text)
