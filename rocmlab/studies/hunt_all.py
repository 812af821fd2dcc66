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
from rocmlab.engine.pool import Pool
from rocmlab.engine.process import START_S
from rocmlab.engine.sweep import run_in_threads
from rocmlab.engine.workers import CaseOptions
from rocmlab.model.case import Case, Env
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of
from rocmlab.model.result import Result
from rocmlab.ops import operators
from rocmlab.studies import hunt
from rocmlab.studies.recipe import CollectedCases, Recipe
from rocmlab.views.blocks import Badge, Block, Folded, Inline, Table, titled
from rocmlab.views.document import Document
from rocmlab.views.labels import tone_of, urgency

DTYPES = ("float32", "float16", "bfloat16")
SAMPLES = 6  # of each entry of torch's test database, in each dtype
# Each costs a new worker, which imports the database again. A device with so many has shown enough.
MOST_LOST_WORKERS = 20


def plan(machine: Machine, quick: bool) -> list[Case]:
    """Return the probes of hunts.toml. A named operator has a hunt of its own, so it gets only a sample."""
    cases = []
    for op in operators().values():
        if not op.listed:
            continue
        if any(axis.name == "function" for axis in op.axes):
            cases += hunt.plan(op.name, machine, quick, sampled=1)
        else:
            cases += hunt.plan(op.name, machine, quick=True, sampled=1 if quick else hunt.QUICK_CASES)
    return cases


# Cases from torch's test database


def collect(pool: Pool, machine: Machine, env: Env, quick: bool, options: CaseOptions) -> CollectedCases:
    """Run the samples of torch's own test database, and return each call that they make as a case.

    A call is written down before it runs, so one that crashes or hangs still becomes a case. Each dtype has a
    worker, since a GPU spends most of this time compiling kernels on one core. A `quick` hunt has one worker,
    and takes each entry in only one dtype.
    """
    arguments = {"device": machine.device, "samples": 1 if quick else SAMPLES}
    dtype_shares = [DTYPES] if quick else [(dtype,) for dtype in DTYPES]
    collectors = [_CaseCollector(pool, env, options, dtypes, arguments) for dtypes in dtype_shares]

    with activity.doing("Collecting torch's own test cases") as task:

        def report_progress() -> None:
            done = sum(collector.entry_count - len(collector.todo) for collector in collectors)
            total = max(collector.entry_count for collector in collectors) * len(collectors)
            task.count(done, total, "operator")

        run_in_threads([partial(collector.run, report_progress) for collector in collectors], options.stop)

    cases = [case for collector in collectors for case in collector.cases]
    notes = dict.fromkeys(note for collector in collectors for note in collector.notes)
    skipped = {refusal for collector in collectors for refusal in collector.skipped}
    return CollectedCases(cases, [*notes, *_skip_notes(skipped, cases)])


class _DatabaseEntry(NamedTuple):
    """An entry of the database in one dtype. The fields are arguments of the worker's `opinfo.harvest`."""

    name: str
    dtype: str
    first: int = 0  # the sample to begin with
    again: bool = False  # that sample has ended a worker, and now each of its calls is written down


@dataclass
class _CaseCollector:
    """Goes through the whole database with one worker at a time, and keeps the calls that it makes."""

    pool: Pool
    env: Env
    options: CaseOptions
    dtypes: Sequence[str]  # the entries take these by turns
    arguments: dict[str, Any]  # for the worker, the same for every entry
    todo: deque[_DatabaseEntry] = field(default_factory=deque)
    entry_count: int = 0
    cases: list[Case] = field(default_factory=list)
    skipped: set[tuple[str, str]] = field(default_factory=set)  # why, and which function
    notes: list[str] = field(default_factory=list)

    def run(self, report_progress: Callable[[], None]) -> None:
        """Collect every entry, with a new worker after each crash, until too many have been lost."""
        stop = self.options.stop
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            call_log = Path(folder, "calls.jsonl")
            call_log.touch()
            for lost_workers in range(MOST_LOST_WORKERS):
                with self.pool.worker(self.env, stop) as worker:
                    # This imports the database, so every worker is asked, and gets the time for a start.
                    reply = worker.call("opinfo.names", {}, START_S, stop)
                    if reply.failure:
                        raise LabError(f"cannot hunt all: {reply.message}")
                    if lost_workers == 0:
                        self.todo.extend(map(_DatabaseEntry, reply.value, itertools.cycle(self.dtypes)))
                        self.entry_count = len(self.todo)
                    while self.todo and not reply.failure:
                        entry = self.todo.popleft()
                        arguments = {**entry._asdict(), **self.arguments, "journal": str(call_log)}
                        reply = worker.call("opinfo.harvest", arguments, self.options.timeout, stop)
                        last_sample = self._read_calls(call_log)
                        if reply.failure:
                            self._recover(entry, last_sample, reply.message)
                        report_progress()
                if not self.todo:
                    return
        self.notes.append(f"After so many crashes, {len(self.todo):,} entries of the database were left out.")

    def _read_calls(self, call_log: Path) -> int | None:
        """Take in the log's whole lines and empty it. Return the number of the last sample that was begun."""
        sample = None
        for line in map(json.loads, call_log.read_text(encoding="utf-8").split("\n")[:-1]):
            if "case" in line:
                case = Case.from_json(line["case"])
                try:
                    self.cases.append(make_case(case.op, case.axes))
                except LabError as refusal:
                    self.skipped.add((str(refusal), case["function"]))
            elif "skipped" in line:
                self.skipped.add((line["skipped"], line["function"]))
            sample = line.get("sample", sample)
        call_log.write_bytes(b"")
        return sample

    def _recover(self, entry: _DatabaseEntry, sample: int | None, how: str) -> None:
        """Note that a sample ended its worker, and queue what is left of its entry for the next worker.

        The sample gets a second try, which writes down the call at fault. After that it is passed over.
        """
        self.notes.append(f"A {entry.dtype} sample of {entry.name} ended its process: {how}.")
        if sample is None:
            return
        if entry.again and sample == entry.first:
            self.todo.appendleft(entry._replace(first=sample + 1, again=False))
        else:
            self.todo.appendleft(entry._replace(first=sample, again=True))


def _skip_notes(skipped: set[tuple[str, str]], cases: Sequence[Case]) -> list[str]:
    """Return a note for each reason why some functions got no case at all."""
    covered = {case["function"] for case in cases}
    by_reason: dict[str, list[str]] = {}
    for why, function in sorted(skipped):
        if function not in covered:
            by_reason.setdefault(why, []).append(function.removeprefix("aten.").removesuffix(".default"))
    return [f"Not run, since {why}: {', '.join(functions)}." for why, functions in by_reason.items()]


# The document

_DTYPE_COLUMNS = (*DTYPES, "others")


def document(run: RunRecord) -> Document:
    """Return a map of every operator by dtype. Those with a finding come first, and the rest are folded."""
    by_operator: defaultdict[str, list[Result]] = defaultdict(list)
    for result in run.results:
        by_operator[name_of(result.case)].append(result)

    def most_urgent_first(name: str) -> tuple[tuple[bool, ...], str]:
        return min(map(urgency, by_operator[name]))[:3], name

    failing, unchecked, passing = [], [], []
    for name in sorted(by_operator, key=most_urgent_first):
        results = by_operator[name]
        row = _row(name, results)
        if any(result.is_finding for result in results):
            failing.append(row)
        elif all(result.verdict == "pass" for result in results):
            passing.append(row)
        else:
            unchecked.append(row)

    columns = ("operator", *_DTYPE_COLUMNS)
    blocks: list[Block] = []
    if failing:
        blocks.append(titled("Operators with a finding", Table(columns, failing)))
    unchecked_title = f"{len(unchecked):,} operators with cases that were not judged or cannot run"
    blocks.append(Folded(unchecked_title, [Table(columns, unchecked)]))
    blocks.append(Folded(f"{len(passing):,} operators that pass every case", [Table(columns, passing)]))
    return hunt.causes_document(run, remarks=[_coverage(run.results)], before=blocks)


def _row(name: str, results: Sequence[Result]) -> list[Inline]:
    by_column: dict[str, list[Result]] = {column: [] for column in _DTYPE_COLUMNS}
    for result in results:
        dtype = result.case["dtype"]
        by_column[dtype if dtype in DTYPES else "others"].append(result)
    return [name, *map(_cell, by_column.values())]


def _cell(results: Sequence[Result]) -> Inline:
    """Return a badge that counts the results with the most urgent kind of verdict."""
    if not results:
        return "-"
    most_urgent = min(map(urgency, results))
    worst = [result.shown for result in results if urgency(result) == most_urgent]
    share = f"{len(worst)} of {len(results)}" if len(worst) < len(results) else len(worst)
    return Badge(f"{share} {' or '.join(dict.fromkeys(worst))}", tone_of(results))


def _coverage(results: Sequence[Result]) -> str:
    """Return a sentence that counts the ATen operators that were judged."""
    overloads = {
        result.case["function"]
        for result in results
        if "function" in result.case.axes and result.verdict != "unsupported"
    }
    names = {overload.split(".")[1] for overload in overloads}
    return (
        f"{len(names):,} ATen operators were judged, in {len(overloads):,} overloads, "
        "each against itself in float64 on the CPU."
    )


RECIPE = Recipe("hunt of all", tuple(operators()), plan, document, timed_on=(), collect=collect)
