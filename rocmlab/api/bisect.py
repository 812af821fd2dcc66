"""`rocmlab.bisect`: the first version of any package that breaks or mends a program or a saved case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocmlab.api.load import load
from rocmlab.api.questions import usual_asker
from rocmlab.engine import activity
from rocmlab.engine.stop import Stop
from rocmlab.investigation.bisection.request import BisectRequest
from rocmlab.investigation.bisection.steps import bisect_versions, open_work
from rocmlab.investigation.program.permission import Ask
from rocmlab.investigation.program.program import is_program
from rocmlab.investigation.program.request import PathLike
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.record import RunRecord
from rocmlab.share.bisection_files import Bisection, claim_bisection_folder, write_bisection
from rocmlab.views.progress import log_steps, working


def bisect(
    program: RunRecord | PathLike | None = None,
    *,
    package: str = "torch",
    good: str | None = None,
    bad: str | None = None,
    index_url: str | None = None,
    slow: bool = False,
    python: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    env: EnvGrid = None,
    device: str | None = None,
    fail_pattern: str | None = None,
    check: str | None = None,
    request: str | None = None,
    timeout: float = defaults.TIMEOUT_S,
    finding: int = 0,
    allow_env: bool = False,
    yes: bool = False,
) -> Bisection:
    """Find the first version of `package` with which a script, or a run's `finding`, fails or is `slow`.

    `good` and `bad` are versions, days of nightlies, or "latest"; one that is left out is the version that
    you have. If `good` is the newer, it finds the first that is mended. The versions are downloaded from
    `index_url` into side environments, after a question that `yes` answers; your Python is not changed. The
    same call resumes a bisection that was stopped. The folder `out` gets `issue.md`, `report.html` and
    `run.jsonl`. The result has `last_good` and `first_bad`, or `last_bad` and `first_good`.
    The script may also be a .sh or .bat file, or a notebook, with the options of `rocmlab.run`.
    """
    run = program if isinstance(program, RunRecord) else None
    asked = BisectRequest(
        script=None if isinstance(program, RunRecord) else program,
        package=package,
        good=good,
        bad=bad,
        index_url=index_url,
        slow=slow,
        python=python,
        out=out,
        overwrite=overwrite,
        module=module,
        args=args,
        cwd=cwd,
        env=env,
        device=device,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        timeout=timeout,
        finding=finding,
        allow_env=allow_env,
        yes=yes,
    )
    with working("Starting"), log_steps():
        return run_bisection(asked, run, usual_asker(), Stop())


@activity.doing("Starting")
def run_bisection(request: BisectRequest, run: RunRecord | None, ask: Ask | None, stop: Stop) -> Bisection:
    """Bisect a `run`, or else the program or the run file that the request names, and write the files."""
    if request.script and not is_program(request.script, request.pythons):
        run, request = load(request.script), replace(request, script=None)
    with (
        open_work(request, run, ask, stop) as (work, python, session),
        claim_bisection_folder(request, work.name) as folder,
    ):
        return write_bisection(bisect_versions(request, work, python, session, ask, stop), folder)
