"""A process's exit status in words."""

from __future__ import annotations

import signal
import sys

_SIGNALS = {
    "SIGSEGV": "segmentation fault",
    "SIGABRT": "aborted",
    "SIGBUS": "bus error",
    "SIGILL": "illegal instruction",
    "SIGFPE": "arithmetic fault",
    "SIGKILL": "killed, perhaps for want of memory",
}
_SENT_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")  # no fault in a process raises these
_WINDOWS = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "a DLL was not found",
    0xC0000139: "a DLL lacks an entry point",
    0xC0000374: "heap corruption",
    0xC0000409: "aborted, or a stack buffer overrun",
}


def died_of(status: int) -> tuple[str, str] | None:
    """Return the signal or the Windows exception, and its meaning if that is known.

    It is None for a plain exit.
    """
    if -128 < status < 0:
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return name, _SIGNALS.get(name, "")
    code = status & 0xFFFFFFFF  # Windows reports the same code signed or unsigned
    return (f"0x{code:08X}", _WINDOWS.get(code, "")) if code >= 0x80000000 else None


def how_it_ended(status: int | None) -> str:
    """Return words that follow the name of a process."""
    if status is None:
        return "disappeared"
    if cause := died_of(status):
        name, meaning = cause
        return f"died of {name} ({meaning})" if meaning else f"died of {name}"
    return f"exited with status {status}"


def describe_exit(status: int | None) -> str:
    """Return a clause such as "the process exited with status 3"."""
    return f"the process {how_it_ended(status)}"


def was_killed(status: int | None, output: str) -> bool:
    """Return whether something else ended the process.

    Windows shows only the status that the killer chose.
    """
    if status is None or (sys.platform == "win32" and status in (1, signal.SIGTERM) and not output.strip()):
        return True
    cause = died_of(status)
    return cause is not None and cause[0] in _SENT_SIGNALS


def has_crashed(status: int | None, stderr: str) -> bool:
    """Return whether Python died, rather than exited. On Windows an abort exits with a plain 3."""
    aborted = status == 3 and "Fatal Python error: Aborted" in stderr
    return aborted or status is None or died_of(status) is not None


def is_not_found(status: int | None, output: str) -> bool:
    """Return whether a shell has ended so because it could not find or start the command."""
    return status in (126, 127, 9009) or "is not recognized as an internal" in output
