"""The hunt over every operator: torch's own samples, then real models' sizes, then each named operator."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rocmlab.engine import activity
from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Options, Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.sweep import in_threads
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.ops import operators
from rocmlab.studies import hunt

DTYPES = ("float32", "float16", "bfloat16")
SAMPLES = 6  # of each entry of the database, in each dtype
# Each costs a new worker, which imports the database again. A device with so many has shown enough.
MOST_LOST_WORKERS = 20


class _Entry(NamedTuple):
    name: str
    dtype: str
    first: int = 0  # the sample to begin with
    again: bool = False  # that sample has ended a worker, and now each of its calls is written down


@dataclass
class Harvest:
    cases: list[Case] = field(default_factory=list)
    skipped: set[tuple[str, str]] = field(default_factory=set)  # why, and which operator
    notes: list[str] = field(default_factory=list)
    todo: deque[_Entry] = field(default_factory=deque)
    entries: int = 0

    def lose(self, entry: _Entry, sample: int | None, how: str) -> None:
        self.notes.append(f"A {entry.dtype} sample of {entry.name} ended its process: {how}.")
        if sample is not None:
            twice = entry.again and sample == entry.first
            self.todo.appendleft(entry._replace(first=sample + twice, again=not twice))

    def read(self, journal: Path) -> int | None:
        """Take in its lines, and empty it. Returns the number of the last sample that was begun."""
        sample = None
        for line in map(json.loads, journal.read_text(encoding="utf-8").split("\n")[:-1]):
            if "case" in line:
                case = Case.from_json(line["case"])
                try:
                    self.cases.append(make_case(case.op, case.axes))
                except LabError as refusal:
                    self.skipped.add((str(refusal), case["function"]))
            elif "skipped" in line:
                self.skipped.add((line["skipped"], line["function"]))
            sample = line.get("sample", sample)
        journal.write_bytes(b"")
        return sample

    def remarks(self) -> list[str]:
        covered = {case["function"] for case in self.cases}
        left: defaultdict[str, list[str]] = defaultdict(list)
        for why, name in sorted(self.skipped):
            left[why] += [] if name in covered else [name.removeprefix("aten.").removesuffix(".default")]
        return [
            *dict.fromkeys(self.notes),
            *(f"Not run, since {why}: {', '.join(names)}." for why, names in left.items() if names),
        ]


def _fill(
    found: Harvest,
    dtypes: Sequence[str],
    pool: Pool,
    env: Env,
    options: Options,
    fixed: dict[str, Any],
    report: Callable[[], None],
) -> None:
    """With each entry in one of these dtypes, by turns."""
    stop = options.stop
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (journal := Path(folder, "calls.jsonl")).touch()
        for lost in range(MOST_LOST_WORKERS):
            with pool.worker(env, stop) as worker:
                reply = worker.call("opinfo.names", {}, START_S, stop)
                if reply.failure:
                    raise LabError(f"cannot hunt all: {reply.message}")
                if not lost:
                    found.todo.extend(map(_Entry, reply.value, itertools.cycle(dtypes)))
                    found.entries = len(found.todo)
                while found.todo and not reply.failure:
                    entry = found.todo.popleft()
                    arguments = {**entry._asdict(), **fixed, "journal": str(journal)}
                    reply = worker.call("opinfo.harvest", arguments, options.timeout, stop)
                    sample = found.read(journal)
                    if reply.failure:
                        found.lose(entry, sample, reply.message)
                    report()
            if not found.todo:
                return
    found.notes.append(f"After so many crashes, {len(found.todo):,} entries of the database were left out.")


def harvest(
    pool: Pool,
    machine: Machine,
    env: Env,
    quick: bool,
    options: Options,
) -> Harvest:
    """A call is written down before it runs, so one that crashes or hangs still becomes a case.

    Each dtype has a worker, since a GPU spends most of this time compiling kernels on one core.
    """
    fixed = {"device": machine.device, "samples": 1 if quick else SAMPLES}
    shares = [(Harvest(), dtypes) for dtypes in ([DTYPES] if quick else [(dtype,) for dtype in DTYPES])]

    def report() -> None:
        done = sum(share.entries - len(share.todo) for share, _ in shares)
        task.count(done, max(share.entries for share, _ in shares) * len(shares), "operator")

    with activity.doing("Collecting torch's own test cases") as task:
        in_threads(
            [partial(_fill, *share, pool, env, options, fixed, report) for share in shares], options.stop
        )
    whole = Harvest()
    for share, _ in shares:
        whole.cases += share.cases
        whole.skipped |= share.skipped
        whole.notes += share.notes
    return whole


def written_down(machine: Machine, quick: bool) -> list[Case]:
    """The probes of hunts.toml. The named operators have hunts of their own, and get a sample."""
    cases = []
    for op in (op for op in operators().values() if op.listed):
        if any(axis.name == "function" for axis in op.axes):
            cases += hunt.plan(op.name, machine, quick, 1)
        else:
            cases += hunt.plan(op.name, machine, True, 1 if quick else hunt.QUICK_CASES)
    return cases
