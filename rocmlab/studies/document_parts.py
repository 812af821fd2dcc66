"""The parts that the studies' documents share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rocmlab.investigation.analysis.groups import by_cause
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.views.blocks import Badge, Block, Inline, Only, Paragraph, Stack, Table, titled
from rocmlab.views.document import Document
from rocmlab.views.phrases import duration
from rocmlab.views.run import run_document_of

MOST_KERNELS = 25
LONGEST_KERNEL_NAME = 90  # what follows is template arguments


def study_document(
    run: RunRecord, headline: str, remarks: Sequence[str], blocks: Sequence[Block]
) -> Document:
    """Return a study's document: a banner, `blocks`, and the findings, which text only lists by cause."""
    return run_document_of(run, headline, remarks, [*blocks, Only(("text",), lambda: _causes(run))])


def _causes(run: RunRecord) -> list[Block]:
    """Return each likely cause, with its first case."""
    causes: list[Block] = []
    for group in by_cause(run):
        first = group.results[0]
        example = Paragraph(_one_line(f"{first.case.label()}: {first.message}"))
        causes.append(Stack([Paragraph(_one_line(group.title)), Stack([example], indented=True)]))
    return causes


def _one_line(text: str) -> str:
    return " ".join(text.split())


def time_of(result: Result | None) -> str:
    """Return a result's median time for a table, or a dash if there is none."""
    return duration(result.latency.median_us) if result and result.latency else "-"


def kernel_us(result: Result) -> float:
    """Return the time that a result's GPU kernels took together, which is 0 if none was traced."""
    return sum(kernel.total_us for kernel in result.kernels)


def variables_of(result: Result) -> str:
    """Return the variables that a result ran under, as text."""
    return result.case.label(result.case.env)


def notes_of(run: RunRecord) -> list[str]:
    """Return the distinct notes of a run's results."""
    return list(dict.fromkeys(note for result in run.results for note in result.notes))


def kernel_table(results: Sequence[Result]) -> Block:
    """Return the GPU kernels that took longest, as evidence of what ran. It is empty if none was traced."""
    times: defaultdict[tuple[str, str, bool], list[float]] = defaultdict(list)
    for result in results:
        for kernel in result.kernels:
            times[kernel.name[:LONGEST_KERNEL_NAME], result.backend, kernel.converts].append(kernel.total_us)
    if not times:
        return Stack([])
    longest = sorted(times.items(), key=lambda item: -sum(item[1]))[:MOST_KERNELS]
    rows: list[list[Inline]] = []
    for (name, backend, converts), durations in longest:
        warning = Badge("layout conversion", "warn") if converts else ""
        rows.append([backend, str(len(durations)), duration(sum(durations)), name, warning])
    caption = ""
    if len(rows) < len(times):
        caption = f"The {len(rows)} longest of {len(times)}; each result has its own."
    return titled("Kernels", Table(("backend", "uses", "time in all", "kernel", ""), rows), caption=caption)
