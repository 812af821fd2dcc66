"""`rocmlab.report`: write a run, or any other result, as a file to share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rocmlab.api.load import load
from rocmlab.api.questions import usual_asker
from rocmlab.engine import outputs
from rocmlab.investigation.program.request import PathLike
from rocmlab.model.errors import LabError
from rocmlab.model.status import parse_fail_on
from rocmlab.share.reports import is_notebook, report_format, report_text
from rocmlab.views.progress import working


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

    A diagnosis, a comparison or any other result can be written as `.html`, and so can a notebook's file,
    as it was saved: nothing in it is run. Names, home paths and tokens are removed unless `redact` is false.
    For `.md`, the further options are those of `rocmlab report`.
    For `.xml`, `fail_on="serious"` makes minor findings no failures.
    An existing file is replaced only if it is a report of rocmlab's, or with `overwrite`.
    """
    path, fail_on = Path(out), parse_fail_on(fail_on)
    suffix = report_format(path)
    if issue and suffix != ".md":
        raise LabError(f"{', '.join(issue)} applies only to a .md report")
    if suffix == ".md":
        issue["ask"] = usual_asker()
    outputs.writable_report_path(path, overwrite)
    if is_notebook(outcome):
        from rocmlab.share.notebook_page import export_saved

        export_saved(outputs.expand_home(outcome), path, redact)
        return outputs.expand_home(path)
    if not hasattr(outcome, "view"):
        outcome = load(outcome)
    return outputs.write_whole(path, report_text(outcome, suffix, redact, fail_on, issue))
