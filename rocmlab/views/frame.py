"""Results as a pandas table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rocmlab.diagnosis.library_commands.writing import library_commands
from rocmlab.investigation.analysis.workload import call_count, ranked, spent_s, total_us
from rocmlab.model.case import format_value
from rocmlab.model.ending import Ending
from rocmlab.model.function_times import total_times
from rocmlab.model.record import calls_among
from rocmlab.model.result import Result

if TYPE_CHECKING:
    import pandas

_TIMING = ("median_us", "spread_us", "bandwidth_gbps", "copy_gbps")


def _impact(result: Result) -> str:
    if not result.is_finding:
        return ""
    return "minor" if result.is_minor else "serious"


def _row(result: Result) -> dict[str, Any]:
    """Return a case's settings, and then what was found. A setting named like one of those gets `case_`."""
    case = result.case
    found = {
        "verdict": result.verdict,
        "impact": _impact(result),
        "known": result.known.id if result.known else "",
        "unjudged": result.unjudged,
        "backend": result.backend,
        "error_ratio": result.ratio,
        "failed_checks": ", ".join(result.failed_checks),
        "first_us": result.first_us,
        **{name: getattr(result.latency, name, None) for name in _TIMING},
        "kernel_us": sum(kernel.total_us for kernel in result.kernels) or None,
        "machine": result.machine,
        "message": result.message,
        "commands": "\n".join(library_commands(case)),
    }
    if case.is_script:
        found |= {name: value for name, value in asdict(Ending.of(result)).items() if name != "digest"}
        found["stderr"] = result.log
    if case.is_against_eager:
        times = total_times(result)
        found |= {
            name: getattr(times, name) or None
            for name in ("compile_us", "compiled_us", "eager_us", "speedup")
        }
    axes = {}
    for name, value in {**case.axes, **case.switches}.items():
        column = f"case_{name}" if name in found else name
        axes[column] = format_value(value) if isinstance(value, tuple) else value
    return {
        "op": case.op,
        **axes,
        **{name: format_value(value) for name, value in case.env.items()},
        **found,
    }


def run_frame(results: Sequence[Result]) -> pandas.DataFrame:
    """Return one row for each result."""
    import pandas

    return pandas.DataFrame([_row(result) for result in results])


def ranking_frame(results: Sequence[Result]) -> pandas.DataFrame:
    """Return one row for each call, in order of total time, with its count and its calling line."""
    results = ranked(calls_among(results))
    return run_frame(results).assign(
        count=[call_count(result) for result in results],
        total_us=[total_us(result) or math.nan for result in results],
        spent_us=[1e6 * sum(spent_s(result)) or math.nan for result in results],
        line=[result.details.get("line", "") for result in results],
    )
