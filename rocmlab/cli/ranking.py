"""A workload's ranking in the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocmlab.cli.printing import CASE, MOST_ROWS, VERDICT, explain, print_run, say
from rocmlab.cli.table import Column, print_table
from rocmlab.model.record import calls_among
from rocmlab.model.words import plain_signs

if TYPE_CHECKING:
    from rocmlab.model.record import RunRecord
    from rocmlab.views.ranking import Row


def _cells(row: Row) -> tuple[str, ...]:
    share, line = f"{row.share:.0%}" if row.share else "", f" ({row.line})" if row.line else ""
    return row.result.shown, row.total, share, row.calls, row.each, row.name + line


def print_ranking(run: RunRecord) -> None:
    from rocmlab.views.ranking import rows, where_time_goes

    if calls := calls_among(run.results):
        shown = rows(calls, MOST_ROWS)
        numbers = (Column(title, figures=True) for title in ("total", "share", "calls", "each"))
        print_table((VERDICT, *numbers, CASE), map(_cells, shown), always_titled=True)
        if hidden := len(calls) - len(shown):
            say(f"and {hidden:,} more, none with a finding")
        explain(plain_signs(f"\n{where_time_goes(calls)}\n"))
    print_run(run, rows=False)
