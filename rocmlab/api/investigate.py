"""`rocmlab.investigate`: from any failing program to the guilty call, a proven fix and a report."""

from __future__ import annotations

import itertools
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rocmlab.api.issue import issue_of
from rocmlab.api.programs import warn_once
from rocmlab.api.run import Ranking, Run
from rocmlab.api.sweeps import PathLike
from rocmlab.engine import outputs
from rocmlab.engine.child import echo_to
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.saving import Output
from rocmlab.investigation.evidence import Evidence
from rocmlab.investigation.inquiry.answer import Answer
from rocmlab.investigation.inquiry.inquiry import Inquiry, Wishes
from rocmlab.investigation.inquiry.runs import Control, Runs
from rocmlab.investigation.program import launcher
from rocmlab.investigation.program.builds import pythons_for, version_of
from rocmlab.investigation.program.cases import expand
from rocmlab.investigation.program.program import Program, program_of
from rocmlab.investigation.program.start import Start
from rocmlab.investigation.watching.running import Extent, limits
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model.axes import real, whole
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.model.words import in_notebook
from rocmlab.views.answer import page, words
from rocmlab.views.capture import spoilt
from rocmlab.views.page import view_page
from rocmlab.views.progress import doing_line
from rocmlab.views.view import Displayed, View


@dataclass(frozen=True, repr=False)
class Investigation(Answer, Displayed):
    """`outcome`, `culprit`, `coverage` and `workaround`; `files` by name; and the `run` of its calls."""

    files: Mapping[str, Path] = field(default_factory=dict)
    _handouts: page.Handouts = field(default_factory=page.Handouts)

    @property
    def record(self) -> RunRecord:
        """It reads as a pass only if the answer does, though every kernel may have been right."""
        run, culprit = super().record, self.culprit
        said = spoilt(culprit, self.seen) if culprit and culprit.growth and not run.serious else ""
        return replace(run, left_out=" ".join(filter(None, (said, *words.cut_short(self)))))

    @property
    def run(self) -> Run:
        return Ranking.of(self.record)

    def to_dict(self) -> dict[str, Any]:
        fix, names = self.workaround, ("change", "snippet", "proven", "evidence")
        return {
            "outcome": self.outcome,
            "culprit": self.culprit and self.culprit.to_dict(),
            "coverage": self.coverage,
            "workaround": fix and {name: getattr(fix, name) for name in names},
            "answer": [text for _, text in page.five_lines(self, self.files)],
            "faults": [
                {**one.culprit.to_dict(), "change": one.change and one.change.words} for one in self.faults
            ],
            "diagnosis": [finding.id for finding in self.diagnosis.findings] if self.diagnosis else [],
            "symptom": self.symptom and self.symptom.id,
            "times": [vars(one) for one in self.seen.times],
            "notes": words.remarks(self),
            "stopped": self.stopped,
            "files": {name: str(path) for name, path in self.files.items()},
        }

    def view(self) -> View:
        return page.view(self, self.files, self._handouts)

    def __repr__(self) -> str:
        return page.terminal(self, self.files)


def _new_folder(program: Program) -> Path:
    """Made at once, so that two investigations never take the same name."""
    stem = re.sub(r"[^\w.-]", "_", program.name.removesuffix(".py")) + "-investigation"
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path(stem if number == 1 else f"{stem}-{number}")).mkdir()
            break
    return folder


@contextmanager
def _folder(out: PathLike | None, program: Program, overwrite: bool) -> Iterator[tuple[Path, Output]]:
    """It is refused before the work. One that is made for it goes again if it stays empty."""
    folder = (outputs.expanded(out) if out else _new_folder(program)).absolute()
    made = [one for one in (folder, *folder.parents) if not one.exists()] if out else [folder]
    if folder.is_file():
        raise LabError(f"{folder} is a file; name a folder for the answer")
    try:
        for path in (folder / name for name in page.FILES if (folder / name).exists()):
            if program.path and path.samefile(program.path):
                raise LabError(f"{path} is the program itself; name another folder for the answer")
            outputs.checked(path, overwrite)
        with Output(folder / "run.jsonl", overwrite) as output:
            yield folder, output
    finally:
        with suppress(OSError):
            for one in made:
                one.rmdir()


def _issue(answer: Answer) -> str:
    """About the smallest case, or else the call or the program as it was seen."""
    culprit, fix = answer.culprit, answer.workaround
    subject = answer.smallest or (culprit.result if culprit else None) or answer.ending
    if subject is None or answer.outcome not in ("kernel", "unknown") or not subject.is_finding:
        return ""
    notes = [f"A program met it at {words.place(culprit)}."] if culprit and culprit.site.line else []
    notes += [f"{fix.change}. {fix.evidence}"] if fix else []
    run = RunRecord((answer.machine,), (subject,), answer.created, tuple(notes))
    unscripted = Evidence(no_script="the call did not fail again outside the program", search=answer.switches)
    return issue_of(run, subject, answer.evidence or unscripted)


def _written(answer: Answer, start: Start, folder: Path, output: Output) -> Investigation:
    fix, script = answer.workaround, answer.evidence.script if answer.evidence else None
    texts = {"repro.py": script.source if script and script.reproduced else "", "issue.md": _issue(answer)}
    names = [
        *filter(texts.get, texts),
        "run.jsonl",
        "report.html",
        *(["fixed.py"] if fix and fix.proven else []),
    ]
    names += (
        ["tensors.safetensors"]
        if answer.fault and answer.fault.alone and answer.fault.alone.case.get("data")
        else []
    )
    for name in page.FILES.keys() - names:  # an earlier answer's
        (folder / name).unlink(missing_ok=True)
    found = Investigation(**vars(answer), files={name: folder / name for name in names})
    output.save(found.record)
    for name in filter(texts.get, texts):
        outputs.replace(folder / name, texts[name])
    command = ""
    if fix and fix.proven:
        about = [f"{fix.change}.", fix.evidence]
        fixed = launcher.write(folder / "fixed.py", fix.setup, about, start.python, start.program, True)
        texts["fixed.py"], command = fixed.source, launcher.command(start.python, fixed.path)
    found = replace(found, _handouts=page.Handouts(texts, command))
    outputs.replace(
        folder / "report.html", view_page(found.view(), f"Investigation of {answer.name}", redact=True)
    )
    return found


def inquire(control: Control, asked: Any) -> Investigation:
    """`asked` has every argument of `investigate` as an attribute."""
    program = program_of(
        asked.script, asked.module, asked.args, asked.cwd, asked.fail_pattern, asked.check, [asked.python]
    )
    case, *more = expand(program, asked.env, device=asked.device)
    if more:
        raise LabError("an investigation starts from one setting; give each variable one value")
    with _folder(asked.out, program, asked.overwrite) as (folder, output):
        start = Start(program, *pythons_for(program, [asked.python]))
        answer = _answer(start, launcher.Setup(case.env, case.switches), folder, control, asked)
        return _written(answer, start, folder, output)


def _answer(start: Start, setup: launcher.Setup, folder: Path, control: Control, asked: Any) -> Answer:
    program = start.program
    spans = (
        real(name, "", None, least=0.001).parse(getattr(asked, name))
        for name in ("search_seconds", "shrink_seconds")
    )
    wishes = Wishes(
        folder / "tensors.safetensors",
        bool(asked.slow),
        whole("finding", "", 0, least=0).parse(asked.finding),
        *spans,
    )
    extent = Extent(*limits(asked.calls, asked.seconds), every_call=True, named=False, waits=wishes.slow)
    options, version = (
        Options(False, asked.timeout, stop=control.stop),
        version_of(start.python, program, control.stop),
    )
    warn_once(program)
    with (
        Pool(start.python) as pool,
        tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True) as saved,
    ):
        pool.warm([{}])
        runs = Runs(start, pool, replace(extent, tensors=saved), options, control)
        return Inquiry(runs, version, wishes).answer(setup)


def investigate(
    script: PathLike | None = None,
    *,
    module: str | None = None,
    args: Sequence[object] | str = (),
    python: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    slow: bool = False,
    cwd: PathLike | None = None,
    env: EnvGrid = None,
    device: str | None = None,
    fail_pattern: str | None = None,
    check: str | None = None,
    calls: int | None = None,
    seconds: float | None = None,
    timeout: float = TIMEOUT_S,
    finding: int = 0,
    search_seconds: float = Wishes.search_seconds,
    shrink_seconds: float = Wishes.shrink_seconds,
) -> Investigation:
    """Watch every operator call of a script, a command or a `module`; find the guilty one; and prove a fix.

    The program is run several times, unmodified. The folder `out` gets `run.jsonl` and `report.html`, and
    where they apply `fixed.py`, `repro.py` and `issue.md`. With `slow`, the question is where the time goes.
    The watching ends with the program, after `calls` calls or `seconds` seconds, or on Ctrl-C. `timeout` is
    how long one call may take. `finding` follows another culprit than the likeliest.
    """
    asked = SimpleNamespace(**locals())
    with doing_line() as say:
        return inquire(Control(say, echo_to(sys.stdout if in_notebook() else sys.stderr)), asked)
