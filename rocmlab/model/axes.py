"""The things that can be varied about an operator call, and how their values are read."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Callable

from rocmlab.model.errors import LabError, unknown_name

_TIMES = "[xX×]"
_BRACKETED = r"[(\[][^()\[\]]*[)\]]"
_SWITCH_WORDS = {
    **dict.fromkeys(("on", "true", "yes", "1"), True),
    **dict.fromkeys(("off", "false", "no", "0"), False),
}
_ALIASES = {
    **{"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "float": "float32"},
    **{"fp64": "float64", "double": "float64", "inference": "eval", "training": "train"},
    **dict.fromkeys(("nchw", "ncdhw", "contiguous_format"), "contiguous"),
    **dict.fromkeys(("nhwc", "ndhwc", "channels_last_3d"), "channels_last"),
}


def parse_switch(name: str, value: object) -> bool:
    """Read on, off or one of their synonyms. Raise LabError for any other word."""
    try:
        return _SWITCH_WORDS[str(value).strip().lower()]
    except KeyError:
        raise LabError(f"{name} must be on or off (true or false), not {value!r}") from None


def _expand_home(path: object) -> str:
    return os.path.expanduser(str(path))  # noqa: PTH111  pathlib would respell the rest


def _is_file(path: str) -> bool:
    return os.path.isfile(_expand_home(path))  # noqa: PTH113  pathlib raises for some names


def _split_paths(text: str) -> list[str]:
    """Split a comma list of paths, any of which may itself hold a comma.

    A comma separates two paths only after an existing file, or after the suffix of a tensor file.
    """
    if _is_file(text):
        return [text]
    paths: list[str] = []
    for part in text.split(","):
        if paths and not (paths[-1].endswith((".safetensors", ".pt", ".pth")) or _is_file(paths[-1])):
            paths[-1] += f",{part}"
        else:
            paths.append(part)
    return paths


@dataclass(frozen=True)
class Axis:
    """One setting of an operator that a sweep can vary, such as the dtype or the shape.

    A `default` of None leaves the axis out of a case until it is given.
    """

    name: str
    help: str
    default: Any
    parse: Callable[[Any], Any]
    choices: tuple[Any, ...] = ()  # all the legal values, where they can be listed
    holds_sizes: bool = False  # one value is itself a sequence, such as a shape
    advanced: bool = False  # the panel keeps it folded away
    separator: str = ","  # stands between several values in one text
    holds_paths: bool = False  # a value is a path, so it may have the separator in it
    gpu_only: bool = False  # it makes no difference on a CPU
    selects_kernels: bool = False  # it asks for other kernels, so a run says if it changed nothing
    # How a ranking words it, with {} for the value. An empty text leaves it out, and None is the usual way.
    ranking_words: str | None = None

    def values(self, given: Any) -> list[Any]:
        """Read one value, a list of them, or a comma list, and return each distinct value once."""
        return list(dict.fromkeys(self.parse(item) for item in self._split(given)))

    @property
    def _is_one_per_dimension(self) -> bool:
        """Whether a flat list of numbers is one value: `16,3,8,8` is one shape, but `1,2` is two paddings."""
        return self.name in ("shape", "strides")

    def _split_text(self, text: str) -> list[str]:
        if self.holds_paths:
            return _split_paths(text)
        if not self.holds_sizes:
            return text.split(self.separator)
        if bracketed := re.findall(_BRACKETED, text):
            has_other_text = re.sub(rf"{_BRACKETED}|[,\s]", "", text)
            return [text] if has_other_text else bracketed
        if self._is_one_per_dimension and not re.search(_TIMES, text):
            return [text]
        return text.split(",")

    def _split(self, given: Any) -> list[Any]:
        """Return the separate values in what a user gave, still unparsed."""
        if isinstance(given, str):
            return self._split_text(given)
        if not isinstance(given, Iterable):
            return [given]
        items = list(given)
        if not items:
            raise LabError(f"{self.name} needs at least one value")
        is_flat = not any(isinstance(item, Iterable) for item in items)
        if self.holds_sizes and is_flat and (isinstance(given, tuple) or self._is_one_per_dimension):
            return [given]
        return [part for item in items for part in self._split(item)]


def choice(name: str, help: str, *choices: str, optional: bool = False, advanced: bool = False) -> Axis:
    """Return an axis that takes one of `choices`. The first is the default, unless it is `optional`."""

    def parse(value: Any) -> str:
        word = str(value).strip().removeprefix("torch.")
        for candidate in (word, word.lower(), _ALIASES.get(word.lower())):
            if candidate in choices:
                return candidate
        raise unknown_name(name, word, choices)

    return Axis(name, help, None if optional else choices[0], parse, choices, advanced=advanced)


def switch(name: str, help: str, default: bool, advanced: bool = False) -> Axis:
    """Return an axis that is on or off."""
    return Axis(name, help, default, lambda v: parse_switch(name, v), (True, False), advanced=advanced)


def _parse_whole_number(name: str, value: Any, least: int) -> int:
    try:
        parsed = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise LabError(f"{name} needs whole numbers, not {value!r}") from None
    if not least <= parsed < 2**63:
        raise LabError(f"{name} needs numbers from {least} to 2**63, not {parsed}")
    return parsed


def whole_number(name: str, help: str, default: int | None, least: int = 1, advanced: bool = True) -> Axis:
    """Return an axis that takes a whole number of at least `least`."""
    return Axis(name, help, default, lambda value: _parse_whole_number(name, value, least), advanced=advanced)


def real_number(name: str, help: str, default: float | None, least: float = -math.inf) -> Axis:
    """Return an axis that takes a finite number of at least `least`."""

    def parse(value: Any) -> float:
        try:
            parsed = float(value)
        except (TypeError, ValueError):
            raise LabError(f"{name} must be a number, not {value!r}") from None
        if not math.isfinite(parsed) or parsed < least:
            raise LabError(f"{name} must be a finite number of at least {least:g}, not {value!r}")
        return parsed

    return Axis(name, help, default, parse, advanced=True)


def sizes(
    name: str, help: str, default: tuple[int, ...] | None, least: int = 1, advanced: bool = False
) -> Axis:
    """Return an axis whose value is one or more whole numbers: `3`, `20x100x35x45` or a tuple."""

    def parse(value: Any) -> tuple[int, ...]:
        if isinstance(value, str):
            parts: Iterable[Any] = re.split(
                rf"\s*(?:{_TIMES}|,)\s*", value.strip().strip("()[]").rstrip(", ")
            )
        else:
            parts = value if isinstance(value, Iterable) else [value]
        return tuple(_parse_whole_number(f"{name} {value!r}", part, least) for part in parts)

    return Axis(name, help, default, parse, holds_sizes=True, advanced=advanced)


def file_path(name: str, help: str) -> Axis:
    """Return an axis that takes the path of a file."""
    return Axis(name, help, None, _expand_home, advanced=True, holds_paths=True)
