"""How the lab and a worker talk: one JSON object a line, and a mark that ends each request's log."""

from __future__ import annotations

import json
import os
from typing import Any

# A start-up hook or a wrapper script may print before the worker owns its standard output.
PREFIX = b"@rocmlab "
END_OF_LOG = b"\0rocmlab: end of log\0"

# In a worker, the descriptors of its requests and its replies. It is empty in any other process.
channel: list[int] = []


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data`, which a pipe may take in parts."""
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def send(fd: int, **message: Any) -> None:
    """Write one message, on a line of its own."""
    write_all(fd, b"\n" + PREFIX + json.dumps(message).encode() + b"\n")
