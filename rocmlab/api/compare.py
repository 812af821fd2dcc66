"""`rocmlab.compare`: runs against a baseline, one sweep under several Pythons, or layer traces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from rocmlab.api.load import load
from rocmlab.api.questions import usual_asker
from rocmlab.api.results import Run
from rocmlab.engine.interpreter import find_python
from rocmlab.engine.plan import expand
from rocmlab.engine.trace_file import is_trace, read_trace
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.layer_comparison import compare_with_trace
from rocmlab.investigation.comparing import (
    differences_from_first,
    name_runs,
    repeat_under_each,
    spell_two_pythons,
    sweep_program_under_each,
    sweep_under_each,
)
from rocmlab.investigation.program.program import is_program
from rocmlab.investigation.program.request import PathLike, SweepRequest, refuse_options
from rocmlab.knowledge.switches import SwitchGrid
from rocmlab.knowledge.variables import EnvGrid
from rocmlab.model import defaults
from rocmlab.model.errors import LabError
from rocmlab.model.record import RunRecord
from rocmlab.model.words import spell_command, spell_option
from rocmlab.ops import operators
from rocmlab.views.compare import RunComparison
from rocmlab.views.progress import working
from rocmlab.views.trace_comparison import TraceComparison


@working("Comparing")
def compare(
    *runs: RunRecord | PathLike,
    python: PathLike | Sequence[PathLike] | None = None,
    env: EnvGrid = None,
    device: str | None = None,
    timing: bool = True,
    timeout: float = defaults.TIMEOUT_S,
    allow_env: bool = False,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    switches: SwitchGrid = None,
    repeat: int = 1,
    fail_pattern: str | None = None,
    check: str | None = None,
    request: str | None = None,
    yes: bool = False,
    **axes: Any,
) -> RunComparison | TraceComparison:
    """Return what was fixed, broke, or got faster or slower in each run, against the first.

    Give runs or run files: `compare(old, new)`. Each Python in `python` adds a run of the first run's
    cases; `allow_env` applies variables of that run's that rocmlab does not list. Or give an operator,
    or a script, a .sh or .bat file or a notebook, with the options of `run`:
    `compare(op, python=[old, new], layout="channels_last")`.

    Or give layer traces, the `layers.json.gz` that `investigate(..., wrong=True)` writes on each machine.
    The result then names and plots the first layer at which their runs part.
    """
    asked = SweepRequest(
        module=module,
        args=args,
        cwd=cwd,
        fail_pattern=fail_pattern,
        check=check,
        request=request,
        python=python,
        env=env,
        device=device,
        timeout=timeout,
        yes=yes,
        switches=switches,
        repeat=repeat,
    )
    options, pythons = CaseOptions(timing, timeout), asked.pythons
    if any(map(is_trace, runs)):
        asked.refuse_program_options("layer traces", python=pythons, env=env, device=device, **axes)
        return _compare_traces(runs)

    if len(runs) == 1 and isinstance(runs[0], str) and runs[0] in operators() and not module:
        if len(pythons) < 2:
            raise _nothing_to_compare()
        asked.refuse_program_options("an operator")
        made = sweep_under_each(expand(runs[0], axes, env), pythons, device, options)
        return _comparison(made, (), [find_python(name) for name in pythons])

    if module or any(is_program(run, pythons) for run in runs):
        if len(pythons) < 2 or len(runs) > 1:
            raise _nothing_to_compare()
        refuse_options("a script", **dict.fromkeys(axes, True))
        if runs:
            asked = replace(asked, script=cast(PathLike, runs[0]))
        made, executables = sweep_program_under_each(asked, options, usual_asker())
        return _comparison(made, (), executables)

    if not runs or len(runs) + len(pythons) < 2:
        raise _nothing_to_compare()
    if axes or env:
        raise LabError(f"{', '.join(axes) or 'env'} applies only to a sweep; a run has its own cases")
    if not pythons and (device or not timing):
        unused = f"{spell_option('device')} and {spell_option('timing', False)}"
        raise LabError(f"{unused} apply only to the runs that {spell_option('python')} makes")
    loaded = [load(run) for run in runs]
    for number, run in enumerate(loaded, 1):
        if not run.results and not run.ending:
            raise LabError(f"run {number} has no results to compare")
    asked.refuse_program_options("a run")
    made = repeat_under_each(loaded[0], pythons, device, options, allow_env)
    return _comparison([*loaded, *made], runs, [find_python(name) for name in pythons])


def _compare_traces(files: Sequence[RunRecord | PathLike]) -> TraceComparison:
    names = [file for file in files if not isinstance(file, RunRecord)]
    if len(names) < max(2, len(files)):
        raise LabError(
            "a layer trace is compared with another one. To compare it with a run of your program, "
            f"give it to {spell_command('investigate')} as {spell_option('against')}"
        )
    first, *later = traces = [read_trace(name) for name in names]
    comparisons = tuple(compare_with_trace(first, trace) for trace in later)
    return TraceComparison(first.machine, comparisons, any(trace.is_thinned for trace in traces))


def _nothing_to_compare() -> LabError:
    return LabError(
        f"compare needs two runs, a run and a {spell_option('python')}, "
        f"or an operator or a script and {spell_two_pythons()}"
    )


def _comparison(
    runs: Sequence[RunRecord], sources: Sequence[object], pythons: Sequence[str]
) -> RunComparison:
    """Compare runs of which the first came from the `sources`, and the rest were made under the `pythons`."""
    names = name_runs(runs, sources, pythons)
    displayed = tuple(run if isinstance(run, Run) else Run.of(run) for run in runs)
    return RunComparison(displayed, names, differences_from_first(runs, names))
