"""Bringing what an earlier release stored up to date. Only the reader of run files calls this.

Each step works out, from what a file has, a fact that results carry today. So no other code asks how old a
result is. When results gain a field that readers rely on, add its step here.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rocmlab.model.result import Check, Result

# The wording of stored files. It stays as it is when today's messages are reworded.
_STORED_LIMIT = re.compile(r"after (\d+(?:\.\d+)?) s\b")


def upgrade(result: Result) -> Result:
    """Return a stored result with the fields that its release did not write yet."""
    return _with_time_limit(_with_ceilings(result))


def planned_count(header: Mapping[str, Any], finished: int, running: int) -> int:
    """Return how many cases a file planned.

    The first release did not say. Its run is taken to have planned the cases that had finished or begun.
    """
    return int(header.get("planned", finished + running))


def _with_ceilings(result: Result) -> Result:
    """Give the failed checks of the first release a `ceiling`, which a repro script needs.

    Its wrong results are those without an impact. Their impact stays empty, since nothing tells it.
    """
    if result.verdict != "wrong" or result.impact:
        return result
    return replace(result, checks=tuple(map(_with_ceiling, result.checks)))


def _with_ceiling(check: Check) -> Check:
    """Put the ceiling midway between the worst element's budget and its error, since no more is known."""
    if check.passed or check.ceiling or check.at is not None or not check.budget or not check.error:
        return check
    product = check.budget * check.error
    if not 0 < product < 1e300:  # the file is damaged
        return check
    return replace(check, ceiling=math.sqrt(product))


def _with_time_limit(result: Result) -> Result:
    """Give a call that timed out the limit that it missed, which earlier releases had only in the message."""
    if result.verdict != "timeout" or result.limit_s is not None or result.case.is_script:
        return result
    if match := _STORED_LIMIT.search(result.message):
        return replace(result, limit_s=float(match[1]))
    return result
