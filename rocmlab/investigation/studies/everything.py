"""The hunt over every operator: torch's own samples, then real models' sizes, then each named operator."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.process import START_S
from rocmlab.investigation.studies import hunt
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.ops import operators

DTYPES = ("float32", "float16", "bfloat16")
SAMPLES = 6  # of each entry of the database, in each dtype
# Each costs a new worker, which imports the database again. A device with so many has shown enough.
MOST_LOST_WORKERS = 25


@dataclass
class Harvest:
    cases: list[Case] = field(default_factory=list)
    skipped: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # names, by reason
    notes: list[str] = field(default_factory=list)

    def read(self, journal: Path) -> int | None:
        """Take in its lines, and empty it. Returns the number of the last sample that was begun."""
        sample = None
        for line in map(json.loads, journal.read_text(encoding="utf-8").split("\n")[:-1]):
            if "case" in line:
                case = Case.from_json(line["case"])
                try:
                    self.cases.append(make_case(case.op, case.axes))
                except LabError as refusal:
                    self.skipped[str(refusal)].add(case["function"])
            elif "skipped" in line:
                self.skipped[line["skipped"]].add(line["function"])
            sample = line.get("sample", sample)
        journal.write_bytes(b"")
        return sample

    def remarks(self) -> list[str]:
        covered = {case["function"] for case in self.cases}
        left = {why: sorted(names - covered) for why, names in self.skipped.items()}
        return [
            *dict.fromkeys(self.notes),
            *(f"Not run, since {why}: {', '.join(names)}." for why, names in left.items() if names),
        ]


def harvest(
    pool: Pool,
    machine: Machine,
    env: Env,
    quick: bool,
    options: Options,
    progress: Callable[[int, int], None],
) -> Harvest:
    """A call is written down before it runs, so one that crashes or hangs still becomes a case."""
    found, stop = Harvest(), options.stop
    todo: deque[tuple[str, str, int, bool]] = deque()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (journal := Path(folder, "calls.jsonl")).touch()
        fixed = {"device": machine.device, "samples": 1 if quick else SAMPLES, "journal": str(journal)}
        for lost in range(MOST_LOST_WORKERS):
            with pool.worker(env, stop) as worker:
                reply = worker.call("opinfo.names", {}, START_S, stop)
                if reply.failure:
                    raise LabError(f"cannot hunt all: {reply.message}")
                if not lost:
                    for at, name in enumerate(reply.value):
                        todo.extend(
                            (name, dtype, 0, False) for dtype in ([DTYPES[at % 3]] if quick else DTYPES)
                        )
                    total = len(todo)
                while todo and not reply.failure:
                    progress(total - len(todo), total)
                    name, dtype, first, again = todo.popleft()
                    arguments = {"name": name, "dtype": dtype, "first": first, "again": again, **fixed}
                    reply = worker.call("opinfo.harvest", arguments, options.timeout, stop)
                    sample = found.read(journal)
                    if reply.failure:
                        found.notes.append(f"A {dtype} sample of {name} ended its worker: {reply.message}.")
                    if reply.failure and sample is not None:
                        twice = again and sample == first
                        todo.appendleft((name, dtype, sample + twice, not twice))
            if not todo:
                return found
    found.notes.append(
        f"After {MOST_LOST_WORKERS} lost workers, {len(todo):,} of {total:,} entries were left out."
    )
    return found


def written_down(machine: Machine, quick: bool) -> list[Case]:
    """The probes of hunts.toml. The named operators have hunts of their own, and get a sample."""
    cases = []
    for op in (op for op in operators().values() if op.listed):
        if any(axis.name == "function" for axis in op.axes):
            cases += hunt.plan(op.name, machine, quick, 1)
        else:
            cases += hunt.plan(op.name, machine, True, 1 if quick else hunt.QUICK_CASES)
    return cases
