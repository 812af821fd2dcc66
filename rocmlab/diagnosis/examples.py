"""Example logs, written for this project in the wording of the real tools."""

from __future__ import annotations

from pathlib import Path

from rocmlab.model.errors import unknown_name
from rocmlab.model.resources import DATA


def examples() -> dict[str, Path]:
    return {path.stem: path for path in sorted((DATA / "examples").glob("*.log"))}


def example(name: str) -> Path:
    if name not in examples():
        raise unknown_name("example", name, examples())
    return examples()[name]
