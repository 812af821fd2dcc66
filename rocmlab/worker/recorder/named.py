"""Capture's cases: each distinct call of an operator that has `watches`, with its hardest input."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from rocmlab.model.errors import one_line
from rocmlab.ops.core.lazy import torch
from rocmlab.ops.core.watch import LiveCall, layout
from rocmlab.ops.saved import plain
from rocmlab.worker.recorder.journal import Journal
from rocmlab.worker.recorder.values import Values, measure
from rocmlab.worker.recorder.watcher import Watcher


@dataclass(frozen=True)
class Recorded:
    """One forward call, as its backward pass finds it again."""

    number: int
    values: Values
    line: str
    layout: str


def _in_autocast(x: torch.Tensor) -> bool:
    """`is_autocast_enabled` is false inside an operator that autocast has already handled."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and x.element_size() == 2


def _unseen() -> Any:
    """A wrapped function runs above the mode, which would take the measuring for the program's own calls."""
    return torch._C._DisableTorchDispatch()


def _wait(x: torch.Tensor) -> None:
    if x.is_cuda:
        torch.cuda.current_stream(x.device).synchronize()


class _Thread(threading.local):
    inside = False  # a recorded call is running, and those that it makes are part of it
    began = 0.0  # that call, by the script's clock


class Cases:
    def __init__(self, watcher: Watcher) -> None:
        orders, self._watcher = watcher.orders, watcher
        self.thread, self._sites = _Thread(), watcher.sites
        self._journal: Journal | None = watcher.journal
        self._variables, self._inherited, self._folder = orders.variables, orders.inherited, orders.tensors
        self._most = None if orders.every_call else orders.calls
        self._at_import = {n: os.environ.get(n) for n, read in self._variables.items() if read == "import"}
        self._numbers: dict[str, int] = {}
        self._hardest: dict[int, Values] = {}
        self._saved: set[int] = set()
        self._calls = 0
        self._lock = threading.RLock()

    @property
    def listening(self) -> bool:
        return self._journal is not None and not self.thread.inside

    def close(self) -> None:
        self._journal = None

    def write(self, **event: Any) -> None:
        if self._journal:
            self._journal.write(**event)

    def _env(self) -> dict[str, str | None]:
        now = {**{name: os.environ.get(name) for name in self._variables}, **self._at_import}
        return {name: value for name, value in now.items() if value != self._inherited.get(name)}

    def _clock(self) -> float:
        """It stands still while the watcher does its own work."""
        return perf_counter() - self._watcher.own_s

    def _begin(self, recorded: Recorded, **more: str) -> None:
        self.write(begin=recorded.number, thread=threading.get_ident(), line=recorded.line, **more)
        self.thread.began = self._clock()

    @contextmanager
    def _running(self, x: torch.Tensor) -> Iterator[None]:
        thread = threading.get_ident()
        self.thread.inside = True
        try:
            if x.is_cuda:  # so that an earlier kernel's fault is not laid on this call
                self.write(begin=None, thread=thread)
                _wait(x)
            yield
            _wait(x)
        except BaseException as error:
            self.write(end=thread, error=one_line(error))
            raise
        else:
            self.write(end=thread, seconds=max(0.0, self._clock() - self.thread.began))
        finally:
            self.thread.inside = False

    @contextmanager
    def forward(self, call: LiveCall) -> Iterator[Recorded]:
        x = call.tensors["input"]
        with self._running(x):
            with self._lock, torch.no_grad(), _unseen():
                if self._calls == self._most:
                    self.close()
                    self._watcher.enough()
                self._calls += 1
                recorded = self._enter(call, measure(x, by_channel=call.by_channel))
                self._begin(recorded)
            try:
                yield recorded
            except Exception:
                with suppress(Exception), _unseen():  # a failed GPU may no longer give them back
                    self._keep(recorded.number, recorded.values, call)
                raise

    @contextmanager
    def backward(self, recorded: Recorded, grad: torch.Tensor) -> Iterator[None]:
        with self._running(grad):
            named = layout(grad, either=recorded.layout)
            if recorded.number in self._saved and self._hardest[recorded.number] is recorded.values:
                with self._lock:
                    self._save(recorded.number, {"grad": grad}, add=True)
            same = "same" if named == recorded.layout else named
            self._begin(recorded, grad=same)
            yield

    def _enter(self, call: LiveCall, values: Values) -> Recorded:
        x = call.tensors["input"]
        identity = {"op": call.op, "axes": call.axes, "env": self._env(), "problem": call.problem}
        key = repr((identity, x.device, values.kind))
        if key not in self._numbers:
            number = self._numbers[key] = len(self._numbers)
            self.write(
                new=number, **identity, loose=call.loose, device=str(x.device), autocast=_in_autocast(x)
            )
        number = self._numbers[key]
        if number not in self._hardest or values.harder_than(self._hardest[number]):
            self._keep(number, values, call)
        return Recorded(number, values, self._sites.here().line, call.axes["layout"])

    def _keep(self, number: int, values: Values, call: LiveCall) -> None:
        self._hardest[number] = values
        seen = {} if values.kind == "nan" else {"mean": values.mean, "deviation": values.deviation}
        self.write(values=number, axes=values.axes(), seen=seen, line=self._sites.here().line)
        if self._folder and not call.problem:
            self._save(number, call.tensors)

    def _save(self, number: int, tensors: Mapping[str, Any], add: bool = False) -> None:
        path = Path(self._folder, f"call-{number}{plain.SUFFIX}")
        try:
            plain.write(path, {**(plain.read_safetensors(str(path)) if add else {}), **tensors})
        except Exception as error:  # a full disk must not look like the script's failure
            why = getattr(error, "strerror", None) or one_line(error)
            self.write(
                note=f"Some tensors could not be saved in {self._folder}, so seeded ones stand in: {why}."
            )
            if not add:  # the file of an earlier call is not this one's
                self._saved.discard(number)
                self.write(saved=number, path=None)
                with suppress(OSError):
                    path.unlink()
        else:
            self._saved.add(number)
            self.write(saved=number, path=str(path))
