"""A program's compiled functions against eager, in words and tables: their error, and their times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocmlab.model.function_times import FunctionTimes, function_times, total_times
from rocmlab.model.record import varying_settings
from rocmlab.model.result import Result
from rocmlab.model.words import is_in_notebook, spell_command
from rocmlab.views.blocks import Column, Table
from rocmlab.views.labels import short_labels, verdict_badge
from rocmlab.views.phrases import count, duration, two_digits
from rocmlab.views.program_figures import failure_rate

_COLUMNS = (
    Column("function"),
    *(Column(title, figures=True) for title in ("compiling", "compiled call", "eager call")),
    Column(css="rl-dim"),
)


def speed_against_eager(times: FunctionTimes) -> str:
    """Return how many times faster or slower than eager it is, or nothing if that was not timed."""
    if not (speedup := times.speedup):
        return ""
    if not times.differs_from_eager:
        return "like eager"
    return f"{two_digits(speedup)}× faster" if speedup > 1 else f"{two_digits(1 / speedup)}× slower"


def warm_time(result: Result) -> str:
    """Return the time of one compiled call of each function, or nothing if that is not known."""
    micros = total_times(result).compiled_us
    return duration(micros) if micros else ""


def compile_time(result: Result) -> str:
    """Return how long the compiling took, and whether a cache helped, or nothing if that is not known."""
    micros = total_times(result).compile_us
    return (
        duration(micros) + (", from the cache" if result.details.get("compile_cache") else "")
        if micros
        else ""
    )


def compiled_facts(result: Result) -> Iterator[str]:
    """Yield what the compiler has done in a run, as clauses."""
    if compiling := compile_time(result):
        yield f"compiled in {compiling}"
    if breaks := result.details.get("graph_breaks"):
        yield count(breaks, "graph break")


def _with_spread(micros: float, spread: float) -> str:
    return f"{duration(micros)} ± {duration(spread / 2)}" if micros else ""


def times_table(result: Result) -> Table:
    """Return a row for each compiled function of a result. Any other result's table has no rows."""
    rows = [
        (
            name + (", with its backward pass" if times.backward else ""),
            duration(times.compile_us) if times.compile_us else "",
            _with_spread(times.compiled_us, times.compiled_spread_us),
            _with_spread(times.eager_us, times.eager_spread_us),
            speed_against_eager(times),
        )
        for name, times in function_times(result).items()
    ]
    return Table(_COLUMNS, rows, css="", scrolls=False)


def against_eager_table(results: Sequence[Result]) -> Table:
    """Return a row for each case, with what the plots show of it."""
    rows = []
    for label, result in zip(short_labels(results), results):
        times = total_times(result)
        error = "" if result.ratio is None else f"{two_digits(result.ratio)}×"
        eager = duration(times.eager_us) if times.eager_us else ""
        figures = (error, warm_time(result), eager, speed_against_eager(times), compile_time(result))
        rows.append((verdict_badge(result), label, *figures, failure_rate(result)))
    titles = ("error/rounding", "compiled", "eager", "", "compiling", "runs")
    columns = [Column("verdict"), Column("case", wraps=True)]
    columns += (Column(title, figures=True) for title in titles)
    return Table(columns, rows, plain_titles="unruled")


def next_step(results: Sequence[Result]) -> str:
    """Return how to take a failed case to its lines and a fix, or nothing if no case has failed."""
    if not any(result.is_serious for result in results):
        return ""
    ways = f"give the program and that setting to {spell_command('investigate')}"
    if is_in_notebook():
        ways = f"press Investigate in a panel, or {ways}"
    return f"For the faulty lines, a fix and a repro script, {ways}."


def speed_remark(results: Sequence[Result]) -> str:
    """Return a sentence on the passing case that gains most over eager, or nothing if none was timed."""
    right = [result for result in results if result.verdict == "pass" and total_times(result).speedup]
    if not right:
        return ""
    best = max(right, key=lambda result: total_times(result).speedup or 0)
    times, lead = total_times(best), "Compiled code"
    if varying := varying_settings(results):
        lead = f"At best, with {best.case.label(varying)}, compiled code"
    both = f"{duration(times.compiled_us)} a call, against eager's {duration(times.eager_us)}"
    sentence, saved = f"{lead} is {speed_against_eager(times)}: {both}.", times.eager_us - times.compiled_us
    if saved <= 0 or not (times.differs_from_eager and times.compile_us):
        return sentence
    calls = round(float(two_digits(max(1, times.compile_us / saved))))
    return f"{sentence} Its compiling pays off after about {count(calls, 'call')}."
