"""The command to run next, with the program's name where the log gives it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from rocmlab.diagnosis.symptoms.catalog import Command
from rocmlab.model.shell import quote, rocmlab_command
from rocmlab.model.words import is_in_notebook

BLANK = "<your script>"
_FRAME = re.compile(r'File "([^"\n]{1,300})", line \d+,? in (\S+)')
_STACK = re.compile(r"\(most recent call (last|first)\):\n((?:[ \t].*\n|File .*\n|\n)+)")
_STARTED = re.compile(r"\bpython[\d.]{0,5}(?:\.exe)?(?: -[a-zA-Z])* (\S{1,300}\.py)(?!\S)")
_LIBRARY = re.compile(r"-packages|[/\\][Ll]ib(?:64)?[/\\]|__(?:init|main)__|ipykernel")
_SAFE = re.compile(r"[\w./\\][\w .:/\\()+-]*\.py")  # a stranger's log must not run anything when it is pasted
_COMFYUI = re.compile(r"(?i)(?<=comfy)(.*[/\\])execution\.py$")  # which catches the errors of its nodes


def _outermost(text: str) -> Iterable[str]:
    for order, stack in _STACK.findall(text + "\n"):
        frames = _FRAME.findall(stack)[:: 1 if order == "last" else -1]
        for path, function in frames[:1]:
            if function == "<module>":
                yield path
            elif _COMFYUI.search(path):
                yield _COMFYUI.sub(r"\1main.py", path)


def script_in(*texts: str) -> str:
    """The program that a traceback begins in, or that a command started; empty if that is unsafe to print."""
    names = (name for text in texts for name in (*_outermost(text), *_STARTED.findall(text)))
    return next((name for name in names if _SAFE.fullmatch(name) and not _LIBRARY.search(name)), "")


def next_command(command: Command, script: str = "", shell: str = "") -> str:
    """Return the command or the call.

    `script_in` allows only names that cmd's quotes make safe in PowerShell.
    """
    if is_in_notebook():
        given = json.dumps(script or BLANK, ensure_ascii=False) if command == "investigate" else ""
        return f"rocmlab.{command}({given})"
    start = rocmlab_command(command, shell=shell)
    if command == "doctor":
        return start
    return f"{start} {quote(script, 'cmd' if shell == 'powershell' else shell) if script else BLANK}"
