"""From a log's MIOpenDriver commands to a workload."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.diagnosis.driver.layers import Layer
from rocmlab.investigation.workload import Item
from rocmlab.model.machine import Machine

NO_COMMANDS = (
    "the log has no MIOpenDriver command; "
    "run the program with MIOPEN_ENABLE_LOGGING_CMD=1 and keep its standard error"
)
_NHWC = {"conv": "PYTORCH_MIOPEN_SUGGEST_NHWC", "batchnorm": "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM"}


def items(layers: Sequence[Layer]) -> list[Item]:
    return [Item(layer.case, layer.calls, {"passes": dict(layer.passes)}) for layer in layers]


def caveats(layers: Sequence[Layer]) -> list[str]:
    """Where the cases say more than the log does."""
    remarks = {
        "batch norm case(s) have no layout in the log, and are taken as contiguous": sum(
            not layer.layout_known for layer in layers
        ),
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
        return ["This machine has no MIOpen: the same layers ran through its own PyTorch backends."]
    last = {item.case.op for item in workload if item.case["layout"] == "channels_last"}
    unset = [f"{_NHWC[op]}=1" for op in sorted(last) if machine.env.get(_NHWC[op]) != "1"]
    advice = f"The log has NHWC commands; this PyTorch may need {' and '.join(unset)} to send them so."
    return [advice] if unset else []
