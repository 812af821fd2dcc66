"""What a capture adds to the journal: the case that each ranked call counts for, and its hardest input.

The watcher makes, counts and times these calls like any others. Here each is read by its operator's
`RankedReader`, and a backward call is joined to the case of its forward one.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from rocmlab.model.call import Site
from rocmlab.model.errors import one_line
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named, RankedReader, Reading, gradient_layout
from rocmlab.ops.core.spec import Operator
from rocmlab.ops.core.tensor_files import SUFFIX, read_safetensors
from rocmlab.worker.recorder import journal
from rocmlab.worker.recorder.calls import CasePart
from rocmlab.worker.recorder.input_scale import InputScale, measure
from rocmlab.worker.recorder.judging import read_call, readers_of
from rocmlab.worker.recorder.watcher import Watcher

MOST_PENDING = 1 << 16  # forward calls whose backward pass has not come; it may never come


class RankedCall(NamedTuple):
    """One real call of an operator that capture ranks."""

    op: Operator
    reader: RankedReader
    reading: Reading

    @property
    def outline(self) -> Hashable:
        """What a forward call and its backward call have in common."""
        x, *others = (tensor for name, tensor in self.reading.tensors.items() if name != "grad")
        weight_shape = others[0].shape if others and others[0].dim() > 1 else None
        return self.op.name, x.shape, x.dtype, x.device, weight_shape


@dataclass(eq=False)
class _CaseState:
    number: int
    layout: str  # of its input
    hardest: InputScale | None = None
    is_saved: bool = False
    lines: Counter[str] = field(default_factory=Counter)  # its calls, by the line that made them


class ForwardCall(NamedTuple):
    """One forward call, as its backward pass finds it again. It has a scale only if it was measured."""

    case: _CaseState
    scale: InputScale | None

    @property
    def part(self) -> CasePart:
        """What the watcher is told of it."""
        return CasePart(self.case.number, waits=self.scale is not None)


@dataclass
class _Repeats:
    """The calls of a frequent operator with one signature at one site."""

    count: int = 0
    scale: InputScale | None = None  # the last that was measured
    case: _CaseState | None = None  # of the last that was read

    @property
    def is_sampled(self) -> bool:
        """Whether the latest of these calls is their 1st, 2nd, 4th, 8th or so on."""
        return self.count & (self.count - 1) == 0


class _PerThread(threading.local):
    copies: tuple[tuple[Any, Any], ...] = ()  # the last calls, if they were clones: each copy and its source
    copier: Hashable = None  # the `_caller` that made those
    # While a replaced function runs, this takes the thread's ranked calls, each with its `copies`.
    stand_in: Any = None


@cache
def _ranked_reader(function: str) -> RankedReader | None:
    """Return a function's reader, if capture ranks its calls. Operators that share one rank alike."""
    return next((reader for _, reader in readers_of(function) if isinstance(reader, RankedReader)), None)


def _holds_numbers(x: Any) -> bool:
    """Return whether a tensor's numbers can be read now, unlike those of a compiler or a tracer."""
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.device.type in ("cpu", "cuda")
        and x.layout == torch.strided
        and not (x.is_nested or x.is_quantized or torch._is_functional_tensor(x))
        and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 1)
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _is_in_autocast(x: torch.Tensor) -> bool:
    """Return whether autocast may have cast this input. torch's own test is false once it has done so."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and x.element_size() == 2


def _needs_grad(reading: Reading) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in reading.tensors.values())


def _caller() -> Hashable:
    """Return what has called into torch: the running node of a backward pass, or else one instruction."""
    node = torch._C._current_autograd_node()
    if node is not None and not torch.is_grad_enabled():  # not a checkpoint, which runs its layers again
        return node._sequence_nr()
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("rocmlab.", "torch._ops")):
        frame = frame.f_back
    return frame and (id(frame), frame.f_lasti)


class CaseRecorder:
    """A handler for the mode. It passes every call on to the watcher, a ranked one with its case."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.thread, self.is_open = watcher, _PerThread(), True
        self._options, self._lock = watcher.options, threading.RLock()
        self._clone = torch.ops.aten.clone.default
        self._cases: dict[Hashable, _CaseState] = {}
        self._repeats: dict[Hashable, _Repeats] = {}
        self._by_node: dict[Hashable, ForwardCall] = {}  # by autograd's number and the outline
        # By the outline. A compiled graph runs its forward pass without autograd, and has a backward one.
        self._latest: dict[Hashable, ForwardCall] = {}
        self._forward_calls = 0
        self._most_calls = self._options.calls if self._options.is_only_for_cases else None
        read_early = (name for name, when in self._options.variables.items() if when == "import")
        self._at_import = {name: os.environ.get(name) for name in read_early}
        self._environment: Any = None
        self._changed_variables: dict[str, str | None] = {}

    def handle(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make one call through the watcher, and return its output."""
        watcher, thread = self.watcher, self.thread
        if traits.passive:
            return watcher.handle(traits, args, kwargs)
        if traits.function is self._clone:
            return self._clone_and_remember(traits, args, kwargs)
        reader = _ranked_reader(traits.label)
        copies = thread.copies if reader and reader.gets_copies else ()
        thread.copies = ()
        if reader is None or watcher.is_at_limit:
            return watcher.handle(traits, args, kwargs)
        if thread.stand_in:
            return thread.stand_in(traits, args, kwargs, copies)
        site, in_backward = watcher.sites.now()
        repeats = self._repeats_of(traits, args, kwargs, site) if reader.is_frequent else None
        if repeats and repeats.case and not repeats.is_sampled and not reader.trained:
            forward = self._count(repeats.case, None, site, in_backward)
            return watcher.handle(traits, args, kwargs, forward.part)
        call = self.read(traits, args, kwargs, copies)
        if call is None:
            return watcher.handle(traits, args, kwargs)
        if "grad" in call.reading.tensors:
            return watcher.handle(traits, args, kwargs, self._join_to_forward(call))
        forward = self.enter(call, traits, args, kwargs, repeats)
        try:
            return watcher.handle(traits, args, kwargs, forward.part)
        except Exception:
            self.keep_failed(call, forward)
            raise

    # Reading a call.

    def _clone_and_remember(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make a copy, and hold it until the next call, which may be the kernel that it was made for."""
        thread, copier = self.thread, _caller()
        earlier = thread.copies[-4:] if copier == thread.copier else ()  # a kernel has up to five tensors
        thread.copies = ()
        copy = self.watcher.handle(traits, args, kwargs)
        if "memory_format" in kwargs:
            thread.copies, thread.copier = (*earlier, (copy, args[0])), copier
        return copy

    def read(self, traits: Traits, args: Any, kwargs: Any, copies: Any = ()) -> RankedCall | None:
        """Return a call as its operator reads it, or None if it is none that capture ranks.

        Where torch has just made `copies` for a vendor's kernel, their sources are read in their place.
        """
        arguments, reader = traits.by_name(args, kwargs), _ranked_reader(traits.label)
        tensors = tensors_in(arguments.values())
        if reader is None or not tensors or not all(map(_holds_numbers, tensors)):
            return None
        if copies and self.thread.copier == _caller():
            sources = {id(copy): source for copy, source in copies}
            arguments = {name: sources.get(id(value), value) for name, value in arguments.items()}
        named = read_call(traits, arguments)
        if named is None or not named[1].tensors:
            return None
        return RankedCall(named[0], reader, named[1])

    def _repeats_of(self, traits: Traits, args: Any, kwargs: Any, site: Site) -> _Repeats | None:
        """Count a frequent operator's call among the like ones at its site, and return those."""
        try:
            key = self.watcher.signature(traits, args, kwargs), site
            repeats = self._repeats.get(key)
        except (RuntimeError, TypeError):
            return None
        if repeats is None:
            if len(self._repeats) >= MOST_PENDING:
                self._repeats.clear()
            repeats = self._repeats[key] = _Repeats()
        repeats.count += 1
        return repeats

    def _variables(self) -> dict[str, str | None]:
        """Return the listed variables that the program has changed, as torch has read them."""
        environment: Any = getattr(os.environ, "_data", os.environ)  # the plain dict compares much faster
        if environment != self._environment:
            self._environment, inherited = dict(environment), self._options.inherited
            now = {**{name: os.environ.get(name) for name in self._options.variables}, **self._at_import}
            self._changed_variables = {n: value for n, value in now.items() if value != inherited.get(n)}
        return self._changed_variables

    # Forward calls.

    def enter(
        self, call: RankedCall, traits: Traits, args: Any, kwargs: Any, repeats: _Repeats | None = None
    ) -> ForwardCall:
        """Find or add the case of a forward call that is about to run, and count the call for it."""
        start, (site, in_backward) = perf_counter(), self.watcher.sites.now()
        scale = None
        if repeats is None or repeats.scale is None or repeats.is_sampled:
            try:
                scale = self._measure(call.reading)
            except Exception as error:  # an earlier kernel's
                self.watcher.report_error(None, traits, args, kwargs, error, waited=False)
                raise
        known_scale = scale or (repeats and repeats.scale) or InputScale("finite")
        with self._lock:
            case = self._case_of(call, known_scale.kind)
            forward = self._count(case, scale, site, in_backward)
            is_hardest = scale and (case.hardest is None or scale.is_harder_than(case.hardest))
            if is_hardest and not self.watcher.is_at_limit:
                self._keep_as_hardest(case, known_scale, call, site)
            if repeats:
                repeats.scale, repeats.case = known_scale, case
            if call.reader.trained:
                self._await_backward(call, forward)
        self.watcher.own_s += perf_counter() - start
        return forward

    def _measure(self, reading: Reading) -> InputScale:
        """Wait for the GPU's earlier work, and return the scale of a call's input."""
        x, numbers, doing = (
            reading.main_input,
            self.watcher.numbers,
            self.watcher.this_thread().slot + journal.DOING,
        )
        try:
            numbers[doing] = journal.WAITING
            self.watcher.wait_for_gpu(x.device.index if x.is_cuda else None)
            numbers[doing] = journal.JUDGING
            return measure(x, reading.by_channel)
        except torch.cuda.OutOfMemoryError:
            return InputScale("finite")
        finally:
            numbers[doing] = journal.IDLE

    def _case_of(self, call: RankedCall, kind: str) -> _CaseState:
        """Return the case of a forward call whose input is of this kind, and report it if it is new."""
        (op, reader, reading), x, env = call, call.reading.main_input, self._variables()
        axes = dict(reading.axes)
        if _needs_grad(reading):
            axes.update(reader.trained)
        if reader.chosen_axes:
            axes.update(reader.chosen_axes(reading))
        steady = tuple(item for item in axes.items() if item[0] not in reader.drifting)
        key = op.name, steady, tuple(env.items()), reading.problem, x.device, kind
        if key not in self._cases:
            self._cases[key] = _CaseState(len(self._cases), axes["layout"])
            self.watcher.journal.write(
                ranked=self._cases[key].number,
                op=op.name,
                axes=axes,
                trained=dict(reader.trained),
                env=env,
                problem=reading.problem,
                frequent=reader.is_frequent,
                device=str(x.device),
                autocast=_is_in_autocast(x),
            )
        return self._cases[key]

    def _count(
        self, case: _CaseState, scale: InputScale | None, site: Site, in_backward: bool
    ) -> ForwardCall:
        """Count a call towards the limit, and for its line. The journal counts the case's calls itself."""
        if not in_backward:
            if self._forward_calls == self._most_calls:
                self.watcher.stop_at_limit()
            self._forward_calls += 1
        case.lines[site.line] += 1
        if scale or case.lines[site.line] == 1:
            self.watcher.journal.write(called=case.number, line=site.line, count=case.lines[site.line])
        return ForwardCall(case, scale)

    def keep_failed(self, call: RankedCall, forward: ForwardCall) -> None:
        """Let a call that has raised stand for its case, whatever its input."""
        with self._lock, suppress(Exception):  # a failed GPU may no longer give the tensors back
            scale = forward.scale or measure(call.reading.main_input, call.reading.by_channel)
            self._keep_as_hardest(forward.case, scale, call, self.watcher.sites.now()[0])

    def _keep_as_hardest(self, case: _CaseState, scale: InputScale, call: RankedCall, site: Site) -> None:
        case.hardest = scale
        figures = {} if scale.kind == "nan" else {"mean": scale.mean, "deviation": scale.deviation}
        self.watcher.journal.write(hardest=case.number, axes=scale.axes(), input=figures, line=site.line)
        if self._options.tensors and not call.reading.problem:
            with suppress(RuntimeError):  # tensors that do not fit each other are the kernel's to refuse
                self._save(case, call.reader.as_saved(call.reading.tensors))

    # Backward calls.

    def _await_backward(self, call: RankedCall, forward: ForwardCall) -> None:
        outline = call.outline
        self._latest[outline] = forward
        if _needs_grad(call.reading):  # autograd has just numbered the call's node
            if len(self._by_node) >= MOST_PENDING:
                self._by_node = dict([*self._by_node.items()][MOST_PENDING // 2 :])
            self._by_node[torch._C._autograd._get_sequence_nr() - 1, outline] = forward

    def _join_to_forward(self, call: RankedCall) -> CasePart | None:
        """Return the backward part of the case of this call's forward one, or None if that was not seen."""
        node, outline, grad = torch._C._current_autograd_node(), call.outline, call.reading.tensors["grad"]
        number = None if node is None else node._sequence_nr()
        forward = self._by_node.get((number, outline)) or self._latest.get(outline)
        if forward is None:
            return None
        case, scale = forward
        if case.is_saved and case.hardest is scale:
            with self._lock:
                self._save(case, {"grad": grad}, add=True)
        has_axis = any(axis.name == "grad_layout" for axis in call.op.axes)
        layout = gradient_layout(grad, case.layout) if has_axis else "same"
        return CasePart(case.number, layout, waits=scale is not None)

    def _save(self, case: _CaseState, tensors: Mapping[str, Any], add: bool = False) -> None:
        """Write a case's tensors to its file, or `add` them to that."""
        path = Path(self._options.tensors, f"call-{case.number}{SUFFIX}")
        try:
            earlier: Named = read_safetensors(str(path)) if add else {}
            self.watcher.findings.save_tensors(path, {**earlier, **tensors})
        except Exception as error:  # a full disk must not look like the script's failure
            self.watcher.journal.write(unsaved=getattr(error, "strerror", None) or one_line(error))
            if not add:  # the file of an earlier call is not this one's
                case.is_saved = False
                self.watcher.journal.write(saved=case.number, path=None)
                self.watcher.findings.remove_tensors(path)
        else:
            case.is_saved = True
            self.watcher.journal.write(saved=case.number, path=str(path))
