"""The applications that were found on this machine, each with the command that investigates it."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.investigation.applications import FoundApplication
from rocmlab.knowledge.applications import applications
from rocmlab.model.words import join_words, spell_command
from rocmlab.views.blocks import Banner, Block, CodeBox, Paragraph, Stack, dim, prose, strong
from rocmlab.views.document import Document
from rocmlab.views.phrases import count


def _entry(found: FoundApplication) -> Block:
    python = found.installation
    torch = f", with torch {python.torch} ({python.build})" if python and python.torch else ""
    heading = (strong(found.title), f", started by {found.started_by}", dim(torch))
    return Stack([Paragraph(heading), CodeBox(found.command, paste_into="")])


def applications_document(found: Sequence[FoundApplication]) -> Document:
    """Return the list of applications, or where there is none, what was looked for."""
    if found:
        headline = f"Found {count(len({each.folder for each in found}), 'application')}."
        remark = "Close yours if it is running, and run its command. Then do what fails, once."
    else:
        titles = join_words((each.title for each in applications().values() if each.folder), "or")
        headline = f"Found no {titles} in the usual places."
        remark = f"Give {spell_command('investigate')} the file that starts yours."
    return Document(headline, [Banner(headline, remarks=[prose(remark)]), *map(_entry, found)])
