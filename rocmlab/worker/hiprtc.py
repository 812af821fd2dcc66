"""Compile one file with hipRTC, as MIOpen does: `python boot.py hiprtc LIBRARY FILE OPTIONS...`.

The headers in an `include` folder beside the file are handed over with it. It needs neither torch nor a GPU.
It has a process to itself because hipRTC 6.3 crashes on a target that it does not know.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rocmlab.worker.serve import die_quietly


def load_library(path: Path) -> ctypes.CDLL:
    """Load one of ROCm's shared libraries, so that it finds those beside it."""
    die_quietly()
    if sys.platform == "win32":
        os.add_dll_directory(str(path.parent))
        # hipRTC loads its compiler later, with a call that looks at PATH alone.
        os.environ["PATH"] = str(path.parent) + os.pathsep + os.environ.get("PATH", "")
    return ctypes.CDLL(str(path))


def exit_with(output: bytes, status: int) -> NoReturn:
    """Print `output`, and end the process at once."""
    sys.stdout.buffer.write(output)
    sys.stdout.flush()
    os._exit(status)  # a GPU runtime can hang in its exit handlers


def _strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)


def main(path: str, file: str, *options: str) -> None:
    """Compile `file`, print the log, and exit with 1 if that failed."""
    try:
        hiprtc = load_library(Path(path))
        hiprtc.hiprtcGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        sys.exit(f"hipRTC cannot be loaded: {error}")
    source, program = Path(file), ctypes.c_void_p()
    headers = sorted(source.parent.glob("include/*"))
    texts, names = (
        _strings([header.read_bytes() for header in headers]),
        _strings([header.name.encode() for header in headers]),
    )
    status = hiprtc.hiprtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), len(headers), texts, names
    )
    size = ctypes.c_size_t()
    if not status:
        status = hiprtc.hiprtcCompileProgram(program, len(options), _strings([*map(os.fsencode, options)]))
        hiprtc.hiprtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        hiprtc.hiprtcGetProgramLog(program, log)
    verdict = b"hiprtcCompileProgram: %s (%d)\n" % (hiprtc.hiprtcGetErrorString(status), status)
    exit_with(log.value + verdict, 1 if status else 0)
