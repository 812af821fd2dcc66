"""The figures of a program's result, in words: its time, its memory and how often it failed."""

from __future__ import annotations

from rocmlab.engine.exits import died_of
from rocmlab.model.ending import Ending
from rocmlab.model.result import Result
from rocmlab.model.words import byte_size
from rocmlab.views.phrases import count, duration_of_seconds


def peak_memory(result: Result) -> str:
    """Return the most memory that it used: on the GPU, if it used one."""
    ending = Ending.of(result)
    if ending.gpu_peak_bytes:
        return f"{byte_size(ending.gpu_peak_bytes)} GPU"
    return f"{byte_size(ending.peak_bytes)} RAM" if ending.peak_bytes else ""


def failure_rate(result: Result) -> str:
    """Return how many of its runs failed, or nothing if it ran only once."""
    ending = Ending.of(result)
    return f"{ending.failures:,} of {ending.runs:,} failed" if ending.runs > 1 else ""


def wall_seconds(result: Result) -> float | None:
    """Return how long it ran: the median, if it was timed several times."""
    return result.latency.median_us / 1e6 if result.latency else Ending.of(result).seconds


def wall_time(result: Result) -> str:
    """Return how long it ran with a unit, or nothing if that is not known."""
    seconds = wall_seconds(result)
    return duration_of_seconds(seconds) if seconds else ""


def program_facts(result: Result) -> list[str]:
    """Return how it ended and each of its figures, as clauses."""
    ending = Ending.of(result)
    facts = []
    if ending.runs > 1:
        facts.append(f"{ending.failures:,} of {count(ending.runs, 'run')} failed")
    if ending.status is None:
        facts.append("stopped by rocmlab")
    elif ending.status and (cause := died_of(ending.status)):
        facts.append(f"exit status {ending.status} ({cause[0]})")
    else:
        facts.append(f"exit status {ending.status}")
    if result.case.is_against_eager:  # its time and its memory include the judge's
        return facts
    if taken := wall_time(result):
        facts.append(f"wall time {taken}")
    if ending.peak_bytes:
        facts.append(f"peak memory {byte_size(ending.peak_bytes)}")
    if ending.gpu_peak_bytes:
        facts.append(f"on the GPU {byte_size(ending.gpu_peak_bytes)}")
    return facts
