"""A workload's ranking in the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocmlab.cli.printing import MOST_ROWS, print_run, say
from rocmlab.model.record import calls_among

if TYPE_CHECKING:
    from rocmlab.model.record import RunRecord


def print_ranking(run: RunRecord) -> None:
    from rocmlab.views.ranking import rows, where_time_goes

    if calls := calls_among(run.results):
        say(f"{'verdict':<11} {'total':>8} {'share':>5} {'calls':>7} {'each':>8}  case")
        for row in (shown := rows(calls, MOST_ROWS)):
            share, line = f"{row.share:.0%}" if row.share else "", f"  ({row.line})" if row.line else ""
            figures = f"{row.total:>8} {share:>5} {row.calls:>7} {row.each:>8}".replace("µ", "u")
            say(f"{row.result.shown:<11} {figures}  {row.name}{line}")
        if hidden := len(calls) - len(shown):
            say(f"and {hidden:,} more, none with a finding")
        say(f"\n{where_time_goes(calls)}\n".replace("µ", "u"))
    print_run(run, rows=False)
