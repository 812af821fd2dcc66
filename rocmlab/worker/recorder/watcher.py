"""What is done with every call: it is marked as in flight, timed, searched for NaN, and at times judged.

A call takes one of two paths. On a CPU, and on a GPU at first or when a judgement is due, it is waited for.
Otherwise it takes the fast path, on which the GPU runs ahead and the outputs are searched later.
"""

from __future__ import annotations

import itertools
import math
import threading
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import get_ident
from time import perf_counter, sleep
from typing import Any

from rocmlab.model.call import Site
from rocmlab.model.work_kinds import CUSTOM, GRAPH
from rocmlab.ops.aten import checked_inputs
from rocmlab.ops.aten.real_call import RealCall
from rocmlab.ops.aten.slicing import slice_call
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import MOST_UNCUT, Named, peak
from rocmlab.worker.recorder import journal, judging, peaks
from rocmlab.worker.recorder.calls import CasePart, DistinctCall, OperatorStep
from rocmlab.worker.recorder.custom_calls import as_custom_call
from rocmlab.worker.recorder.findings import Findings
from rocmlab.worker.recorder.judged_work import WorkCall, WorkTraits
from rocmlab.worker.recorder.nonfinite import has_numbers, largest
from rocmlab.worker.recorder.sites import NOWHERE, Sites
from rocmlab.worker.recorder.stray_writes import Bystanders, StrayWrites

# A GPU is waited for after each of this many calls: at the start, and after a NaN that came unseen.
WAITED = 10_000
# Repeats are judged for this many seconds, and then for this share of the time. A step's first gets half.
ALLOWED_S, SHARE = 6.0, 0.02
JUMP = 1e3  # an output that is this many times its step's largest so far is judged
# A step that only one other has followed, this often, is taken to be so again. One call in so many checks it.
HABIT, CHECKED = 16, 31
INTERRUPT_WAIT_S = 10.0  # that the lab may take to interrupt a program that has made enough calls
_CPU = "cpu"
_CHOICES = {list, int, bool}  # types of arguments that are no tensor; asking `isinstance` is slow


@dataclass(frozen=True)
class RecorderOptions:
    """What the lab asks of the recorder."""

    folder: str  # for the journal
    launcher: str = ""  # the file that started the program; empty for a block of code
    interrupt: str = ""  # a file that is made when the lab interrupts the program
    capture: str = ""  # the `ops` of a capture, default or all; empty in any other run
    variables: dict[str, str] = field(default_factory=dict)  # for a capture: when each one is read
    inherited: dict[str, str | None] = field(default_factory=dict)  # and its value at the start
    calls: int | None = None  # have the program stopped after this many
    tensors: str = ""  # the folder to save some in
    waits: bool = False  # for the GPU, after every call
    judges: bool = True
    narrowing: dict[str, Any] | None = None  # the fields of a NarrowingOrder, for a wrong compiled region
    running_node: Sequence[str] = ()  # a module, its context variable, and the attribute with the node's id
    layers: dict[str, Any] = field(default_factory=dict)  # the fields of `TraceOptions`, for a layer trace

    @property
    def is_only_for_cases(self) -> bool:
        """Whether this is a default capture, whose cases are judged afterwards, by themselves.

        Then only a call that makes NaN is judged here, and only the first process is recorded.
        """
        return self.capture == "default"


@dataclass
class _ThreadState:
    slot: int  # where its numbers begin in the journal
    step: OperatorStep  # its last
    outer_slot: int = 0  # a second slot, for work inside which ATen calls may come


class Watcher:
    """Makes each call of one process on the program's behalf, and writes what it sees into the journal."""

    def __init__(self, options: RecorderOptions, own_journal: journal.Journal, sites: Sites) -> None:
        self.options, self.sites = options, sites
        self.journal, self.numbers = own_journal, own_journal.numbers
        self.findings = Findings(own_journal, options.tensors, whole_program=bool(options.launcher))
        self.tracker, self.peaks = self.findings.tracker, peaks.Peaks()
        self.distinct: dict[Any, DistinctCall] = {}  # by signature
        self.steps: dict[Any, OperatorStep] = {}
        self.threads: dict[int, _ThreadState] = {}
        self.waits_until = math.inf if options.waits else WAITED  # the serial number of a call
        self.judges_routinely = not options.is_only_for_cases
        self.most_calls = options.calls if options.calls and self.judges_routinely else math.inf
        self.is_at_limit = False
        self.is_in_known_capture = False  # of a GPU graph whose replays will be seen
        self.strays = StrayWrites()
        self.own_s = 0.0  # spent around the calls that were waited for
        self.start, self.judging_s = perf_counter(), 0.0
        self.may_judge_from = self.time_within_allowance(1)
        self.lock, self.slots = threading.RLock(), itertools.count()
        self.tensor, self.strided, self.int64 = torch.Tensor, torch.strided, torch.int64
        self.is_recording_graph = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)

    def handle(self, traits: Traits, args: Any, kwargs: Any, part: CasePart | None = None) -> Any:
        """Make one call and record it, and return its output. `part` ties it to a case of a capture.

        This runs for every call of the program, so the fast path calls as few methods as it can.
        """
        if traits.passive:
            if not traits.leaves_no_work:
                self.sites.now()
            try:
                return traits.run(*args, **kwargs)
            except Exception as error:
                return self.retry_or_raise(None, traits, args, kwargs, error, waited=False)
        try:
            key = self.signature(traits, args, kwargs)
            call = self.distinct.get(key)
        except (RuntimeError, TypeError):
            call = self.distinct.get(key := (traits,))
        if part:
            call = self.call_in_case(key, part, traits, args, kwargs)
        call = call or self.add_call(key, traits, args, kwargs)
        if call is None or (call.gpu is not None and self.is_recording_graph()):
            if call:
                self.findings.note("capture" if self.is_in_known_capture else GRAPH)
            return traits.run(*args, **kwargs)
        numbers, thread = self.numbers, self.threads.get(get_ident()) or self.add_thread()
        if (serial := numbers[journal.CALLS] + 1) > self.most_calls:
            self.stop_at_limit()
            return traits.run(*args, **kwargs)
        count, slot = numbers[call.at] + 1, thread.slot
        is_due = count >= call.due and (count == 1 or perf_counter() > self.may_judge_from)
        waits = is_due or call.gpu is None or serial <= self.waits_until or (part and part.waits)
        if not waits and self.tracker.on_their_way:  # a NaN is followed until it reaches a result
            waits = self.tracker.reads_a_carrier(traits, traits.by_name(args, kwargs))
        step = thread.step.next
        # Reading the stack is slow. A call that is not waited for is placed by habit, most of the time.
        if waits or thread.step.habit < HABIT or step.last is not call or not serial % CHECKED:
            step = self.step_from_stack(traits, thread.step)
        elif not step.backward:
            self.sites.remember(step.site)
        thread.step, step.last = step, call
        numbers[journal.CALLS] = numbers[slot + journal.SERIAL] = serial
        numbers[slot], numbers[slot + journal.STEP], numbers[slot + journal.DOING] = (
            call.number,
            step.number,
            journal.CALLING,
        )
        numbers[call.at] = count
        numbers[step.at] += 1
        try:
            if waits:
                return self.run_and_wait(call, step, slot, is_due, args, kwargs)
            if traits.mutates and self.peaks.held and self.may_overwrite_held_output(args):
                self.peaks.measure()
            try:
                output = traits.run(*args, **kwargs)
            except Exception as error:
                output = self.retry_or_raise(call, traits, args, kwargs, error, waited=False)
            self.queue_outputs(call, step, args, kwargs, output)
            return output
        finally:
            numbers[slot + journal.DOING] = journal.IDLE

    # Which call it is, and where.

    def signature(self, traits: Traits, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """Return what makes a call distinct. It raises for a tensor that has no plain sizes and strides."""
        parts: list[Any] = [traits]
        pairs, tensor = zip(traits.is_data, args), self.tensor
        if kwargs:
            pairs = [*pairs, *((traits.is_data[traits.names.index(n)], v) for n, v in kwargs.items())]  # type: ignore[assignment]
        for is_data, value in pairs:
            if not is_data and type(value) in _CHOICES:
                parts += value if type(value) is list else (value,)
            elif isinstance(value, tensor):
                parts += value.shape, value.stride(), value.dtype, value.device
            elif not is_data:
                parts.append(value)
            elif type(value) is list and value and isinstance(value[0], tensor):
                listed = value[:1] if traits.lists else [t for t in value if t is not None]
                parts += [len(value), *((t.shape, t.stride(), t.dtype, t.device) for t in listed)]
        return tuple(parts)

    def add_call(
        self, key: tuple[Any, ...], traits: Traits, args: Any, kwargs: Any, part: CasePart | None = None
    ) -> DistinctCall | None:
        """Number a new distinct call, and return it. None is for a call that is not to be recorded.

        Once the journal is full, an earlier call of the operator stands for it.
        """
        tensors = tensors_in([*args, *kwargs.values()])
        devices = [*(t.device for t in tensors), torch.device(kwargs.get("device") or _CPU)]
        if any(device.type == "meta" for device in devices):
            return None
        device = next((device for device in devices if device.type != _CPU), devices[0])
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        with self.lock:
            if len(self.distinct) >= journal.MOST_CALLS:
                self.numbers[journal.UNLISTED] += 1
                alike = (call for call in self.distinct.values() if call.traits is traits and not call.part)
                return next((call for call in alike if call.device == device), None)
            name = f"{zlib.crc32(repr((traits.label, key[1:])).encode()):08x}"
            is_odd = device.type not in (_CPU, "cuda") or any(
                t.layout != self.strided or t.is_nested or t.is_quantized for t in tensors
            )
            call = DistinctCall(len(self.distinct), name, traits, device, is_odd, part)
            return self.distinct.setdefault((key, part.case, part.grad_layout) if part else key, call)

    def call_in_case(
        self, key: tuple[Any, ...], part: CasePart, traits: Traits, args: Any, kwargs: Any
    ) -> DistinctCall | None:
        """Return the distinct call that counts this signature's calls for this part of a case."""
        call = self.distinct.get((key, part.case, part.grad_layout))
        if call is None and len(self.distinct) < journal.MOST_CALLS:
            return self.add_call(key, traits, args, kwargs, part)
        return call

    def add_step(self, traits: Traits, site: Site, backward: bool) -> OperatorStep:
        """Return the step of this operator at this site, after numbering it if it is new."""
        with self.lock:
            if (
                len(self.steps) >= journal.MOST_STEPS - 1024
            ):  # the rest is for each operator's calls beyond these
                site = NOWHERE
            key = site, traits, backward
            if key not in self.steps:
                number = min(len(self.steps), journal.MOST_STEPS - 1)
                self.steps[key] = OperatorStep(number, site, backward, deque(maxlen=24))
                kind = {"work": traits.kind, "owner": traits.owner} if isinstance(traits, WorkTraits) else {}
                if traits.is_custom:
                    kind = {"work": CUSTOM, "owner": traits.owner}
                self.journal.write(step=number, function=traits.label, site=site, backward=backward, **kind)
            return self.steps[key]

    def step_from_stack(self, traits: Traits, before: OperatorStep) -> OperatorStep:
        """Return the step that is being made now, and note that it has followed the step `before`."""
        site, backward = self.sites.now()
        step = self.steps.get((site, traits, backward)) or self.add_step(traits, site, backward)
        before.habit = before.habit + 1 if before.next in (None, step) else -math.inf
        before.next = step
        return step

    def add_slot(self) -> int:
        """Give this thread a place in the journal for its call in flight, and return where that begins."""
        slot = journal.THREADS + journal.THREAD * (next(self.slots) % journal.MOST_THREADS)
        self.numbers[slot + journal.IDENT] = get_ident()
        return slot

    def add_thread(self) -> _ThreadState:
        """Start to keep this thread's state, and return it."""
        state = _ThreadState(self.add_slot(), OperatorStep(0, NOWHERE, False, deque()))
        return self.threads.setdefault(get_ident(), state)

    def this_thread(self) -> _ThreadState:
        """Return the state of the calling thread."""
        return self.threads.get(get_ident()) or self.add_thread()

    # The fast path.

    def may_overwrite_held_output(self, args: Any) -> bool:
        """Return False for an int64 counter plus an int, which every batch norm makes, and else True."""
        return not (len(args) == 2 and type(args[1]) is int and getattr(args[0], "dtype", None) is self.int64)

    def queue_outputs(
        self, call: DistinctCall, step: OperatorStep, args: Any, kwargs: Any, output: Any
    ) -> None:
        """Have a call's outputs searched for NaN later, without waiting for the GPU now."""
        traits, pending = call.traits, self.peaks
        if traits.is_scaler:
            self.findings.note_loss_scaler()
        if call.is_readable:
            if type(output) is self.tensor:
                pending.add(step, (output,))
            elif traits.has_statistics:  # a NaN in those is in the output too
                pending.add(step, output[:1])
            elif traits.mask_at:
                pending.add(step, itertools.compress(output, args[traits.mask_at]))
            elif traits.lists and traits.mutates and not traits.outs:
                pending.add_list(step, args[0])
            else:
                pending.add(step, traits.results(traits.by_name(args, kwargs), output))
        if len(pending.owners) >= peaks.MOST or (traits.reads_back and not getattr(output, "is_cuda", False)):
            self.flush()

    def queue_tensors(self, step: OperatorStep, tensors: list[Any]) -> None:
        """Have a step's tensors searched for NaN later."""
        self.peaks.add(step, tensors)
        if len(self.peaks.owners) >= peaks.MOST:
            self.flush()

    def flush(self) -> None:
        """Read the peaks of the queued outputs. After a new NaN, wait for the GPU again for a while."""
        if self.peaks.owners:
            for step, size in self.peaks.read():
                if self.findings.add_late_peak(step, size):
                    self.waits_until = max(self.waits_until, self.numbers[journal.CALLS] + WAITED)
            if self.peaks.missed:
                self.findings.note("unread")

    # The path on which a call is waited for.

    def wait_for_gpu(self, gpu: int | None) -> None:
        """Wait until the GPU of this number, if there is one, has done what it was given."""
        if gpu is not None:
            torch.cuda.current_stream(gpu).synchronize()
            self.flush()

    def time_within_allowance(self, part: float) -> float:
        """Return the time from which the judging so far is within this part of its allowance."""
        return self.start + (self.judging_s / part - ALLOWED_S) / SHARE

    def charge_judging(self, call: DistinctCall, since: float) -> None:
        """Take the time of a judgement from the allowance, unless it was the call's first."""
        if self.numbers[call.at] > 1:
            self.judging_s += perf_counter() - since
        self.may_judge_from = self.time_within_allowance(1)

    def check_input(self, call: DistinctCall, step: OperatorStep, arguments: Named) -> int:
        """Return what the thread is about to do: CALLING, or INVALID.

        A GPU is spared a call that could hang it.
        """
        if not (complaint := checked_inputs.input_problem(call.traits.stem, arguments)):
            return journal.CALLING
        self.tracker.reach_all(call.traits.tensors_read(arguments))
        self.findings.report_invalid(call, step, complaint, refused=call.gpu is not None)
        if call.gpu is not None:
            raise IndexError(f"{call.traits.name}: {complaint}")
        return journal.INVALID

    def with_inputs_copied(self, real: RealCall, turn: int) -> RealCall | None:
        """Return the call with copies of what it will overwrite: all of that, or the part that is judged.

        Return None if even that part is too large, or there is no memory for it.
        """
        with suppress(RuntimeError):
            if sum(t.numel() for t in real.overwritten.values()) > MOST_UNCUT:
                real = slice_call(real, judging.slice_choices(turn, is_suspect=False)[-1])
            if sum(t.numel() for t in real.overwritten.values()) <= MOST_UNCUT:
                return real.with_saved_inputs()
        return None

    def run_and_wait(
        self, call: DistinctCall, step: OperatorStep, slot: int, is_due: bool, args: Any, kwargs: Any
    ) -> Any:
        """Make a call and wait for it, so that its inputs are still there when its output is known."""
        traits, numbers, count = call.traits, self.numbers, self.numbers[call.at]
        entered, arguments = perf_counter(), traits.by_name(args, kwargs)
        real: RealCall | None = RealCall(traits, arguments, arguments)
        try:
            if call.gpu is not None:  # so that an earlier kernel's fault is not laid on this call
                numbers[slot + journal.DOING] = journal.WAITING
                self.wait_for_gpu(call.gpu)
            numbers[slot + journal.DOING] = journal.JUDGING
            if count == 1:
                self.findings.introduce(call, step, arguments, self.options.judges and self.judges_routinely)
            is_custom = is_due and not traits.is_aten and call.is_readable
            bystanders = self.bystanders_of(call, CUSTOM, [args, kwargs]) if is_custom else None
            if traits.writes and call.is_readable:
                real = self.with_inputs_copied(RealCall(traits, arguments, arguments), call.turn)
            if traits.is_custom and call.is_readable and self.options.judges and real:
                is_judged = is_due and self.judges_routinely and self.findings.may_learn(call)
                real = as_custom_call(real, args, kwargs, call.device, is_judged)
        except Exception as error:
            self.report_error(None, traits, args, kwargs, error, waited=False)
            raise
        is_checked = traits.stem in checked_inputs.CHECKED_OPERATORS and not call.is_odd
        numbers[slot + journal.DOING] = (
            self.check_input(call, step, arguments) if is_checked else journal.CALLING
        )
        start = perf_counter()
        try:
            output = real.work.run() if isinstance(real, WorkCall) else traits.run(*args, **kwargs)
            if not traits.is_collective:
                self.wait_for_gpu(call.gpu)
        except Exception as error:
            output = self.retry_or_raise(call, traits, args, kwargs, error, waited=True)
        end, numbers[slot + journal.DOING] = perf_counter(), journal.JUDGING
        self.add_time(call, count, end - start)
        if is_due:
            call.due = 2 * count
        if bystanders:
            self.look_for_stray_write(call, step, bystanders, saw_other_calls=True)
        if self.options.judges and call.is_readable:
            try:
                self.examine(call, step, arguments, real, output, is_due, end)
            except RuntimeError:  # no memory
                self.findings.note("unread")
        else:
            self.tracker.reach_all(traits.tensors_read(arguments))  # a NaN cannot be followed further
        self.own_s += start - entered + perf_counter() - end
        return output

    def bystanders_of(self, call: DistinctCall, kind: str, arguments: list[Any]) -> Bystanders | None:
        """Return the tensors that a kernel from outside ATen is not given, if they are to be watched."""
        if not (self.options.judges and self.judges_routinely) or call.has_strayed:
            return None
        return self.strays.before(kind, call.traits.label, call.device, arguments)

    def look_for_stray_write(
        self, call: DistinctCall, step: OperatorStep, bystanders: Bystanders, saw_other_calls: bool
    ) -> None:
        """Report the kernel that has just run, if it has changed one of those tensors."""
        if name := bystanders.name_of_changed(saw_other_calls):
            self.findings.report_stray_write(call, step, name)

    def add_time(self, call: DistinctCall, count: float, seconds: float) -> None:
        """Record the time of a distinct call's `count`th run. The first is kept apart."""
        if count == 1:
            self.numbers[call.at + journal.FIRST_S] += seconds
        else:
            self.numbers[call.at + journal.TIMED_S] += seconds
            self.numbers[call.at + journal.TIMED] += 1

    def examine(
        self,
        call: DistinctCall,
        step: OperatorStep,
        arguments: Named,
        real: RealCall | None,
        output: Any,
        is_due: bool,
        ended: float,
    ) -> None:
        """Search a finished call's outputs for NaN, and judge the call if its turn has come."""
        traits, findings = call.traits, self.findings
        outputs = [tensor for tensor in traits.results(arguments, output) if has_numbers(tensor)]
        sizes = [peak(tensor) for tensor in outputs]
        size, largest_before = largest(sizes), self.numbers[step.at + journal.PEAK]
        real = real and real.with_output(output)
        is_sound = findings.follow_nonfinite(call, step, arguments, real, [*zip(outputs, sizes)])
        has_jumped = math.isfinite(size) and size > JUMP * largest_before > 0
        if has_jumped:
            is_owed = ended > self.may_judge_from
        else:
            is_owed = not step.was_judged and ended > self.time_within_allowance(0.5)
        if self.judges_routinely and (is_due or is_owed):
            findings.judge(call, step, real, is_sound, has_jumped)
            self.charge_judging(call, ended)
        if real and outputs and math.isfinite(size) and traits.keeps_nan and (is_due or traits.solves):
            findings.look_for_swallowed(call, step, real)

    # Errors, the limit on calls, and work around or beside the ATen calls.

    def retry_or_raise(
        self,
        call: DistinctCall | None,
        traits: Traits,
        args: Any,
        kwargs: Any,
        error: Exception,
        waited: bool,
    ) -> Any:
        """Report a call's exception and raise it, or repeat a call whose memory rocmlab may have held."""
        try:
            if not isinstance(error, torch.cuda.OutOfMemoryError) or (traits.mutates and not traits.passive):
                raise error
            self.peaks.measure()
            # The judge's thread has a workspace of its own, which may pin a large block. But the
            # workspaces must stay once a GPU graph uses one.
            if not {("capture", ""), (GRAPH, "")} & self.findings.noted:
                getattr(torch._C, "_cuda_clearCublasWorkspaces", bool)()
            return traits.run(*args, **kwargs)
        except Exception as last:
            self.report_error(call, traits, args, kwargs, last, waited)
            raise
        finally:
            del error  # its traceback holds this frame, and so the tensors

    def report_error(
        self,
        call: DistinctCall | None,
        traits: Traits,
        args: Any,
        kwargs: Any,
        error: Exception,
        waited: bool,
    ) -> None:
        """Report a call's exception.

        `waited` says that the GPU had finished all earlier work, so that the error is this call's.
        """
        with suppress(Exception):
            step, arguments = self.add_step(traits, *self.sites.now()), traits.by_name(args, kwargs)
            self.findings.report_error(call, step, RealCall(traits, arguments, arguments), error, waited)

    def stop_at_limit(self) -> None:
        """Tell the lab that the limit on calls is reached, and wait for its interrupt.

        Nothing more is recorded.
        """
        if not self.is_at_limit:
            self.is_at_limit, self.most_calls = True, 0
            self.flush()
            self.journal.write(enough=True)
        deadline = perf_counter() + INTERRUPT_WAIT_S
        while not Path(self.options.interrupt).exists() and perf_counter() < deadline:
            sleep(0.02)

    @contextmanager
    def outer_slot(self, step: OperatorStep, is_counted: bool = True) -> Iterator[int]:
        """Count work inside which ATen calls may come, and yield the slot that shows it in flight.

        Afterwards the slot shows the work that this was a part of, if any.
        """
        numbers, thread = self.numbers, self.this_thread()
        slot = thread.outer_slot = thread.outer_slot or self.add_slot()
        around = numbers[slot : slot + journal.THREAD].tolist()
        numbers[journal.CALLS] = numbers[slot + journal.SERIAL] = numbers[journal.CALLS] + is_counted
        numbers[step.at] += is_counted
        numbers[slot + journal.STEP] = step.number
        try:
            yield slot
        finally:
            numbers[slot : slot + journal.THREAD] = array("d", around)
