"""What several entries of `data/` have in common: the lists of `lists.toml` and the steps of `steps.toml`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from rocmlab.knowledge.files import Entry, read
from rocmlab.model.errors import unknown_name
from rocmlab.model.resources import DATA

_NAME = re.compile(r"@([a-z][a-z0-9-]*)")
_CHOICE = re.compile(rf"(?<=[{{|]){_NAME.pattern}(?=[|}}])")


class _Lists(Entry):
    lists: dict[str, tuple[str, ...]]


class _Steps(Entry):
    steps: dict[str, dict[str, Any]]


@cache
def _lists() -> dict[str, tuple[str, ...]]:
    return read(DATA / "lists.toml", _Lists).lists


@cache
def _steps() -> dict[str, dict[str, Any]]:
    return read(DATA / "steps.toml", _Steps).steps


def _members(name: str, within: tuple[str, ...]) -> Iterator[str]:
    if name not in _lists():
        raise ValueError(str(unknown_name("list", name, _lists())))
    if name in within:
        raise ValueError(f"the list {name} contains itself")
    return _expand(_lists()[name], (*within, name))


def _expand(items: Iterable[str], within: tuple[str, ...]) -> Iterator[str]:
    for item in items:
        if name := _NAME.fullmatch(item):
            yield from _members(name[1], within)
        else:
            yield _CHOICE.sub(lambda choice: "|".join(_members(choice[1], within)), item)


def expanded(items: Any) -> Any:
    """An item `@name` becomes that list's items, and `{@name}` a choice among them."""
    if isinstance(items, (list, tuple)) and all(isinstance(item, str) for item in items):
        return tuple(_expand(items, ()))
    return items  # for the schema to refuse


def completed(step: Any) -> Any:
    """A step with `use = "name"` takes the keys that it lacks from that shared step."""
    if not isinstance(step, dict) or "use" not in step:
        return step
    own = dict(step)
    name = str(own.pop("use"))
    if name not in _steps():
        raise ValueError(str(unknown_name("step", name, _steps())))
    return {**_steps()[name], **own}
