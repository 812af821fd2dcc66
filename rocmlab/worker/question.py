"""Run Python code that a start script asks for a value, such as the GPU's name, and let it change nothing.

It is ended at its first attempt to write, to use the network, or to start anything that might.
"""

from __future__ import annotations

import os
import shlex
import sys
from typing import Any

from rocmlab.model.read_only import is_read_only
from rocmlab.worker.launch import run_as_main

REFUSED = 97  # its exit status then
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = (
    *(
        f"os.{name}"
        for name in ("remove", "rename", "mkdir", "rmdir", "truncate", "link", "symlink", "utime")
    ),
    *(f"os.{name}" for name in ("chmod", "chown", "system", "exec", "spawn", "startfile", "kill", "fork")),
    *(f"socket.{name}" for name in ("connect", "getaddrinfo", "gethostbyname", "sendto")),
    *("shutil.", "webbrowser.", "sqlite3.", "winreg.Set", "winreg.Delete", "winreg.Create", "builtins.input"),
)


def _is_harmless(command: Any) -> bool:
    if isinstance(command, str):  # as on Windows
        command = [word.strip('"') for word in shlex.split(command, posix=False)]
    return is_read_only([os.fsdecode(word) for word in command])


def main(*words: str) -> None:
    """Run what would follow `python`. A script that imports torch is no question, but the program itself."""

    def refuse_changes(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            is_refused = arguments[2] & _WRITING and not isinstance(arguments[0], int)
            is_refused = is_refused and arguments[0] != os.devnull
        elif event in ("subprocess.Popen", "os.posix_spawn"):
            is_refused = not _is_harmless(arguments[1])
        elif event == "import":
            is_refused = arguments[0] == "torch" and words[0] != "-c"
        else:
            is_refused = event.startswith(_CHANGES)
        if is_refused:
            os._exit(REFUSED)

    sys.addaudithook(refuse_changes)
    run_as_main(list(words))
