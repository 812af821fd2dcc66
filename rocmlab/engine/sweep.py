"""Running many cases, on one or more devices, into a run."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial

from rocmlab.engine import activity, runfile
from rocmlab.engine.pool import Options
from rocmlab.engine.runners import Runner, RunnerLost
from rocmlab.engine.saving import Output, Writer, require_same_run
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, without
from rocmlab.model.result import Result


@dataclass(frozen=True, eq=False)
class Job:
    """A case that is tied to one device, or whose result gains something before it is written."""

    case: Case
    runner: Runner | None = None
    amend: Callable[[Result], Result] = lambda result: result


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def sweep(
    cases: Sequence[Case | Job],
    runners: Sequence[Runner],
    options: Options,
    output: Output | None = None,
    each_kind: bool = False,
    notes: Sequence[str] = (),
    ending: Result | None = None,
    left_out: str = "",
    on_result: Callable[[Result], None] = lambda result: None,
) -> RunRecord:
    """Split the cases among the runners, or with `each_kind` repeat them on each kind of device.

    If any is tied to a device, all run in turn, so that no time is disturbed by another device's work.
    A requested stop returns what has finished, as an incomplete run.
    Results come back in the order of `cases`; `on_result` gets each as soon as it is there.
    """
    said = dict.fromkeys((*notes, *(note for runner in runners for note in runner.notes)))
    machines = tuple(runner.machine for runner in runners)
    run = RunRecord(machines, (), now(), tuple(said), ending, left_out=left_out)
    jobs = [one if isinstance(one, Job) else Job(one) for one in dict.fromkeys(cases)]
    tied = any(job.runner for job in jobs)
    working = runners[:1] if tied else runners

    def kind(machine: Machine) -> Hashable:
        if tied:
            return machine.name
        return (machine.device_name, machine.arch, machine.torch) if each_kind else None

    with output or Output() as output, ExitStack() as stack:
        last: list[Case] = []
        if old := output.earlier():
            require_same_run(old, run.machines, [job.case for job in jobs])
            run, last = replace(old.run, notes=run.notes), runfile.in_flight(old.path)
        done = {(result.case, kind(run.machine_of(result))) for result in run.results}
        # The case that was running may be what took the machine down, so it goes last.
        ordered = sorted(jobs, key=lambda job: job.case in last)
        queues = {
            k: deque(job for job in ordered if (job.case, kind((job.runner or runner).machine)) not in done)
            for k, runner in {kind(runner.machine): runner for runner in working}.items()
        }
        todo = tuple(job.case for queue in queues.values() for job in queue)
        run = replace(run, missing=len(todo), pending=todo, plan=tuple(job.case for job in jobs))
        if old and len(run.results) + run.missing < old.planned:
            raise LabError(
                f"cannot resume {old.path}: it planned {old.planned:,} cases, and this would end it at "
                f"{len(run.results) + run.missing:,}; repeat that command"
            )
        writer = stack.enter_context(Writer(output, run, old)) if output.path else None
        task = stack.enter_context(activity.doing("Checking"))
        threads = _Threads(list(run.results), run.missing, options, writer, task, on_result)
        lost = threads.work([(runner, queues[kind(runner.machine)]) for runner in working])
    left = threads.total - len(threads.results)
    if left and not options.stop.requested:
        raise LabError(f"lost {', '.join(lost)} with {left} case(s) still to run{output.advice}")
    order = {job.case: index for index, job in enumerate(jobs)}
    results = sorted(threads.results, key=lambda result: order.get(result.case, -1))
    losses = (f"Lost {name} during the run; its case ran elsewhere." for name in lost)
    pending, plan = (without(todo, threads.results[len(run.results) :]), run.plan) if left else ((), ())
    notes = (*run.notes, *losses)
    return replace(run, results=tuple(results), notes=notes, missing=left, pending=pending, plan=plan)


def in_threads(tasks: Sequence[Callable[[], None]], stop: Stop) -> None:
    """Run them side by side. Ctrl-C or an exception in one stops the others, and is raised."""
    with ThreadPoolExecutor(len(tasks)) as executor:
        try:
            futures = [executor.submit(task) for task in tasks]
            while True:
                done, running = wait(futures, timeout=0.1)  # on Windows, Ctrl-C cannot break an endless wait
                for future in done:
                    future.result()
                if not running:
                    return
        except BaseException:
            stop.request()
            raise


class _Threads:
    """The threads of one sweep, one for each runner."""

    def __init__(
        self,
        results: list[Result],
        todo: int,
        options: Options,
        writer: Writer | None,
        task: activity.Task,
        on_result: Callable[[Result], None],
    ) -> None:
        self.results, self.total = results, len(results) + todo
        self.options, self.writer, self.task, self.on_result = options, writer, task, on_result
        self.lock = threading.Lock()
        self.lost: list[str] = []

    def work(self, runners: list[tuple[Runner, deque[Job]]]) -> list[str]:
        """Returns the names of the machines that were lost."""
        self.task.count(len(self.results), self.total, "case")
        # A lost runner hands its case back, perhaps after the others have found the queue empty.
        while not self.options.stop.requested and (
            busy := [
                (runner, queue) for runner, queue in runners if queue and runner.machine.name not in self.lost
            ]
        ):
            in_threads([partial(self._drain, *pair) for pair in busy], self.options.stop)
        return self.lost

    def _drain(self, runner: Runner, queue: deque[Job]) -> None:
        while not self.options.stop.requested:
            with self.lock:
                if not queue:
                    return
                job = queue.popleft()
            try:
                if self.writer:
                    self.writer.begin(job.case)
                result = job.amend((job.runner or runner).run(job.case, self.options))
                with self.lock:
                    if self.writer:
                        self.writer.add(result)
                    self.results.append(result)
                    self.task.count(len(self.results), self.total, "case")
                    self.on_result(result)
            except RunnerLost:
                queue.appendleft(job)
                self.lost.append(runner.machine.name)
                return
            except Stopped:
                return
            except BaseException:
                self.options.stop.request()
                raise
