"""What a study or a hunt consists of, and how any of them is run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import NamedTuple

from rocmlab.engine.plan import common_env, expand, make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.model.axes import parse_switch
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.words import join_words, spell_option
from rocmlab.views.document import Document
from rocmlab.views.progress import working


class CollectedCases(NamedTuple):
    """Cases that only the torch under test can name, and notes on what was left out."""

    cases: Sequence[Case] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Recipe:
    """A study: which cases it runs, and what it says of their results."""

    title: str  # as it stands in a sentence, such as "that run is no eig study"
    ops: Sequence[str]  # the operators of its cases
    plan: Callable[[Machine, bool], list[Case]]  # the second argument asks for a quick plan
    document: Callable[[RunRecord], Document]
    timed_on: Sequence[str] = ("cpu", "cuda", "rocm")  # on a GPU, timing also lists the kernels
    variables: Sequence[str] = ()  # each is tried as 0 and 1 on ROCm, unless the caller gives others
    # These run first.
    collect: Callable[[Pool, Machine, Env, bool, CaseOptions], CollectedCases] | None = None

    def cases(
        self, machine: Machine, quick: bool, env: EnvGrid = None, first: Sequence[Case] = ()
    ) -> list[Case]:
        """Return the cases `first` and then those of the plan, under each setting of the variables."""
        grid = env_grid(env)
        if not grid and machine.kind == "rocm":
            grid = {name: ["0", "1"] for name in self.variables}
        planned = [*first, *self.plan(machine, quick)]
        settings = [case.env for case in expand(planned[0].op, planned[0].axes, grid)]
        return [Case(case.op, case.axes, {**case.env, **setting}) for setting in settings for case in planned]

    def checked_results(self, run: RunRecord) -> tuple[Result, ...]:
        """Return a run's results with every axis filled in. Raise LabError if they are not this study's.

        A run file may hold anything, and the documents rely on each case having its operator's axes.
        """
        if not run.results:
            raise LabError(f"that run has no results, so there is no {self.title} to show")
        results = []
        for result in run.results:
            case = result.case
            if case.op not in self.ops:
                raise LabError(f"that run is no {self.title}: it holds cases of {case.op}")
            results.append(replace(result, case=replace(make_case(case.op, case.axes), env=case.env)))
        return tuple(results)


@dataclass(frozen=True)
class StudyRequest:
    """What the caller of `rocmlab.study` or `rocmlab.hunt` asked for, as it was given."""

    saved_run: RunRecord | str | PathLike[str] | None  # with one, nothing is run
    quick: bool
    env: EnvGrid
    python: str | PathLike[str] | None
    device: str | None
    timeout: float
    output: Output


@working("Preparing the cases")
def run_study(
    recipe: Recipe, request: StudyRequest, load: Callable[[RunRecord | str | PathLike[str]], RunRecord]
) -> RunRecord:
    """Return the run that a study shows: a new one, or the saved one that was asked for, opened by `load`."""
    request = replace(request, quick=parse_switch("quick", request.quick), env=env_grid(request.env))
    if not request.saved_run:
        run = _run_cases(recipe, request)
    elif request.quick or request.env or request.python or request.device or request.output.path:
        others = join_words(map(spell_option, ("quick", "env", "python", "device", "out")), "and")
        raise LabError(f"{spell_option('run')} shows a saved run, so {others} do not apply")
    else:
        run = load(request.saved_run)
    return replace(run, results=recipe.checked_results(run))


def _run_cases(recipe: Recipe, request: StudyRequest) -> RunRecord:
    """Plan the study for the machine that the request names, and run it."""
    options = CaseOptions(timeout=request.timeout)
    with request.output, Pool(request.python) as pool:
        # The variables may be what makes the GPU work, so they are set when asking what the machine is.
        sample = expand(recipe.ops[0], {}, request.env)
        machine = local_runners(pool, sample, request.device)[0].machine
        collected = CollectedCases()
        if recipe.collect:
            collected = recipe.collect(pool, machine, common_env(sample), request.quick, options)
        cases = recipe.cases(machine, request.quick, request.env, collected.cases)
        runners = local_runners(pool, cases, request.device)
        options = replace(options, timing=machine.kind in recipe.timed_on)
        with working("Checking"):
            return sweep(cases, runners, options, request.output, notes=collected.notes)
