"""What a panel's sweep and its steps share. They run side by side, and take turns on the device."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from rocmlab.engine.stop import Stopped
from rocmlab.lab.background import Background
from rocmlab.lab.panel.screen import Screen
from rocmlab.lab.widgets.status import Status
from rocmlab.model.errors import told


@dataclass(frozen=True)
class Desk:
    screen: Screen
    background: Background
    lock: AbstractContextManager[Any] = field(default_factory=threading.RLock)  # of the screen and its users


def guarded(status: Status, work: Callable[[], None]) -> bool:
    """A thread has no cell to raise into. Returns whether there was no error."""
    try:
        work()
    except Stopped:
        pass
    except Exception as error:
        status.refuse(told(error))
        return False
    return True
