"""The step that every investigation begins with: pick a finding, check it, and open a machine for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from rocmlab.api.run import Run
from rocmlab.api.sweeps import PathLike, load
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.investigation.override import OVERRIDE
from rocmlab.investigation.search.of_call import akin
from rocmlab.knowledge.variables import require_listed
from rocmlab.model.case import Case, Env, show
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of, tally
from rocmlab.model.result import Result
from rocmlab.model.words import command, option


@dataclass(frozen=True)
class Subject:
    run: Run
    result: Result  # its cases are validated
    pool: Pool
    machine: Machine
    notes: tuple[str, ...]  # how this machine differs from the run's
    akin: tuple[Result, ...] = ()  # as the file has them; `others` makes them safe to run
    allow_env: bool = False

    def others(self) -> tuple[list[Result], tuple[str, ...]]:
        """The findings that a workaround is tried on too, validated, and a note on any refused."""
        valid, reasons = [], []
        for other in self.akin:
            try:
                valid.append(checked(other, self.allow_env))
            except LabError as error:
                reasons.append(str(error))
        note = f"The changes were not tried on {len(reasons):,} other finding(s): "
        return valid, tuple(f"{note}{reason.rstrip('.')}." for reason in reasons[:1])


def pick(run: RunRecord, finding: int = 0, *, or_slowest: bool = False) -> Result:
    """With `or_slowest`, a run without findings gives its first unsupported case, or else its slowest."""
    if isinstance(finding, bool) or not isinstance(finding, int):
        raise LabError(f"finding must be a whole number, not {finding!r}")
    if 0 <= finding < len(run.findings):
        return run.findings[finding]
    if run.findings:
        raise LabError(f"there is no finding {finding}: the run's are numbered 0 to {len(run.findings) - 1}")
    if finding or not or_slowest or not run.results:
        raise LabError(f"the run has no finding to investigate: {tally(run.results) or 'it has no results'}")
    return max(
        run.results,
        key=lambda r: (r.shown == "unsupported", r.latency.median_us if r.latency else r.first_us or 0),
    )


def _validated(case: Case) -> Case:
    if case.is_script:
        raise LabError(
            f"that is a result of the whole of {name_of(case)}; {command('capture')} finds the calls in it"
        )
    try:
        return make_case(case.op, case.axes, case.env)
    except LabError as error:
        raise LabError(f"the run holds a case that cannot be run: {error}") from None


def checked(result: Result, allow_env: bool = False) -> Result:
    """`result`, once it is safe to run its cases: a run file may come from a stranger."""
    case, *earlier = cases = [_validated(case) for case in (result.case, *result.depends_on)]
    require_listed((name for one in cases for name in one.env), allow_env)
    return replace(result, case=case, depends_on=tuple(earlier))


def _machine(pool: Pool, recorded: Machine, case: Case, device: str | None, starts: int) -> Machine:
    # An override would hide which GPU this really is.
    env = {name: value for name, value in case.env.items() if not name.startswith(OVERRIDE)}
    device = device or ("cpu" if recorded.kind == "cpu" else None)
    machines = None
    pool.expect(env, starts)
    with suppress(LabError):  # the case's variables may be what breaks torch
        machines = pool.machines(device, env)
    machines = machines or pool.machines(device)
    return max(
        machines,
        key=lambda m: (m.device_name == recorded.device_name, not m.integrated, m.device == recorded.device),
    )


def differences(recorded: Machine, machine: Machine, own: Env) -> tuple[str, ...]:
    """How what is tested now differs from what the run tested, and how to test that.

    The case sets its `own` variables, so those cannot differ.
    """
    notes = []
    if recorded.kind != machine.kind:
        notes.append(f"This is not the kind of device that the run used; {option('device')} chooses one.")
    if recorded.executable and recorded.executable != machine.executable:
        notes.append(
            f"This is another Python than the run's: {machine.executable}. "
            f"To test that one, pass {option('python', recorded.executable)}"
        )
    if any(getattr(recorded, trait) != getattr(machine, trait) for trait in ("kind", "device_name", "torch")):
        notes.append(f"The run was made on {recorded}; this is {machine}.")
    for name in sorted(recorded.env.keys() | machine.env.keys()):
        if (then := recorded.env.get(name)) != (now := machine.env.get(name)) and name not in own:
            notes.append(f"{name} was {show(then)} in the run's environment, and is {show(now)} here.")
    return tuple(notes)


@contextmanager
def subject(
    run: RunRecord | PathLike,
    *,
    finding: int = 0,
    python: PathLike | None = None,
    device: str | None = None,
    allow_env: bool = False,
    or_slowest: bool = False,
    starts: int = 1,
) -> Iterator[Subject]:
    """The caller chooses the Python, never the file. The default device is of the result's kind.

    The work will take at least `starts` fresh workers.
    """
    loaded = load(run)
    picked = pick(loaded, finding, or_slowest=or_slowest)
    result, others = checked(picked, allow_env), tuple(akin(loaded, picked))
    recorded = loaded.machine_of(result)
    with Pool(python) as pool:
        machine = _machine(pool, recorded, result.case, device, starts)
        yield Subject(
            loaded, result, pool, machine, differences(recorded, machine, result.case.env), others, allow_env
        )
