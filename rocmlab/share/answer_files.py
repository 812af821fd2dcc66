"""Writing an investigation's folder: its run, its page, and where they apply a fix, a script and an issue."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmlab.engine import runfile, trace_file
from rocmlab.engine.answer_folder import AnswerFolder, answer_folder
from rocmlab.engine.plan import vary
from rocmlab.engine.user_files import file_stem
from rocmlab.investigation.finding.evidence import Evidence
from rocmlab.investigation.investigate.answer import Answer, Fix, conclude
from rocmlab.investigation.investigate.state import InvestigationPlan, Investigator
from rocmlab.investigation.program import fixed_py
from rocmlab.investigation.program.keeping import PURPOSES, keeping_file, make_runnable
from rocmlab.investigation.program.program import Program
from rocmlab.investigation.program.session import Session
from rocmlab.investigation.repro.script_text import saved_places
from rocmlab.model.layer_trace import TRACE_FILE
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.share.issue_of_compiled import compiled_issue
from rocmlab.share.issue_of_run import issue_of
from rocmlab.views.answer.compiled import findings_of
from rocmlab.views.answer.debug_agent import kernel_remark
from rocmlab.views.answer.document import FILES, LAST_RUN, TENSORS, Attachments, answer_document
from rocmlab.views.answer.ranks import wait_sentence
from rocmlab.views.culprit import call_site, culprit_sentence
from rocmlab.views.document import Document, Documented
from rocmlab.views.page import view_page


@dataclass(frozen=True, repr=False)
class WrittenAnswer(Answer, Documented):
    """An answer, with the paths of its `files` by name."""

    files: Mapping[str, Path] = field(default_factory=dict)
    _attachments: Attachments = field(default_factory=Attachments)

    @property
    def record(self) -> RunRecord:
        """The answer as a run. A NaN that is no kernel's fault has no result, so the run tells of it."""
        culprit, left_out = self.culprit, ""
        if culprit and culprit.growth and self.outcome != "kernel":
            left_out = culprit_sentence(culprit, self.call_summary)
        return replace(super().record, left_out=left_out)

    def document(self) -> Document:
        return answer_document(self, self.files, self._attachments)


def claim_folder(plan: InvestigationPlan) -> AbstractContextManager[AnswerFolder]:
    """Claim the folder that was asked for, or a new one that is named after the program."""
    stem = f"{file_stem(plan.program.name)}-investigation"
    return answer_folder(plan.request.out, stem, FILES, plan.request.overwrite)


def write_answer_so_far(investigator: Investigator, folder: AnswerFolder) -> None:
    """Write what has been learnt by now, as is done before a run that may freeze the machine."""
    if state := investigator.state_now():
        write_answer(conclude(investigator, state, is_final=False), investigator.runs.program, folder, None)


def write_answer(
    answer: Answer, program: Program, folder: AnswerFolder, session: Session | None
) -> WrittenAnswer:
    """Write an answer's files, and return it with their paths.

    Without the `session` it is only the answer so far, and the work goes on.
    """
    is_finished = session is not None and answer.is_finished
    files = folder.places(_file_names(answer, program, session), is_finished)
    contents: dict[str, str | bytes | Path] = {}
    if TENSORS in files:
        saved = _saved_inputs(answer)
        contents[TENSORS] = Path(saved).read_bytes()
        answer = _with_inputs_moved(answer, saved, files[TENSORS])

    texts = {"issue.md": _issue(answer)}
    if not texts["issue.md"]:
        files.pop("issue.md", None)
    if "repro.py" in files and answer.evidence and answer.evidence.script:
        texts["repro.py"] = answer.evidence.script.source
    elif "repro.py" in files and answer.narrowed:
        texts["repro.py"] = answer.narrowed.script
    found = answer.narrowed
    attachments = Attachments(texts, private=("repro.py",) if found and found.script_is_private else ())
    if fix := answer.workaround:
        launcher = files["fixed.py"]
        texts["fixed.py"] = fixed_py.launcher_text(launcher, fix.applied, _about(fix), program)
        attachments = replace(
            attachments,
            command=fixed_py.start_command(program, launcher, None),
            command_here=fixed_py.start_command(program, launcher, Path.cwd()),
        )
        if name := keeping_file(program):
            kept = fixed_py.kept_change(program, fix.applied, files[name], launcher)
            contents[name], texts[name] = kept.content, kept.text
            attachments = replace(attachments, command=kept.command, keeping=kept.advice)
    if session and LAST_RUN in files:
        attachments = replace(attachments, written=session.kept_names)
    contents |= {name: text for name, text in texts.items() if text}

    written = WrittenAnswer(**vars(answer), files=files, _attachments=attachments)
    if answer.compared and TRACE_FILE in files:
        contents[TRACE_FILE] = trace_file.content(answer.compared.trace)
    contents["run.jsonl"] = runfile.content(written.record)
    contents["report.html"] = view_page(written.view(), f"Investigation of {answer.name}", redact=True)
    if session and LAST_RUN in files:
        # These go last: they may be large, and a full disk must not keep the rest from being written.
        contents[LAST_RUN] = session.files.kept
    folder.write({files[name]: content for name, content in contents.items()}, is_finished)
    for path in files.values():
        make_runnable(path)
    return written


def _file_names(answer: Answer, program: Program, session: Session | None) -> list[str]:
    """Return the names of the files that this answer has."""
    script = answer.evidence.script if answer.evidence else None
    optional = {
        **{name: answer.workaround and name == keeping_file(program) for name in PURPOSES},
        "fixed.py": answer.workaround,
        "repro.py": (script and script.reproduced) or (answer.narrowed and answer.narrowed.script),
        TENSORS: _saved_inputs(answer),
        "issue.md": answer.blames_pytorch and answer.failed,
        TRACE_FILE: answer.compared and answer.compared.trace.tensors,
        LAST_RUN: session and session.files.kept_paths,
    }
    return [name for name in FILES if name not in optional or optional[name]]


def _saved_inputs(answer: Answer) -> str:
    """Return the temporary file of the call's real inputs, if it fails only with those."""
    if answer.fault and answer.fault.alone:
        return str(answer.fault.alone.case.get("data") or "")
    return answer.narrowed.tensors if answer.narrowed else ""


def _with_inputs_moved(answer: Answer, old: str, new: Path) -> Answer:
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


def _about(fix: Fix) -> list[str]:
    """Return the sentences that describe a fix, in fixed.py and in the issue."""
    if fix.proven:
        return [f"{fix.change}.", fix.evidence]
    return [f"{fix.change}.", "This is not proven.", fix.evidence]


def _issue(answer: Answer) -> str:
    """Return an issue about the smallest case, or else about the call or the program as it was seen.

    Return nothing unless the evidence points to PyTorch.
    """
    culprit = answer.culprit
    result = answer.smallest or (culprit.result if culprit else None) or answer.ending
    if result is None or not answer.blames_pytorch or not result.is_finding:
        return ""
    if found := findings_of(answer):
        return compiled_issue(answer, found, _about(answer.workaround) if answer.workaround else ())
    notes = []
    if culprit and culprit.site.line:
        notes.append(f"A program met it at {call_site(culprit)}.")
    if answer.end and answer.end.kernel and answer.end.kernel.name:
        notes.append(kernel_remark(answer.end.kernel))
    if answer.end and answer.end.ranks:
        notes.append(wait_sentence(answer.end.ranks))
    if answer.workaround:
        notes.append(" ".join(_about(answer.workaround)))
    run = RunRecord((answer.machine,), (result,), answer.created, tuple(notes))
    no_script = Evidence(no_script="the call did not fail again outside the program", search=answer.switches)
    return issue_of(run, result, answer.evidence or no_script, answer.arguments)
