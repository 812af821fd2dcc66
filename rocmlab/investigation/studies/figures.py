"""The figures and lists that the studies take from public threads and from upstream."""

from __future__ import annotations

from functools import cache
from typing import Literal

from rocmlab.engine import knowledge
from rocmlab.model.resources import DATA


class Stats(knowledge.Entry):
    source: str
    device: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    method: str
    reported_us: dict[str, float]


class Matrix(knowledge.Entry):
    source: str
    skipped: dict[str, tuple[Literal["rocm", "cuda"], ...]]


class Figures(knowledge.Entry):
    stats: Stats
    matrix: Matrix


@cache
def figures() -> Figures:
    return knowledge.read(DATA / "studies" / "figures.toml", Figures)
