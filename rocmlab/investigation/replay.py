"""From a log's commands to a workload."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rocmlab.diagnosis.dispatch_facts import SWITCHES
from rocmlab.diagnosis.driver.layers import Layer
from rocmlab.diagnosis.driver.log_commands import READERS
from rocmlab.investigation.analysis.workload import Item
from rocmlab.model.machine import Machine
from rocmlab.model.words import listed
from rocmlab.ops import operator
from rocmlab.ops.core.logs import Program

_KINDS = listed((f"{one.name} {'command' if isinstance(one, Program) else 'row'}" for one in READERS), "or")
_VARIABLES = listed((one.variable for one in READERS if isinstance(one, Program)), "or")
NO_COMMANDS = f"the log has no {_KINDS}; run the program with {_VARIABLES}, and keep all its output"


def items(layers: Sequence[Layer]) -> list[Item]:
    return [Item(layer.case, layer.calls, {"passes": dict(layer.passes)}) for layer in layers]


def caveats(layers: Sequence[Layer]) -> list[str]:
    """Where the cases say more than the log does."""
    remarks = {
        **Counter(remark for layer in layers for remark in sorted((*layer.guesses, *layer.caveats))),
        "case(s) were only searched for, never called; the program may have died in the search": sum(
            not layer.calls for layer in layers
        ),
        "case(s) were logged more often in one pass than in another, so their totals are too high": sum(
            len(set(layer.passes.values())) > 1 for layer in layers
        ),
    }
    return [f"{number:,} {remark}." for remark, number in remarks.items() if number]


def machine_caveats(workload: Sequence[Item], machine: Machine) -> list[str]:
    if machine.kind != "rocm":
        logs = (operator(item.case.op).logs for item in workload)
        libraries = listed((name for one in logs if one for name in one.libraries), "or")
        return [f"This machine has no {libraries}: the same layers ran through its own PyTorch backends."]
    last = {item.case.op for item in workload if item.case.get("layout") == "channels_last"}
    unset = [f"{name}=1" for op, name in SWITCHES.items() if op in last and machine.env.get(name) != "1"]
    advice = f"The log has NHWC commands; this PyTorch may need {' and '.join(unset)} to send them so."
    return [advice] if unset else []
