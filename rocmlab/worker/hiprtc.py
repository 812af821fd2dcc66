"""Compile one file with hipRTC, as MIOpen does: `python boot.py hiprtc LIBRARY FILE OPTIONS...`.

The headers in an `include` folder beside the file are handed over with it. It needs neither torch nor a GPU.
It has a process to itself because hipRTC 6.3 crashes on a target that it does not know.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rocmlab.worker.serve import die_quietly


def load(path: Path) -> ctypes.CDLL:
    die_quietly()
    if sys.platform == "win32":
        os.add_dll_directory(str(path.parent))
        # hipRTC loads its compiler later, with a call that looks at PATH alone.
        os.environ["PATH"] = str(path.parent) + os.pathsep + os.environ.get("PATH", "")
    return ctypes.CDLL(str(path))


def leave(said: bytes, status: int) -> NoReturn:
    sys.stdout.buffer.write(said)
    sys.stdout.flush()
    os._exit(status)  # a GPU runtime can hang in its exit handlers


def _strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)


def _fetch(hiprtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    hiprtc[f"hiprtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        hiprtc[f"hiprtcGet{what}"](program, buffer)
    return buffer.raw[: size.value]


def main(path: str, file: str, *options: str) -> None:
    try:
        hiprtc = load(Path(path))
        hiprtc.hiprtcGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        sys.exit(f"hipRTC cannot be loaded: {error}")
    source, program = Path(file), ctypes.c_void_p()
    headers = sorted(source.parent.glob("include/*"))
    texts, names = _strings([h.read_bytes() for h in headers]), _strings([h.name.encode() for h in headers])
    status = hiprtc.hiprtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), len(headers), texts, names
    )
    said = b""
    if not status:
        status = hiprtc.hiprtcCompileProgram(program, len(options), _strings([*map(os.fsencode, options)]))
        said = _fetch(hiprtc, program, "ProgramLog").rstrip(b"\0")
    if not status:
        code = _fetch(hiprtc, program, "Code")
        said += (
            f"Code object: {len(code):,} bytes, SHA-256 {hashlib.sha256(code).hexdigest()[:16]}\n".encode()
        )
    verdict = b"hiprtcCompileProgram: %s (%d)\n" % (hiprtc.hiprtcGetErrorString(status), status)
    leave(said + verdict, 1 if status else 0)
