"""The work of `rocmlab.replay`: from the library calls in a log to a workload, and its run."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocmlab.diagnosis.dispatch_facts import LAYOUT_VARIABLES
from rocmlab.diagnosis.library_commands.layers import LoggedLayer, SkippedCommand, read_layers
from rocmlab.diagnosis.library_commands.parsing import OPERATOR_BY_FORMAT
from rocmlab.diagnosis.reader import Source
from rocmlab.engine.pool import Pool
from rocmlab.engine.saving import Output
from rocmlab.engine.workers import CaseOptions
from rocmlab.investigation.analysis.workload import WorkloadItem, run_workload
from rocmlab.investigation.program.case_permission import with_permission
from rocmlab.investigation.program.permission import Permission
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.words import join_words, spell_option
from rocmlab.ops import operator
from rocmlab.ops.core.logs import CommandFormat

MOST_NOTES = 10  # skipped commands that a run file names


@dataclass(frozen=True)
class LoggedWorkload:
    """The distinct calls of a log, and its commands that cannot be replayed."""

    items: tuple[WorkloadItem, ...]
    skipped: tuple[SkippedCommand, ...]
    notes: tuple[str, ...]

    @property
    def notes_for_listing(self) -> tuple[str, ...]:
        """The notes, and for a log without any command, how to get one that has them."""
        if self.items or self.skipped:
            return self.notes
        return (*self.notes, f"The log has {_no_commands()}.")


def _no_commands() -> str:
    """Return the words after "the log has", for one without any command."""
    kinds = (
        f"{form.name} {'command' if isinstance(form, CommandFormat) else 'row'}"
        for form in OPERATOR_BY_FORMAT
    )
    variables = (form.variable for form in OPERATOR_BY_FORMAT if isinstance(form, CommandFormat))
    advice = f"run the program with {join_words(variables, 'or')}, and keep all its output"
    return f"no {join_words(kinds, 'or')}; {advice}"


def read_workload(source: Source, notes: Sequence[str] = ()) -> LoggedWorkload:
    """Read a log's library calls. These `notes` come before the workload's own."""
    layers, skipped = read_layers(source)
    items = tuple(WorkloadItem(layer.case, layer.calls, {"passes": dict(layer.passes)}) for layer in layers)
    return LoggedWorkload(items, tuple(skipped), (*notes, *_caveats(layers)))


def _caveats(layers: Sequence[LoggedLayer]) -> list[str]:
    """Return notes on where the cases say more than the log does."""
    counts = Counter(remark for layer in layers for remark in sorted((*layer.guesses, *layer.caveats)))
    never_called = "case(s) were only searched for, never called; the program may have died in the search"
    counts[never_called] = sum(1 for layer in layers if not layer.calls)
    uneven = "case(s) were logged more often in one pass than in another, so their totals are too high"
    counts[uneven] = sum(1 for layer in layers if len(set(layer.passes.values())) > 1)
    return [f"{count:,} {remark}." for remark, count in counts.items() if count]


def replay_workload(
    workload: LoggedWorkload,
    python: str | os.PathLike[str] | None,
    device: str | None,
    options: CaseOptions,
    output: Output,
    permission: Permission,
) -> RunRecord:
    """Check and time each of a log's distinct calls. A log that has none is refused."""
    items, skipped, list_option = workload.items, workload.skipped, spell_option("list_only", True)
    if skipped and not items:
        raise LabError(
            f"no command can be replayed ({skipped[0].reason}); {list_option} gives each one's reason"
        )
    if not items:
        raise LabError(f"the log has {_no_commands()}")
    notes = list(workload.notes)
    notes += [f"Not replayed: {line.command}: {line.reason}." for line in skipped[:MOST_NOTES]]
    if len(skipped) > MOST_NOTES:
        notes.append(
            f"Not replayed: {len(skipped) - MOST_NOTES:,} more command(s), which {list_option} names."
        )
    with output, Pool(python) as pool:
        notes += _machine_caveats(items, pool.machines(device)[0])
        pool = with_permission(pool, permission, options.stop)
        run = run_workload(pool, items, options, device=device, notes=notes, output=output)
    return replace(run, notes=(*run.notes, *pool.hooks.refusals))


def _machine_caveats(items: Sequence[WorkloadItem], machine: Machine) -> list[str]:
    """Return a note if this machine will not send the calls to the library as the log shows them."""
    if machine.kind != "rocm":
        logs_of_each = (operator(item.case.op).logs for item in items)
        libraries = join_words((name for logs in logs_of_each if logs for name in logs.libraries), "or")
        return [f"This machine has no {libraries}: the same layers ran through its own PyTorch backends."]
    nhwc_ops = {item.case.op for item in items if item.case.get("layout") == "channels_last"}
    unset = [
        f"{name}=1"
        for op, name in LAYOUT_VARIABLES.items()
        if op in nhwc_ops and machine.env.get(name) != "1"
    ]
    if not unset:
        return []
    return [f"The log has NHWC commands; this PyTorch may need {' and '.join(unset)} to send them so."]
