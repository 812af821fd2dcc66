"""A workload: distinct cases, each with the number of times that it was called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rocmlab.engine.devices import notes_on, of_one_model, why_no_gpu
from rocmlab.engine.pool import Options, Pool, parse_device
from rocmlab.engine.runners import Runner, local_runner
from rocmlab.engine.saving import Output
from rocmlab.engine.sweep import Job, sweep
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result


@dataclass(frozen=True)
class Item:
    case: Case
    count: int
    details: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None  # where it was called, if that is known
    amend: Callable[[Result], Result] | None = None  # adds what the workload itself showed
    result: Result | None = None  # if it has been judged already, in the workload itself

    def counted(self, result: Result) -> Result:
        result = replace(result, details={**result.details, "count": self.count, **self.details})
        return self.amend(result) if self.amend else result


def total_us(result: Result) -> float | None:
    """The time of all the calls that a result stands for."""
    return calls(result) * result.latency.median_us if result.latency else None


def spent_s(result: Result) -> tuple[float, float]:
    """The seconds that a script spent in those calls: in the first, and in the later ones."""
    first, later = (result.details.get(name) for name in ("first_s", "later_s"))
    if isinstance(first, (int, float)) and isinstance(later, (int, float)) and 0 <= first + later < 1e9:
        return first, later
    return 0.0, 0.0


def calls(result: Result) -> int:
    count = result.details.get("count")
    return count if isinstance(count, int) and 0 <= count < 2**63 else 1  # a run file may hold anything


def ranked(results: Sequence[Result]) -> list[Result]:
    """Longest total time first; those without a time follow, most often called first."""
    return sorted(results, key=lambda result: (-(total_us(result) or 0), -calls(result)))


def _told(machine: Machine, result: Result) -> Runner:
    return Runner(machine, lambda case, options: replace(result, machine=machine.name))


def run_workload(
    pool: Pool,
    items: Sequence[Item],
    options: Options,
    *,
    device: str | None = None,
    notes: Sequence[str] = (),
    output: Output | None = None,
    ending: Result | None = None,
    left_out: str = "",
) -> RunRecord:
    """Each case is tied to one device, not split among GPUs: times are ranked against each other.

    `ending` is that of the script that made the calls. A failure becomes the last result.
    """
    visible = [pool.machines(device or item.device, item.case.env) for item in items] or [
        pool.machines(device)
    ]
    machines = [of_one_model(some)[0] for some in visible]
    jobs = [
        Job(item.case, _told(on, item.result) if item.result else local_runner(pool, on), item.counted)
        for item, on in zip(items, machines)
    ]
    distinct = {
        on.name: local_runner(pool, on, notes_on(of_one_model(some), some))
        for on, some in zip(machines, visible)
    }
    runners = sorted(distinct.values(), key=lambda runner: runner.machine.kind == "cpu")
    if not parse_device(device):
        notes = (*notes, *why_no_gpu(runners[0].machine))
    passed = None
    if ending:
        ended = replace(ending, machine=runners[0].machine.name)
        if ended.is_finding:
            jobs.append(Job(ended.case, _told(runners[0].machine, ended)))
        else:
            passed = ended
    return sweep(jobs, runners, options, output, notes=notes, ending=passed, left_out=left_out)
