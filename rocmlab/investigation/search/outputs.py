"""Whether a program still prints what it printed without a change."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

TOLERANCE = 0.01  # of a number's size; another kernel rounds differently
LAST_LINES = 20  # that are compared, where the middle of the output was not kept
_NUMBER = r"(?<![\w.])[-+]?(?:\d{1,30}\.\d{0,30}|\.\d{1,30}|\d{1,30})(?:e[-+]?\d{1,3})?(?![\d.])"
# Times, rates and sizes are what a change is meant to change.
_MEASURED = re.compile(
    rf"(?i)\d+:\d\d(:\d\d)?(\.\d+)?|{_NUMBER} ?([mun\xb5]?s|sec\w*|min\w*|[kmg]i?b|fps|\w*/(s|it|sec)\w*)\b"
    rf"|(time|took|elapsed|duration|latency|speed|throughput|mem|second)[^\d,;|]{{0,20}}{_NUMBER}"
)

_Key = tuple[str, int]  # a line without its numbers, and how many like it came before


def _lines(output: str) -> dict[_Key, tuple[str, list[str]]]:
    head, *tail = re.split(r".*\n\[\.\.\. \d+ bytes left out \.\.\.\]\n", output, maxsplit=1)
    lines, seen = {}, Counter[str]()
    for line in (*head.splitlines(), *"".join(tail).splitlines()[-LAST_LINES:]):
        rest = _MEASURED.sub("@", line)
        if form := "".join(re.sub(_NUMBER, "#", rest).split()):
            lines[form, seen[form]] = line.strip()[:200], re.findall(_NUMBER, rest)
            seen[form] += 1
    return lines


def _is_whole(number: str) -> bool:
    return number.lstrip("+-").isdigit()


def _slack(number: str) -> float:
    """A fraction's last printed digit may be rounded the other way."""
    digit = 0 if _is_whole(number) else 1.001 * 10.0 ** min(0, int(Decimal(number).as_tuple().exponent))
    return max(TOLERANCE * abs(float(number)), digit)


class Expected:
    """The lines that every one of several runs printed, and the numbers in them on which those agree."""

    def __init__(self, outputs: Sequence[str]) -> None:
        first, *rest = map(_lines, outputs)
        self._lines = {key: line for key, (line, _) in first.items() if all(key in other for other in rest)}
        self._numbers: dict[_Key, dict[int, str]] = {key: {} for key in self._lines}
        unsteady = len(first) - len(self._lines)
        for key, kept in self._numbers.items():
            for at, (one, *others) in enumerate(zip(*(lines[key][1] for lines in (first, *rest)))):
                if all(abs(float(other) - float(one)) <= _slack(one) / 2 for other in others):
                    kept[at] = one
                else:
                    unsteady += 1
        steady = [number for kept in self._numbers.values() for number in kept.values()]
        # Beside a loss that differs from run to run, whole numbers only count the steps.
        self.numbers = 0 if unsteady and all(map(_is_whole, steady)) else len(steady)

    def complaint(self, output: str) -> str:
        lines = _lines(output)
        for key, expected in self._lines.items():
            if key not in lines:
                return f"it no longer prints {expected!r}"
            line, numbers = lines[key]
            if any(abs(float(numbers[at]) - float(n)) > _slack(n) for at, n in self._numbers[key].items()):
                return f"it printed {line!r} in place of {expected!r}"
        return ""
