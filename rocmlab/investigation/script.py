"""A torch-only script that shows a fault, run once before it is offered."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rocmlab.engine.child import Child
from rocmlab.engine.pool import TIMEOUT_S, Options, Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.stop import Stop, Stopped
from rocmlab.engine.variables import ignored, lookup
from rocmlab.investigation import override
from rocmlab.investigation.reproduce import attempt, same_failure, sample, time_limit, wording
from rocmlab.investigation.script_checks import WRONG, body
from rocmlab.investigation.shrink import fewest_earlier
from rocmlab.investigation.source import assignments, fill, literal
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result

DIED = "CRASH: the process ended with status"
OUTPUT_BYTES = 16 << 10  # the end of what the trial printed
LONGEST_S = 86400  # a timeout may be infinite, which faulthandler refuses
MOST_THREADS = 1024  # a run file can claim any number
_TITLES = {
    "wrong": "gives a wrong result",
    "error": "raises an error",
    "crash": "crashes the process",
    "timeout": "does not finish",
    "unsupported": "is refused by this build",
    "pass": "checked against float64",
}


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
        signs = {"wrong": WRONG, "crash": DIED, "timeout": "Timeout (", "pass": WRONG}
        # A traceback names an exception's module too, and the message may have been cut.
        sign = signs.get(self.result.verdict) or self.result.message.partition(": ")[2][:60].strip()
        return self.status == 1 and wording(sign) in wording(self.output)


def _switches(case: Case, gpu: bool) -> dict[str, object]:
    switches: dict[str, object] = {}
    if case.get("vendor") is False:
        switches.update({"torch.backends.cudnn.enabled": False, "torch.backends.mkldnn.enabled": False})
    if gpu and "tf32" in case.axes:
        switches["torch.backends.cudnn.allow_tf32"] = case["tf32"]
    return switches


def _set_up(case: Case, gpu: bool) -> list[str]:
    lines = [f"{name} = {value}" for name, value in _switches(case, gpu).items()]
    if gpu and case.get("library", "default") != "default" and case["via"] == "device":
        lines.append(f"torch.backends.cuda.preferred_linalg_library({literal(case['library'])})")
    return [*lines, f"torch.manual_seed({case['seed']})", f"dtype = torch.{case['dtype']}"]


def _earlier(case: Case, gpu: bool) -> list[str]:
    """It leaves torch's settings as it found them, as a case in a worker does."""
    parts = body(case, None, gpu)
    undo = [f"{name} = True" for name in _switches(case, gpu)]
    if gpu and case.get("library", "default") != "default":
        undo.append("torch.backends.cuda.preferred_linalg_library('default')")
    call = [line.replace("raise SystemExit(0) from None", "pass") for line in parts.call]
    if undo:
        call = ["try:", *(f"    {line}" for line in call), "finally:", *(f"    {line}" for line in undo)]
    return [*_set_up(case, gpu), *parts.inputs, *call]


def _variables(case: Case, machine: Machine) -> Env:
    """The case's own, and the inherited ones that matter and would mean the same on another machine."""
    inherited = {
        name: value
        for name, value in machine.env.items()
        if (known := lookup(name))
        and not (known.is_path or known.selects_device or ignored(name, machine, case.op))
    }
    return {**inherited, **case.env}


def source(machine: Machine, result: Result, *, limit: float = TIMEOUT_S, repeats: int = 1) -> str:
    """`result`'s cases must have been validated. `limit` is how long a hang is waited for."""
    case, verdict, gpu = result.case, result.verdict, machine.kind != "cpu"
    checks = sorted(result.checks, key=lambda check: check.passed)
    check = checks[0] if checks and verdict in ("wrong", "pass") and checks[0].name != "refuses_nan" else None
    parts, env = body(case, check, gpu), _variables(case, machine)
    needs = {
        "contextlib": result.depends_on,
        "faulthandler": verdict == "timeout",
        "os": env,
        **dict.fromkeys(("subprocess", "sys"), verdict == "crash"),
    }
    return fill(
        "script",
        title=f"{case.label(('op', 'shape', 'dtype', 'layout', 'mode'))} {_TITLES[verdict]}.",
        verdict=verdict,
        modules=[module for module, needed in needs.items() if needed],
        env=assignments(env),
        died=DIED,
        gpu=gpu,
        device=machine.device,
        threads=max(1, min(MOST_THREADS, int(result.threads or machine.threads))),
        earlier=[_earlier(earlier, gpu) for earlier in result.depends_on],
        inputs=[*_set_up(case, gpu), *parts.inputs],
        reference=parts.reference,
        limit=f"{min(limit, LONGEST_S):g}",
        calls=case.get("calls", 1) * repeats,
        call=[*parts.call, *["torch.cuda.synchronize(device)"] * gpu, *parts.check],
    )


def trial(python: str, text: str, seconds: float, stop: Stop) -> tuple[int | None, str]:
    """Run a script as its reader will. The status is None if it was stopped, or outlasted `seconds`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "repro.py")
        path.write_text(text, encoding="utf-8")
        command = [python, "-u", "-B", "-W", "ignore:Failed to initialize NumPy", str(path)]
        with Child(command, scratch=Path(folder)) as child, suppress(Stopped):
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
    body(result.case, None, False)  # refuses an operator without a script before anything runs
    shown, repeats, notes = result, 1, []
    if result.is_finding and (result.verdict != "timeout" or result.depends_on):
        with suppress(Stopped):
            again, rate = sample(
                lambda: attempt(pool, machine, result.case, options, result.depends_on),
                lambda other: same_failure(result, other, machine),
            )
            if rate.failures:
                shown, repeats = fewest_earlier(pool, machine, again, options, rate), rate.repeats
            if rate.intermittent:
                notes.append(f"The fault showed in {rate}, so the script repeats the call.")
    text = source(machine, shown, limit=options.timeout, repeats=repeats)
    status, output = trial(pool.python, text, START_S + options.timeout, options.stop)
    return Script(machine, shown, text, status, output, tuple(notes))
