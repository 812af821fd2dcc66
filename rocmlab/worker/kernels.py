"""Copy kernels' sources out of MIOpen: `python boot.py kernels LIBRARY FOLDER FILES...`.

FOLDER gets each of the files that the library exports, and FOLDER/include the headers that they need.
"""

from __future__ import annotations

import ctypes
import re
import sys
from pathlib import Path

from rocmlab.worker.hiprtc import exit_with, load_library

_INCLUDE = re.compile(rb'(?m)^\s*#\s*include\s*["<](\w+\.h(?:pp)?)[">]')


def _copy_source(miopen: ctypes.CDLL, file: Path, headers: Path) -> None:
    """Write the source that MIOpen has under a file's name, if any, and the headers that it includes.

    The symbol leaves out the extension, so `name.cl` answers for `name.cpp`.
    """
    symbol = f"MIOPEN_KERNEL_{file.stem.upper()}" + ("_INCLUDE" if file.parent == headers else "")
    try:
        size = ctypes.c_size_t.in_dll(miopen, f"{symbol}_SIZE").value
        text = (ctypes.c_char * size).in_dll(miopen, symbol).value
    except ValueError:
        return
    file.write_bytes(text)
    for name in _INCLUDE.findall(text):
        if not (header := headers / name.decode()).exists():
            _copy_source(miopen, header, headers)


def main(path: str, folder: str, *files: str) -> None:
    try:
        miopen = load_library(Path(path))
    except OSError as error:
        sys.exit(str(error))
    headers = Path(folder, "include")
    headers.mkdir(parents=True)
    for file in files:
        _copy_source(miopen, Path(folder, file), headers)
    exit_with(b"", 0)
