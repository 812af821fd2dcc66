"""Writing a bisection's folder: its run, its page and its issue."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.engine import runfile
from rocmlab.engine.answer_folder import AnswerFolder, answer_folder
from rocmlab.engine.user_files import file_stem
from rocmlab.investigation.bisection.request import BisectRequest
from rocmlab.investigation.bisection.result import BisectionResult
from rocmlab.investigation.finding.evidence import Evidence
from rocmlab.share.issue_of_run import issue_of
from rocmlab.views.bisection import FILES, bisection_document
from rocmlab.views.document import Document, Documented
from rocmlab.views.page import view_page


@dataclass(frozen=True, repr=False)
class Bisection(BisectionResult, Documented):
    """The result of `bisect`, with the text of its `issue` and the paths of its `files` by name."""

    files: Mapping[str, Path] = field(default_factory=dict)
    issue: str = ""

    def document(self) -> Document:
        return bisection_document(self, self.files, self.issue)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "files": {name: str(path) for name, path in self.files.items()}}

    def __repr__(self) -> str:
        return self.document().text()


def claim_bisection_folder(request: BisectRequest, name: str) -> AbstractContextManager[AnswerFolder]:
    """Claim the folder that was asked for, or a new one that is named after the work."""
    return answer_folder(request.out, f"{file_stem(name)}-bisection", FILES, request.overwrite)


def write_bisection(result: BisectionResult, folder: AnswerFolder) -> Bisection:
    """Write a finished bisection's files, and return it with their paths. An unfinished one has none."""
    if result.unfinished or not result.bad.result:
        return Bisection(**vars(result))
    record, evidence = result.record, result.evidence or Evidence()
    tried = (f"{runs['version']} {runs['verdict']}" for runs in result.to_dict()["tried"])
    notes = (result.headline, f"The versions: {', '.join(tried)}.", *result.remarks)
    first_bad = replace(record, results=(result.bad.result,), notes=notes)
    issue = issue_of(first_bad, result.bad.result, evidence, result.arguments, result.headline.rstrip("."))
    written = Bisection(**vars(result), files=folder.places(FILES, finished=True), issue=issue)
    page = view_page(written.view(), f"Bisection of {result.name}", redact=True)
    contents: dict[str, str | bytes] = {
        "issue.md": issue,
        "report.html": page,
        "run.jsonl": runfile.content(record),
    }
    folder.write({written.files[name]: content for name, content in contents.items()}, finished=True)
    return written
