"""A program in a real pseudo-terminal, and what its user sees there."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.waiting import until

pty = pytest.importorskip("pty", reason="Windows has none", exc_type=ImportError)

ROCMLAB = (sys.executable, "-m", "rocmlab")
_STYLE = re.compile(r"\x1b\[[\d;]*m")


class Terminal:
    """`streams` replace the terminal as its stdin, stdout or stderr."""

    def __init__(self, command, folder, columns=80, env=(), **streams):
        self._ours, theirs = pty.openpty()
        os.set_blocking(self._ours, False)
        subprocess.run(["stty", "cols", str(columns), "rows", "24"], stdin=theirs, check=True)
        kept = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "NO_COLOR")}
        streams = {**dict.fromkeys(("stdin", "stdout", "stderr"), theirs), **streams}
        env = {**kept, "TERM": "xterm", "PYTHONIOENCODING": "utf-8", **dict(env)}
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            self.process = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
        finally:
            signal.signal(signal.SIGINT, before)
        os.close(theirs)
        self._bytes = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()
        os.close(self._ours)

    @property
    def raw(self):
        with suppress(OSError):  # nothing is waiting, or the program has gone
            while data := os.read(self._ours, 1 << 16):
                self._bytes += data
        return self._bytes.decode(errors="replace")

    @property
    def lines(self):
        """As they look now: what follows a carriage return covers what came before."""
        seen = []
        for line in _STYLE.sub("", self.raw).split("\n"):
            seen.append("")
            for part in line.split("\r"):
                seen[-1] = part + seen[-1][len(part) :]
        return [line.rstrip() for line in seen]

    def shows(self, pattern):
        """Waits until its last line matches."""
        return until(lambda: re.search(pattern, self.lines[-1]))

    def type(self, text):
        os.write(self._ours, text.encode())

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def ends(self):
        until(lambda: (self.raw, self.process.poll())[1] is not None, seconds=200)
        return self.process.returncode
