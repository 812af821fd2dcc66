"""`rocmlab.explore`: the live panel, for an operator or for a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rocmlab.api.programs import Pythons, each_python
from rocmlab.api.sweeps import PathLike, is_operator, refuse_others
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import TIMEOUT_S
from rocmlab.investigation.program.cases import REPEAT
from rocmlab.investigation.program.program import program_of
from rocmlab.knowledge.switches import SwitchGrid, switch_grid
from rocmlab.knowledge.variables import EnvGrid, env_grid
from rocmlab.lab.panel.buttons import OperatorSteps, ProgramSteps
from rocmlab.lab.panel.controller import Panel
from rocmlab.lab.panel.subjects import OperatorBench, ProgramBench


def program_panel(
    bench: ProgramBench,
    switches: SwitchGrid,
    env: EnvGrid,
    repeat: object,
    names: Mapping[str, Any] | None = None,
) -> Panel:
    start = {**(names or {}), **switch_grid(switches), "repeat": [REPEAT.parse(repeat)]}
    bench.cases(start, env_grid(env))  # bad input is refused here, in the cell
    return Panel(bench, start, env, ProgramSteps(bench).all())


def explore(
    op: PathLike = "",
    *,
    env: EnvGrid = None,
    python: Pythons = None,
    device: str | None = None,
    module: str | None = None,
    args: Sequence[object] | str = (),
    cwd: PathLike | None = None,
    switches: SwitchGrid = None,
    repeat: int = 1,
    fail_pattern: str | None = None,
    check: str | None = None,
    timeout: float | None = None,
    yes: bool = False,
    **axes: Any,
) -> Panel:
    """The live panel for an operator or a script. The arguments of `run` set where its toggles start."""
    pythons = each_python(python)
    if not is_operator(op, pythons):
        refuse_others("a script", **dict.fromkeys(axes, True))
        program = program_of(op, module, args, cwd, fail_pattern, check, pythons)
        bench = ProgramBench(program, pythons, device, TIMEOUT_S if timeout is None else timeout, yes)
        return program_panel(bench, switches, env, repeat)
    own = {"module": module, "args": args, "cwd": cwd, "fail_pattern": fail_pattern, "check": check}
    refuse_others("an operator's panel", **own, switches=switches, repeat=repeat != 1, timeout=timeout)
    refuse_others("an operator's panel", **{"a second Python": pythons[1:]})
    calls = OperatorBench(str(op), next(iter(pythons), None), device)
    start = axes or calls.op.panel
    expand(str(op), start, env)  # bad input is refused here, in the cell
    return Panel(calls, start, env, OperatorSteps(calls).all())
