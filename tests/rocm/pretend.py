"""A pool whose torch pretends to be ROCm's, and a clock that it can move."""

import json
import os
import time
from pathlib import Path

import pytest

from rocmlab.engine.launcher import WorkerLauncher
from rocmlab.engine.plan import expand
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners
from rocmlab.engine.sweep import sweep
from rocmlab.engine.workers import CaseOptions
from tests.ops.planting import site_with

CARD = {"name": "Radeon RX 7900 XTX", "gcnArchName": "gfx1100", "total_memory": 24 << 30, "is_integrated": 0}
OTHER_CARD = {**CARD, "name": "Radeon RX 9070", "gcnArchName": "gfx1201"}
IGPU = {**CARD, "name": "Radeon Graphics", "gcnArchName": "gfx1036", "is_integrated": 1}
SHAPE = "2x4x6x6"


def source(folder):
    text = Path(__file__).with_name("pretend_torch.py").read_text(encoding="utf-8")
    return f"exec({text!r}, {{'FOLDER': {str(folder)!r}}})\ntorch.set_num_threads(1)\n"


class Clock:
    """It jumps when another process asks, between two runs of this many readings."""

    def __init__(self, folder, readings):
        self.folder, self.readings, self.ahead, self.seen = folder, readings, 0.0, {}

    def time(self):
        return time.time()

    def monotonic(self):
        for wish in self.folder.glob("*.elapse"):
            self.seen[wish] = seen = self.seen.get(wish, 0) + 1
            if seen == self.readings:
                self.ahead += float(wish.stem.rpartition("-")[2])
            elif seen == self.readings + 3:
                wish.unlink()
        return time.monotonic() + self.ahead


class Rocm:
    def __init__(self, folder, launcher):
        self.folder, self.database, self.pool = folder, folder / "db", Pool()
        self.pool._workers.launcher = launcher
        self.database.mkdir(exist_ok=True)
        for old in (*self.database.iterdir(), *folder.glob("*.elapse")):
            old.unlink()
        (folder / "history").write_text("")
        self.behave()

    def behave(self, gpus=(CARD,), **orders):
        (self.folder / "orders.json").write_text(json.dumps({"gpus": gpus, **orders}))

    def count(self, what):
        return (self.folder / "history").read_text().split().count(what)

    def run(self, op, *, env=None, device=None, timing=False, timeout=120, **axes):
        cases = expand(op, {"shape": SHAPE, **axes}, env)
        return sweep(cases, local_runners(self.pool, cases, device), CaseOptions(timing, timeout))


_imported = []  # for the whole session: each test's workers are forks of one import


@pytest.fixture(name="rocm")
def rocm_fixture(request, tmp_path_factory, monkeypatch):
    if not _imported:
        _imported.extend((tmp_path_factory.mktemp("rocm"), WorkerLauncher(Pool().python)))
        request.config.add_cleanup(_imported[1].close)
    folder, launcher = _imported
    monkeypatch.setenv("PYTHONPATH", site_with(source(folder), folder / "site"), prepend=os.pathsep)
    machine = Rocm(folder, launcher)
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(machine.database))
    monkeypatch.setenv("ROCPROFILER_REGISTER_LIBRARY", "librocprofiler-sdk.so")  # as a parent passes it on
    monkeypatch.setattr("rocmlab.engine.process.time", Clock(folder, 10))
    yield machine
    machine.pool._workers.launcher = WorkerLauncher(launcher.python)
    machine.pool.close()
