"""Some programs of a launch, run in the interpreter, beside what the launch itself wrote in their places."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rocmlab.model.result import Check
from rocmlab.ops.core.budget import Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.tensor_files import typed
from rocmlab.ops.core.work import Reference, Tensors, check_results
from rocmlab.worker.triton_kernels.messages import HEALTHY, KernelLine, RunReply, RunRequest, WrittenElements
from rocmlab.worker.triton_kernels.packing import TORCH_DTYPES, PackedLaunch
from rocmlab.worker.triton_kernels.process import InterpreterProcess

# A million of effort takes the interpreter a few milliseconds.
MOST_EFFORT = 5e8
ENOUGH_EFFORT = (5e7, 4e7, 1e7, 2e6)  # to start no first, second, third and further program that writes
WHOLE_GRID_EFFORT = 4e7  # that a grid of atomic operations may take, all of whose programs must be run
MOST_PROGRAMS = 256  # that are tried, where most write nothing
HEALTHY_RUNS = (1, 3, 8)  # in all, after each batch. They are made for as long as the launch seems wrong


def picked_programs(count: int, turn: int) -> list[int]:
    """Return which of a grid's programs to run, in order: at first its ends, and later others."""
    others = random.Random(turn).sample(range(count), min(count, MOST_PROGRAMS))
    return list(dict.fromkeys(others if turn else [0, count - 1, *others])) if count else []


def _array(data: bytes, dtype: Any) -> Any:
    return typed(bytearray(data), dtype)


def _values(written: WrittenElements) -> Any:
    return _array(written.values, torch.int64 if written.dtype.startswith("int") else torch.float64)


@dataclass
class SampledOutput:
    """The elements of one storage that the sample's programs write, and their true values."""

    name: str
    written: WrittenElements
    places: Any
    true: Any
    lines: Any
    is_judged: Any  # for each element: no other program has a part in it
    is_read: bool  # the kernel reads this storage too
    before: Any = None  # the elements before the launch, if so

    @property
    def dtype(self) -> Any:
        return getattr(torch, TORCH_DTYPES[self.written.dtype])

    def _as_elements(self, memory: Any) -> Any:
        size = self.dtype.itemsize
        return memory[: memory.numel() // size * size].view(getattr(torch, f"int{8 * size}"))

    def read_from(self, memory: Any) -> Any:
        """Return these elements of a storage's bytes, on the CPU."""
        return self._as_elements(memory)[self.places.to(memory.device)].cpu().view(self.dtype)

    def put_back_in(self, memory: Any) -> None:
        """Give these elements of a storage's copy the values that the kernel first found there."""
        if self.is_read:
            elements = self._as_elements(memory)
            elements[self.places.to(memory.device)] = self.before.view(elements.dtype).to(memory.device)

    def in_run(self, reply: RunReply) -> tuple[Any, Any]:
        """Return another run's values for these elements, and which it has contested or left out."""
        for written in reply.written:
            if written[:2] == self.written[:2]:
                places = _array(written.places, torch.int64)
                at = torch.searchsorted(places, self.places).clamp_(max=len(places) - 1)
                is_there = places[at] == self.places
                unsure = ~is_there | _array(written.contested, torch.bool)[at]
                return _values(written)[at].where(is_there, self.true), unsure
        return self.true, torch.ones_like(self.is_judged)


class GridSample:
    """Some programs of one launch. It is made before the launch, so no tensor needs a copy.

    The interpreter keeps the pages of memory that they touched, and can run them again afterwards.
    """

    def __init__(self, interpreter: InterpreterProcess, launch: PackedLaunch) -> None:
        self.interpreter, self.launch, self.count = interpreter, launch, math.prod(launch.grid)
        self.truth = RunReply()
        self.outputs: list[SampledOutput] = []
        self.got: Tensors = {}
        self.healthy: list[Tensors] = []
        interpreter.describe(launch.request)

    @property
    def is_whole(self) -> bool:
        """Whether every program of the grid was run."""
        return len(self.truth.programs) == self.count

    @property
    def has_atomics(self) -> bool:
        return any(any(written.atomic) for written in self.truth.written)

    @property
    def effort_each(self) -> float:
        return self.truth.effort / max(1, len(self.truth.programs))

    def run(self, programs: Sequence[int] | None = None, most_effort: float = 0, **how: Any) -> RunReply:
        """Run some programs, by default the sample's own again. `how` has the fields of a `RunRequest`."""
        programs = self.truth.programs if programs is None else programs
        request = RunRequest(self.launch.request.number, programs, most_effort or MOST_EFFORT, **how)
        return self.interpreter.run(request, self.launch.read_pages)

    def take(self, programs: Sequence[int], enough_effort: Sequence[float] = ()) -> None:
        """Make these programs the sample, or the first of them. Atomics take all of a small grid."""
        self.truth = self.run(programs, enough_effort=enough_effort)
        if self.has_atomics and not self.is_whole and self.effort_each * self.count <= WHOLE_GRID_EFFORT:
            self.truth = self.run(range(self.count))
        self.outputs, self.healthy = [], []
        for written in self.truth.written:
            self.outputs.append(self._output_of(written))

    def _output_of(self, written: WrittenElements) -> SampledOutput:
        places, lines = _array(written.places, torch.int64), _array(written.lines, torch.int64)
        is_shared = _array(written.contested, torch.bool)
        if not self.is_whole:
            is_shared |= _array(written.atomic, torch.bool)
        is_read = written.storage in self.truth.read
        output = SampledOutput("", written, places, _values(written), lines, ~is_shared, is_read)
        output.name = self.launch.argument_at(written.storage, int(places[0]) * output.dtype.itemsize)[0]
        if any(other.name == output.name for other in self.outputs):
            output.name += f" as {TORCH_DTYPES[written.dtype]}"
        if is_read:
            output.before = output.read_from(self.launch.storages[written.storage])
        return output

    def read_results(self, storages: Sequence[Any]) -> None:
        """Read what a launch has left in the sample's elements of these storages."""
        self.got = {one.name: one.read_from(storages[one.written.storage]) for one in self.outputs}

    def values_in(self, reply: RunReply) -> Tensors:
        """Return a run's values for the sample's elements, in the dtypes that memory has."""
        return {output.name: output.in_run(reply)[0].to(output.dtype) for output in self.outputs}

    def _judged_part(self, values: Tensors) -> Tensors:
        return {one.name: values[one.name][one.is_judged] for one in self.outputs if one.is_judged.any()}

    def _healthy_run(self, seed: int) -> Tensors:
        programs = list(self.truth.programs)
        if seed and not self.truth.doubt:  # where the order may decide a result, another would excuse any
            random.Random(seed).shuffle(programs)
        try:
            reply = self.run(programs, 2 * MOST_EFFORT, rounding=HEALTHY, seed=seed)
        except Unjudged as reason:
            raise Unjudged(f"with other roundings, {reason}") from None
        self.truth.doubt, run = self.truth.doubt or reply.doubt, {}
        for (
            output
        ) in self.outputs:  # an element that rounding keeps from being written is as far off as can be
            values, unsure = output.in_run(reply)
            far_off = math.nan if values.is_floating_point() else ~output.true
            run[output.name] = values.where(~unsure, far_off).to(output.dtype)
        return run

    def _further_runs(self) -> Iterator[list[Tensors]]:
        for runs in HEALTHY_RUNS:
            if batch := [self._healthy_run(seed) for seed in range(len(self.healthy), runs)]:
                self.healthy += batch
                yield [self._judged_part(run) for run in batch]

    @property
    def reference(self) -> Reference:
        """The true values of the elements that can be judged, and their healthy runs."""
        true = self._judged_part({output.name: output.true for output in self.outputs})
        is_all = self.is_whole and all(output.is_judged.all() for output in self.outputs)
        return Reference(true, [self._judged_part(run) for run in self.healthy], is_all, self._further_runs)

    def check(self, values: Tensors) -> list[Check]:
        """Compare values for the sample's elements with the truth."""
        return check_results(self._judged_part(values), self.reference)

    def elements_in_all(self, storage: int) -> float:
        """Estimate how many elements of a storage the whole grid writes. Its last program may write fewer."""
        usual = [one for one in self.truth.programs if self.is_whole or one != self.count - 1]
        outputs = (output for output in self.outputs if output.written.storage == storage)
        writers = (_array(output.written.programs, torch.int64) for output in outputs)
        written = sum(int(torch.isin(each, each.new_tensor(usual)).sum()) for each in writers)
        return written * self.count / max(1, len(usual))

    def wrong_programs(self) -> int:
        """Return how many of the sample's programs have left a wrong element."""
        all_judged, count = [output.is_judged for output in self.outputs], 0
        for program in self.truth.programs:
            for output, is_judged in zip(self.outputs, all_judged):
                output.is_judged = is_judged & (_array(output.written.programs, torch.int64) == program)
            count += not all(check.passed for check in self.check(self.got))
        for output, is_judged in zip(self.outputs, all_judged):
            output.is_judged = is_judged
        return count

    def store_of(self, check: Check) -> KernelLine:
        """Return the line that stored the element that a failed check names."""
        output = next(output for output in self.outputs if output.name == check.name)
        return self.truth.lines[int(output.lines[output.is_judged][check.at or 0])]
