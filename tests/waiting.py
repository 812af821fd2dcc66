"""Waiting for what another process does in its own time."""

import time

import psutil

from rocmlab.engine.supervisor import is_alive


def until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def running(pid):
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def survivors(pids, seconds=30):
    """Those that still run after a while: a killed process does not vanish at once."""
    pids, deadline = list(pids), time.monotonic() + seconds
    while (pids := list(filter(running, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return pids
