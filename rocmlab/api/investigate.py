"""`rocmlab.investigate`: from any failing program to the guilty call, a proven fix and a report."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from rocmlab.api.answer_files import Investigation, write_answer
from rocmlab.api.programs import warn_once
from rocmlab.api.questions import usual_asker
from rocmlab.api.sweeps import PathLike
from rocmlab.engine import activity
from rocmlab.engine.answer_folder import answer_folder
from rocmlab.engine.child import echo_to
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.user_files import file_stem
from rocmlab.investigation.investigate import steps
from rocmlab.investigation.investigate.progress import InquiryJob
from rocmlab.investigation.investigate.request import FrontEnd, InvestigateRequest
from rocmlab.investigation.investigate.runs import Runs
from rocmlab.investigation.program.builds import pythons_for, version_of
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import Watch
from rocmlab.investigation.program.session import Ask, Halted, Session
from rocmlab.investigation.program.supervision import asked_limits
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.errors import LabError
from rocmlab.model.words import in_notebook
from rocmlab.views.answer.page import FILES
from rocmlab.views.progress import log_steps, working


def inquire(control: Any, asked: Any, ask: Ask | None) -> Investigation:  # TEMPORARY: call run_investigation
    control.ask = ask
    with activity.on_each_step(lambda step: control.say(step.doing, step.detail)):
        return run_investigation(InvestigateRequest(**vars(asked)), control)


def run_in_foreground(request: InvestigateRequest) -> Investigation:
    """Investigate for a caller who waits at a terminal, a log or a notebook's cell."""
    with working("Starting"), log_steps():
        front_end = FrontEnd(echo_to(sys.stdout if in_notebook() else sys.stderr), usual_asker())
        return run_investigation(request, front_end)


@activity.doing("Starting")
def run_investigation(asked: InvestigateRequest, control: FrontEnd) -> Investigation:
    """Investigate, and write the answer's files."""
    program = asked.program()
    case, wishes = asked.only_case(program, "an investigation"), asked.validated()
    limits = asked_limits(Options(timeout=asked.timeout).timeout, asked.calls, asked.seconds)
    program = program.under(*pythons_for(program, [asked.python]))
    stem = f"{file_stem(program.name)}-investigation"
    with (
        answer_folder(asked.out, stem, FILES, asked.overwrite) as folder,
        Session(program, asked.yes, control.ask) as session,
        Pool(program.python) as pool,
    ):
        version = version_of(program.python, program, control.stop)
        warn_once(program)
        pool.warm([{}])
        watch = Watch(tensors=str(session.files.temporary), waits=wishes.slow)
        job = InquiryJob(
            Runs(program, session, pool, limits, watch, control), Change.of_case(case), version, wishes
        )

        def write_so_far() -> None:
            if known := job.so_far():
                write_answer(steps.answer_so_far(job, known), program, folder, None)

        session.before_asking = write_so_far
        try:
            return write_answer(steps.investigate(job), program, folder, session)
        except Halted as halted:  # before any run has ended
            raise LabError(str(halted)) from None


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
    search_seconds: float = defaults.INVESTIGATE_SEARCH_S,
    shrink_seconds: float = defaults.INVESTIGATE_SHRINK_S,
    yes: bool = False,
) -> Investigation:
    """Watch every operator call of a script, a command or a `module`; find the guilty one; and prove a fix.

    The program is run several times, unmodified, and your files are put back after each run. The folder `out`
    gets `run.jsonl` and `report.html`, and where they apply `fixed.py`, `repro.py`, `issue.md` and
    `last-run`. With `slow`, the question is where the time goes. The watching ends with the program, after
    `calls` calls or `seconds` seconds, or on Ctrl-C. `timeout` is how long one call may take. `finding`
    follows another culprit than the likeliest. `yes` goes on after a GPU hang, or without the original of a
    file, and does not ask.
    """
    request = InvestigateRequest(
        script=script,
        module=module,
        args=args,
        python=python,
        out=out,
        overwrite=overwrite,
        slow=slow,
        cwd=cwd,
        env=env,
        device=device,
        fail_pattern=fail_pattern,
        check=check,
        calls=calls,
        seconds=seconds,
        timeout=timeout,
        finding=finding,
        search_seconds=search_seconds,
        shrink_seconds=shrink_seconds,
        yes=yes,
    )
    return run_in_foreground(request)
