"""A device run: which tests it takes, on which GPU, and which of them have that GPU to themselves."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from rocmlab.engine.plan import make_case
from rocmlab.engine.pool import Pool
from rocmlab.engine.runners import local_runners
from rocmlab.model.errors import LabError
from tests import target
from tests.device_report import Report

_TURNS = "ROCMLAB_TEST_TURNS"


def _is_taken(item):
    marked = item.get_closest_marker("on_device") and "pool" in item.fixturenames
    return marked and not item.get_closest_marker("cpu_only")


class Selection:
    """In every process of the run."""

    def pytest_ignore_collect(self, collection_path):
        """The other files may import what the run's own Python lacks, such as torch."""
        if collection_path.is_dir():
            files = collection_path.rglob("test_*.py")
        else:
            files = [collection_path] if collection_path.match("test_*.py") else []
        return not any(b"mark.on_device" in file.read_bytes() for file in files) or None

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not _is_taken(item)])
        # Those that run alone are the likeliest to hang the machine, so the others' outcomes are saved first.
        items[:] = sorted(filter(_is_taken, items), key=lambda item: bool(item.get_closest_marker("alone")))

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside the test's time limit
    def pytest_runtest_protocol(self, item):
        # SQLite has a readers-writer lock that works on every system, and that a dead process lets go of.
        with closing(sqlite3.connect(os.environ[_TURNS], timeout=86400, isolation_level=None)) as turns:
            turns.execute("BEGIN EXCLUSIVE" if item.get_closest_marker("alone") else "BEGIN")
            turns.execute("SELECT * FROM sqlite_master").fetchall()
            return (yield)


class Start:
    """In the first process alone, before it starts the others."""

    def __init__(self, report):
        self.report = report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session):
        self.report.write()
        try:
            with Pool(target.PYTHON) as pool:
                machine = local_runners(pool, [make_case("matmul", {})], target.device())[0].machine
            if (machine.kind != "cpu") != target.ON_GPU:
                raise LabError(f"the tests would run on {machine.device}, not on {target.device()}")
        except LabError as error:
            self.report.trouble("No test could start", str(error))
            pytest.exit(str(error), 2)
        self.report.describe(machine)
        folder = tempfile.TemporaryDirectory(prefix="rocmlab-", ignore_cleanup_errors=True)
        session.config.add_cleanup(folder.cleanup)
        os.environ.update({target.DEVICE_VARIABLE: machine.device, _TURNS: str(Path(folder.name, "turns"))})

    def pytest_report_header(self):
        return f"testing on: {self.report.machine}"


def register(config):
    patch = pytest.MonkeyPatch()
    # Each idle worker holds a context, and more would fill a small card.
    patch.setattr("rocmlab.engine.workers.MOST_IDLE", 1)
    config.add_cleanup(patch.undo)
    config.pluginmanager.register(Selection())
    if not hasattr(config, "workerinput"):
        report = Report(config)
        config.pluginmanager.register(report)
        config.pluginmanager.register(Start(report))
