"""What is particular to the results of a program: its figures in words."""

from __future__ import annotations

from collections.abc import Iterator

from rocmlab.engine.exits import died_of
from rocmlab.investigation.analysis.idle import idle_in
from rocmlab.model.ending import Ending
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.model.words import option
from rocmlab.views.summary import count, micros

SEVERAL_TIMES = "{} will be run several times. Your files are put back after each run."


def size(number: float) -> str:
    for limit, scale, unit in (999.5e3, 1e3, "kB"), (999.5e6, 1e6, "MB"):
        if number < limit:
            return f"{number / scale:.3g} {unit}"
    return f"{number / 1e9:.3g} GB"


def memory(result: Result) -> str:
    """On the GPU, if it used one."""
    ending = Ending.of(result)
    if ending.gpu_peak_bytes:
        return f"{size(ending.gpu_peak_bytes)} GPU"
    return f"{size(ending.peak_bytes)} RAM" if ending.peak_bytes else ""


def rate(result: Result) -> str:
    ending = Ending.of(result)
    return f"{ending.failures:,} of {ending.runs:,} failed" if ending.runs > 1 else ""


def seconds(result: Result) -> float | None:
    return result.latency.median_us / 1e6 if result.latency else Ending.of(result).seconds


def wall(result: Result) -> str:
    return micros(taken * 1e6) if (taken := seconds(result)) else ""


def facts(result: Result) -> list[str]:
    ending = Ending.of(result)
    ended = "stopped by rocmlab" if ending.status is None else f"exit status {ending.status}"
    if ending.status and (cause := died_of(ending.status)):
        ended += f" ({cause[0]})"
    found = [
        rate(result) and f"{ending.failures:,} of {count(ending.runs, 'run')} failed",
        ended,
        wall(result) and f"wall time {wall(result)}",
        f"peak memory {size(ending.peak_bytes)}" if ending.peak_bytes else "",
        f"on the GPU {size(ending.gpu_peak_bytes)}" if ending.gpu_peak_bytes else "",
    ]
    return list(filter(None, found))


def idle_notes(result: Result) -> list[str]:
    return [
        f"{name}={result.case.switches[name]} changed nothing: {why}."
        for name, why in idle_in(result).items()
    ]


def remarks(run: RunRecord) -> Iterator[str]:
    """Of a run of nothing but programs."""
    flaky = [result for result in run.results if 0 < (ending := Ending.of(result)).failures < ending.runs]
    if flaky:
        which = (
            f"{count(len(flaky), 'setting')} failed only sometimes"
            if flaky[1:]
            else "It fails only sometimes"
        )
        yield f"{which}: {rate(flaky[0])} with {flaky[0].case.label()}. A few passes prove little."
    if any(result.verdict == "pass" and not result.checks for result in run.results):
        judges = f"{option('fail_pattern')} and {option('check')} judge its results too"
        yield f"A pass means only that it exited with status 0. {judges}."
