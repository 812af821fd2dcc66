"""Unusual things about a case that give it a code path of its own. Findings are grouped by them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from rocmlab.model.case import Case


class Suspect(NamedTuple):
    """An operator's own suspect replaces the generic one that has the same `words`."""

    words: str
    present: Callable[[Case], bool]
    without: Mapping[str, Any]  # the axes that remove it; None drops one
    gradients_only: bool = False  # it explains no other symptom


def on_axis(words: str, name: str, values: tuple[Any, ...], usual: Any) -> Suspect:
    return Suspect(words, lambda case: case.get(name) in values, {name: usual})


def mixed_layouts(*names: str) -> Suspect:
    """`names` are the axes that give another tensor a layout, or `same`."""
    return Suspect(
        "mixed layouts",
        lambda case: any(case.get(name, "same") not in ("same", case.get("layout")) for name in names),
        dict.fromkeys(names, "same"),
    )


CHANNELS_LAST = on_axis("channels innermost", "layout", ("channels_last",), "contiguous")
# For an operator that works channel by channel: N x C input is channels_last, whatever its layout is called.
CHANNELS_LAST_OR_FLAT = CHANNELS_LAST._replace(
    present=lambda case: CHANNELS_LAST.present(case) or len(case.get("shape", ())) == 2
)
