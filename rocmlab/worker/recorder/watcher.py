"""What is done with every call: it is noted as in flight, timed, searched for NaN, and at times judged."""

from __future__ import annotations

import itertools
import math
import threading
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import get_ident
from time import perf_counter, sleep
from typing import Any, Callable, NamedTuple

from rocmlab.model.site import Site
from rocmlab.ops.aten import checked_inputs
from rocmlab.ops.aten.slicing import Real, narrowed
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.live import WHOLE, Named, peak
from rocmlab.worker.recorder import journal as j
from rocmlab.worker.recorder import judging, peaks
from rocmlab.worker.recorder.findings import Distinct, Findings, Step
from rocmlab.worker.recorder.nonfinite import has_numbers, largest
from rocmlab.worker.recorder.sites import NOWHERE, Sites

# A GPU is waited for after each of this many calls: at the start, and after a NaN that came unseen.
WAITED = 10_000
# Repeats are judged for this many seconds, and then for this share of the time. A step's first gets half.
ALLOWED_S, SHARE = 6.0, 0.02
JUMP = 1e3  # an output that is this many times its step's largest so far is judged
# A step that only one other has followed, this often, is taken to be so again. One call in so many checks it.
HABIT, CHECKED = 16, 31
INTERRUPT_WAIT_S = 10.0  # that the lab may take to interrupt a program that has made enough calls
_CPU = "cpu"
_CHOICES = {list, int, bool}  # asking whether one is a tensor is slow


@dataclass(frozen=True)
class Orders:
    folder: str  # for the journal
    launcher: str = ""
    interrupt: str = ""  # a file that is made when the lab interrupts the program
    every_call: bool = True  # else only capture's cases are counted, and only a call that makes NaN is judged
    named: bool = False  # capture's cases, in the first process
    variables: dict[str, str] = field(default_factory=dict)  # for those: when each one is read
    inherited: dict[str, str | None] = field(default_factory=dict)  # and its value at the start
    calls: int | None = None  # have the program stopped after this many
    tensors: str = ""  # the folder to save some in
    waits: bool = False  # for the GPU, after every call
    judges: bool = True


@dataclass
class _Thread:
    slot: int  # in the journal's numbers
    step: Step  # its last
    outside_slot: int = 0


class Outside(NamedTuple):
    """Work that is no ATen call, in the place of an operator."""

    kind: str
    label: str


class Watcher:
    def __init__(self, orders: Orders, journal: j.Journal, sites: Sites) -> None:
        self.orders, self.journal, self.numbers, self.sites = orders, journal, journal.numbers, sites
        self.findings, self.peaks = Findings(journal, orders.tensors, bool(orders.launcher)), peaks.Peaks()
        self.tracker, self.had_enough = self.findings.tracker, False
        self.distinct: dict[Any, Distinct] = {}
        self.steps: dict[Any, Step] = {}
        self.threads: dict[int, _Thread] = {}
        self.waits_until = math.inf if orders.waits else WAITED
        self.most = (orders.every_call and orders.calls) or math.inf
        self.own_s = 0.0  # spent around the calls that were waited for
        self.start, self.spent = perf_counter(), 0.0
        self.rested = self.affordable(1)
        self.lock, self.slots = threading.RLock(), itertools.count()
        self.tensor, self.strided, self.counts = torch.Tensor, torch.strided, torch.int64
        self.capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)

    def signature(self, traits: Traits, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """Raises for a tensor that has no plain sizes and strides."""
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
                some = value[:1] if traits.lists else [t for t in value if t is not None]
                parts += [len(value), *((t.shape, t.stride(), t.dtype, t.device) for t in some)]
        return tuple(parts)

    def new_call(self, key: tuple[Any, ...], traits: Traits, args: Any, kwargs: Any) -> Distinct | None:
        tensors = tensors_in([*args, *kwargs.values()])
        devices = [*(t.device for t in tensors), torch.device(kwargs.get("device") or _CPU)]
        if any(device.type == "meta" for device in devices):
            return None
        device = next((one for one in devices if one.type != _CPU), devices[0])
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        with self.lock:
            if len(self.distinct) >= j.MOST_CALLS:
                self.numbers[j.UNLISTED] += 1
                known = (
                    one for one in self.distinct.values() if one.traits is traits and one.device == device
                )
                return next(known, None)
            name = f"{zlib.crc32(repr((traits.label, key[1:])).encode()):08x}"
            odd = device.type not in (_CPU, "cuda") or any(
                t.layout != self.strided or t.is_nested or t.is_quantized for t in tensors
            )
            return self.distinct.setdefault(key, Distinct(len(self.distinct), name, traits, device, odd))

    def new_step(self, traits: Traits | Outside, site: Site, backward: bool) -> Step:
        with self.lock:
            if len(self.steps) >= j.MOST_STEPS - 1024:  # the rest is for each operator's calls beyond these
                site = NOWHERE
            key = site, traits, backward
            if key not in self.steps:
                self.steps[key] = step = Step(
                    min(len(self.steps), j.MOST_STEPS - 1), site, backward, deque(maxlen=24)
                )
                kind = {"outside": traits.kind} if isinstance(traits, Outside) else {}
                self.journal.write(
                    step=step.number, function=traits.label, site=site, backward=backward, **kind
                )
            return self.steps[key]

    def new_slot(self) -> int:
        slot = j.THREADS + j.THREAD * (next(self.slots) % j.MOST_THREADS)
        self.numbers[slot + j.IDENT] = get_ident()
        return slot

    def new_thread(self) -> _Thread:
        return self.threads.setdefault(
            get_ident(), _Thread(self.new_slot(), Step(0, NOWHERE, False, deque()))
        )

    def outside(self, kind: str, name: str, call: Callable[[], Any]) -> Any:
        """Run a Triton kernel or an extension's function as a call in flight, and wait for it like one."""
        numbers, thread = self.numbers, self.threads.get(get_ident()) or self.new_thread()
        slot = thread.outside_slot = thread.outside_slot or self.new_slot()  # ATen calls may come inside it
        step = self.new_step(Outside(kind, name), *self.sites.now())
        numbers[j.CALLS] = numbers[slot + j.SERIAL] = serial = numbers[j.CALLS] + 1
        numbers[step.at] += 1
        numbers[slot + j.STEP], numbers[slot + j.DOING] = step.number, j.OUTSIDE
        on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        waits = on_gpu and serial <= self.waits_until and not self.capturing()
        try:
            if self.peaks.held and not self.capturing():
                with torch._C._DisableTorchDispatch():
                    self.peaks.measure()  # it may write anywhere
            output = call()
            if waits:
                torch.cuda.current_stream().synchronize()
            return output
        except Exception as error:
            self.findings.raised_outside(step, error, certain=waits or not on_gpu)
            raise
        finally:
            numbers[slot + j.DOING] = j.IDLE

    def enough(self) -> None:
        """Tell the lab that the limit on calls is reached, and wait for its interrupt.

        Nothing more is recorded.
        """
        if not self.had_enough:
            self.had_enough, self.most = True, 0
            self.flush()
            self.journal.write(enough=True)
        deadline = perf_counter() + INTERRUPT_WAIT_S
        while not Path(self.orders.interrupt).exists() and perf_counter() < deadline:
            sleep(0.02)

    def placed(self, traits: Traits, before: Step) -> Step:
        site, backward = self.sites.now()
        step = self.steps.get((site, traits, backward)) or self.new_step(traits, site, backward)
        before.habit = before.habit + 1 if before.next in (None, step) else -math.inf
        before.next = step
        return step

    def wait(self, call: Distinct) -> None:
        if call.gpu is not None:
            torch.cuda.current_stream(call.gpu).synchronize()
            self.flush()

    def flush(self) -> None:
        if self.peaks.owners:
            for step, size in self.peaks.read():
                if not self.findings.unseen(step, size):
                    self.waits_until = max(self.waits_until, self.numbers[j.CALLS] + WAITED)
            if self.peaks.missed:
                self.findings.note("unread")

    def affordable(self, part: float) -> float:
        """The time from which the judging so far is within this part of its allowance."""
        return self.start + (self.spent / part - ALLOWED_S) / SHARE

    def handle(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.passive:
            if not traits.leaves_no_work:
                self.sites.now()
            try:
                return traits.run(*args, **kwargs)
            except Exception as error:
                return self.again(None, traits, args, kwargs, error, waited=False)
        try:
            key = self.signature(traits, args, kwargs)
            call = self.distinct.get(key)
        except (RuntimeError, TypeError):
            call = self.distinct.get(key := (traits,))
        call = call or self.new_call(key, traits, args, kwargs)
        if call is None or (call.gpu is not None and self.capturing()):
            if call:
                self.findings.note("graph")
            return traits.run(*args, **kwargs)
        numbers, thread = self.numbers, self.threads.get(get_ident()) or self.new_thread()
        if (serial := numbers[j.CALLS] + 1) > self.most:
            self.enough()
            return traits.run(*args, **kwargs)
        count, slot = numbers[call.at] + 1, thread.slot
        due = count >= call.due and (count == 1 or perf_counter() > self.rested)
        waits = due or call.gpu is None or serial <= self.waits_until
        if not waits and self.tracker.on_their_way:  # a NaN is followed until it reaches a result
            waits = self.tracker.concerns(traits, traits.bound(args, kwargs))
        step = thread.step.next
        # Reading the stack is slow. A call that is not waited for is placed by habit, most of the time.
        if waits or thread.step.habit < HABIT or step.last is not call or not serial % CHECKED:
            step = self.placed(traits, thread.step)
        elif not step.backward:
            self.sites.remember(step.site)
        thread.step, step.last = step, call
        numbers[j.CALLS] = numbers[slot + j.SERIAL] = serial
        numbers[slot], numbers[slot + j.STEP], numbers[slot + j.DOING] = call.number, step.number, j.CALLING
        numbers[call.at] = count
        numbers[step.at] += 1
        try:
            if waits:
                return self.closely(call, step, slot, due, args, kwargs)
            if traits.mutates and self.peaks.held and self.may_overwrite(args):
                self.peaks.measure()
            try:
                output = traits.run(*args, **kwargs)
            except Exception as error:
                output = self.again(call, traits, args, kwargs, error, waited=False)
            self.later(call, step, args, kwargs, output)
            return output
        finally:
            numbers[slot + j.DOING] = j.IDLE

    def may_overwrite(self, args: Any) -> bool:
        """Not so a counter's step, which every batch norm takes."""
        return not (
            len(args) == 2 and type(args[1]) is int and getattr(args[0], "dtype", None) is self.counts
        )

    def again(
        self, call: Distinct | None, traits: Traits, args: Any, kwargs: Any, error: Exception, waited: bool
    ) -> Any:
        """Report an exception and raise it, or repeat a call whose memory rocmlab may have held."""
        try:
            if not isinstance(error, torch.cuda.OutOfMemoryError) or (traits.mutates and not traits.passive):
                raise error
            self.peaks.measure()
            # The judge's thread has a workspace of its own, which may pin a large block. A graph needs its.
            if ("graph", "") not in self.findings.noted:
                getattr(torch._C, "_cuda_clearCublasWorkspaces", bool)()
            return traits.run(*args, **kwargs)
        except Exception as last:
            self.raised(call, traits, args, kwargs, last, waited)
            raise
        finally:
            del error  # its traceback holds this frame, and so the tensors

    def later(self, call: Distinct, step: Step, args: Any, kwargs: Any, output: Any) -> None:
        """The GPU is not waited for."""
        traits, pending = call.traits, self.peaks
        if traits.is_scaler:
            self.findings.scaler_looked()
        if call.readable:
            if type(output) is self.tensor:
                pending.add(step, (output,))
            elif traits.has_statistics:  # whatever spoils those spoils the output
                pending.add(step, output[:1])
            elif traits.mask_at:
                pending.add(step, itertools.compress(output, args[traits.mask_at]))
            elif traits.lists and traits.mutates and not traits.outs:
                pending.add_list(step, args[0])
            else:
                pending.add(step, traits.results(traits.bound(args, kwargs), output))
        if len(pending.owners) >= peaks.MOST or (traits.reads_back and not getattr(output, "is_cuda", False)):
            self.flush()

    def raised(
        self, call: Distinct | None, traits: Traits, args: Any, kwargs: Any, error: Exception, waited: bool
    ) -> None:
        """Report a call's exception.

        `waited` says that the GPU had finished all earlier work, so that the error is this call's.
        """
        with suppress(Exception):
            step, given = self.new_step(traits, *self.sites.now()), traits.bound(args, kwargs)
            self.findings.raised(call, step, Real(traits, given, given), error, waited)

    def check_input(self, call: Distinct, step: Step, given: Named) -> int:
        """Return what the thread is about to do: CALLING, or INVALID.

        A GPU is spared a call that could hang it.
        """
        if not (complaint := checked_inputs.complaint(call.traits.stem, given)):
            return j.CALLING
        self.tracker.reach_all(call.traits.read(given))
        self.findings.invalid(call, step, complaint, refused=call.gpu is not None)
        if call.gpu is not None:
            raise IndexError(f"{call.traits.name}: {complaint}")
        return j.INVALID

    def kept(self, real: Real, turn: int) -> Real | None:
        """With copies of what the call will overwrite: all of it, or else of the part that is judged."""
        with suppress(RuntimeError):  # no memory
            if sum(t.numel() for t in real.overwritten.values()) > WHOLE:
                real = narrowed(real, judging.aims(turn, False)[-1])
            if sum(t.numel() for t in real.overwritten.values()) <= WHOLE:
                return real.kept()
        return None

    def closely(self, call: Distinct, step: Step, slot: int, due: bool, args: Any, kwargs: Any) -> Any:
        """Wait for the call, so that its inputs are still there when its output is known."""
        traits, numbers, findings, count = call.traits, self.numbers, self.findings, self.numbers[call.at]
        routine = self.orders.every_call
        entered, given = perf_counter(), traits.bound(args, kwargs)
        real: Real | None = Real(traits, given, given)
        try:
            if call.gpu is not None:  # so that an earlier kernel's fault is not laid on this call
                numbers[slot + j.DOING] = j.WAITING
                self.wait(call)
            numbers[slot + j.DOING] = j.JUDGING
            if count == 1:
                findings.introduce(call, step, Real(traits, given, given), self.orders.judges and routine)
            if traits.writes and call.readable:
                real = self.kept(Real(traits, given, given), call.turn)
        except Exception as error:
            self.raised(None, traits, args, kwargs, error, waited=False)
            raise
        checked = traits.stem in checked_inputs.CHECKED and not call.odd
        numbers[slot + j.DOING] = self.check_input(call, step, given) if checked else j.CALLING
        start = perf_counter()
        try:
            output = traits.run(*args, **kwargs)
            if call.gpu is not None and not traits.is_collective:
                self.wait(call)
        except Exception as error:
            output = self.again(call, traits, args, kwargs, error, waited=True)
        end, numbers[slot + j.DOING] = perf_counter(), j.JUDGING
        numbers[call.at + (j.FIRST_S if count == 1 else j.TIMED_S)] += end - start
        numbers[call.at + j.TIMED] += count > 1
        self.own_s += start - entered
        if due:
            call.due = 2 * count
        if not self.orders.judges or not call.readable:
            self.tracker.reach_all(traits.read(given))  # it cannot be followed further
            return output
        try:
            outputs = [tensor for tensor in traits.results(given, output) if has_numbers(tensor)]
            sizes = [peak(tensor) for tensor in outputs]
            size, before = largest(sizes), numbers[step.at + j.PEAK]
            real = real and real.returning(output)
            sound = findings.follow(call, step, given, real, [*zip(outputs, sizes)])
            jumped = math.isfinite(size) and size > JUMP * before > 0
            owed = end > self.rested if jumped else not step.judged and end > self.affordable(0.5)
            if routine and (due or owed):
                findings.judge(call, step, real, sound, jumped)
                self.spent += perf_counter() - end if count > 1 else 0
                self.rested = self.affordable(1)
            if real and outputs and math.isfinite(size) and traits.keeps_nan and (due or traits.solves):
                findings.look_for_swallowed(call, step, real)
        except RuntimeError:  # no memory
            findings.note("unread")
        self.own_s += perf_counter() - end
        return output
