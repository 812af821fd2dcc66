# TEMPORARY: ending.py and run_end.py drop OpenCall, RunEnd.call and journals.cases; then this file goes.
from __future__ import annotations


class OpenCall:
    began = 0.0


class NoCases:
    def __init__(self) -> None:
        self.open_calls: dict[int, OpenCall] = {}
        self.raised: dict[str, OpenCall] = {}
