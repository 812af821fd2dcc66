"""The one file that a device run leaves to be sent. At every moment it is whole, redacted and on the disk."""

import os
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime, timezone
from functools import cache
from pathlib import Path

import pytest

from rocmlab.engine import outputs
from rocmlab.model.errors import LabError
from rocmlab.privacy.redact import Redactor
from tests import target

ROOT = Path(__file__).parents[1]
NAME = "rocmlab-tests.txt"
RETRIES = 100
LONGEST = 12_000  # characters of one failure


def _commit():
    with suppress(OSError, subprocess.SubprocessError):
        if (ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
            return subprocess.run(
                command, cwd=ROOT, capture_output=True, text=True, check=True
            ).stdout.strip()
    return "unknown"


def _shortened(text):
    half = LONGEST // 2
    return text if len(text) <= LONGEST else f"{text[:half]}\n[... cut ...]\n{text[-half:]}"


def _details(report):
    said = [f"--- {title}\n{text}" for title, text in report.sections]
    return "\n".join((report.longreprtext, *said))


class Report:
    def __init__(self, config):
        self.path = Path(os.environ.get("ROCMLAB_TEST_REPORT") or ROOT / NAME).absolute()
        option = config.option
        self.is_part = config.args_source == config.ArgsSource.ARGS or any(
            getattr(option, name, None) for name in ("keyword", "markexpr", "deselect", "ignore", "lf")
        )
        self.facts = {
            "rocmlab's commit": _commit(),
            "started": f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
            "asked for": f"{target.device()} under {target.PYTHON}",
            "pytest's arguments": " ".join(config.invocation_params.args),
        }
        self.machine, self.ended, self.began = None, False, time.monotonic()
        self.outcomes = {}  # of every planned test: not run, running, passed, skipped or failed
        self.called, self.seconds, self.reasons = set(), Counter(), {}
        self.troubles = {}  # the details, by test or by what else went wrong
        self.redact = cache(lambda text: Redactor(target.PYTHON, text)(text))

    def describe(self, machine):
        self.machine = machine
        self.facts.update({"machine": machine, **asdict(machine)})
        self.write()

    def trouble(self, title, details):
        self.troubles[title] = f"{self.troubles.get(title, '')}{details}\n"
        self.write()

    def pytest_collection_finish(self, session):
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.outcomes = {**dict.fromkeys(ids, "not run"), **self.outcomes}
        self.write()

    def pytest_collectreport(self, report):
        if report.failed:
            self.trouble(f"{report.nodeid} could not be loaded", _details(report))

    def pytest_internalerror(self, excrepr):
        self.trouble("pytest itself failed", str(excrepr))

    def pytest_runtest_logstart(self, nodeid):
        self.outcomes[nodeid] = "running"
        self.write()

    def pytest_runtest_logreport(self, report):
        test = report.nodeid
        self.seconds[test] += report.duration
        if report.failed:
            self.outcomes[test] = "failed"
            self.trouble(test, _details(report))
        elif report.skipped:
            self.reasons[test] = getattr(report, "wasxfail", None) or str(report.longrepr[-1])
        elif report.when == "call":
            self.called.add(test)
        if report.when == "teardown" and self.outcomes[test] == "running":
            self.outcomes[test] = "passed" if test in self.called else "skipped"
            self.write()

    def pytest_sessionfinish(self, session, exitstatus):
        self.ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if exitstatus == pytest.ExitCode.OK and self.state == "INCOMPLETE":
            session.exitstatus = 2
        self.redact = Redactor(target.PYTHON, *self.troubles.values())  # a name that one reveals, in all
        self.write()

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(self.headline)

    @property
    def is_whole(self):
        return self.ended and not {"not run", "running"} & {*self.outcomes.values()}

    @property
    def state(self):
        outcomes = {*self.outcomes.values()}
        if "failed" in outcomes:
            return "FAILED" if self.is_whole else "FAILED, AND INCOMPLETE"
        if not self.is_whole or self.troubles or "passed" not in outcomes:
            return "INCOMPLETE"
        return "PARTIAL" if self.is_part else "PASSED"

    @property
    def headline(self):
        counts = Counter(self.outcomes.values())
        order = ("failed", "not run", "running", "passed", "skipped")
        told = ", ".join(f"{counts[outcome]} {outcome}" for outcome in order if counts[outcome])
        where = self.machine.device_name if self.machine else target.device()
        text = f"of {len(self.outcomes)} tests on {where}, {told}." if told else "no test has run."
        text += "" if self.is_whole else " The run did not reach its end."
        return f"{self.state}: {text}{' Only some of the tests were chosen.' if self.is_part else ''}"

    def _line(self, test, outcome):
        seconds = "" if outcome in ("not run", "running") else f"{self.seconds[test]:.1f} s"
        reason = f" ({self.reasons[test].removeprefix('Skipped: ')})" if test in self.reasons else ""
        return f"{outcome:8}{seconds:>9}  {self.redact(test + reason)}"

    def text(self):
        running = [test for test, outcome in self.outcomes.items() if outcome == "running"]
        facts = "\n".join(f"{name}: {value}" for name, value in self.facts.items())
        sections = {
            "Running when this was last written": "\n".join(map(self.redact, running)),
            "The run": f"{self.redact(facts)}\nlast written after: {time.monotonic() - self.began:.0f} s",
            # Cut only after redaction, which would not know half of a secret.
            **{self.redact(title): _shortened(self.redact(text)) for title, text in self.troubles.items()},
            "Every test": "\n".join(self._line(*item) for item in self.outcomes.items()),
        }
        parts = (f"== {title}\n{text.rstrip()}" for title, text in sections.items() if text)
        return "\n\n".join((self.redact(self.headline), *parts)) + "\n"

    def write(self):
        """It is synced: a hung machine is switched off, and loses what is only in memory."""
        for _ in range(RETRIES):
            with suppress(LabError):  # Windows refuses while a virus scanner reads it
                return outputs.write_whole(self.path, self.text())
            time.sleep(0.1)
        return outputs.write_whole(self.path, self.text())
