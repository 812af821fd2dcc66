"""Numbers, times, sizes and names of operators, in words."""

from __future__ import annotations

import re

from rocmlab.ops import operators


def count(number: int, noun: str) -> str:
    """Return a number with its noun, in the plural unless it is 1."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def as_sentence(text: str) -> str:
    """Return text that ends with one full stop."""
    return text.rstrip(".: ") + "."


def duration(microseconds: float) -> str:
    """Return a time with its unit, to three digits, which is as many as the noise allows."""
    for limit, scale, unit in (999.5, 1, "µs"), (999.5e3, 1e3, "ms"):
        if microseconds < limit:
            return f"{microseconds / scale:.3g} {unit}"
    return f"{microseconds / 1e6:.3g} s"


def duration_of_seconds(seconds: float) -> str:
    return duration(seconds * 1e6)


def magnitude(value: float) -> str:
    """Return a tensor's value: whole from a hundred to a billion, and else to three digits."""
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def two_digits(ratio: float) -> str:
    """Return a ratio rounded to two digits, without an exponent where none is needed."""
    return f"{float(f'{ratio:.2g}'):g}"


def op_name(op: str) -> str:
    """Return what a sentence calls an operator: the start of its title, if it has one."""
    if not (named := operators().get(op)):
        return op
    title = re.split("[,:]", named.title)[0]
    is_acronym = title[1:2].isupper()
    return title if is_acronym else title[0].lower() + title[1:]
