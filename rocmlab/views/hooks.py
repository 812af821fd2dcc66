"""Where the rooms above views add to what a notebook shows. It imports nothing, so that adding is quick."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Each is called with a `View` that has a headline, before it is shown. The lab adds its Share button here.
before_display: list[Callable[[Any], None]] = []
