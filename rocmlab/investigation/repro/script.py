"""A torch-only script that shows a fault, run once before it is offered."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine.activity import doing
from rocmlab.engine.child import Child
from rocmlab.engine.databases import private_databases
from rocmlab.engine.pool import CaseOptions, Pool, device_turn
from rocmlab.engine.process import START_S, boot_words
from rocmlab.engine.search_runner import Purpose, SearchRunner
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation.repro.reproduce import (
    confirm_failure,
    runner_for,
    untimed_options,
    without_figures,
)
from rocmlab.investigation.repro.script_text import DIED, WRONG, script_source, scriptable_call
from rocmlab.investigation.repro.shrink import with_fewest_earlier_cases
from rocmlab.knowledge.gpus import override_refusal
from rocmlab.model.defaults import TIMEOUT_S
from rocmlab.model.errors import LabError, exception_line
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

OUTPUT_BYTES = 16 << 10  # the end of what the trial printed
# What a script prints when it shows a fault of each verdict. An error shows as its traceback.
_SIGNS = {"wrong": WRONG, "crash": DIED, "timeout": "Timeout (", "pass": WRONG}
_RAISED = re.compile(r"^Traceback\b.*\n(?:[ \t].*\n)*(?:\w+\.)*(\w+)(?:: \s*(.*))?", re.MULTILINE)


@dataclass(frozen=True, repr=False)
class Script:
    """A repro script, and how its trial run went."""

    machine: Machine
    result: Result
    source: str
    status: int | None = None  # of the trial run; None if that was cut short
    output: str = ""
    notes: tuple[str, ...] = ()

    @property
    def reproduced(self) -> bool:
        """Whether the trial showed the fault. Any exception exits with 1, so its output must fit too."""
        if self.status != 1:
            return False
        if self.result.verdict in _SIGNS:
            return _SIGNS[self.result.verdict] in self.output
        raised = [exception_line(*match) for match in _RAISED.findall(self.output)]
        return bool(raised) and without_figures(raised[-1]) == without_figures(self.result.message)


def run_script(
    pool: Pool, text: str, seconds: float, stop: Stop, beside: Mapping[str, Path] | None = None
) -> tuple[int | None, str]:
    """Run a script as its reader will, in the Python of a pool. Return its status and the end of its output.

    The status is None if it was stopped, or outlasted `seconds`. `beside` has its files, by name.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "repro.py")
        path.write_text(text, encoding="utf-8")
        for name, file in (beside or {}).items():
            shutil.copyfile(file, path.with_name(name))
        start = boot_words("launch", pool.side) if pool.side else ["-B"]
        command = [pool.python, "-u", "-W", "ignore:Failed to initialize NumPy", *start, str(path)]
        env = private_databases({}, Path(folder), Path())
        with Child(command, env=env, scratch=Path(folder)) as child, suppress(Stopped):
            child.wait(seconds, stop)
    return child.status, child.output.replace(str(path), path.name)[-OUTPUT_BYTES:]


def _what_to_show(
    runner: SearchRunner, result: Result, options: CaseOptions
) -> tuple[Result, int, list[str]]:
    """Run a finding again. Return the result for its script, how often that repeats the call, and notes."""
    try:
        again, rate = confirm_failure(runner, result, options)
    except Stopped:
        return result, 1, []
    notes = []
    if rate.failures:
        result = with_fewest_earlier_cases(runner, again, options)
    elif again.verdict == "unsupported" and not again.unjudged:
        notes.append(f"This build does not run the case: {again.message.rstrip('.')}.")
    if rate.intermittent:
        notes.append(f"The fault showed in {rate}, so the script repeats the call.")
    return result, rate.repeats, notes


def script(
    pool: Pool, machine: Machine, result: Result, *, timeout: float = TIMEOUT_S, stop: Stop | None = None
) -> Script:
    """Write the script for `result`, and run it under the pool's Python.

    After a stop it is returned untried.
    """
    options = untimed_options(result, timeout, stop)
    if refusal := override_refusal(result.case.env, machine):
        raise LabError(refusal)
    scriptable_call(result.case)  # refuses an operator without a script before anything runs
    shown, repeats, notes = result, 1, list[str]()
    if result.is_finding and (result.verdict != "timeout" or result.depends_on):
        runner = runner_for(pool, machine, result, Purpose.SCRIPT)
        shown, repeats, notes = runner.conduct(lambda: _what_to_show(runner, result, options))
    text = script_source(machine, shown, limit=options.timeout, repeats=repeats)
    status, output = None, ""
    with suppress(Stopped), doing("Trying the script"), device_turn(machine.device, options.stop):
        pool.hooks.before_run(options.stop)
        status, output = run_script(pool, text, START_S + options.timeout, options.stop)
    tried = Script(machine, shown, text, status, output, (*notes, *pool.hooks.refusals))
    if tried.reproduced:
        pool.hooks.after_run(replace(shown, log=output), machine)
    return tried
