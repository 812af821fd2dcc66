"""The figures and lists that the studies take from public threads and from upstream."""

from __future__ import annotations

from functools import cache
from typing import Literal

from rocmlab.knowledge import files
from rocmlab.model.resources import DATA


class ReportedStats(files.DataEntry):
    """The times that a public thread gives for batch_norm_stats, and how they were taken."""

    source: str
    device: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    method: str
    reported_us: dict[str, float]


class UpstreamMatrix(files.DataEntry):
    """Which of its batch norm tests upstream skips, and on which kinds of GPU."""

    source: str
    skipped: dict[str, tuple[Literal["rocm", "cuda"], ...]]


class ReportedFigures(files.DataEntry):
    """All of data/studies/figures.toml."""

    stats: ReportedStats
    matrix: UpstreamMatrix


@cache
def reported_figures() -> ReportedFigures:
    return files.read(DATA / "studies" / "figures.toml", ReportedFigures)
