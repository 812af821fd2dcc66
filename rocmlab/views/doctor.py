"""The doctor's report, for a notebook and for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from markupsafe import Markup

from rocmlab.diagnosis.findings import Action
from rocmlab.doctor.report import Check, Checkup
from rocmlab.investigation.search.result import SearchResult
from rocmlab.views import workaround
from rocmlab.views.advice import MARKS, actions_text, findings_html, findings_text, prose, quoted
from rocmlab.views.diagnosis import commands_html
from rocmlab.views.view import Displayed, View, render

_LOG_LINES = 12


@dataclass(frozen=True, repr=False)
class DoctorReport(Checkup, Displayed):
    searches: Mapping[str, SearchResult] = field(default_factory=dict)  # by the id of the check that failed

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        offers = {name: search.to_dict() for name, search in self.searches.items()}
        data["workarounds"] = [
            {"check": name, **offer}
            for name, found in offers.items()
            for offer in (*found["workarounds"], *found["before_import"])
        ]
        return data

    def _problems(self) -> Iterator[Check]:
        """Failures, gaps, then warnings, each without the causes and advice that an earlier one gave."""
        told: set[str] = set()
        advised: list[Action] = []
        for check in (*self.having("fail"), *self.having("blocked"), *self.having("warn")):
            answer = replace(check.answer, actions=tuple(a for a in check.answer.actions if a not in advised))
            advised += answer.actions
            new = tuple(finding for finding in answer.findings if finding.id not in told)
            told.update(finding.id for finding in new)
            if new or answer.actions or check.id in self.searches or (answer.log and not answer.findings):
                yield replace(check, answer=replace(answer, findings=new))

    def view(self) -> View:
        whole = self.standing
        banner = render(
            "banner.html.j2",
            tone=whole.tone,
            headline=self.headline,
            remarks=[f"{self.tally}."],
            machines=[self.machine, self.tested],
        )
        offers = {
            name: Markup().join(part for part in workaround.view(search).parts if isinstance(part, Markup))
            for name, search in self.searches.items()
        }
        body = render(
            "doctor.html.j2",
            report=self,
            problems=list(self._problems()),
            offers=offers,
            marks=MARKS,
            findings_html=findings_html,
            commands_html=commands_html,
        )
        return View(self.headline, (banner + body,), whole.finding, self.machine, whole.minor, whole.gaps)

    @property
    def advice_text(self) -> str:
        """What a terminal shows below the table of checks."""
        blocks = []
        for check in self._problems():
            answer = check.answer
            blocks.append(f"== {MARKS[answer.status][1]}: {check.title}")
            if answer.log and not answer.findings:
                blocks.append(quoted(answer.log, _LOG_LINES))
            blocks += actions_text(answer.actions)
            if answer.status == "fail":
                blocks += findings_text(answer.findings)
            elif answer.findings and not answer.actions:
                blocks += [prose(answer.findings[0].cause, "  "), *actions_text(answer.findings[0].fixes[:1])]
            if search := self.searches.get(check.id):
                blocks.append(f"Workarounds, tried on this machine: {workaround.terminal(search, most=1)}")
        return "\n\n".join((*blocks, f"{prose(self.headline)}\n{self.tally}.\n{self.tested}"))

    def __str__(self) -> str:
        width = max(len(check.title) for check in self.checks)
        rows = (
            prose(c.answer.summary, f"{MARKS[c.answer.status][1]:<8}{c.title:<{width}}  ")
            for c in self.checks
        )
        return "\n\n".join((f"{self.machine}\n{self.python}", "\n".join(rows), self.advice_text))
