"""Which of the doctor's failed checks get a search for a workaround."""

from __future__ import annotations

from rocmlab.checkup.report import Checkup
from rocmlab.engine import activity
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Deadline, Stop
from rocmlab.investigation.search.of_call import search_call
from rocmlab.investigation.search.result import SearchResult

TIMEOUTS_PER_SEARCH = 3  # a search ends after this many time limits: each change that hangs uses one up


def search_failed_checks(pool: Pool, checkup: Checkup, timeout: float, stop: Stop) -> dict[str, SearchResult]:
    """Make one search for each operator that fails on a device, and return them by the check's id.

    If a device's first check cannot run at all, its other checks only repeat that, and get no search.
    """
    searches: dict[str, SearchResult] = {}
    dead_devices = set()
    for check in checkup.having("fail"):
        if not check.run:
            continue
        result, machine = check.run
        if machine.device in dead_devices:
            continue
        if check.first and result.verdict != "wrong":
            dead_devices.add(machine.device)
            if result.verdict == "timeout":
                continue
        if any(made.case.op == result.case.op and made.machine == machine for made in searches.values()):
            continue
        deadline = Deadline(stop, TIMEOUTS_PER_SEARCH * timeout)
        with activity.doing("Looking for a workaround", check.title):
            searches[check.id] = search_call(pool, machine, result, timeout=timeout, stop=deadline)
        stop.check()
    return searches
