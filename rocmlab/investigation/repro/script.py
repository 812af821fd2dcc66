"""A torch-only script that shows a fault, run once before it is offered."""

from __future__ import annotations

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine.activity import doing
from rocmlab.engine.child import Child
from rocmlab.engine.databases import private_databases
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool, turn
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.investigation import override
from rocmlab.investigation.repro.repeating import Repeater
from rocmlab.investigation.repro.reproduce import time_limit, wording
from rocmlab.investigation.repro.script_text import DIED, WRONG, call_of, source
from rocmlab.investigation.repro.shrink import fewest_earlier
from rocmlab.model.errors import LabError, exception_line
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

OUTPUT_BYTES = 16 << 10  # the end of what the trial printed
_RAISED = re.compile(r"^Traceback\b.*\n(?:[ \t].*\n)*(?:\w+\.)*(\w+)(?:: \s*(.*))?", re.MULTILINE)


@dataclass(frozen=True, repr=False)
class Script:
    machine: Machine
    result: Result
    source: str
    status: int | None = None  # of the trial run; None if that was cut short
    output: str = ""
    notes: tuple[str, ...] = ()

    @property
    def reproduced(self) -> bool:
        """Any exception exits 1, so the trial must also have said the right thing."""
        if self.status != 1:
            return False
        signs = {"wrong": WRONG, "crash": DIED, "timeout": "Timeout (", "pass": WRONG}
        if self.result.verdict in signs:
            return signs[self.result.verdict] in self.output
        raised = [exception_line(*found) for found in _RAISED.findall(self.output)]
        return bool(raised) and wording(raised[-1]) == wording(self.result.message)


def trial(python: str, text: str, seconds: float, stop: Stop) -> tuple[int | None, str]:
    """Run a script as its reader will. The status is None if it was stopped, or outlasted `seconds`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "repro.py")
        path.write_text(text, encoding="utf-8")
        command = [python, "-u", "-B", "-W", "ignore:Failed to initialize NumPy", str(path)]
        env = private_databases({}, Path(folder), Path())
        with Child(command, env=env, scratch=Path(folder)) as child, suppress(Stopped):
            child.wait(seconds, stop)
    return child.status, child.output.replace(str(path), path.name)[-OUTPUT_BYTES:]


def script(
    pool: Pool, machine: Machine, result: Result, *, timeout: float = TIMEOUT_S, stop: Stop | None = None
) -> Script:
    """Write the script and run it under the pool's Python. After a stop it is returned untried."""
    options = Options(False, timeout, stop=stop or Stop())
    options = replace(options, timeout=time_limit(result, timeout))
    if refusal := override.refusal(result.case.env, machine):
        raise LabError(refusal)
    call_of(result.case)  # refuses an operator without a script before anything runs
    shown, repeats, notes = result, 1, []
    if result.is_finding and (result.verdict != "timeout" or result.depends_on):
        with suppress(Stopped), Repeater(pool, machine, result, reuse=False) as repeater:
            again, rate = repeater.confirm(result, result, options)
            if rate.failures:
                shown, repeats = fewest_earlier(repeater, again, options, rate), rate.repeats
            elif again.verdict == "unsupported" and not again.unjudged:
                notes.append(f"This build does not run the case: {again.message.rstrip('.')}.")
            if rate.intermittent:
                notes.append(f"The fault showed in {rate}, so the script repeats the call.")
    text = source(machine, shown, limit=options.timeout, repeats=repeats)
    status, output = None, ""
    with suppress(Stopped), doing("Trying the script"), turn(machine.device, options.stop):
        status, output = trial(pool.python, text, START_S + options.timeout, options.stop)
    return Script(machine, shown, text, status, output, tuple(notes))
