"""A toolchain probe, for a notebook and for a terminal."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from rocmlab.diagnosis.facts import Facts
from rocmlab.doctor.toolchain.probe import Place, Probe, Step
from rocmlab.views.advice import MARKS, WIDTH, actions_text, findings_html, findings_text, prose, quoted
from rocmlab.views.diagnosis import commands_html
from rocmlab.views.view import Displayed, View, render

_OUTPUT_LINES = 24
_LONG_COMMAND = 500  # characters; MIOpen gives some forty settings
_SEARCHED = {
    "hiprtc": "Where hipRTC was looked for, in order",
    "thrust": "The compiler's search order",
    "cmake": "Where CMake looked, in order",
}
_REMARKS = {
    "skip": ["Not applicable: this is no pass."],
    "blocked": ["Not run: this installation was not checked."],
}


def _place_text(place: Place) -> str:
    return ": ".join(filter(None, (place.path, place.holds))) + "  <- used" * place.chosen


def _step_text(step: Step) -> str:
    command = step.command
    if len(command) > _LONG_COMMAND:
        command = textwrap.shorten(command, 2 * WIDTH - 4, placeholder=" ... (--json has all of it)")
    lines = [f"[{'passes' if step.passed else 'fails'}] {step.title}", f"  $ {command}"]
    if not step.passed:
        lines.append(quoted(step.output, _OUTPUT_LINES))
    lines += [
        prose(step.note, "  "),
        *(prose(f"{f.title} ({f.id})", "  Diagnosis: ") for f in step.findings[:1]),
    ]
    return "\n".join(filter(None, lines))


@dataclass(frozen=True, repr=False)
class ProbeReport(Probe, Displayed):
    @property
    def _staging(self) -> str:
        if self.recorded:
            return f"Recorded, not run on this machine: {self.recorded}. Only the diagnosis is made here."
        return (
            "Staged on purpose in a scratch folder, with the real tool. It is no finding about this machine."
        )

    def view(self) -> View:
        whole = self.standing
        banner = render(
            "banner.html.j2",
            tone="warn" if self.status == "warn" else whole.tone,
            headline=self.summary,
            remarks=_REMARKS.get(self.status, []),
            machines=[self.machine, self.python],
        )
        body = render(
            "probe.html.j2",
            probe=self,
            searched=_SEARCHED[self.name],
            staging=self._staging,
            long=_LONG_COMMAND,
            commands_html=commands_html,
            diagnosis=lambda findings, folded=True: findings_html(findings, Facts(), folded=folded),
        )
        return View(self.summary, (banner + body,), whole.finding, self.machine, gaps=whole.gaps)

    def __str__(self) -> str:
        blocks = [f"{self.machine}\n{self.python}"]
        if self.staged:
            blocks += ["== The known failure", prose(self._staging), *map(_step_text, self.staged)]
        blocks += ["== Your installation", *map(_step_text, self.steps)]
        if self.search:
            rows = (f"  {number:>2}. {_place_text(place)}" for number, place in enumerate(self.search, 1))
            blocks.append("\n".join((_SEARCHED[self.name], *rows)))
        blocks.append(prose(self.summary, f"{MARKS[self.status][1]}: "))
        return "\n\n".join((*blocks, *findings_text(self.findings), *actions_text(self.actions)))
