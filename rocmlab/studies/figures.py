"""The figures and lists that the studies take from public threads and from upstream."""

from __future__ import annotations

from functools import cache
from typing import Literal

from rocmlab.knowledge import files
from rocmlab.model.resources import DATA


class Stats(files.Entry):
    source: str
    device: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    method: str
    reported_us: dict[str, float]


class Matrix(files.Entry):
    source: str
    skipped: dict[str, tuple[Literal["rocm", "cuda"], ...]]


class Figures(files.Entry):
    stats: Stats
    matrix: Matrix


@cache
def figures() -> Figures:
    return files.read(DATA / "studies" / "figures.toml", Figures)
