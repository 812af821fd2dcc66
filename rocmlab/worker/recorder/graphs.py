"""GPU graphs as a source of work: a replay is compared with the same calls, made outside the graph."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import get_ident
from typing import Any, Callable, Protocol

from rocmlab.model.result import Check
from rocmlab.model.work_kinds import COMPILED, GRAPH
from rocmlab.ops.aten.traits import Traits, tensors_in
from rocmlab.ops.core.budget import NO_MEMORY, Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Reference, Tensors, Work
from rocmlab.worker.guard import is_called_from
from rocmlab.worker.recorder.captured_calls import CapturedCalls, Memory, Place, Rerun, Storages
from rocmlab.worker.recorder.judged_work import own_work
from rocmlab.worker.recorder.mode import Handler
from rocmlab.worker.recorder.nonfinite import has_numbers
from rocmlab.worker.recorder.watcher import Watcher

_INDUCTOR = ("torch._inductor.cudagraph_trees", "torch._inductor.compile_fx")
MOST_SEARCHED = 8  # of a replay's results, the last ones, that are searched for NaN when it is not judged


class CapturedGraph:
    """What is known of one graph."""

    def __init__(self, number: int, device: Any, line: str) -> None:
        self.number, self.device, self.line = number, device, line
        self.captured = CapturedCalls()
        self.earlier: dict[Memory, Any] = {}  # inputs in another graph's memory, with a weak reference to it
        self.was_rerun = False

    @property
    def inputs(self) -> list[Memory]:
        """The memory from before the capture that its calls use."""
        used = (place.memory for call in self.captured.calls for place in call.places)
        return [memory for memory in dict.fromkeys(used) if not memory.is_graphs_own]


def _is_same(one: Any, other: Any) -> bool:
    return bool(
        torch.equal(
            one.flatten().contiguous().view(torch.uint8), other.flatten().contiguous().view(torch.uint8)
        )
    )


class GraphReplay(Work):
    """One replay of a graph."""

    def __init__(self, graph: CapturedGraph, replay: Callable[[], Any], watcher: Watcher) -> None:
        super().__init__(GRAPH, f"graph {graph.number}", replay)
        self.graph, self.watcher = graph, watcher
        self._inputs: Storages | None = None  # as they were before the replay
        self._written: list[Memory] = []
        self._why_not_kept = "its inputs had not been kept"
        self._places: dict[str, Place] = {}
        self._got: Tensors = {}
        self._unwritten: Tensors = {}  # masks
        self._first_wrong = ""

    @property
    def read(self) -> list[Any]:
        return []  # a NaN that it is given counts as its own, and the rerun then shows the same

    def signature(self) -> Hashable:
        return ()

    def _input(self, memory: Memory) -> Any:
        """Return an input's storage. One that another graph has made lives as long as that graph."""
        if (storage := memory.storage()) is not None:
            return storage
        if memory in self.graph.earlier and self.graph.earlier[memory]():
            construct: Any = torch._C._construct_storage_from_data_pointer
            return construct(memory.address, memory.device, memory.nbytes).clone()
        user = next(c for c in self.graph.captured.calls if any(p.memory is memory for p in c.places))
        raise Unjudged(
            f"it uses a tensor that the program has freed since the capture, at {user.line}. "
            "A graph's input must be kept, and changed only in place, as with copy_"
        )

    def keep_inputs(self) -> None:
        captured = self.graph.captured
        try:
            if captured.obstacle:
                raise Unjudged(captured.obstacle)
            captured.forget_freed_results()
            inputs = {memory: self._input(memory) for memory in self.graph.inputs}
            self._written = [
                memory for memory in {place.memory for place in captured.results} if memory in inputs
            ]
            self._random_state = _random_state(self.graph.device)
            self._inputs = {**inputs, **{memory: inputs[memory].clone() for memory in self._written}}
        except Unjudged as reason:
            self._why_not_kept = str(reason)
        except torch.cuda.OutOfMemoryError:
            self._why_not_kept = NO_MEMORY

    def results(self, output: Any) -> Tensors:
        places = [*enumerate(self.graph.captured.results)]
        for number, place in places if self._inputs is not None else places[-MOST_SEARCHED:]:
            if (storage := place.memory.storage()) is not None:
                self._places[f"output_{number}"] = place
                self._got[f"output_{number}"] = place.tensor_in(storage)
        return self._got

    def _rerun(self, blank: float = 0.0, rounds_otherwise: bool = False) -> Tensors:
        """Make the graph's calls again, with the replay's random numbers, and return the results.

        The first time, they are watched too, since the program may never make them outside the graph.
        """
        assert self._inputs is not None
        rerun = Rerun(self.graph.captured, self._inputs, self._written)
        rerun.blank, rerun.rounds_otherwise = blank, rounds_otherwise
        is_first, self.graph.was_rerun = not self.graph.was_rerun, True
        with _random_numbers_from(self._random_state, self.graph.device):
            results = rerun.run(self.watcher.handle if is_first else None)
        return {name: results[place] for name, place in self._places.items()}

    def reference(self) -> Reference:
        if self._inputs is None:
            raise Unjudged(self._why_not_kept)
        self.notes.append("Judged by the same calls, made outside the graph.")
        true = self._rerun()
        if any(has_numbers(tensor) and tensor.isnan().any() for tensor in true.values()):
            raise Unjudged("the same calls give NaN outside the graph too; run the program without the graph")
        if all(_is_same(true[name], got) for name, got in self._got.items()):
            return Reference(true)
        for name, again in self._rerun(blank=math.nan).items():
            if has_numbers(again) and (unwritten := again.isnan()).any():
                self._unwritten[name] = unwritten
        return Reference(true, [self._rerun(rounds_otherwise=True)], whole=not self._unwritten)

    def checks(self, results: Tensors, reference: Reference) -> list[Check]:
        """Compare the results, but for the elements that depend on memory which nothing has written."""
        cleaned = {
            name: reference.true[name].where(mask, results[name]) for name, mask in self._unwritten.items()
        }
        if self._unwritten.keys() == results.keys() and all(mask.all() for mask in self._unwritten.values()):
            raise Unjudged("its results come from a kernel that was not seen in the capture")
        checks = super().checks({**results, **cleaned}, reference)
        self._first_wrong = next((check.name for check in checks if not (check.passed or check.minor)), "")
        return checks

    def evidence(self, stem: Path | None) -> dict[str, Any]:
        call = self.graph.captured.results[self._places[self._first_wrong]]
        return {"captured_at": self.graph.line, "result_of": call.name, "result_line": call.line}


def _random_state(device: Any) -> Any:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def _random_numbers_from(state: Any, device: Any) -> Iterator[None]:
    """Draw the device's random numbers from this state in the block, and afterwards go on as before it."""
    is_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if is_gpu else []):
        if is_gpu:
            torch.cuda.set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        yield


class Graphs:
    """Writes down what each graph captures, and makes work of its replays."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._known: weakref.WeakKeyDictionary[Any, CapturedGraph] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self.handle_next: Handler = watcher.handle  # what makes the calls of a capture
        self.capturing: CapturedGraph | None = None
        self._threads_in_work: set[int] = set()  # the calls inside captured work are a part of it

    def _add(self, graph: Any) -> CapturedGraph:
        on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._known[graph] = CapturedGraph(next(self._numbers), device, self.watcher.sites.now()[0].line)
        return self._known[graph]

    def begin_capture(self, graph: Any) -> None:
        """Start to write down the calls of this torch.cuda.CUDAGraph."""
        self.capturing = self._add(graph)

    def end_capture(self) -> None:
        """Finish the capture that has begun."""
        graph, self.capturing = self.capturing, None
        if graph is None:
            return
        graph.captured.forget_freed_results()
        for other, known in self._known.items():
            for key in known.captured.memories.keys() & graph.captured.memories.keys():
                if known is not graph and known.captured.memories[key].is_graphs_own:
                    graph.earlier[graph.captured.memories[key]] = weakref.ref(other)

    def _write_down(self, name: str, function: Any, args: Any, kwargs: Any, output: Any) -> None:
        graph = self.capturing
        if graph is None or get_ident() in self._threads_in_work or not self.watcher.is_recording_graph():
            return
        try:
            tensors = tensors_in(torch.utils._pytree.tree_leaves((args, kwargs, output)))
            if isinstance(function, Traits) and all(t.device.type != graph.device.type for t in tensors):
                return  # it has run, and is no part of the graph
            graph.captured.add(name, self.watcher.sites.now()[0].line, function, args, kwargs, output)
        except RuntimeError:
            graph.captured.obstacle = "its tensors are not plain ones"

    def handle(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Make an operator's call during a capture, and write it down."""
        output = self.handle_next(traits, args, kwargs)
        self._write_down(traits.label, traits, args, kwargs, output)
        return output

    def capture_work(self, work: Work) -> Any:
        """Do work that is no operator during a capture, and write it down as one call."""
        if self.capturing and work.kind == COMPILED:
            self.capturing.captured.obstacle = "it holds compiled code, which cannot be run on copies"
        if get_ident() in self._threads_in_work:
            return work.run()
        self._threads_in_work.add(get_ident())
        try:
            output = work.run()
        finally:
            self._threads_in_work.discard(get_ident())
        if work.kind != COMPILED:
            with own_work():
                self._write_down(work.label, work.function, work.args, work.kwargs, output)
        return output

    def replay_of(self, graph: Any, replay: Callable[[], Any]) -> GraphReplay:
        """Return a replay of this torch.cuda.CUDAGraph as work."""
        if graph not in self._known:
            self._add(graph).captured.obstacle = "it was captured before the watching began"
        return GraphReplay(self._known[graph], replay, self.watcher)


class GraphListener(Protocol):
    """The recorder, as a graph needs it."""

    def begin_capture(self, graph: Any, is_inductors: bool) -> None: ...

    def end_capture(self) -> None: ...

    def run_replay(self, graph: Any, replay: Callable[[], Any]) -> Any: ...


def watch_graphs(replace: Callable[[Any, str, Any], None], listener: GraphListener) -> None:
    """Wrap the methods of torch's graphs. Inductor's graphs are judged as a part of their compiled code."""
    kind = torch.cuda.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay
    inductors: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        if is_called_from(_INDUCTOR):
            inductors.add(graph)
        listener.begin_capture(graph, graph in inductors)

    def end_capture(graph: Any) -> None:
        listener.end_capture()
        end(graph)

    def replay_as_work(graph: Any) -> Any:
        return replay(graph) if graph in inductors else listener.run_replay(graph, lambda: replay(graph))

    replace(kind, "capture_begin", begin_capture)
    replace(kind, "capture_end", end_capture)
    replace(kind, "replay", replay_as_work)
