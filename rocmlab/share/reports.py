"""The work of `rocmlab.report`: the text of a report, in the format that its file's name asks for.

Each format is imported only when it is asked for, since they are slow to import.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord, name_of

MOST_NAMED = 4  # operators in a page's title


def is_notebook(source: object) -> bool:
    return isinstance(source, (str, os.PathLike)) and Path(source).suffix.lower() == ".ipynb"


def report_format(path: Path) -> str:
    """Return `.html`, `.md` or `.xml` for a report's file, or refuse its name."""
    suffix = path.suffix.lower()
    if suffix not in (".html", ".htm", ".md", ".xml"):
        raise LabError(f"cannot tell the format from {path.name}; end the name with .html, .md or .xml")
    return ".html" if suffix == ".htm" else suffix


def report_text(
    reported: Any, suffix: str, redact: bool, fail_on: str, issue_options: Mapping[str, Any]
) -> str:
    """Return anything that displays itself as a page, or a run as an issue or as JUnit XML."""
    if suffix == ".html":
        from rocmlab.views.page import view_page

        return view_page(reported.view(), _page_title(reported), redact)
    if not isinstance(reported, RunRecord):
        raise LabError(f"only a run can be written as {suffix}; use .html")
    if suffix == ".md":
        from rocmlab.share.issue_of_run import issue_markdown

        return issue_markdown(reported, redact=redact, **issue_options)
    from rocmlab.share.junit import junit_xml

    return junit_xml(reported, redact=redact, fail_on=fail_on)


def _page_title(reported: Any) -> str:
    cases = (result.case for result in getattr(reported, "results", ()))
    names = dict.fromkeys(name_of(case) if case.is_script else case.op for case in cases)
    if not names:
        return "Report"
    return f"Report on {', '.join(names) if len(names) <= MOST_NAMED else 'many operators'}"
