"""Following a program's tensors from call to call, for its layer trace.

Views and copies are looked through, so that runs in two dtypes or on two devices have the same tensors.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Callable, NamedTuple

from rocmlab.model import layer_trace
from rocmlab.model.call import Site
from rocmlab.model.errors import one_line
from rocmlab.model.layer_trace import NARROW, TraceStep
from rocmlab.ops.aten import trace_roles
from rocmlab.ops.aten.plain_draws import unfuse_draws
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import Named, dtype_of
from rocmlab.ops.core.widening import line_mark
from rocmlab.ops.core.work import Work
from rocmlab.worker.guard import is_called_from
from rocmlab.worker.layers.draws import SharedDraws, is_own_draw
from rocmlab.worker.layers.fingerprints import checksum
from rocmlab.worker.layers.second_look import SecondLook
from rocmlab.worker.layers.trace_writer import TraceWriter
from rocmlab.worker.recorder.judged_work import own_work, threads_at_own_work
from rocmlab.worker.recorder.sites import NOWHERE
from rocmlab.worker.recorder.watcher import Watcher

# A tensor becomes one of the program's results through these, with no call that the recorder would see.
_READERS = ("numpy", "tolist", "__repr__", "__reduce_ex__", "__dlpack__")
_OPTIMIZERS = ("torch.optim.optimizer",)
_GIVEN = TraceStep("given", layer_trace.GIVEN, NOWHERE)


@dataclass(frozen=True)
class TraceOptions:
    """What the lab asks of a layer trace."""

    shares_draws: bool = False  # draw the random numbers that every device and dtype can draw
    suspects: Sequence[Sequence[Any]] = ()  # as in `SecondLook`


class _TracedOperator(NamedTuple):
    name: str
    role: str
    copies: bool


class _WeightUpdate(NamedTuple):
    step: TraceStep
    dtype: str  # of the weights themselves, of which autocast may read a copy


class _TracedMemory:
    """What is known of one block of memory: its last writer, and the views of it that are in the trace."""

    def __init__(self, writer: int | None = None, update: _WeightUpdate | None = None) -> None:
        self.writer, self.update = writer, update
        self.places: dict[tuple[Any, ...], int] = {}  # by a view's region


def _is_readable(tensor: Any) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    if not (is_plain and tensor.layout == torch.strided and (tensor.is_cpu or tensor.is_cuda)):
        return False
    return bool(tensor.numel()) and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())


def _without_repeats(tensor: Any) -> Any:
    """Return an expanded tensor as it was before."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided([size if stride else 1 for size, stride in zip(tensor.shape, strides)], strides)


def _region(tensor: Any) -> tuple[Any, ...]:
    """Return what tells views of one memory apart. A reshaped or transposed one counts as the same."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.storage_offset(), tensor.numel(), span, tensor.element_size()


def _storage(tensor: Any) -> Any:
    return torch._C.TensorBase.untyped_storage(tensor)


class Tracer:
    """Makes each call through a watcher, and writes its outputs into this process's layer trace."""

    def __init__(self, watcher: Watcher, options: TraceOptions) -> None:
        self._watcher, self._writer = watcher, TraceWriter(watcher.options.folder)
        self._draws = SharedDraws() if options.shares_draws else None
        self._second_look = SecondLook(watcher, options.suspects) if watcher.options.judges else None
        self._memory: weakref.WeakKeyDictionary[Any, _TracedMemory] = weakref.WeakKeyDictionary()
        self._operators: dict[Traits, _TracedOperator] = {}
        self._line_marks: dict[str, int] = {}
        self._in_work: set[int] = set()  # threads whose calls are a part of some other work
        self._is_open = True
        if self._draws:
            unfuse_draws()
        for name in _READERS:
            setattr(torch.Tensor, name, self._noting_result(getattr(torch.Tensor, name)))

    def handle(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make one call, trace it, and return its output."""
        watcher = self._watcher
        if traits.passive or get_ident() in self._in_work or self._is_in_graph():
            return watcher.handle(traits, args, kwargs)
        arguments = traits.by_name(args, kwargs)
        is_draw, write_outputs = trace_roles.draws(traits, arguments), None
        with self._harmless():
            write_outputs = self._before(traits, arguments, is_draw)
        if is_draw and is_own_draw(traits, arguments):
            if self._draws and trace_roles.draws_on_any_device(traits):
                output = self._draws.draw(watcher.handle, traits, arguments)
            else:
                self._writer.note("own draws")
                output = watcher.handle(traits, args, kwargs)
        elif self._second_look and not is_draw:
            output = self._second_look.handle(traits, args, kwargs, arguments)
        else:
            output = watcher.handle(traits, args, kwargs)
        with self._harmless():
            self._forget(tensors_in(arguments.get(name) for name in traits.writes))
            if write_outputs:
                write_outputs(output)
        return output

    def run_work(self, work: Work, run: Callable[[Work], Any]) -> Any:
        """Do work that is no ATen call with `run`, and trace it as one step."""
        thread, sources = get_ident(), []
        if thread in self._in_work or self._is_in_graph():
            return run(work)
        with own_work(), self._harmless():
            site, backward = (work.site, work.backward) if work.site else self._watcher.sites.now()
            sources = self._places_of(work.read)
        self._in_work.add(thread)
        try:
            output = run(work)
        finally:
            self._in_work.discard(thread)
        with own_work(), self._harmless():
            written = [t for t in work.written if not isinstance(t, torch.nn.Parameter)]
            self._forget(written)
            outputs = tensors_in(torch.utils._pytree.tree_leaves(output)) or written  # a kernel returns none
            step = TraceStep(work.label, layer_trace.WORK, site, backward, function=work.kind)
            self._write_outputs(step, outputs, work.read, sources)
        return output

    def flush(self) -> None:
        """Write all that has been traced so far."""
        with own_work(), self._harmless():
            self._writer.flush()

    def close(self) -> None:
        """Note no more results, as in a fork, which has a trace of its own."""
        self._is_open = False

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Keep the block's errors from the program, and its arithmetic from the program's function modes."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception as error:  # no memory, or a dtype that cannot be read
            self._writer.note("error", one_line(error)[:200])

    def _is_in_graph(self) -> bool:
        return bool(torch.cuda.is_initialized() and self._watcher.is_recording_graph())  # type: ignore[no-untyped-call]

    # Before a call: what it reads.

    def _before(self, traits: Traits, arguments: Named, is_draw: bool) -> Callable[[Any], None] | None:
        """Put a call's inputs into the trace, and return what does that for its output."""
        if not (operator := self._operators.get(traits)):
            facts = trace_roles.shared_name(traits), trace_roles.role_of(traits), trace_roles.copies(traits)
            operator = self._operators[traits] = _TracedOperator(*facts)
        read = traits.tensors_read(arguments)
        if traits.returns_python_number:
            self._note_results(read)
            return None
        if operator.copies and (pass_on := self._copying(traits, arguments, read[0])):
            return pass_on
        site, backward = self._watcher.sites.now()
        if not (site.model or backward or torch.is_grad_enabled()) and is_called_from(_OPTIMIZERS):
            return self._updating(traits, arguments, site)
        tokens: Any = trace_roles.tokens_looked_up(traits, arguments)
        if tokens is not None and _is_readable(tokens) and tokens.dim() and tokens.shape[-1] > 1:
            self._writer.fingerprinter.renew_key(_without_repeats(tokens).reshape(-1).tolist())
        if site.line not in self._line_marks and not backward:
            self._line_marks[site.line] = line_mark()
        role, mark = layer_trace.DRAW if is_draw else operator.role, self._line_marks.get(site.line, 0)
        step = TraceStep(operator.name, role, site, backward, 0, traits.label, mark)
        if traits.lists or not self._writer.has_room_for(step):
            return None
        sources, constants = self._places_of(read), self._constants(traits, arguments)

        def write_outputs(output: Any) -> None:
            results = traits.results(arguments, output)
            results = results[:1] if traits.has_statistics else results
            self._write_outputs(step, results, read, sources, constants)

        return write_outputs

    def _constants(self, traits: Traits, arguments: Named) -> int:
        """Return a checksum of the plain numbers that are data to a call, such as a factor."""
        values = (arguments.get(name) for name, is_data in zip(traits.names, traits.is_data) if is_data)
        numbers = [
            f"{value:.3g}" if type(value) is float else str(value)
            for value in values
            if type(value) in (int, float)
        ]
        return checksum(self._writer.fingerprinter.key, numbers) if numbers else 0

    def _copying(self, traits: Traits, arguments: Named, source: Any) -> Callable[[Any], None] | None:
        """Return what makes a copy stand for its source, or None if the call changes the kind of numbers."""
        target = arguments["self"] if traits.writes else source
        dtype = arguments.get("dtype") or target.dtype
        if not _is_readable(source) or dtype.is_floating_point != source.dtype.is_floating_point:
            return None
        memory = self._memory.get(_storage(source))
        if memory is None or memory.writer is None:  # it enters the trace once a call computes with it
            return lambda output: self._pass_on(output, None, memory.update if memory else None)
        places = self._places_of([source])
        return lambda output: self._pass_on(output, places[0] if places else None)

    def _updating(self, traits: Traits, arguments: Named, site: Site) -> Callable[[Any], None]:
        """Return what marks the tensors that an optimizer writes. Its own arithmetic differs by device."""
        self._note_results(traits.tensors_read(arguments))
        step = TraceStep("the optimizer's step", layer_trace.UPDATED, site)

        def mark(output: Any) -> None:
            for tensor in tensors_in(arguments.get(name) for name in traits.writes):
                self._pass_on(tensor, None, _WeightUpdate(step, dtype_of(tensor)))

        return mark

    def _places_of(self, tensors: list[Any]) -> list[int]:
        """Return the places of these tensors in the trace, after adding those that are not there yet."""
        places = []
        for tensor in map(_without_repeats, filter(_is_readable, tensors)):
            memory = self._memory.setdefault(_storage(tensor), _TracedMemory())
            if (place := memory.places.get(region := _region(tensor))) is None:
                site, backward = self._watcher.sites.now()
                given, sources = _GIVEN._replace(site=site, backward=backward), []
                step, dtype = memory.update or (given, dtype_of(tensor))
                if memory.writer is not None:
                    step, sources = TraceStep("a slice", layer_trace.PART, site, backward), [memory.writer]
                place = memory.places[region] = self._writer.add(step, tensor, dtype, sources)
            places.append(place)
        return places

    # After a call: what it has written.

    def _forget(self, tensors: list[Any]) -> None:
        for tensor in filter(_is_readable, tensors):
            self._memory.pop(_storage(tensor), None)

    def _pass_on(self, tensor: Any, place: int | None, update: _WeightUpdate | None = None) -> None:
        """Note that a tensor holds the numbers of a place in the trace, or that an optimizer wrote it."""
        if _is_readable(tensor) and (place is not None or update):
            memory = self._memory[_storage(tensor)] = _TracedMemory(place, update)
            if place is not None:
                memory.places[_region(_without_repeats(tensor))] = place

    def _write_outputs(
        self, step: TraceStep, outputs: list[Any], read: list[Any], sources: list[int], constants: int = 0
    ) -> None:
        narrow = next((dtype for dtype in map(dtype_of, read) if dtype in NARROW), "")
        for at, tensor in enumerate(outputs):
            if isinstance(tensor, torch.Tensor) and _is_readable(tensor):
                dtype = (tensor.is_floating_point() and narrow) or dtype_of(tensor)
                place = self._writer.add(step._replace(output=at), tensor, dtype, sources, constants)
                self._pass_on(tensor, place)

    # The program's results.

    def _note_results(self, tensors: list[Any]) -> None:
        known = [
            t
            for t in filter(_is_readable, tensors)
            if getattr(self._memory.get(_storage(t)), "writer", None) is not None
        ]
        for place in self._places_of(known):
            self._writer.note("result", place)

    def _noting_result(self, reader: Callable[..., Any]) -> Callable[..., Any]:
        """Return a tensor's method that also notes the tensor as a result, if the program calls it."""

        @functools.wraps(reader)
        def noting(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_open and not torch.compiler.is_compiling() and self._is_programs_own():
                with own_work(), self._harmless():
                    self._note_results([tensor])
                    self._writer.flush()
            return reader(tensor, *args, **kwargs)

        return noting

    def _is_programs_own(self) -> bool:
        """Return whether this thread runs the program's code now. rocmlab's own runs without the mode."""
        return bool(torch._C._len_torch_dispatch_stack()) and get_ident() not in threads_at_own_work
