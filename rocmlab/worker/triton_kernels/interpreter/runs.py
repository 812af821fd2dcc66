"""Running some programs of a launch, and saying what they wrote."""

from __future__ import annotations

import traceback
from dataclasses import replace

import numpy as np

from rocmlab.worker.triton_kernels.interpreter.kernel import RebuiltKernel
from rocmlab.worker.triton_kernels.interpreter.language import builder, install_language, use_target
from rocmlab.worker.triton_kernels.interpreter.memory import Fetch, LaunchMemory
from rocmlab.worker.triton_kernels.interpreter.run_state import CannotInterpret, RunState, TooMuchEffort
from rocmlab.worker.triton_kernels.messages import LaunchRequest, RunRefusal, RunReply, RunRequest

IN_ORDER = "it uses what an atomic operation returns, so its result may depend on the order of its programs"

install_language()
np.seterr(all="ignore")


class InterpretedLaunch:
    """One launch. The memory that its runs have touched is kept as it was, so they can go on after it."""

    def __init__(self, launch: LaunchRequest, fetch: Fetch) -> None:
        self.kernel, self.memory = RebuiltKernel(launch), LaunchMemory(launch.storages, fetch)

    def _has_done_enough(self, run: RunState) -> bool:
        """Return whether to start no further program. One that has written nothing does not count."""
        limits, stores = run.request.enough_effort, builder.log.stores.values()
        if not limits:
            return False
        useful = len({store.program for some in stores for store in some})
        return run.reply.effort >= limits[min(useful, len(limits) - 1)]

    def _run_programs(self, run: RunState) -> None:
        for program in run.request.programs:
            run.program = program
            if self._has_done_enough(run) or run.reply.has_reached_target:
                break
            builder.log.add_barrier()
            try:
                self.kernel.run_program(run.program)
            except TooMuchEffort:
                if run.request.finds_races:  # what it has seen so far counts
                    break
                raise
            run.reply.programs.append(run.program)

    def _why_it_raised(self, run: RunState, error: BaseException) -> str:
        frames = list(traceback.walk_tb(error.__traceback__))
        lines = [run.line_of(frame.f_code, at) for frame, at in frames if frame.f_code in run.sources]
        while error.__cause__:
            error = error.__cause__
        where = f" at line {lines[-1].number}" if lines else ""
        said = str(error).strip().partition("\n")[0][:200]
        return f"Triton's interpreter raises {type(error).__name__}{where}: {said}"

    def run(self, request: RunRequest) -> RunReply | RunRefusal:
        """Run programs from the memory as it was before the launch, and return what they did."""
        run = RunState(request, self.kernel.sources)
        try:
            use_target(self.kernel.launch.target)
            builder.begin(run, self.memory)
            self._run_programs(run)
            run.reply.written = builder.log.written()
        except CannotInterpret as reason:
            if isinstance(reason, TooMuchEffort) and request.enough_effort and run.reply.programs:
                self.memory.restore()  # the programs before it will do, as the first of causal attention does
                return self.run(replace(request, programs=run.reply.programs, enough_effort=()))
            return RunRefusal(str(reason))
        except Exception as error:
            return RunRefusal(self._why_it_raised(run, error))
        finally:
            self.memory.restore()
        if self.kernel.uses_atomic_result and any(any(one.atomic) for one in run.reply.written):
            run.reply.doubt = IN_ORDER
        return run.reply
