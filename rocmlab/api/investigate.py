"""`rocmlab.investigate`: from any failing program to the faulty call, a proven fix and a report."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from rocmlab.api.questions import usual_asker
from rocmlab.api.results import Ranking, Run
from rocmlab.engine import activity
from rocmlab.engine.child import echo_to
from rocmlab.investigation.investigate import steps
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from rocmlab.investigation.investigate.state import InvestigationPlan, open_investigator
from rocmlab.investigation.other_builds.asked import NamedBuilds
from rocmlab.investigation.program.permission import halt_as_error
from rocmlab.investigation.program.request import PathLike
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.words import is_in_notebook
from rocmlab.share.answer_files import WrittenAnswer, claim_folder, write_answer, write_answer_so_far
from rocmlab.views.answer.document import answer_remarks, lines_for_terminal
from rocmlab.views.layers import comparisons_as_json
from rocmlab.views.progress import log_steps, working


class Investigation(WrittenAnswer):
    """The result of `investigate`: an answer, the paths of its `files` by name, and its `run` of calls."""

    @property
    def run(self) -> Run:
        """A result for each distinct call, ranked by time."""
        return Ranking.of(self.record)

    def to_dict(self) -> dict[str, Any]:
        """Return what `rocmlab investigate --json` prints."""
        fix, fix_fields = self.workaround, ("change", "snippet", "proven", "evidence")
        return {
            "outcome": self.outcome,
            "state": self.state,
            "culprit": self.culprit.to_dict() if self.culprit else None,
            "narrowed": self.narrowed.to_dict() if self.narrowed else None,
            "coverage": self.coverage,
            "unseen": self.unseen,
            "workaround": {name: getattr(fix, name) for name in fix_fields} if fix else None,
            "answer": [text for _, text in lines_for_terminal(self, self._attachments)],
            "faults": [
                {**fault.culprit.to_dict(), "change": fault.change.words if fault.change else None}
                for fault in self.faults
            ],
            "diagnosis": [finding.id for finding in self.diagnosis.findings] if self.diagnosis else [],
            "symptom": self.symptom.id if self.symptom else None,
            "builds": self._builds_as_json(),
            "compared": comparisons_as_json(self.compared.comparisons) if self.compared else None,
            "ranks": self.end.ranks.to_dict() if self.end and self.end.ranks else None,
            "kernel": vars(self.end.kernel) if self.end and self.end.kernel else None,
            "times": [vars(times) for times in self.call_summary.times],
            "notes": answer_remarks(self),
            "stopped": self.stopped,
            "files": {name: str(path) for name, path in self.files.items()},
        }

    def _builds_as_json(self) -> dict[str, Any] | None:
        if not self.builds:
            return None
        side, permanent = self.builds.change and self.builds.change.packages, self.builds.permanent
        return {
            "in_vain": [{"build": name, "why": why} for name, why in self.builds.in_vain],
            "environment": side.folder if side else None,
            "packages": dict(side.versions) if side else {},
            "install": list(permanent.install) if permanent else [],
            "undo": list(permanent.undo) if permanent else [],
        }

    def __repr__(self) -> str:
        return self.document().text()


def investigate(
    script: PathLike | None = None,
    *,
    module: str | None = None,
    args: Sequence[object] | str = (),
    python: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    share_pictures: bool = False,
    slow: bool = False,
    wrong: bool = False,
    against: PathLike | Sequence[PathLike] | None = None,
    cwd: PathLike | None = None,
    env: EnvGrid = None,
    switches: SwitchGrid = None,
    device: str | None = None,
    fail_pattern: str | None = None,
    check: str | None = None,
    request: str | None = None,
    calls: int | None = None,
    seconds: float | None = None,
    timeout: float = defaults.TIMEOUT_S,
    finding: int = 0,
    search_seconds: float = defaults.INVESTIGATE_SEARCH_S,
    shrink_seconds: float = defaults.INVESTIGATE_SHRINK_S,
    builds: bool | NamedBuilds = False,
    index_url: str | None = None,
    yes: bool = False,
) -> Investigation:
    """Watch every operator call of a script, a command or a `module`; find the guilty one; and prove a fix.

    The program is run several times, unmodified, and your files are put back after each run. The folder `out`
    gets `run.jsonl` and `report.html`, and where they apply `fixed.py`, `repro.py`, `issue.md` and
    `last-run`. With `slow`, the question is where the time goes. The watching ends with the program, after
    `calls` calls or `seconds` seconds, or on Ctrl-C. `timeout` is how long one call may take. `finding`
    follows another culprit than the likeliest. `script` may also be a .sh or .bat file, or a notebook.

    With `wrong`, the program runs but its result is wrong. Its runs are then compared layer by layer: with
    its own repeat, with itself in float32, and with the `builds`. `against` adds a device, such as "cpu", or
    the `layers.json.gz` that such an investigation has written on another machine.

    With a server, do once what fails: your requests are recorded, and sent again to each later run. The shell
    command `request` sends them in your place, to the address in the variable ROCMLAB_URL. `report.html`
    shows the pictures before and after the fix only with `share_pictures`.

    `builds=True` also tries other builds of torch and other packages, which it downloads into side
    environments. It also takes those to try, such as `["torch==2.9.1", "without xformers"]`, from `index_url`
    or else your usual index. `yes` agrees to downloads, and goes on after a GPU hang or without the original
    of a file, without asking.
    """
    asked = InvestigateRequest(
        script=script,
        module=module,
        args=args,
        python=python,
        out=out,
        overwrite=overwrite,
        share_pictures=share_pictures,
        slow=slow,
        wrong=wrong,
        against=against,
        cwd=cwd,
        env=env,
        switches=switches,
        device=device,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        calls=calls,
        seconds=seconds,
        timeout=timeout,
        finding=finding,
        search_seconds=search_seconds,
        shrink_seconds=shrink_seconds,
        builds=builds,
        index_url=index_url,
        yes=yes,
    )
    return run_in_foreground(asked)


def run_in_foreground(request: InvestigateRequest) -> Investigation:
    """Investigate for a caller who waits at a terminal, a log or a notebook's cell."""
    program_output = echo_to(sys.stdout if is_in_notebook() else sys.stderr)
    with working("Starting"), log_steps():
        return run_investigation(request, FrontEnd(program_output, usual_asker()))


@activity.doing("Starting")
def run_investigation(request: InvestigateRequest, front_end: FrontEnd) -> Investigation:
    """Investigate, and write the answer's files. A halt before any run has ended leaves only an error."""
    plan = InvestigationPlan.of(request)
    with claim_folder(plan) as folder, open_investigator(plan, front_end) as investigator, halt_as_error():
        session = investigator.runs.session
        session.before_asking = lambda: write_answer_so_far(investigator, folder)
        answer = steps.investigate(investigator)
        return Investigation(**vars(write_answer(answer, plan.program, folder, session)))
