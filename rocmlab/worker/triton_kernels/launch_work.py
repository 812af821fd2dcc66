"""One launch of a Triton kernel as a piece of work."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.real_calls import peak
from rocmlab.ops.core.work import Reference, Tensors, Work
from rocmlab.worker.recorder.judged_work import own_work
from rocmlab.worker.recorder.nonfinite import has_numbers
from rocmlab.worker.triton_kernels.evidence import WrongLaunch
from rocmlab.worker.triton_kernels.messages import Grid
from rocmlab.worker.triton_kernels.packing import PackedLaunch, constant_names, tensor_of
from rocmlab.worker.triton_kernels.process import InterpreterProcess
from rocmlab.worker.triton_kernels.sample import (
    ENOUGH_EFFORT,
    WHOLE_GRID_EFFORT,
    GridSample,
    picked_programs,
)
from rocmlab.worker.triton_kernels.verdict import LaunchVerdict, judge_sample, stray_verdict

MOST_SHAPES = 8  # of one kernel that are distinct; later ones are so only if their sizes differ twofold
MOST_SEARCHED = 1 << 26  # elements of a tensor whose NaNs are noted before the launch
MOST_CANDIDATES, CANDIDATE_EFFORT = 4096, 4e8  # in the search for the program that wrote a NaN
OVERWRITTEN = "it overwrites its own input, and this launch was not one of those that are judged"
SETTINGS = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_SIMPLE = (int, float, str, type(None))


@dataclass
class LaunchHabits:
    """What the interpreter has shown of launches with one signature. Tensors go by their arguments' names."""

    turn: int = 0  # how many have been sampled
    refusal: str = ""  # why the last could not be
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    # Whether it writes all of a tensor, so that no NaN in it can be left over from `torch.empty`.
    fills: dict[str, bool] = field(default_factory=dict)


class KnownKernel:
    """What is kept of one kernel from launch to launch."""

    def __init__(self, jitted: Any, interpreter: InterpreterProcess) -> None:
        self.jitted, self.interpreter = jitted, interpreter
        self.is_compiled = type(jitted).__name__ != "InterpretedFunction"
        parameters = inspect.signature(jitted.fn).parameters
        self.names, self.constants = list(parameters), constant_names(jitted)
        self.defaults = {
            name: one.default for name, one in parameters.items() if one.default is not one.empty
        }
        self.shapes: set[Hashable] = set()
        self.habits: dict[Hashable, LaunchHabits] = {}


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for at, item in enumerate(value):
            yield from _named_tensors(f"{name}[{at}]", item)
    elif not isinstance(value, _SIMPLE) and (tensor := tensor_of(value)) is not None:
        yield name, tensor


def _constant_key(value: Any) -> Hashable:
    """Return a constant in a form that is the same in every process."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_constant_key, value))
    if isinstance(value, _SIMPLE):
        return value
    return getattr(value, "__name__", None) or str(value).partition(" at 0x")[0]


def _nonfinite(tensor: Any) -> Any:
    """Return where a tensor holds NaN or infinity, or None if it holds none."""
    return None if math.isfinite(peak(tensor.detach())) else ~tensor.isfinite()


@dataclass(eq=False)
class LaunchWork(Work):
    """A launch. Its `function` is the kernel's own `run`, and the grid is among its `kwargs`."""

    kernel: KnownKernel = field(default=None)  # type: ignore[assignment]
    tuner: Any = None  # the autotuner that has chosen its settings
    samples: list[GridSample] = field(default_factory=list)
    refusal: str = ""
    old_nonfinite: Tensors = field(default_factory=dict)  # where outputs held NaN or infinity, or None
    verdict: LaunchVerdict | None = None
    deciding: GridSample | None = None  # the sample that has given it

    def _bind(self, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
        given = {**self.kernel.defaults, **dict(zip(self.kernel.names, args)), **kwargs}
        return {name: given[name] for name in self.kernel.names}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return self._bind(self.args, self.kwargs)

    @cached_property
    def tensors(self) -> Tensors:
        return dict(pair for name, value in self.arguments.items() for pair in _named_tensors(name, value))

    @cached_property
    def _signature(self) -> Hashable:
        kernel, tensors = self.kernel, self.tensors.values()
        constants = [
            _constant_key(value) for name, value in self.arguments.items() if name in kernel.constants
        ]
        kind = (*constants, *map(self.kwargs.get, SETTINGS), *((t.dtype, t.device) for t in tensors))
        shapes = tuple((tuple(tensor.shape), tensor.stride()) for tensor in tensors)
        if len(kernel.shapes) < MOST_SHAPES:
            kernel.shapes.add(shapes)
        return kind, shapes if shapes in kernel.shapes else tuple(t.numel().bit_length() for t in tensors)

    @cached_property
    def habits(self) -> LaunchHabits:
        return self.kernel.habits.get(self._signature) or self.kernel.habits.setdefault(
            self._signature, LaunchHabits()
        )

    def signature(self) -> Hashable:
        return self._signature

    @property
    def read(self) -> list[Any]:
        only_written = self.habits.written - self.habits.read
        tensors = [tensor for name, tensor in self.tensors.items() if name not in only_written]
        return tensors or list(self.tensors.values())

    @property
    def written(self) -> list[Any]:
        names = self.habits.written or self.old_nonfinite or self.tensors
        return [tensor for name, tensor in self.tensors.items() if name in names]

    def run(self) -> Any:
        if self.kernel.is_compiled:
            return self.function(*self.args, **self.kwargs)
        with own_work():  # with TRITON_INTERPRET, Triton copies the tensors by calls of its own
            return self.function(*self.args, **self.kwargs)

    def _new_nonfinite(self, name: str) -> Any:
        """Return where the launch has put NaN or infinity into a tensor, or None if it has put none."""
        now, old = _nonfinite(self.tensors[name]), self.old_nonfinite.get(name)
        if now is None or old is None:
            return now
        if (now & ~old).any():
            return now & ~old
        self.habits.fills[name] = False
        return None

    def results(self, output: Any) -> Tensors:
        """Return the tensors in which a NaN must be this launch's."""
        results = {}
        for name, tensor in self.tensors.items():
            if self.old_nonfinite.get(name) is not None:
                is_own = self._new_nonfinite(name) is not None or self.habits.fills.get(name)
            else:
                is_own = name in self.old_nonfinite or self.habits.fills.get(name)
            if is_own:
                results[name] = tensor
        return results

    # Before the launch.

    def _pack(self, arguments: dict[str, Any], grid: Grid | None = None) -> PackedLaunch:
        if "gluon" in type(self.kernel.jitted).__module__:
            raise Unjudged("it is written in Gluon, which has no interpreter")
        if not grid:
            asked = self.kwargs["grid"]
            sizes = [*map(int, asked(dict(arguments)) if callable(asked) else asked), 1, 1]
            grid = sizes[0], sizes[1], sizes[2]
        return PackedLaunch(self.kernel.jitted, arguments, grid, self.kernel.is_compiled)

    def _take_sample(self) -> GridSample:
        habits = self.habits
        sample = GridSample(self.kernel.interpreter, self._pack(self.arguments))
        sample.take(picked_programs(sample.count, habits.turn), ENOUGH_EFFORT)
        habits.turn += 1
        if getattr(self.kernel.jitted, "pre_run_hooks", None):
            sample.truth.doubt = "a hook runs before it, and may change its arguments"
        for name, tensor, storage in sample.launch.tensors:
            if storage in sample.truth.read:
                habits.read.add(name)
            if any(output.written.storage == storage for output in sample.outputs):
                habits.written.add(name)
                size = sample.launch.storages[storage].numel() // tensor.itemsize
                habits.fills[name] = habits.fills.get(name, True) and sample.elements_in_all(storage) >= size
        return sample

    def _sample_of_smaller_grid(self, sample: GridSample) -> GridSample:
        """Launch the kernel on copies, with so small a grid that the interpreter can run all its atomics."""
        most = 2 if 8 * sample.effort_each <= WHOLE_GRID_EFFORT else 1
        x, y, z = (min(size, most) for size in sample.launch.grid)
        small = GridSample(self.kernel.interpreter, self._pack(self.arguments, (x, y, z)))
        small.take(range(small.count))
        if small.truth.strays or small.truth.doubt:
            raise Unjudged("it cannot be launched safely with that grid")
        small.read_results(self._launch_on_copies(small))
        return small

    def _launch_on_copies(self, sample: GridSample) -> list[Any]:
        """Launch the kernel with a sample's grid, on copies of what it writes. Return all its storages.

        In the copies, the sample's elements are as they were before any launch.
        """
        copies = {}
        for output in sample.outputs:
            memory = sample.launch.storages[output.written.storage]
            if memory.data_ptr() not in copies:
                copies[memory.data_ptr()] = memory.clone()
            output.put_back_in(copies[memory.data_ptr()])

        def copy_of(tensor: Any) -> Any:
            if (memory := copies.get(tensor.untyped_storage().data_ptr())) is None:
                return tensor
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(memory.untyped_storage(), *layout)

        given = tuple(self.args), {**self.kwargs, "grid": sample.launch.grid}
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, copy_of, given)
        storages = self._pack(self._bind(args, kwargs), sample.launch.grid).storages
        if any(memory.data_ptr() in copies for memory in storages):
            raise Unjudged("it writes through an argument that cannot be copied")
        self.function(*args, **kwargs)
        return storages

    def keep_inputs(self) -> None:
        """Run some of the grid's programs in the interpreter, while memory is as the launch will find it."""
        habits = self.habits
        try:
            if habits.refusal:  # it would take as long again
                raise Unjudged(habits.refusal)
            self.samples.append(sample := self._take_sample())
            if sample.has_atomics and not (sample.is_whole or sample.truth.doubt):
                with suppress(Unjudged, RuntimeError):  # the first sample then says what it could not judge
                    self.samples.append(self._sample_of_smaller_grid(sample))
        except Unjudged as reason:
            self.refusal = habits.refusal = str(reason)
        for name, tensor in self.tensors.items():
            is_replaced = name in habits.read and habits.fills.get(name)  # an old NaN in it is passed on
            may_be_written = (name in habits.written and not is_replaced) or self.refusal
            if may_be_written and has_numbers(tensor) and tensor.numel() <= MOST_SEARCHED:
                self.old_nonfinite[name] = _nonfinite(tensor)

    def forecast(self) -> dict[str, Any]:
        """Return the facts for a crash of the launch, if its source reaches outside its arguments."""
        if self.samples:
            self.verdict, self.deciding = stray_verdict(self.samples[0], must_matter=False), self.samples[0]
        return self.evidence(None) if self.verdict else {}

    # After it.

    def _sample_the_writer(self, sample: GridSample, name: str, nonfinite: Any) -> None:
        """Make the sample the program that wrote the first NaN or infinity of a tensor."""
        tensor, storage = next((one[1], one[2]) for one in sample.launch.tensors if one[0] == name)
        place = int(nonfinite.reshape(-1).byte().argmax())
        index = [
            place // math.prod(tensor.shape[axis + 1 :]) % size for axis, size in enumerate(tensor.shape)
        ]
        element = tensor.storage_offset() + sum(at * stride for at, stride in zip(index, tensor.stride()))
        likeliest = place * sample.count // tensor.numel()
        near = range(max(0, likeliest - MOST_CANDIDATES), min(sample.count, likeliest + MOST_CANDIDATES))
        programs = sorted(near, key=lambda program: abs(program - likeliest))
        target = storage, element * tensor.itemsize
        search = sample.run(programs, enough_effort=[CANDIDATE_EFFORT], until_written=target)
        if not search.has_reached_target:
            raise Unjudged(f"the program of its grid that wrote a NaN or an infinity to {name} was not found")
        sample.take(search.programs[-1:])
        sample.read_results(sample.launch.storages)

    def _finish_first_sample(self) -> None:
        """Read what the launch wrote, and see to it that the sample has any NaN that the launch has made."""
        is_late = not self.samples
        if is_late:
            self.samples.append(self._take_sample())
        sample = self.samples[0]
        sample.read_results(sample.launch.storages)
        overwrites_input = any(output.is_read for output in sample.outputs)
        if is_late and overwrites_input:
            raise Unjudged(OVERWRITTEN)
        if not all(values.double().isfinite().all() for values in sample.got.values()):
            return
        for name, tensor in self.results(None).items():
            if has_numbers(tensor) and (nonfinite := self._new_nonfinite(name)) is not None:
                if overwrites_input:
                    raise Unjudged("it overwrites its own input, and the programs that were run made no NaN")
                self._sample_the_writer(sample, name, nonfinite)
                return

    def reference(self) -> Reference:
        """Judge the samples, and return the reference of the one that decides. `checks` has its checks."""
        if self.refusal:
            raise Unjudged(self.refusal)
        self._finish_first_sample()
        judged, reasons = [], []
        for sample in self.samples:
            try:
                judged.append((judge_sample(sample), sample))
            except Unjudged as reason:
                reasons.append(str(reason))  # the exception would keep the tensors alive
        if not judged:
            raise Unjudged(reasons[-1])
        self.verdict, self.deciding = max(
            judged, key=lambda pair: (bool(pair[0].fault), _has_failed(pair[0]))
        )
        first = self.samples[0]
        ran = f"{len(first.truth.programs):,} of its {first.count:,} programs"
        self.notes.append(f"Judged by {ran}, in Triton's interpreter and in float64.")
        if judged[-1][1] is not first:
            self.notes.append("Its atomic operations were judged on copies, with a smaller grid.")
        elif first.has_atomics and not first.is_whole:
            self.notes.append("What it writes with atomic operations was not judged.")
        return replace(self.deciding.reference, whole=first.reference.whole)

    def checks(self, results: Tensors, reference: Reference) -> list[Check]:
        return self.verdict.checks if self.verdict else []

    def evidence(self, stem: Path | None) -> dict[str, Any]:
        assert self.verdict and self.deciding
        others = {*self.kernel.names, "grid", "warmup"}
        options = {
            name: value
            for name, value in self.kwargs.items()
            if isinstance(value, (int, float, str)) and (name in SETTINGS or name not in others)
        }
        kernel = self.kernel.jitted
        return WrongLaunch(
            self.verdict, self.deciding, kernel, options, self.tuner, self._launch_on_copies
        ).facts(stem)


def _has_failed(verdict: LaunchVerdict) -> bool:
    return not all(check.passed for check in verdict.checks)
