"""What is done with work that is no ATen call: it is marked as in flight, timed, searched for NaN and judged.

It becomes a distinct call like any other. But it arrives outside the dispatch mode, and ATen calls or further
work may come inside it.
"""

from __future__ import annotations

from contextlib import suppress
from time import perf_counter
from typing import Any

from rocmlab.model.work_kinds import COMPILED, EXTENSION, GRAPH, TRITON
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import peak
from rocmlab.ops.core.work import Work
from rocmlab.worker.recorder import journal
from rocmlab.worker.recorder.calls import DistinctCall, OperatorStep
from rocmlab.worker.recorder.judged_work import WorkCall, WorkTraits, own_work
from rocmlab.worker.recorder.nonfinite import has_numbers
from rocmlab.worker.recorder.stray_writes import Bystanders
from rocmlab.worker.recorder.watcher import Watcher


def _uses_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


class OutsideWatcher:
    """Runs each piece of work on the program's behalf, and records it with the ATen calls of `watcher`."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.numbers, self.findings = watcher, watcher.numbers, watcher.findings
        self._traits: dict[tuple[str, str], WorkTraits] = {}

    def run(self, work: Work) -> Any:
        """Do a piece of work and record it, and return its output."""
        watcher, numbers = self.watcher, self.numbers
        if _uses_gpu() and watcher.is_recording_graph():
            self.findings.note(GRAPH)
            return work.run()
        if work.is_trial:
            return self._run_trial(work)
        traits = self._traits.get((work.kind, work.label)) or self._add_traits(work)
        if not (call := self._distinct_call(traits, work)):
            self.findings.note(work.kind, work.label)
            return work.run()
        site, backward = (work.site, work.backward) if work.site else watcher.sites.now()
        if work.defined_in:
            site, backward = watcher.sites.of_function(work.defined_in, site), work.backward
        step = watcher.add_step(traits, site, backward)
        step.last = call
        count = numbers[call.at] = numbers[call.at] + 1
        is_due = count >= call.due and (count == 1 or perf_counter() > watcher.may_judge_from)
        is_due = work.is_urgent or (is_due and not work.only_if_urgent)
        waits = is_due or call.gpu is None or numbers[journal.CALLS] < watcher.waits_until
        waits = waits or bool(watcher.tracker.on_their_way)
        with watcher.outer_slot(step) as slot:
            numbers[slot + journal.CALL] = call.number
            bystanders = self._prepare(call, step, slot, work, waits, is_due)
            calls_before = numbers[journal.CALLS]
            numbers[slot + journal.DOING], start = journal.OUTSIDE, perf_counter()
            try:
                output = work.run()
                if waits and call.gpu is not None:
                    torch.cuda.current_stream(call.gpu).synchronize()
            except Exception as error:
                self.findings.report_outside_error(step, error, is_certain=waits)
                raise
            if waits:
                watcher.add_time(call, count, perf_counter() - start)

        def examine() -> None:
            with watcher.outer_slot(step, is_counted=False) as slot:
                numbers[slot + journal.CALL], numbers[slot + journal.DOING] = call.number, journal.JUDGING
                try:
                    with own_work():
                        if bystanders:
                            saw_other_calls = numbers[journal.CALLS] != calls_before
                            watcher.look_for_stray_write(call, step, bystanders, saw_other_calls)
                        self._examine(call, step, work, output, waits, is_due)
                except Exception:  # no memory, or a kind of tensor that cannot be read
                    self.findings.note("unread")

        if watcher.options.judges and call.is_readable:
            work.when_finished(examine)
        return output

    def _run_trial(self, work: Work) -> Any:
        """Do work that is only marked as in flight, at a step of its own. It waits for the GPU by itself."""
        key = f"{work.kind} trial", work.label
        step = self.watcher.add_step(
            self._traits.setdefault(key, WorkTraits(work)), *self.watcher.sites.now()
        )
        if _uses_gpu():
            torch.cuda.current_stream().synchronize()
        with self.watcher.outer_slot(step) as slot:
            self.numbers[slot + journal.DOING] = journal.OUTSIDE
            try:
                return work.run()
            except Exception as error:
                self.findings.report_outside_error(step, error, is_certain=True)
                raise

    def _add_traits(self, work: Work) -> WorkTraits:
        return self._traits.setdefault((work.kind, work.label), WorkTraits(work))

    def _distinct_call(self, traits: WorkTraits, work: Work) -> DistinctCall | None:
        """Return the distinct call that stands for the work, or None if its tensors cannot be described."""
        with suppress(Exception):
            key = traits, work.signature()
            if call := self.watcher.distinct.get(key):
                return call
            # Work that is given no tensor is taken to run on the GPU.
            device = "cuda" if not work.read and _uses_gpu() else None
            return self.watcher.add_call(key, traits, work.read, {"device": device})
        return None

    def _prepare(
        self, call: DistinctCall, step: OperatorStep, slot: int, work: Work, waits: bool, is_due: bool
    ) -> Bystanders | None:
        """Finish the GPU's earlier work, and have the inputs kept if the work is to be judged.

        Return the tensors that must be as they were afterwards, if those are watched.
        """
        watcher = self.watcher
        if not waits:
            if watcher.peaks.held:
                with torch._C._DisableTorchDispatch():
                    watcher.peaks.measure()  # the work may write anywhere
            return None
        with own_work():
            if self.numbers[call.at] == 1:
                self.findings.introduce_work(call, step, work)
            self.numbers[slot + journal.DOING] = journal.WAITING
            watcher.wait_for_gpu(call.gpu)
            self.numbers[slot + journal.DOING] = journal.JUDGING
            is_judged = is_due and watcher.options.judges and watcher.judges_routinely
            if is_judged and self.findings.may_learn(call):
                with suppress(Exception):  # its `reference` then says why it cannot be judged
                    work.keep_inputs()
                    if facts := work.forecast():
                        self.findings.report_forecast(call, step, facts)
            if is_due and work.kind in (TRITON, EXTENSION):
                return watcher.bystanders_of(call, work.kind, [work.args, work.kwargs])
        return None

    def _examine(
        self, call: DistinctCall, step: OperatorStep, work: Work, output: Any, waits: bool, is_due: bool
    ) -> None:
        """Search the results of finished work for NaN, and judge it if its turn has come."""
        watcher, ended, results = self.watcher, perf_counter(), work.results(output)
        floating = [tensor for tensor in results.values() if has_numbers(tensor)]
        if not waits:
            watcher.queue_tensors(step, floating)
            return
        watcher.flush()
        arguments, turn = {"read": work.read, "written": work.written}, call.turn
        real = WorkCall(call.traits, arguments, arguments, output, False, work, results)
        outputs = [(tensor, peak(tensor.detach())) for tensor in floating]
        is_sound = self.findings.follow_nonfinite(call, step, arguments, real, outputs)
        is_sound |= work.kind == COMPILED  # it must treat a NaN as the uncompiled function does
        if is_due:
            call.due = 2 * self.numbers[call.at]
            if watcher.judges_routinely and call.turn == turn:  # a NaN has not had it judged just now
                self.findings.judge(call, step, real, is_sound, is_suspect=False)
                watcher.charge_judging(call, ended)
