"""The search for a faulty compiled region: narrow it down, yield its fixes, and check its script.

The region's function lives only in the user's program. So that is run once more, up to the wrong call, where
`worker/narrowing/steps.py` takes over.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rocmlab.engine import activity
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stopped
from rocmlab.investigation.investigate.compiled_trials import region_of
from rocmlab.investigation.investigate.work_search import ChangeToTry, WorkFindings, WorkSearch
from rocmlab.investigation.program.change import Change
from rocmlab.investigation.program.run import run_program
from rocmlab.investigation.program.supervision import Supervision
from rocmlab.investigation.recording.run_end import USER
from rocmlab.investigation.repro.script import run_script
from rocmlab.model.narrowing import GPU_GRAPHS, SHOWS_FAULT, TENSORS_BESIDE, Narrowing, NarrowingOrder
from rocmlab.model.words import last_line
from rocmlab.ops.core.source import env_assignments
from rocmlab.privacy.arguments import without_stand_ins
from rocmlab.worker.narrowing.fixes import NO_GPU_GRAPHS, calling, do_not_compile, do_not_trace

COMPILATION_OFF = Change("Turn torch.compile off", switches={"compile": "off"})
LEAST_S, MOST_S, RUNS = 180.0, 900.0, 5  # narrowing may take as long as so many runs, within these bounds
LEAST_REPEATS = 3  # of a call that is wrong each time, before that counts as steady
MOST_FUNCTIONS = 2  # inside the region, that are left to eager


@dataclass(frozen=True)
class CompiledFindings(WorkFindings):
    """What is known of a wrong compiled region."""

    narrowing: Narrowing = field(default_factory=Narrowing)
    wrong_results: tuple[str, ...] = ()  # by name, such as an output, or an object that the call changes
    script_output: str = ""
    script_is_private: bool = False  # it has the user's source, or much of their model
    no_script: str = ""  # why there is none
    needs_program: bool = False  # the script is wrong only inside the program, which may change the compiler
    cut_short: str = ""  # why narrowing did not come to its end

    def to_dict(self) -> dict[str, Any]:
        known = self.narrowing
        return {
            "lines": list(self.lines),
            "wrong_results": list(self.wrong_results),
            "stage": known.stage or None,
            "step": {"kind": known.step_kind, "name": known.step} if known.step else None,
            "operations": list(known.needed),
            "graph_operations": known.operations,
            "needs_dynamic_shapes": known.needs_dynamic_shapes,
            "needs_earlier_calls": known.needs_earlier_calls,
            "repeats": known.repeats,
            "failures": known.failures,
            "compilations": known.compilations,
            "cut_short": self.cut_short or None,
        }


class CompiledSearch(WorkSearch):
    """Finds the stage, the step and the lines of a wrong compiled region, and the changes that avoid them."""

    found: CompiledFindings

    def changes(self) -> Generator[ChangeToTry]:
        if self.culprit.how != "wrong":  # it would end the run in which it is narrowed
            yield from map(ChangeToTry, (self._region_eager(), COMPILATION_OFF))
            return
        self.found = CompiledFindings(wrong_results=tuple(self.culprit.facts.get("wrong", ())))
        self._narrow()
        try:
            for change in self._fixes():
                yield ChangeToTry(change, self._why_no_luck())
        finally:  # the fix comes first, since a stop must not cost the user that
            if not self.runs.stop.requested:
                self._check_script()

    # Narrowing.

    def _narrow(self) -> None:
        """Run the program up to the wrong call, and follow what it learns there."""
        runs, seconds = self.runs, min(max(LEAST_S, RUNS * self.run.seconds), MOST_S)
        if runs.needs_person:
            self.found = replace(self.found, cut_short="that takes another request of yours")
            return
        runs.close_idle_workers()
        with tempfile.TemporaryDirectory(
            dir=runs.session.files.temporary, ignore_cleanup_errors=True
        ) as name:
            order = NarrowingOrder(name, self.culprit.op, self.culprit.backward, seconds)
            began = math.inf

            def follow(run: Supervision) -> str:
                nonlocal began
                if self._read(order):
                    began = min(began, run.seconds)
                known = self.found.narrowing
                detail = f"{known.compilations} compiled" if known.compilations else ""
                activity.step(known.doing or f"Running it again, up to {self.culprit.op}", detail)
                # One compilation cannot be interrupted from inside.
                limit = 2 * self.run.seconds + START_S if math.isinf(began) else began + 1.5 * seconds
                return "was stopped" if known.is_finished or run.seconds > limit else ""

            watch = replace(runs.recorder, until=follow, narrowing=asdict(order))
            limits = replace(runs.limits, call_seconds=math.inf, seconds=None)
            program = replace(runs.program, check="", fail_pattern="")
            run = run_program(program, self.run.change, limits, watch, runs.session, runs.stop)
            has_begun = self._read(order)
        if run.end.stopped_by == USER:
            runs.stop.request()
            raise Stopped
        known = self.found.narrowing
        if not has_begun:
            cut_short = "in another run, the call was not wrong again"
        elif known.ran_out_of_time or not (known.is_finished or run.end.failure):
            cut_short = f"it used up its {seconds:.0f} s"
        elif not known.is_finished:
            cut_short = f"meanwhile the program {run.end.message.rstrip('.')}"
        else:
            cut_short = runs.program.secrets.masked("".join(known.errors[:1]))
        self.found = replace(self.found, cut_short=cut_short)

    def _read(self, order: NarrowingOrder) -> bool:
        """Take in what the program has written so far, and return whether it has begun to."""
        with suppress(OSError):  # on Windows, also while the file is being replaced
            known = Narrowing.from_json(order.file.read_text(encoding="utf-8"))
            self.found = replace(self.found, narrowing=known, lines=tuple(line.place for line in known.lines))
        return bool(self.found.narrowing.doing)

    # Fixes.

    def _region_eager(self) -> Change:
        name = region_of(self.culprit)
        return Change(
            f"Run {name} without torch.compile",
            code=calling(do_not_compile, name),
            price=f"{name} runs at eager's speed. Whatever else is compiled stays so.",
        )

    def _fixes(self) -> Iterator[Change]:
        """Yield the changes, from the one that leaves the most compiled to the one that leaves nothing."""
        known = self.found.narrowing
        uses_gpu_graphs = self.culprit.facts.get("settings", {}).get("options", {}).get(GPU_GRAPHS)
        if fix := known.fix or (NO_GPU_GRAPHS if uses_gpu_graphs and not known.stage else None):
            yield Change(fix.words, code=fix.code, price=fix.price)
        for name in known.inner_functions[:MOST_FUNCTIONS]:
            yield Change(
                f"Run {name} eagerly, and compile the rest",
                code=calling(do_not_trace, name),
                price=f"The graph breaks at each call of {name}, which runs at eager's speed.",
            )
        yield self._region_eager()
        yield COMPILATION_OFF

    def _why_no_luck(self) -> str:
        """Return what shows that the fault is steady, so that one right run with a change is no luck."""
        known = self.found.narrowing
        if known.failures < max(known.repeats, LEAST_REPEATS) or not known.stage:
            return ""
        return (
            f"Without it, that call was wrong in two runs of the program and in all {known.repeats} repeats. "
            "With it, the same place was judged right."
        )

    # The script.

    def _check_script(self) -> None:
        """Run the script in a process of its own, and keep it if it shows the fault there."""
        known, runs = self.found.narrowing, self.runs
        if not (script := known.script):
            self.found = replace(self.found, no_script=known.no_script or "the fault was not narrowed down")
            return
        activity.step("Trying repro.py in a process of its own")
        text = script.text
        if variables := env_assignments(without_stand_ins(self.run.change.variables)):
            text = text.replace("import sys\n", f"import os\nimport sys\n\n{variables}", 1)
        beside = {TENSORS_BESIDE: Path(script.tensors)} if script.tensors else {}
        runs.session.require_permission(runs.program.python, runs.stop)
        limit = START_S + runs.limits.call_seconds + self.run.seconds
        status, output = run_script(runs.pool_for(self.run), text, limit, runs.stop, beside)
        if status == 1 and SHOWS_FAULT in output.splitlines():
            shown: dict[str, Any] = {"script": text, "tensors": script.tensors, "script_output": output}
            self.found = replace(self.found, **shown, script_is_private=script.is_private)
        elif status == 0:
            why = "the script that shows the fault inside the program is right in a process of its own"
            self.found = replace(self.found, no_script=why, needs_program=True)
        else:
            why = last_line(output) if status else "it was cut short"
            self.found = replace(self.found, no_script=f"its trial in a process of its own failed: {why}")
