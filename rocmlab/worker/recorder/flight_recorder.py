"""Writing down where a rank stands: its last collectives, from torch's flight recorder, and its own line.

Each rank keeps one file of JSON beside the journals, which `investigation/recording/ranks.py` reads. It is
filled in when the rank has made no collective for a while, when the lab asks, and when the rank ends. So a
rank that torch's watchdog or its launcher kills has already said where it stood.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import json
import math
import os
import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rocmlab.model.errors import one_line
from rocmlab.ops.core.lazy import torch
from rocmlab.worker.recorder.sites import short_path

SUFFIX = ".rank"
QUESTION = "where-are-the-ranks"  # the file with which the lab asks
POLL_S = 0.25
QUIET_S = 2.0  # a rank that has begun no collective for this long writes down where it stands
COST_SHARE = 0.005  # of the time, for doing so
KEPT = 8  # collectives of each group
EXIT_WAIT_S = 2.0  # for a state that is being written as the rank ends
# Each setting has two names. From 2.8 torch warns of the second, and before that it knows no other.
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DUMP_FILES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_DUMPS = ("_dump_nccl_trace", "_dump_fr_trace")  # NCCL has a recorder of its own, and Gloo the second

Frame = tuple[str, int, str]  # its file, its line and its function
Fields = dict[str, Any]


class _Places:
    """Says which of a stack's frames are the program's. A stack begins with its innermost frame."""

    def __init__(self, launcher: str) -> None:
        self._torch = str(Path(torch.__file__).parent) + os.sep
        self._own = (str(Path(__file__).parents[2]) + os.sep, launcher or __file__)
        self._library = str(Path(os.__file__).parent) + os.sep
        self._beside = str(Path("".join(sys.argv[:1])).absolute().parent)

    def _is_torch_work(self, path: str) -> bool:
        """Return whether a file is torch's, code that torch has written, or the recorder round a call."""
        return path.startswith((self._torch, "<eval_with_key>", *self._own)) or "torchinductor" in path

    def _is_programs(self, path: str) -> bool:
        is_standard = path.startswith("<") or (path.startswith(self._library) and "-packages" not in path)
        return not (is_standard or self._is_torch_work(path))

    def lines(self, stack: Iterable[Frame]) -> Fields:
        """Return the innermost line outside torch, and the innermost one outside every package."""
        frames = [(path, line) for path, line, _ in stack if self._is_programs(path)]
        own_frames = [frame for frame in frames if "-packages" not in frame[0]]
        return {
            name: "".join(f"{short_path(path, self._beside)}:{line}" for path, line in found[:1])
            for name, found in (("line", frames), ("own_line", own_frames))
        }

    def describe(self, stack: list[Frame]) -> Fields:
        """Return a thread's lines, whether it is inside torch, and the function of torch.distributed."""
        functions = [name for path, _, name in stack if path.endswith("distributed_c10d.py")]
        return {
            **self.lines(stack),
            "in_torch": any(self._is_torch_work(path) for path, _, _ in stack[:1]),
            "function": "".join([name for name in functions if not name.startswith("_")][-1:]),
        }


def _stack_from(frame: Any) -> list[Frame]:
    stack = []
    while frame:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


@contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """Keep torch from importing its compiler for this thread, as a dump would, which takes seconds."""
    module, thread = sys.modules["torch"], _thread.get_ident()
    import_lazily = module.__getattr__

    def refuse_inductor(name: str) -> Any:
        if name == "_inductor" and _thread.get_ident() == thread:
            raise AttributeError(name)
        return import_lazily(name)

    vars(module)["__getattr__"] = refuse_inductor
    try:
        yield
    finally:
        vars(module)["__getattr__"] = import_lazily


@_without_importing_inductor()
def _recorded_entries() -> list[Fields]:
    """Return the entries of torch's flight recorders. A build may have neither."""
    dumps = (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS)
    return [entry for dump in filter(None, dumps) for entry in pickle.loads(dump()).get("entries", ())]


def _is_between_two_ranks(entry: Fields) -> bool:
    name = entry["profiling_name"]
    return bool(entry.get("is_p2p") or entry.get("p2p_seq_id")) or ":send" in name or ":recv" in name


def last_collectives(entries: list[Fields]) -> list[tuple[int, bool, Fields]]:
    """Return the last entries of one group, up to its first unfinished one, and then its newest.

    Each comes after its number and whether it has finished. Where torch has recorded sends and receives, some
    versions count those as collectives on the two ranks alone, so nothing is returned.
    """
    if any(map(_is_between_two_ranks, entries)):
        return []
    # Collectives that are launched together share a number, and only their last entry ever finishes.
    numbered = {entry["seq_id" if "seq_id" in entry else "collective_seq_id"]: entry for entry in entries}
    done = [number for number, entry in numbered.items() if entry["retired"] or entry["state"] == "completed"]
    last_done = max(done, default=0)
    finished = [number for number in sorted(numbered) if number <= last_done]
    unfinished = [number for number in sorted(numbered) if number > last_done]
    kept = dict.fromkeys((*finished[-KEPT:], *unfinished[:1], *unfinished[-1:]))
    return [(number, number <= last_done, numbered[number]) for number in kept]


def _job_of(c10d: Any) -> str:
    """Return what the ranks of one job have in common: the port or the file at which they met."""
    store = c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", "") or getattr(store, "path", ""))


def _count_of(group: Any) -> int:
    """Return a number that grows with each collective of a group, or 0 if its backend counts none."""
    with suppress(RuntimeError, AttributeError):
        return int(group._get_sequence_number_for_group())
    return 0


class RankWriter:
    """Keeps the file of this process up to date, from the start of its default process group to the end."""

    def __init__(self, c10d: Any, folder: Path, places: _Places) -> None:
        self._c10d, self._places, self._question = c10d, places, folder / QUESTION
        self._joined_ns, self._pid, self._thread = time.time_ns(), os.getpid(), _thread.get_ident()
        self._file = folder / f"{self._joined_ns}-{self._pid}{SUFFIX}"
        world = c10d._world.default_pg
        self._about = {"pid": self._pid, "job": _job_of(c10d), "rank": world.rank(), "size": world.size()}
        self._lock, self._has_ended = _thread.allocate_lock(), False
        self._exit: Fields = {}
        self._write({})
        _thread.start_new_thread(self._keep_file_current, ())

    def _write(self, state: Fields) -> None:
        """Replace the file. With no `state`, it says only that this rank is going on."""
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({**self._about, **state}), encoding="utf-8")
        for _ in range(20):
            with suppress(PermissionError):  # Windows refuses while the lab reads it
                draft.replace(self._file)
                return
            time.sleep(0.01)

    def _groups(self) -> list[tuple[Any, str, list[int]]]:
        """Return each group that this rank is in, with its name and the ranks of its members."""
        world = self._c10d._world
        names, members = dict(world.pg_names), dict(world.pg_group_ranks)
        return [(group, name, sorted(members[group])) for group, name in names.items() if group in members]

    def _is_entry_of(self, entry: Fields, group: Any, name: str) -> bool:
        if "process_group" in entry:
            return bool(entry["process_group"][0] == name)
        return bool(entry["pg_id"] == self._c10d._get_process_group_uid(group))  # torch 2.3

    def _collective(self, entry: Fields) -> Fields:
        backend, _, name = entry["profiling_name"].rpartition(":")
        stack = [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())]
        return {
            "backend": backend,
            "name": name,
            "shapes": entry["input_sizes"],
            "dtypes": entry.get("input_dtypes", ()),
            "time": entry["time_created_ns"] / 1e9,
            **self._places.lines(stack),
        }

    def _collectives(self, place: Fields, quiet_since: float) -> list[Fields]:
        """Return the last collectives of each group. A group may have two backends, which count apart."""
        entries = [entry for entry in _recorded_entries() if entry["time_created_ns"] >= self._joined_ns]
        collectives = []
        for group, name, members in self._groups():
            of_group = [entry for entry in entries if self._is_entry_of(entry, group, name)]
            by_backend: dict[str, list[Fields]] = {}
            for entry in of_group:
                by_backend.setdefault(entry["profiling_name"].rpartition(":")[0], []).append(entry)
            found = [
                {"number": number, "finished": finished, **self._collective(entry)}
                for of_backend in by_backend.values()
                for number, finished, entry in last_collectives(of_backend)
            ]
            # NCCL counts a group's first collective, then waits for every rank, and only then records it.
            is_first = place["function"] and not of_group and _count_of(group) == 1
            if is_first and "nccl" in self._c10d.get_backend(group):
                lines = {key: place[key] for key in ("line", "own_line")}
                first = {"number": 1, "backend": "nccl", "name": place["function"], "time": quiet_since}
                found = [{**first, **lines, "finished": False, "recorded": False}]
            collectives += [{"group": name, "members": members, **fields} for fields in found]
        return collectives

    def _stack(self) -> list[Frame]:
        """Return the stack of the thread that started the process group, or else of the oldest one."""
        frames = sys._current_frames()
        return _stack_from(frames.get(self._thread) or list(frames.values())[-1])

    def _write_state(self, stack: list[Frame], quiet_since: float, **more: Any) -> bool:
        """Write where this rank stands, and return whether it has an unfinished collective."""
        place = self._places.describe(stack)
        collectives = self._collectives(place, quiet_since)
        self._write({"time": time.time(), "collectives": collectives, **place, **more})
        return not all(collective["finished"] for collective in collectives)

    def _keep_file_current(self) -> None:
        """Write the state whenever that is due, until the rank ends."""
        counts: list[int] = []
        written: list[Frame] | None = None  # the stack in the file, if that has one
        quiet_since, next_time, is_waiting, has_answered = time.time(), -math.inf, False, False
        while not self._has_ended:
            time.sleep(POLL_S)
            with (
                self._lock,
                suppress(Exception),
            ):  # a full disk or a failed GPU is not this thread's to report
                if self._has_ended:
                    return
                now = time.time()
                if counts != (counts := [_count_of(group) for group, _, _ in self._groups()]):
                    quiet_since = now
                    if written is not None and not has_answered:
                        written = None
                        self._write({})
                is_asked = not has_answered and self._question.exists()
                if is_asked or (not has_answered and now > max(quiet_since + QUIET_S, next_time)):
                    stack, has_answered = self._stack(), is_asked
                    if is_asked or is_waiting or stack != written:
                        next_time = now + QUIET_S
                        is_waiting = self._write_state(stack, quiet_since, has_answered=is_asked)
                        written, next_time = stack, now + max(QUIET_S, (time.time() - now) / COST_SHARE)

    def note_exit(self, status: object) -> None:
        """Remember the first call that is to end this process, with the exception that it is handling."""
        if os.getpid() == self._pid and not self._exit:
            error = sys.exc_info()[1]
            self._exit = {
                "stack": _stack_from(sys._getframe()),
                "error": one_line(error) if status and isinstance(error, Exception) else "",
                "has_failed": bool(status),
            }

    def end(self, error: BaseException | None = None) -> None:
        """Write the last state, and stop following. A fork of a rank does nothing."""
        if os.getpid() != self._pid or self._has_ended:
            return
        self._has_ended = True
        if not self._lock.acquire(timeout=EXIT_WAIT_S):
            return
        ending = {"stack": _stack_from(sys._getframe()), **self._exit}
        if error and not (isinstance(error, SystemExit) and not error.code):
            ending.update(error=one_line(error), has_failed=True)
        with suppress(Exception):
            self._write_state(ending.pop("stack"), time.time(), has_ended=True, **ending)
        self._lock.release()


def _turn_flight_recorder_on(folder: str) -> None:
    """Have torch record collectives, and keep its own dumps in `folder`, unless the user has chosen."""
    is_new = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
    for names, value in (_BUFFER_SIZES, "2000"), (_DUMP_FILES, str(Path(folder, "torch-dump-"))):
        if not any(name in os.environ for name in names):
            os.environ[names[0] if is_new else names[1]] = value


def _watch_exits(writers: list[RankWriter]) -> None:
    """Have the last of `writers` told how this process ends. A fork or a spawned rank hides its exception."""
    exit_python, exit_at_once = sys.exit, os._exit

    @functools.wraps(exit_python)
    def exit_noted(status: Any = None) -> Any:
        writers[-1].note_exit(status)
        exit_python(status)

    @functools.wraps(exit_at_once)
    def exit_written(status: int) -> Any:
        writers[-1].note_exit(status)
        writers[-1].end()
        exit_at_once(status)

    sys.exit, os._exit = exit_noted, exit_written
    atexit.register(lambda: writers[-1].end(getattr(sys, "last_value", None)))


def follow_ranks(folder: str, launcher: str) -> None:
    """Write into `folder` where this process stands, once it has become a rank. `launcher` started it."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if not (set_default_group := getattr(c10d, "_update_default_pg", None)):
        return
    _turn_flight_recorder_on(folder)
    writers: list[RankWriter] = []

    # Every way to start or to destroy the default group calls this, under whatever name it was imported.
    @functools.wraps(set_default_group)
    def set_and_follow(group: Any) -> None:
        if writers:
            writers[-1].end(sys.exc_info()[1])
        set_default_group(group)
        with suppress(Exception):
            if group is not None:
                writers.append(RankWriter(c10d, Path(folder), _Places(launcher)))
                if len(writers) == 1:
                    _watch_exits(writers)

    c10d._update_default_pg = set_and_follow
