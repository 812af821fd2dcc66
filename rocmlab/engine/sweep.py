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
from rocmlab.engine.pool import CaseOptions
from rocmlab.engine.runners import Runner, RunnerLost
from rocmlab.engine.saving import Output, RunWriter, require_same_run
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, cases_without_result
from rocmlab.model.result import Result


@dataclass(frozen=True, eq=False)
class SweepJob:
    """A case that is tied to one device, or whose result gains something before it is written."""

    case: Case
    runner: Runner | None = None
    amend: Callable[[Result], Result] = lambda result: result


def timestamp() -> str:
    """Return the time now, as a run's `created` has it."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def sweep(
    cases: Sequence[Case | SweepJob],
    runners: Sequence[Runner],
    options: CaseOptions,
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
    all_notes = dict.fromkeys((*notes, *(note for runner in runners for note in runner.notes)))
    machines = tuple(runner.machine for runner in runners)
    run = RunRecord(machines, (), timestamp(), tuple(all_notes), ending, left_out=left_out)
    jobs = [item if isinstance(item, SweepJob) else SweepJob(item) for item in dict.fromkeys(cases)]
    is_tied = any(job.runner for job in jobs)
    working = runners[:1] if is_tied else runners

    def kind(machine: Machine) -> Hashable:
        """Return what the machines that share one queue have in common."""
        if is_tied:
            return machine.name
        return (machine.device_name, machine.arch, machine.torch) if each_kind else None

    with output or Output() as output, ExitStack() as stack:
        was_running: list[Case] = []
        if old := output.run_to_continue():
            require_same_run(old, run.machines, [job.case for job in jobs])
            run, was_running = replace(old.run, notes=run.notes), runfile.in_flight(old.path)
        done = {(result.case, kind(run.machine_of(result))) for result in run.results}
        # The case that was running may be what took the machine down, so it goes last.
        ordered = sorted(jobs, key=lambda job: job.case in was_running)
        queues: dict[Hashable, deque[SweepJob]] = {}
        for runner in working:
            due = (job for job in ordered if (job.case, kind((job.runner or runner).machine)) not in done)
            queues[kind(runner.machine)] = deque(due)
        todo = tuple(job.case for queue in queues.values() for job in queue)
        run = replace(run, missing=len(todo), pending=todo, plan=tuple(job.case for job in jobs))
        if old and len(run.results) + run.missing < old.planned:
            raise LabError(
                f"cannot resume {old.path}: it planned {old.planned:,} cases, and this would end it at "
                f"{len(run.results) + run.missing:,}; repeat that command"
            )
        writer = stack.enter_context(RunWriter(output, run, old)) if output.path else None
        task = stack.enter_context(activity.doing("Checking"))
        threads = _SweepThreads(list(run.results), run.missing, options, writer, task, on_result)
        lost = threads.work([(runner, queues[kind(runner.machine)]) for runner in working])
    unfinished = threads.total - len(threads.results)
    if unfinished and not options.stop.requested:
        raise LabError(f"lost {', '.join(lost)} with {unfinished} case(s) still to run{output.advice}")
    order = {job.case: index for index, job in enumerate(jobs)}
    results = sorted(threads.results, key=lambda result: order.get(result.case, -1))
    losses = (f"Lost {name} during the run; its case ran elsewhere." for name in lost)
    whole = replace(run, results=tuple(results), notes=(*run.notes, *losses), missing=0, pending=(), plan=())
    if not unfinished:
        return whole
    pending = cases_without_result(todo, threads.results[len(run.results) :])
    return replace(whole, missing=unfinished, pending=pending, plan=run.plan)


def run_in_threads(tasks: Sequence[Callable[[], None]], stop: Stop) -> None:
    """Run the tasks side by side. Ctrl-C or an exception in one stops the others, and is raised."""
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


class _SweepThreads:
    """The threads of one sweep, one for each runner."""

    def __init__(
        self,
        results: list[Result],
        todo: int,
        options: CaseOptions,
        writer: RunWriter | None,
        task: activity.Activity,
        on_result: Callable[[Result], None],
    ) -> None:
        self.results, self.total = results, len(results) + todo
        self.options, self.writer, self.task, self.on_result = options, writer, task, on_result
        self.lock = threading.Lock()
        self.lost: list[str] = []

    def work(self, runners: list[tuple[Runner, deque[SweepJob]]]) -> list[str]:
        """Let each runner empty its queue, and return the names of the machines that were lost."""
        self.task.count(len(self.results), self.total, "case")
        # A lost runner hands its case back, perhaps after the others have found the queue empty.
        while not self.options.stop.requested:
            busy = [
                (runner, queue) for runner, queue in runners if queue and runner.machine.name not in self.lost
            ]
            if not busy:
                break
            run_in_threads([partial(self._drain, *pair) for pair in busy], self.options.stop)
        return self.lost

    def _drain(self, runner: Runner, queue: deque[SweepJob]) -> None:
        """Run jobs from the queue until it is empty, the sweep is stopped or the runner is lost."""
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
                    self.on_result(result)  # first, so that whoever hears the count has the result
                    self.task.count(len(self.results), self.total, "case")
            except RunnerLost:
                queue.appendleft(job)
                self.lost.append(runner.machine.name)
                return
            except Stopped:
                return
            except BaseException:
                self.options.stop.request()
                raise
