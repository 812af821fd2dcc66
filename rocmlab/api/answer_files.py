"""An investigation as users hold it, and the writing of its files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.api.issue import issue_of
from rocmlab.api.run import Ranking, Run
from rocmlab.engine import runfile
from rocmlab.engine.answer_folder import AnswerFolder
from rocmlab.engine.plan import vary
from rocmlab.investigation.evidence import Evidence
from rocmlab.investigation.investigate.answer import Answer
from rocmlab.investigation.program import fixed_py as launcher
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.repro.script_text import saved_places
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.views.answer import page, words
from rocmlab.views.answer.page import LAST_RUN, TENSORS
from rocmlab.views.capture import spoilt
from rocmlab.views.page import view_page
from rocmlab.views.view import Displayed, View


@dataclass(frozen=True, repr=False)
class Investigation(Answer, Displayed):
    """The result of `investigate`: an answer, the paths of its `files` by name, and its `run` of calls."""

    files: Mapping[str, Path] = field(default_factory=dict)
    _handouts: page.Handouts = field(default_factory=page.Handouts)

    @property
    def record(self) -> RunRecord:
        culprit = self.culprit
        said = spoilt(culprit, self.seen) if culprit and culprit.growth and self.outcome != "kernel" else ""
        return replace(super().record, left_out=said)

    @property
    def run(self) -> Run:
        return Ranking.of(self.record)

    def to_dict(self) -> dict[str, Any]:
        fix, names = self.workaround, ("change", "snippet", "proven", "evidence")
        return {
            "outcome": self.outcome,
            "state": self.state,
            "culprit": self.culprit and self.culprit.to_dict(),
            "coverage": self.coverage,
            "unseen": self.unseen,
            "workaround": fix and {name: getattr(fix, name) for name in names},
            "answer": [text for _, text in page.five_lines(self, self._handouts)],
            "faults": [
                {**one.culprit.to_dict(), "change": one.change and one.change.words} for one in self.faults
            ],
            "diagnosis": [finding.id for finding in self.diagnosis.findings] if self.diagnosis else [],
            "symptom": self.symptom and self.symptom.id,
            "times": [vars(one) for one in self.seen.times],
            "notes": page.remarks(self),
            "stopped": self.stopped,
            "files": {name: str(path) for name, path in self.files.items()},
        }

    def view(self) -> View:
        return page.view(self, self.files, self._handouts)

    def __repr__(self) -> str:
        return page.terminal(self, self.files, self._handouts)


def _issue(answer: Answer) -> str:
    """Return an issue about the smallest case, or else about the call or the program as it was seen."""
    culprit, fix = answer.culprit, answer.workaround
    subject = answer.smallest or (culprit.result if culprit else None) or answer.ending
    if subject is None or not answer.blames_pytorch or not subject.is_finding:
        return ""
    notes = [f"A program met it at {words.place(culprit)}."] if culprit and culprit.site.line else []
    notes += [f"{fix.change}. {'' if fix.proven else 'This is not proven. '}{fix.evidence}"] if fix else []
    run = RunRecord((answer.machine,), (subject,), answer.created, tuple(notes))
    unscripted = Evidence(no_script="the call did not fail again outside the program", search=answer.switches)
    return issue_of(run, subject, answer.evidence or unscripted, answer.arguments)


def _with_tensors_at(answer: Answer, old: str, new: Path) -> Answer:
    """Return the answer as it reads once the call's real inputs have been moved."""

    def moved(result: Result | None) -> Result | None:
        if result and result.case.get("data") == old:
            return replace(result, case=vary(result.case, data=str(new)))
        return result

    evidence = answer.evidence
    if evidence and evidence.script:
        source = evidence.script.source.replace(saved_places(old), saved_places(str(new), only_beside=True))
        evidence = replace(evidence, script=replace(evidence.script, source=source))
    faults = tuple(replace(fault, alone=moved(fault.alone)) for fault in answer.faults)
    return replace(answer, faults=faults, smallest=moved(answer.smallest), evidence=evidence)


def write_answer(
    answer: Answer, program: Program, folder: AnswerFolder, session: Session | None
) -> Investigation:
    """Write an answer's files, and return it with their places.

    Without the `session` it is only the answer so far, and the work goes on.
    """
    fix, script = answer.workaround, answer.evidence.script if answer.evidence else None
    tensors = str(answer.fault.alone.case.get("data") or "") if answer.fault and answer.fault.alone else ""
    wanted = {
        "fixed.py": fix,
        "repro.py": script and script.reproduced,
        TENSORS: tensors,
        "issue.md": answer.blames_pytorch and answer.failed,
        LAST_RUN: session and session.files.kept_paths,
    }
    finished = bool(session) and answer.is_finished
    files = folder.places([name for name in page.FILES if wanted.get(name, True)], finished)
    contents: dict[str, str | bytes | Path] = {}
    if tensors:
        contents[TENSORS] = Path(tensors).read_bytes()
        answer = _with_tensors_at(answer, tensors, files[TENSORS])
    texts = {"issue.md": _issue(answer)}
    if wanted["repro.py"] and answer.evidence and answer.evidence.script:
        texts["repro.py"] = answer.evidence.script.source
    handouts = page.Handouts(texts)
    if fix:
        about = [f"{fix.change}.", *([] if fix.proven else ["This is not proven."]), fix.evidence]
        texts["fixed.py"] = launcher.text_for(files["fixed.py"], fix.applied, about, program)
        anywhere, here = (launcher.command(program, files["fixed.py"], where) for where in (None, Path.cwd()))
        handouts = replace(handouts, command=anywhere, command_here=here)
    if session and LAST_RUN in files:
        contents[LAST_RUN] = session.files.kept
        handouts = replace(handouts, written=session.kept_names)
    contents |= {name: text for name, text in texts.items() if text}
    files = {name: path for name, path in files.items() if name in contents or name not in wanted}
    found = Investigation(**vars(answer), files=files, _handouts=handouts)
    contents["run.jsonl"] = runfile.content(found.record)
    contents["report.html"] = view_page(found.view(), f"Investigation of {answer.name}", redact=True)
    # The run's own files may be large, so a full disk must not keep the rest from being written.
    folder.write({files[name]: contents[name] for name in sorted(contents, key=LAST_RUN.__eq__)}, finished)
    return found
