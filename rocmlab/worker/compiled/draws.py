"""The random numbers that a compiled graph drew, for a repeat of its call."""

from __future__ import annotations

from typing import Any

from rocmlab.ops.aten.traits import Traits


class CompiledDraws:
    def as_compiled(self, traits: Traits, arguments: dict[str, Any], shadows: Any) -> Any:
        return None
