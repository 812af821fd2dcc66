"""AMD GPUs: from a product's name to its gfx target, and what kind of GPU a target is."""

from __future__ import annotations

import re
from functools import cache

from pydantic import Field

from rocmlab.knowledge.files import Entry, read
from rocmlab.model.resources import DATA

# Strict enough to need no word boundary, which a log pasted without its line breaks has lost.
GFX = r"gfx(?:1[0-3][0-9]{2}|[6-9][0-9][0-9ac])"
_SHORT_NAME = re.compile(r"^rx(?=\d{4}(?:xt|gre))")  # people write "7900 XTX" without the "RX"


class Gpu(Entry):
    gfx: str = Field(pattern=f"^{GFX}$")
    generation: str
    extras: tuple[str, ...] = ()
    integrated: bool = False
    override: str | None = None
    products: tuple[str, ...]


class _Table(Entry):
    sources: tuple[str, ...]
    gpus: tuple[Gpu, ...]


@cache
def _table() -> dict[str, Gpu]:
    return {entry.gfx: entry for entry in read(DATA / "gpus.toml", _Table).gpus}


def gpu(gfx: str) -> Gpu | None:
    """The entry for a target, which may carry features as in `gfx90a:sramecc+:xnack-`."""
    return _table().get(gfx.partition(":")[0].lower())


def is_integrated(gfx: str) -> bool:
    entry = gpu(gfx)
    return entry is not None and entry.integrated


def generation(gfx: str) -> str | None:
    entry = gpu(gfx)
    return entry.generation if entry else None


@cache
def product_names() -> dict[str, str]:
    """Each product's name, in lower case without spaces, and its target."""
    names = {name.lower().replace(" ", ""): g.gfx for g in _table().values() for name in g.products}
    return names | {_SHORT_NAME.sub("", name): gfx for name, gfx in names.items()}


@cache
def _products() -> re.Pattern[str]:
    # A hard wrap may fall between any two letters. "MI300+" is a requirement in a message, not a GPU,
    # and "8xMI300X" is eight of them.
    names = (r"[\s_-]{0,3}".join(name) for name in sorted(product_names(), key=len, reverse=True))
    return re.compile(rf"(?:(?<![a-z0-9])|(?<=\dx))(?<!s\n)({'|'.join(names)})(?![a-z0-9]|(?<=\d)\+)")


def gfx_in(text: str) -> list[str]:
    """The targets of the products that `text` names, in order."""
    plain = re.sub(r"\(tm\)|™", "", text.lower())
    found = (re.sub(r"[\s_-]", "", name) for name in _products().findall(plain))
    return list(dict.fromkeys(product_names()[name] for name in found))


def gfx_of(product: str) -> str | None:
    """`AMD Radeon RX 9060 XT` gives `gfx1200`."""
    return next(iter(gfx_in(product)), None)


def gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def can_pose(real: str, override: str) -> bool:
    """Whether this value of HSA_OVERRIDE_GFX_VERSION keeps a GPU within its own instruction set."""
    posing, entry = gfx_name(*map(int, override.split("."))), gpu(real)
    if posing == real or (entry and override == entry.override):
        return True
    other = gpu(posing)
    return bool(
        entry and other and entry.generation == other.generation and {*other.extras} <= {*entry.extras}
    )
