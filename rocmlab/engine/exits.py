"""A process's exit status in words."""

from __future__ import annotations

import signal

_SIGNALS = {
    "SIGSEGV": "segmentation fault",
    "SIGABRT": "aborted",
    "SIGBUS": "bus error",
    "SIGILL": "illegal instruction",
    "SIGFPE": "arithmetic fault",
    "SIGKILL": "killed, perhaps for want of memory",
}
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


def describe_exit(status: int | None) -> str:
    if status is None:
        return "the process disappeared"
    if -128 < status < 0:
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        return f"the process died of {name}" + (f" ({_SIGNALS[name]})" if name in _SIGNALS else "")
    code = status & 0xFFFFFFFF  # Windows reports the same code signed or unsigned
    if code >= 0x80000000:
        return f"the process died of 0x{code:08X}" + (f" ({_WINDOWS[code]})" if code in _WINDOWS else "")
    return f"the process exited with status {status}"


def crashed(status: int | None, stderr: str) -> bool:
    """Whether Python died, rather than exited. On Windows an abort exits with a plain 3."""
    aborted = status == 3 and "Fatal Python error: Aborted" in stderr
    return aborted or not describe_exit(status).startswith("the process exited")
