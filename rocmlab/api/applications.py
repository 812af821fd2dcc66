"""`rocmlab.applications`: the known applications on this machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rocmlab.investigation.applications import FoundApplication, find_applications
from rocmlab.views.applications import applications_document
from rocmlab.views.document import Document, Documented
from rocmlab.views.progress import working


@dataclass(frozen=True, repr=False)
class ApplicationList(Documented):
    """The `applications` that were found. One that can be started in several ways has an entry for each."""

    applications: tuple[FoundApplication, ...]

    def document(self) -> Document:
        return applications_document(self.applications)

    def to_dict(self) -> dict[str, Any]:
        """Return what `rocmlab applications --json` prints."""
        return {"applications": [found.to_dict() for found in self.applications]}

    def __repr__(self) -> str:
        return self.document().text()


@working("Looking for applications")
def applications() -> ApplicationList:
    """List the applications on this machine, such as ComfyUI, each with the `command` that investigates it.

    It looks in the usual folders, and in the settings of ComfyUI Desktop and Stability Matrix. It only reads
    files, and starts nothing.
    """
    return ApplicationList(tuple(find_applications()))
