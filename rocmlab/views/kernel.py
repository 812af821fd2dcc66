"""The notebook's kernel, found without importing IPython."""

from __future__ import annotations

import sys
from typing import Any


def current_kernel() -> Any:
    """Return the kernel that this code runs in, or None outside a notebook."""
    ipython = sys.modules.get("IPython")
    if ipython is None:
        return None
    return getattr(ipython.get_ipython(), "kernel", None)
