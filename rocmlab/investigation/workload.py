"""A workload: distinct cases, each with the number of times that it was called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.engine import runfile
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.sweep import Output, Progress, now
from rocmlab.model.case import Case
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result


@dataclass(frozen=True)
class Item:
    case: Case
    count: int
    details: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None  # where it was called, if that is known
    amend: Callable[[Result], Result] | None = None  # adds what the workload itself showed


def total_us(result: Result) -> float | None:
    """The time of all the calls that a result stands for."""
    return calls(result) * result.latency.median_us if result.latency else None


def calls(result: Result) -> int:
    count = result.details.get("count")
    return count if isinstance(count, int) and 0 <= count < 2**63 else 1  # a run file may hold anything


def ranked(results: Sequence[Result]) -> list[Result]:
    """Longest total time first; those without a time follow, most often called first."""
    return sorted(results, key=lambda result: (-(total_us(result) or 0), -calls(result)))


def run_workload(
    pool: Pool,
    items: Sequence[Item],
    options: Options,
    *,
    device: str | None = None,
    notes: Sequence[str] = (),
    output: Output | None = None,
    progress: Progress = lambda results, total: None,
) -> RunRecord:
    """Not split among GPUs as a sweep is: times are ranked against each other."""
    machines = [pool.machines(device or item.device, item.case.env)[0] for item in items]
    distinct = {machine.name: machine for machine in machines or pool.machines(device)[:1]}
    run = RunRecord(tuple(sorted(distinct.values(), key=lambda m: m.kind == "cpu")), (), now(), tuple(notes))
    results: list[Result] = []
    with ExitStack() as stack:
        writer = None
        if output and output.path:
            writer = stack.enter_context(runfile.Writer(output.path, run, output.overwrite))
        progress(results, len(items))
        for item, machine in zip(items, machines):
            if writer:
                writer.begin(item.case)
            result = pool.run(item.case, machine, options)
            result = replace(result, details={**result.details, "count": item.count, **item.details})
            results.append(item.amend(result) if item.amend else result)
            if writer:
                writer.add(results[-1])
            progress(results, len(items))
    return replace(run, results=tuple(results))
