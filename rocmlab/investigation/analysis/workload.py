"""A workload: distinct cases, each with the number of times that it was called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.engine.pool import Pool, parse_device
from rocmlab.engine.runners import Runner, local_runner, notes_on_devices, of_one_model, why_no_gpu
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import SweepJob, sweep
from rocmlab.engine.workers import CaseOptions
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result


@dataclass(frozen=True)
class WorkloadItem:
    """One case of a workload, and what the workload knows of it."""

    case: Case
    count: int
    details: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None  # where it was called, if that is known
    amend: Callable[[Result], Result] | None = None  # adds what the workload itself showed
    result: Result | None = None  # if it has been judged already, in the workload itself

    def counted(self, result: Result) -> Result:
        """Return the case's result with its count and the rest of that knowledge added."""
        result = replace(result, details={**result.details, "count": self.count, **self.details})
        return self.amend(result) if self.amend else result


def total_us(result: Result) -> float | None:
    """Return the time of all the calls that a result stands for, if it was timed."""
    return call_count(result) * result.latency.median_us if result.latency else None


def spent_s(result: Result) -> tuple[float, float]:
    """Return the seconds that a script spent in a result's calls: in the first, and in the later ones."""
    return result.details.get("first_s", 0.0), result.details.get("later_s", 0.0)


def call_count(result: Result) -> int:
    """Return how many calls a result stands for."""
    return int(result.details.get("count", 1))


def ranked(results: Sequence[Result]) -> list[Result]:
    """Sort results by total time, the longest first. Those without one follow, by their calls."""
    return sorted(results, key=lambda result: (-(total_us(result) or 0), -call_count(result)))


def _runner_of_known_result(machine: Machine, result: Result) -> Runner:
    """Return a runner that runs nothing, and gives this result."""
    return Runner(machine, lambda case, options: replace(result, machine=machine.name))


def run_workload(
    pool: Pool,
    items: Sequence[WorkloadItem],
    options: CaseOptions,
    *,
    device: str | None = None,
    notes: Sequence[str] = (),
    output: Output | None = None,
    ending: Result | None = None,
    left_out: str = "",
) -> RunRecord:
    """Check and time the items, and return their run.

    Each case is tied to one device, and not split among GPUs, since the times are ranked against each other.
    `ending` is that of the script that made the calls. A failure becomes the last result.
    """
    visible = [pool.machines(device or item.device, item.case.env) for item in items]
    visible = visible or [pool.machines(device)]
    machines, jobs = [of_one_model(devices)[0] for devices in visible], []
    for item, machine in zip(items, machines):
        runner = _runner_of_known_result(machine, item.result) if item.result else local_runner(pool, machine)
        jobs.append(SweepJob(item.case, runner, item.counted))
    distinct = {
        machine.name: local_runner(pool, machine, notes_on_devices(of_one_model(devices), devices))
        for machine, devices in zip(machines, visible)
    }
    runners = sorted(distinct.values(), key=lambda runner: runner.machine.kind == "cpu")
    if not parse_device(device):
        notes = (*notes, *why_no_gpu(runners[0].machine))
    passed = None
    if ending:
        ended = replace(ending, machine=runners[0].machine.name)
        if ended.is_finding:
            jobs.append(SweepJob(ended.case, _runner_of_known_result(runners[0].machine, ended)))
        else:
            passed = ended
    return sweep(jobs, runners, options, output, notes=notes, ending=passed, left_out=left_out)
