"""The notebook's kernel, found without importing IPython."""

from __future__ import annotations

import sys
from typing import Any


def current_kernel() -> Any:
    """None outside a notebook."""
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None)
