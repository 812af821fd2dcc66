"""Narrow a wrong call of a compiled region down: to its lines, to a stage and a step, to a fix and a script.

This runs inside the user's program, in a run that is made for it, and ends that program. `_Narrower.run` is
the list of steps. What they learn is written down as they go, so that a crash or a stop loses nothing.
"""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Callable
from weakref import WeakKeyDictionary

from rocmlab.model import narrowing as record
from rocmlab.model.errors import one_line
from rocmlab.model.narrowing import CompiledScript, Narrowing, NarrowingOrder, SourceLine
from rocmlab.ops.core.lazy import real_torch, torch
from rocmlab.ops.core.work import Work
from rocmlab.worker.compiled.region_call import RegionCall
from rocmlab.worker.compiled.works import CompiledWork
from rocmlab.worker.launch import after_import
from rocmlab.worker.narrowing.bisector import CONTROLS, STAGES, CompilerBlame, bisect
from rocmlab.worker.narrowing.fixes import NO_CACHES, STATIC_SHAPES, applied, fixes_for, without_pass
from rocmlab.worker.narrowing.graphs import keep_traced_graphs, pieces_to_cut, whole_graph
from rocmlab.worker.narrowing.lines import Frame, frames_of, function_at, innermost, where_graph_parts
from rocmlab.worker.narrowing.pieces import GraphPiece, name_of, smallest_piece
from rocmlab.worker.narrowing.repro import script_of_function, script_of_piece
from rocmlab.worker.narrowing.script import EMPTY_CACHE, NO_CACHE, ScriptWriter, changed_settings
from rocmlab.worker.narrowing.statements import first_wrong_statement
from rocmlab.worker.narrowing.trials import CallToCompile, Compilations, OutOfTime
from rocmlab.worker.narrowing.values import Unwritable
from rocmlab.worker.recorder.judged_work import own_work
from rocmlab.worker.recorder.judging import JudgeThread
from rocmlab.worker.recorder.watcher import Watcher

MOST_REPEATS, LEAST_REPEATS, REPEATS_S = 20, 3, 2.0
MOST_EARLIER = 4  # calls that are kept, since a fault may need those too
UNSTEADY_RUNS = 10  # of each compiled version, if the fault does not always show
GRAPH_RUNS = 3  # inductor warms up, records a GPU graph, and only then replays it


@dataclass(frozen=True)
class _WrongCall:
    """A call that has been judged wrong, with what only the program's own thread knew of it."""

    work: CompiledWork
    call: RegionCall
    graph_args: Sequence[Any]  # that its graph was given
    earlier: Sequence[RegionCall]  # the first right calls of its function
    caches_casts: bool  # under autocast

    @property
    def uses_gpu_graphs(self) -> bool:
        return bool(self.work.settings["options"].get(record.GPU_GRAPHS))

    def options(self) -> dict[str, Any]:
        """Return the keywords with which torch.compile compiles it as the program has."""
        settings = self.work.settings
        is_named = settings["backend"] in torch._dynamo.list_backends(())
        options = {"backend": settings["backend"] if is_named else self.work.graph.backend}
        if settings["options"]:
            options["options"] = settings["options"]
        return options if settings["dynamic"] is None else {**options, "dynamic": settings["dynamic"]}

    def own_code(self, *args: Any, **kwargs: Any) -> Any:
        """Call the program's compiled function, and raise if Dynamo would compile it anew for that."""
        torch.set_autocast_cache_enabled(self.caches_casts)  # Dynamo guards on it, and the judge turns it off
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self.work.region.compiled(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()


@contextmanager
def _caches(are_used: bool) -> Iterator[None]:
    """Turn the caches of whole graphs on or off. Those of kernels go by their source, and can stay."""
    with import_module("torch._inductor.config").patch(fx_graph_cache=are_used):  # noqa: SIM117
        with import_module("torch._functorch.config").patch(enable_autograd_cache=are_used):
            yield


class _Narrower:
    """The steps for one wrong call."""

    def __init__(self, order: NarrowingOrder, watcher: Watcher, caught: _WrongCall) -> None:
        self.order, self.watcher, self.caught, self.work = order, watcher, caught, caught.work
        self.known, self.settings = Narrowing(), changed_settings()
        self.trials = Compilations(order.backward, self._count_compilation)
        self.as_called = CallToCompile(caught.call, caught.options())
        self.wrong: CallToCompile | None = None  # the smallest that has been compiled anew, and was wrong
        self.whole: GraphPiece | None = None
        self.precedes_graph = False  # the fault lies before what is done to Dynamo's graph
        self.blame: CompilerBlame | None = None

    def _count_compilation(self) -> None:
        self.learn(compilations=self.known.compilations + 1)

    def learn(self, **fields: Any) -> None:
        """Add to what is known, and tell the lab."""
        self.known = replace(self.known, **fields)
        draft = self.order.file.with_suffix(".part")
        draft.write_text(self.known.to_json(), encoding="utf-8")
        for _ in range(20):
            with suppress(PermissionError):  # on Windows, while the lab reads it
                draft.replace(self.order.file)
                return
            time.sleep(0.05)

    def run(self) -> None:
        """Take each step, until its share of the time is up. One that fails does not end the others."""
        start = time.monotonic()
        steps = (
            (self.repeat_call, 0.2),
            (self.cut_graph, 0.6),
            (self.compile_whole_call, 0.7),
            (self.find_stage, 0.85),
            (self.find_lines, 0.9),
            (self.find_fix, 0.95),
            (self.write_script, 1.0),
        )
        for step, share in steps:
            self.trials.deadline = start + share * self.order.seconds
            try:
                # Code from the caches would not show what the compiler does now.
                with _caches(self.known.stage == record.CACHE):
                    step()
            except OutOfTime:
                self.learn(ran_out_of_time=True)
            except Exception as error:
                self.learn(errors=(*self.known.errors, f"rocmlab met {one_line(error)}"))
        self.learn(is_finished=True)

    def _repeat(self, call: RegionCall, compiled: Callable[..., Any]) -> list[bool]:
        """Run compiled code again and again, and return whether each run that was judged is right."""
        start, verdicts = time.monotonic(), list[Any]()
        while len(verdicts) < (LEAST_REPEATS if time.monotonic() > start + REPEATS_S else MOST_REPEATS):
            verdicts.append(self.trials.is_right(call, compiled))
        verdicts = [verdict for verdict in verdicts if verdict is not None]
        self.learn(repeats=len(verdicts), failures=verdicts.count(False))
        steady_runs = GRAPH_RUNS if self.caught.uses_gpu_graphs else 1
        self.trials.runs = UNSTEADY_RUNS if len(set(verdicts)) > 1 else steady_runs
        return verdicts

    def repeat_call(self) -> None:
        """Run the program's own compiled code again, to see whether it is always wrong, and against what."""
        self.learn(doing="Repeating the wrong call")
        graph, call = self.work.graph, self.as_called.call
        self.whole = whole_graph(graph, call, self.caught.graph_args)
        self.learn(operations=len(self.whole.nodes))
        if not graph.is_judged_whole:
            self._repeat(call, graph.compiled)
            return
        with call.conditions.restored():
            by_itself = RegionCall(graph.uncompiled(), self.whole.inputs, written=self.whole.may_write)
        if all(against_graph := self._repeat(by_itself, graph.compiled)):
            against_function = self._repeat(call, self.caught.own_code)
            self.precedes_graph = bool(against_graph) and not any(against_function)
        elif where_graph_parts(call, self.whole):  # a wrong graph can be compiled wrongly too
            self.precedes_graph = self.trials.passes(self.as_called.with_backend("eager")) is False

    def _wrong_piece(self, make: Callable[[], GraphPiece]) -> GraphPiece | None:
        """Return the piece that `make` gives if it is wrong, after taking it as the smallest so far."""
        if not (subject := self.trials.wrong_piece(make, self.as_called.options)):
            return None
        assert subject.piece
        self.wrong, nodes = subject, subject.piece.nodes
        self.learn(needed=tuple(map(name_of, nodes)), doing=f"Cutting its graph down: {len(nodes):,} left")
        self._learn_lines(frames_of(nodes))
        return subject.piece

    def cut_graph(self) -> None:
        """Cut Dynamo's graph down to the nodes that the fault needs, and find what else it needs."""
        if not self.whole or self.precedes_graph:
            return
        self.learn(doing="Cutting its graph down to the operations that the fault needs")
        starts = (smallest_piece(start, self._wrong_piece) for start in pieces_to_cut(self.whole))
        if not (piece := next(filter(None, starts), None)):
            return
        if piece.sets_modes:
            piece = (
                self._wrong_piece(functools.partial(piece.keeping, piece.units, with_modes=False)) or piece
            )
        if piece.is_dynamic:
            self.learn(needs_dynamic_shapes=not self._wrong_piece(lambda: replace(piece, is_dynamic=False)))

    def compile_whole_call(self) -> None:
        """If no piece is wrong, compile the call itself anew. If that is right, it was given older code."""
        if self.wrong:
            return
        self.learn(doing="Compiling the call anew")
        attempts = [self.as_called.with_backend("eager")] if self.precedes_graph else []
        attempts.append(self.as_called)
        if self.whole and self.whole.is_dynamic:
            attempts.append(replace(self.as_called, options={**self.as_called.options, "dynamic": True}))
        if self.caught.earlier:
            attempts.append(replace(self.as_called, earlier=self.caught.earlier))
        verdicts = []
        for subject in attempts:
            verdicts.append(self.trials.passes(subject))
            if verdicts[-1] is False:
                self.wrong = subject
                self.learn(needs_earlier_calls=bool(subject.earlier))
                if not self.known.repeats:  # the program's own code could not be run again
                    self._repeat(subject.call, torch.compile(subject.call.function, **subject.options))
                return
        is_steady = self.known.failures == self.known.repeats > 0
        parts = self.whole and self.precedes_graph and where_graph_parts(self.as_called.call, self.whole)
        may_be_replay = self.caught.uses_gpu_graphs and not self.precedes_graph  # of an earlier call's graph
        if None not in verdicts and (is_steady or parts) and not may_be_replay:
            with _caches(True):
                is_cached = not self.precedes_graph and self.trials.passes(attempts[-1]) is False
            if is_cached:
                self.wrong = attempts[-1] if attempts[-1].earlier else None  # those may fill the cache
                self.learn(stage=record.CACHE, fix=NO_CACHES)
            elif self.caught.earlier and self.precedes_graph:
                self.learn(stage=record.GUARDS)

    def find_stage(self) -> None:
        """Find the first stage of the compiler that is wrong, and the step without which it is right."""
        if not (wrong := self.wrong) or self.known.stage:
            return
        backend = wrong.options["backend"]

        def passes(other: str) -> bool | None:
            return self.trials.passes(wrong.with_backend(other))

        def tell(part: str) -> None:
            self.learn(doing=f"Bisecting the compiler: {part.replace('_', ' ')}")

        if isinstance(backend, str) and backend in STAGES:
            self.blame = bisect(passes, backend, self.order.folder, tell, self._learn_blame)
        else:
            first_wrong = next((other for other in ("eager", "aot_eager") if passes(other) is False), "")
            self._learn_blame(CompilerBlame(first_wrong))
        if self.blame:
            self._learn_blame(self.blame)
        for name in self.blame.repeated_passes if self.blame else ():
            with applied(without_pass(name)):
                if self.trials.passes(wrong):
                    self._learn_blame(CompilerBlame("inductor", record.PASS, name))
                    return

    def _learn_blame(self, blame: CompilerBlame) -> None:
        self.blame = blame
        is_stale = blame.stage == record.DYNAMO and self.known.needs_earlier_calls
        self.learn(stage=record.GUARDS if is_stale else blame.stage, step_kind=blame.kind, step=blame.name)

    def _learn_lines(self, frames: Sequence[Frame]) -> None:
        files = [path for path, _ in frames]
        lines = tuple(
            SourceLine(
                self.watcher.sites._place(*frame), function_at(frame), linecache.getline(*frame).strip()
            )
            for frame in sorted(frames, key=lambda frame: (files.index(frame[0]), frame[1]))
        )
        code = self.work.region.code
        outer = getattr(code, "co_qualname", getattr(code, "co_name", ""))
        vague = ("", outer, "forward")  # before Python 3.11, a method's code does not know its class
        inner = dict.fromkeys(
            line.function for line in lines if line.function not in vague and "<lambda>" not in line.function
        )
        may_break = not self.work.settings["fullgraph"]
        self.learn(lines=lines, inner_functions=tuple(inner) if may_break else ())

    def find_lines(self) -> None:
        """Find the lines in other ways, if no piece has given them.

        They are the lowering's, or where the graph parts from the function, and the first wrong statement.
        """
        if self.known.lines:
            return
        self.learn(doing="Looking for the lines")
        call, wrong = self.as_called.call, self.wrong
        lowered = innermost(self.blame.stack if self.blame else "")
        frames = [lowered] if lowered else []
        if self.whole and self.precedes_graph:
            frames = where_graph_parts(call, self.whole)
        self._learn_lines(frames)
        if wrong and self.work.graph.is_judged_whole:
            backend = self.blame.backend if self.blame else ""
            wrong = wrong.with_backend(backend) if backend else wrong

            def is_wrong(beginning: RegionCall) -> bool:
                return self.trials.passes(replace(wrong, call=beginning)) is False

            with suppress(Unwritable):
                statement = first_wrong_statement(self.work.region.function, call, is_wrong)
                self._learn_lines(list(dict.fromkeys((*frames, *statement))))

    def find_fix(self) -> None:
        """Find the narrowest change to the compiler with which the wrong code is right."""
        if not (self.wrong and self.blame):
            return
        devices = {form.tensor.device.type for form in self.wrong.call.inputs.forms.values()}
        for fix in fixes_for(self.blame, devices):
            self.learn(doing=f"Trying a fix on that call. {fix.words}")
            with applied(fix):
                if self.trials.passes(self.wrong):
                    self.learn(fix=fix)
                    return
        if self.known.needs_dynamic_shapes and "dynamic" not in self.as_called.options:
            self.learn(fix=STATIC_SHAPES)

    def _script(self, writer: ScriptWriter, wrong: CallToCompile) -> CompiledScript | None:
        if wrong.piece:
            return script_of_piece(writer, wrong.piece, self.trials, self.as_called.options)
        if not (self.whole and self.work.graph.is_judged_whole):
            raise Unwritable("its graph cannot be written as Python")
        calls = [*wrong.earlier, wrong.call]
        return script_of_function(writer, self.work.region.function, calls, self.whole.modes)

    def write_script(self) -> None:
        """Write the first script that shows the fault here."""
        if not (wrong := self.wrong):
            self.learn(no_script="compiled anew, the call is right" if self.known.stage else "")
            return
        self.learn(doing="Writing repro.py")
        backend = self.blame.backend if self.blame else ""
        options = wrong.with_backend(backend).options if backend else wrong.options
        control = CONTROLS.get(backend, "")
        settings = [*self.settings, EMPTY_CACHE if self.known.stage == record.CACHE else NO_CACHE]
        writer = ScriptWriter(options, control, settings, self.work.backward, self.watcher.options.tensors)
        try:
            script = self._script(writer, wrong)
            script = script or self._script(replace(writer, compares_numbers=False), wrong)
            self.learn(script=script, no_script="" if script else "no script of that call showed the fault")
        except Unwritable as reason:
            self.learn(no_script=str(reason))


def catch_wrong_call(watcher: Watcher, fields: dict[str, Any]) -> None:
    """Narrow down the first wrong call that a NarrowingOrder's `fields` name, and then end this process.

    This must come before the program compiles anything.
    """
    order = NarrowingOrder(**fields)
    graph_args: WeakKeyDictionary[RegionCall, Sequence[Any]] = WeakKeyDictionary()
    earlier: list[RegionCall] = []

    def narrow(caught: _WrongCall) -> None:
        warnings.simplefilter("ignore")  # the program may have made errors of them
        real_torch().compile = inspect.unwrap(torch.compile)  # a switch may overrule its keywords
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):  # torch 2.9 gives a thread none
            vars(trees.local).update(
                tree_manager_containers={}, tree_manager_locks=defaultdict(threading.Lock)
            )
        # Autograd's own thread for the GPU may be the one that waits for this.
        with own_work(), torch.autograd.set_multithreading_enabled(False):
            _Narrower(order, watcher, caught).run()

    def on_judged(work: Work, is_wrong: bool) -> None:
        if not (isinstance(work, CompiledWork) and work.call and work.label == order.label):
            return
        if not work.backward:
            graph_args[work.call] = work.args
            if not is_wrong and work.graph.is_judged_whole and len(earlier) < MOST_EARLIER:
                earlier.append(work.call)
        if not (is_wrong and work.backward == order.backward):
            return
        try:
            Path(order.folder, "taken").mkdir()
        except OSError:  # another rank does it
            return
        try:
            before = [call for call in earlier if call is not work.call]
            known = graph_args[work.call], before, torch.is_autocast_cache_enabled()
            # In a new thread it is away from the program's modes, and from its backward pass.
            JudgeThread().run(functools.partial(narrow, _WrongCall(work, work.call, *known)))
        finally:
            os._exit(0)  # its compiled code is gone, and it has nothing more to show

    after_import({"torch._dynamo.output_graph": keep_traced_graphs})
    watcher.findings.on_judged_work = on_judged
