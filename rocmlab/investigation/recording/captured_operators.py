"""Which calls capture records. The command's help reads this, so it imports little."""

from __future__ import annotations

from rocmlab.model.words import listed
from rocmlab.ops import operators


def watched(conjunction: str) -> str:
    return listed((op.watches.title for op in operators().values() if op.watches), conjunction)
