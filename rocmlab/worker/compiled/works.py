"""A compiled graph's forward and backward runs as pieces of `Work`."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.result import Check
from rocmlab.model.work_kinds import COMPILED
from rocmlab.ops.core.budget import NO_MEMORY, Unjudged
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.work import Reference, Tensors, Work
from rocmlab.worker.compiled.gradients import NodeOutputs, compiled_node, gradient_name, saved_by
from rocmlab.worker.compiled.kept_call import Effects
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.compiled.regions import Graph, Region, RunningCall

AGAINST_FUNCTION = "Judged against the uncompiled function in float64."
_AGAINST_GRAPH = "Judged against Dynamo's own graph in float64, since {}. A fault of Dynamo's would not show."
_NOT_KEPT = "its inputs were not kept"


class CompiledWork(Work):
    """What the forward and the backward run of a graph share."""

    def __init__(
        self, graph: Graph, region: Region, function: Callable[..., Any], args: Sequence[Any]
    ) -> None:
        super().__init__(COMPILED, graph.label, function, args, defined_in=graph.code)
        self.graph, self.region = graph, region
        self.call: RegionCall | None = None
        self._reason, self._wrong = _NOT_KEPT, list[str]()

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords of torch.compile that are in force."""
        return self.graph.settings(self.region)

    def _kept_call(self) -> RegionCall:
        if self.call is None:
            raise Unjudged(self._reason)
        return self.call

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.graph.judged_s += time.perf_counter() - start

    @contextmanager
    def _then_forgetting(self) -> Iterator[None]:
        """Free the references after the block, since the call may be kept until its backward pass."""
        try:
            yield
        finally:
            if not self._wrong:
                self._kept_call().forget_references()

    def _noted(self, checks: list[Check]) -> list[Check]:
        self._wrong = [check.name for check in checks if not (check.passed or check.minor)]
        self.notes += self._kept_call().notes
        return checks

    def evidence(self, stem: Path | None) -> dict[str, Any]:
        """Return which region this is, how it was compiled, and which of its results are wrong."""
        code, settings = self.region.code or self.graph.code, self.settings
        options = {name: v for name, v in settings["options"].items() if isinstance(v, (int, float, str))}
        return {
            "region": self.region.name,
            "file": str(Path(code.co_filename).absolute()) if code else "",
            "line": code.co_firstlineno if code else 0,
            "whole": self.graph.is_judged_whole,
            "backward": self.backward,
            "settings": {**settings, "options": options},
            "wrong": self._wrong,
        }


class ForwardWork(CompiledWork):
    """A run of a graph. If that is all of its function, it is judged once the function has returned."""

    def __init__(self, graph: Graph, running: RunningCall, args: Sequence[Any], is_whole: bool) -> None:
        super().__init__(graph, running.region, graph.compiled, args)
        self._running, self._is_whole = running, is_whole
        self._tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self._function_output: list[Any] = []
        self._effects: Effects | None = None
        self.interruption: Exception | None = None
        self._first_node = torch._C._autograd._get_sequence_nr()
        # This is told of the autograd node of a run that is judged, and of the results that it leads to.
        self.on_node: Callable[[ForwardWork, Any, Tensors], None] = lambda work, node, results: None

    @property
    def read(self) -> list[Any]:
        """The graph's inputs."""
        return self._tensors

    @property
    def written(self) -> list[Any]:
        """The inputs that Dynamo has seen the graph overwrite."""
        return [self.args[at] for at in sorted(self.graph.written)]

    def signature(self) -> Hashable:
        """Return the graph's number and its inputs' shapes."""
        return self.graph.signature(self._tensors)

    def _keep_function(self, written: set[int]) -> str:
        """Keep the call of the user's function, or else return why that cannot be repeated."""
        graph, running = self.graph, self._running
        if not self._is_whole:
            return "the function has graph breaks, or parts that Dynamo does not trace"
        if graph.takes_arrays:
            return "the function takes numpy arrays"
        try:
            self.call = RegionCall(
                running.region.inner, running.args, running.kwargs, self._tensors, written, graph.also_changes
            )
        except Unjudged as reason:
            return str(reason)
        self.call.conditions.python_random = running.python_random
        return ""

    def keep_inputs(self) -> None:
        """Keep the call of the user's function, if it can be repeated, and else that of Dynamo's graph."""
        graph, written = self.graph, set(map(id, self.written))
        graph.judged_s = 0
        with self._timed():
            why = self._keep_function(written)
            graph.is_judged_whole = self._is_whole = not why
            self.notes.append(_AGAINST_GRAPH.format(why) if why else AGAINST_FUNCTION)
            if why and graph.source is None:
                self._reason = f"it was compiled before the watching began, and {why}"
            elif why:
                try:
                    self.call = RegionCall(
                        graph.uncompiled(), self.args, {}, self._tensors, written, graph.also_changes
                    )
                except Unjudged as reason:
                    self._reason = str(reason)

    def run(self) -> Any:
        """Run the compiled graph. A checkpoint that has all it needs may stop it, which is no error."""
        try:
            return self.function(*self.args)
        except Exception as error:
            if type(error).__name__ != "_StopRecomputationError":
                raise
            self.interruption = error
            return ()

    def when_finished(self, examine: Callable[[], None]) -> None:
        """Have it examined now, or once the function that it is all of has returned."""

        def with_output(output: Any) -> None:
            self._function_output = [output]
            examine()

        if self.interruption:
            self.call, self._reason = None, "a checkpoint stopped it early, having all that it needed"
        if self.call and self._is_whole:
            self._running.when_returned = with_output
        else:
            examine()

    def results(self, output: Any) -> Tensors:
        """Return the outputs, and the inputs that were overwritten."""
        if self.call is None:
            return {**super().results(output), **{f"written_{at}": t for at, t in enumerate(self.written)}}
        try:
            with self._timed():
                self._effects = self.call.effects(self._function_output[0] if self._is_whole else output)
        except torch.cuda.OutOfMemoryError:
            self.call, self._reason = None, NO_MEMORY
            return self.results(output)
        results = self._effects.tensors
        if (node := compiled_node(list(results.values()), self._first_node)) is not None:
            self.on_node(self, node, results)
        self.call.draws.expect("eager" not in self.settings["backend"], saved_by(node))
        return results

    def reference(self) -> Reference:
        """Return the results of the uncompiled call."""
        with self._timed():
            return self._kept_call().reference()

    def checks(self, results: Tensors, reference: Reference) -> list[Check]:
        """Compare all that the call has done."""
        assert self._effects is not None
        with self._timed(), self._then_forgetting():
            return self._noted(self._kept_call().check_forward(self._effects))


class BackwardWork(CompiledWork):
    """A run of a graph's compiled backward pass. It is judged if its forward run was."""

    def __init__(
        self, graph: Graph, region: Region, function: Callable[..., Any], args: Sequence[Any]
    ) -> None:
        super().__init__(graph, region, function, args)
        self.backward = self.only_if_urgent = True
        self._node, given = args[0], args[1:]
        self._given = list(given[0] if len(given) == 1 and isinstance(given[0], list) else given)
        self._outputs: NodeOutputs | None = None
        self._gradients: Tensors = {}

    def follow(self, call: RegionCall, outputs: NodeOutputs, notes: list[str]) -> None:
        """Have it judged as the backward pass of this call."""
        self.call, self._outputs, self.notes, self.is_urgent = call, outputs, notes, True

    @property
    def read(self) -> list[Any]:
        """The gradients of the graph's outputs."""
        return [gradient for gradient in self._given if isinstance(gradient, torch.Tensor)]

    @property
    def written(self) -> list[Any]:
        """Nothing that the program can see."""
        return []

    def signature(self) -> Hashable:
        """Return the graph's number and the gradients' shapes."""
        return "backward", *self.graph.signature(self.read)

    def keep_inputs(self) -> None:
        """Copy the gradients that it is given."""
        if self.call and self._outputs:
            try:
                self.call.output_gradients = self._outputs.by_result(self._given)
                self.call.observed = self._outputs.observed()
            except Unjudged as reason:
                self.call, self._reason = None, str(reason)

    def results(self, output: Any) -> Tensors:
        """Return the gradients that autograd has asked for."""
        gradients = output if isinstance(output, (tuple, list)) else (output,)
        wanted = [g for g, is_needed in zip(gradients, self._node.needs_input_grad) if is_needed]
        edges = [edge for edge in self._node.next_functions if edge[0] is not None]
        if self.call is None:
            return super().results(wanted)
        self._gradients = {}
        for edge, gradient in zip(edges, wanted):
            if (name := self.call.inputs.name_at_edge(*edge)) is None:
                self.call, self._reason = None, "it has inputs that share their memory, and overwrites one"
                return super().results(wanted)
            earlier = self._gradients.get(name)
            self._gradients[name] = (
                earlier if gradient is None else gradient if earlier is None else earlier + gradient
            )
        return {gradient_name(name): g for name, g in self._gradients.items() if g is not None}

    def reference(self) -> Reference:
        """Return the gradients of the uncompiled call."""
        if self._kept_call().output_gradients is None:
            raise Unjudged(_NOT_KEPT)
        with self._timed():
            return self._kept_call().reference(is_backward=True)

    def checks(self, results: Tensors, reference: Reference) -> list[Check]:
        """Compare the gradients, and those that the program's hooks on the results were given.

        Uncompiled, a result's gradient includes what flows back from the other results. Compiled, it may not.
        """
        call = self._kept_call()
        given = call.output_gradients or {}
        observed = {name: given.get(name) for name in call.observed if gradient_name(name) in reference.true}
        with self._timed(), self._then_forgetting():
            return self._noted(call.check_backward({**observed, **self._gradients}))
