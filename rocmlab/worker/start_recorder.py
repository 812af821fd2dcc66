"""Starting the recorder in a process, and anew in each that it forks."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable

from rocmlab.ops.aten.traits import Traits
from rocmlab.ops.core.work import Work
from rocmlab.worker import work_sources
from rocmlab.worker.layers.tracer import TraceOptions, Tracer
from rocmlab.worker.recorder.flight_recorder import follow_ranks
from rocmlab.worker.recorder.graphs import Graphs
from rocmlab.worker.recorder.journal import Journal
from rocmlab.worker.recorder.judged_work import threads_at_own_work
from rocmlab.worker.recorder.mode import Handler, intercepted, keep_compiler_out
from rocmlab.worker.recorder.outside import OutsideWatcher
from rocmlab.worker.recorder.ranked_calls import CaseRecorder
from rocmlab.worker.recorder.replaced_functions import watch_replaced_functions
from rocmlab.worker.recorder.sites import Sites
from rocmlab.worker.recorder.watcher import RecorderOptions, Watcher

_until_exit = ExitStack()


def _run_unwatched(traits: Traits, args: Any, kwargs: Any) -> Any:
    return traits.run(*args, **kwargs)


class _ProcessRecorder:
    """Gives the mode its handler. It opens the journal late, so a process that makes no call has none."""

    def __init__(self, options: RecorderOptions) -> None:
        self.options = options
        self.handlers: list[Handler] = [self.handle_first_call]
        self.watcher: Watcher | None = None
        self.outside: OutsideWatcher  # from when there is a watcher
        self.graphs: Graphs
        self.cases: CaseRecorder | None = None
        self.tracer: Tracer | None = None
        self.lock = threading.Lock()

    def open(self) -> Watcher:
        """Return this process's watcher, after starting it and its journal if need be."""
        options = self.options
        with self.lock:
            if self.watcher is None:
                script = "".join(sys.argv[:1]) if options.launcher and not options.capture else ""
                sites = Sites(options.launcher, script, options.running_node)
                self.watcher = Watcher(options, Journal(options.folder), sites)
                self.outside, self.graphs = OutsideWatcher(self.watcher), Graphs(self.watcher)
                if options.layers:
                    self.tracer = Tracer(self.watcher, TraceOptions(**options.layers))
                if self.handlers:
                    self.handlers[0] = (self.tracer or self.watcher).handle
            return self.watcher

    def handle_first_call(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        watcher = self.open()
        return (self.tracer or watcher).handle(traits, args, kwargs)

    def record_cases(self) -> None:
        """Have the calls that capture ranks tied to their cases."""
        self.cases = CaseRecorder(self.open())
        self.handlers[0] = self.cases.handle
        watch_replaced_functions(self.cases)

    def note(self, kind: str, name: str = "") -> None:
        self.open().findings.note(kind, name)

    def run_work(self, work: Work) -> Any:
        if not self.handlers or threading.get_ident() in threads_at_own_work:
            return work.run()
        watcher = self.open()
        if watcher.is_in_known_capture and watcher.is_recording_graph():
            return self.graphs.capture_work(work)
        return self.tracer.run_work(work, self.outside.run) if self.tracer else self.outside.run(work)

    def begin_capture(self, graph: Any, is_inductors: bool) -> None:
        self.open().is_in_known_capture = True
        if self.handlers and not is_inductors:
            self.graphs.begin_capture(graph)
            self.graphs.handle_next, self.handlers[0] = self.handlers[0], self.graphs.handle

    def end_capture(self) -> None:
        self.open().is_in_known_capture = False
        if self.handlers and self.graphs.capturing:
            self.handlers[0] = self.graphs.handle_next
            self.graphs.end_capture()

    def run_replay(self, graph: Any, replay: Callable[[], Any]) -> Any:
        self.open()
        return self.run_work(self.graphs.replay_of(graph, replay))

    def let_go_of_journal(self) -> None:
        """Stop writing to the journal, as a fork must. Its next call opens its own, if it needs one."""
        self.watcher, self.lock = None, threading.Lock()
        if self.cases:
            self.cases.is_open = False
        if self.tracer:
            self.tracer.close()
            self.tracer = None
        if self.handlers:
            self.handlers[0] = _run_unwatched if self.options.is_only_for_cases else self.handle_first_call

    def flush(self) -> None:
        with suppress(RuntimeError):  # the GPU has failed, and the program has been told
            if self.watcher:
                self.watcher.flush()
            if self.tracer:
                self.tracer.flush()


@contextmanager
def recording(options: RecorderOptions) -> Iterator[_ProcessRecorder]:
    """Record the torch calls of the block, in every thread, into a journal in the options' folder."""
    recorder = _ProcessRecorder(options)
    for method in (recorder.run_work, recorder.run_replay):  # compiled code may call them between its graphs
        keep_compiler_out(method)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=recorder.let_go_of_journal)
    with intercepted(recorder.handlers) as can_compile, work_sources.hooked(recorder, can_compile):
        try:
            for name in work_sources.older_threads():
                recorder.note(work_sources.THREAD, name)
            yield recorder
        finally:
            recorder.handlers.clear()
            recorder.flush()
            if recorder.watcher:
                recorder.watcher.findings.judge_thread.close()
            recorder.let_go_of_journal()


def main(settings: dict[str, Any], is_first_process: bool) -> None:
    """Record this Python until it exits. `settings` has the fields of `RecorderOptions`."""
    options = RecorderOptions(**settings)
    if (options.is_only_for_cases and not is_first_process) or not os.path.isdir(options.folder):  # noqa: PTH112
        return
    recorder = _until_exit.enter_context(recording(options))
    follow_ranks(options.folder, options.launcher)
    if options.narrowing:
        from rocmlab.worker.narrowing.steps import catch_wrong_call  # few runs need it

        catch_wrong_call(recorder.open(), options.narrowing)
    if is_first_process and options.capture:
        recorder.record_cases()
    # Only the thread that entered the mode can leave it.
    is_main_thread = threading.current_thread() is threading.main_thread()
    atexit.register(_until_exit.close if is_main_thread else recorder.flush)
