"""How a run with a fix is compared with the run in which a compiled region was faulty.

A fix may split the region into other graphs, or leave it to eager. Its work then has other names and sites.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from rocmlab.investigation.program.run import ProgramRun
from rocmlab.investigation.recording.culprits import Culprit
from rocmlab.investigation.recording.journals import Journals
from rocmlab.model.work_kinds import COMPILED
from rocmlab.worker.recorder import journal

_COMPILER = re.compile(r"^torch\._(dynamo|inductor)\.exc\.", re.MULTILINE)  # its errors, in a traceback


def region_of(culprit: Culprit) -> str:
    """Return the name of the compiled function or module that a culprit is a graph of, or else nothing."""
    if culprit.work != COMPILED:
        return ""
    return str(culprit.facts.get("region") or culprit.op.partition(" ")[0])


def has_region_fault(run: ProgramRun, region: str, earlier: ProgramRun) -> bool:
    """Return whether a region is still faulty in a run with a fix, or the compiler now raises for it."""
    has_new_error = run.end.failure == "error" and run.end.exception != earlier.end.exception
    return region in map(region_of, run.culprits) or bool(has_new_error and _COMPILER.search(run.end.log))


def _passes_by_step(journals: Journals, backward: bool) -> Counter[Any]:
    passes: Counter[Any] = Counter()
    for process in journals:
        for number, step in process.steps.items():
            if step["backward"] == backward:
                key = step["function"], process.site(number)
                passes[key] = max(passes[key], int(process.of_step(number, journal.COUNT)))
    return passes


def passes_in_its_place(journals: Journals, earlier: Journals, backward: bool) -> int:
    """Return how often a run has done work that the `earlier` one lacks, since it was compiled there."""
    return max((_passes_by_step(journals, backward) - _passes_by_step(earlier, backward)).values(), default=0)
