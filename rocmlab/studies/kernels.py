"""Evidence of what ran: the GPU kernels of a whole study, by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rocmlab.model.result import Result
from rocmlab.views.document import Badge, Cell, Table
from rocmlab.views.summary import micros

MOST_KERNELS = 25
NAME_LIMIT = 90  # what follows is template arguments


def kernel_tables(results: Sequence[Result]) -> list[Table]:
    """One table, or none where nothing was traced."""
    times: defaultdict[tuple[str, str, bool], list[float]] = defaultdict(list)
    for result in results:
        for kernel in result.kernels:
            times[kernel.name[:NAME_LIMIT], result.backend, kernel.converts].append(kernel.total_us)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    rows: list[list[Cell]] = [
        [backend, str(len(us)), micros(sum(us)), name, Badge("layout conversion", "warn") if converts else ""]
        for (name, backend, converts), us in ranked[:MOST_KERNELS]
    ]
    caption = (
        f"The {len(rows)} longest of {len(ranked)}; each result has its own." if ranked[len(rows) :] else ""
    )
    return [Table("Kernels", ("backend", "uses", "time in all", "kernel", ""), rows, caption)] if rows else []
