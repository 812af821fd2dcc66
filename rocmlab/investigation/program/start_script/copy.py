"""A copy of a start script that works from another folder, and starts its program in another way.

All its other lines stay as they are, byte for byte.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rocmlab.investigation.program.start_script.bash_syntax import parse_bash
from rocmlab.investigation.program.start_script.batch_variables import modified
from rocmlab.investigation.program.start_script.records import ScriptCommand, StartScript
from rocmlab.investigation.program.start_script.script_text import line_end, script_text, with_edits
from rocmlab.model import shell
from rocmlab.model.case import Env
from rocmlab.model.read_only import command_name

Edit = tuple[int, int, str]
OWN_ARGUMENTS = "\0arguments"  # among the words of a command, it stands for those that the copy is given
_OF_BASH_ITSELF = ("exec", "time", "command")  # so they must stay before `env`
_TAKE_A_LINE = ("eval", "bash", "sh", "cmd", "start")  # their words are not the program's


@dataclass(frozen=True)
class NewStart:
    """How a copy is to start the program."""

    words: Sequence[str]  # the whole command
    env: Env  # all that is set for it, by the script too
    # If the script's own line can be kept, these are all that changes. Else `can_keep_line` is False.
    can_keep_line: bool
    variables: Env
    added: Sequence[str]
    fixed_py: str  # it takes the place of the script, the module or the command


class _BashCopy:
    """Writes the new parts of a copy for bash."""

    def __init__(self, script: StartScript, place: Path, text: str) -> None:
        self.script, self.place, self.text = script, place, text

    def word(self, word: str) -> str:
        return '"$@"' if word == OWN_ARGUMENTS else os.fsencode(shlex.quote(word)).decode("latin-1")

    def setting_up(self, env: Env, now: Env, folder: Path | None) -> str:
        """Return what stands before a command to give it these variables, and perhaps this folder."""
        words = ["-C", self.word(str(folder))] if folder else []
        words += [f"-u {name}" for name, value in env.items() if value is None]
        for name, value in env.items():
            if value is not None:
                pieces = value.split(now[name]) if now.get(name) and name.endswith("PATH") else [value]
                words.append(f"{name}=" + f'"${name}"'.join(piece and self.word(piece) for piece in pieces))
        return f"env {' '.join(words)} " if words else ""

    def own_names(self) -> list[Edit]:
        """Return the edits with which the copy takes itself for the original."""
        return [(*span, "ORIGINAL_SCRIPT") for span in parse_bash(self.script.path, self.text).own_names]

    def head(self, about: str, first_on_path: str) -> Edit:
        """Return the edit that adds the copy's first lines, which stand after any #! line."""
        lines = [f"# {about}", f"ORIGINAL_SCRIPT={self.word(str(self.script.path))}"]
        lines.append(f"cd {self.word(str(self.script.folder))}")
        if first_on_path:
            lines.append(f'export PATH={self.word(first_on_path)}:"$PATH"')
        at = self.text.find("\n") + 1 if self.text.startswith("#!") else 0
        if not at:
            lines.insert(0, "#!/usr/bin/env bash")
        return at, at, "\n".join(lines) + "\n"


class _BatchCopy(_BashCopy):
    """Writes the new parts of a copy for cmd.

    cmd reads a file in the console's code page. So each text beyond ASCII is put into a variable at the
    top, where the copy changes to UTF-8 for a moment.
    """

    def __init__(self, script: StartScript, place: Path, text: str) -> None:
        super().__init__(script, place, text)
        self._texts: dict[str, str] = {}  # the variable for each

    def _ascii(self, text: str) -> str:
        """Return a text as it is written inside quotes."""
        home = os.path.join(self.script.path.parent, "")  # noqa: PTH118
        if text.isascii() and "!" not in text:
            return text.replace("%", "%%")
        if text != home and text.startswith(home) and text[len(home) :].isascii():
            return self._ascii(home) + self._ascii(text[len(home) :])
        return f"%{self._texts.setdefault(text, f'FIXED_TEXT_{len(self._texts) + 1}')}%"

    def word(self, word: str) -> str:
        if word == OWN_ARGUMENTS:
            return "%*"
        if re.fullmatch(r"[\w.:\\/-]+", word, re.ASCII):
            return word
        return shell.quote(word, "bat") if word.isascii() else f'"{self._ascii(word)}"'

    def setting_up(self, env: Env, now: Env, folder: Path | None) -> str:
        commands = [f"cd /d {self.word(str(folder))}"] if folder else []
        for name, value in env.items():
            old = now.get(name) if name.endswith("PATH") else None
            pieces = (value or "").split(old) if old else [value or ""]
            if value and value[0] == value[-1] == '"':  # more quotes would leave it outside of any
                commands.append(f'(set {name}="{self._ascii(value[1:-1])}")')
                continue
            commands.append(f'set "{name}={f"%{name}%".join(map(self._ascii, pieces))}"')
        return "".join(f"{command} & " for command in commands)

    def own_names(self) -> list[Edit]:
        path, edits = self.script.path, []
        for found in re.finditer(r"(?i)%%|%~([fdpnx]*)0", self.text):
            if found[0] != "%%":
                edits.append((*found.span(), self._ascii(modified(str(path), found[1], path.parent))))
        return edits

    def _assignment(self, text: str, name: str) -> str:
        """Return the line that sets a variable. A path that is ASCII from the copy's folder needs no more."""
        with suppress(ValueError):  # it is on another drive
            nearby = os.path.relpath(text, self.place.parent)
            if Path(text).is_absolute() and nearby.isascii() and ";" not in text:
                end = os.sep if text.endswith(os.sep) else ""
                return f'@set "{name}=%~dp0{nearby.replace("%", "%%")}{end}"'
        return f"@{shell.assignment(name, text, 'bat')}"

    def head(self, about: str, first_on_path: str) -> Edit:
        last = [f"@cd /d {self.word(str(self.script.folder))}"]
        if first_on_path:
            last.append(f'@set "PATH={self._ascii(first_on_path)};%PATH%"')
        lines = [self._assignment(text, name) for text, name in self._texts.items()]
        if not "".join(lines).isascii():
            remember = "@for /f \"tokens=2 delims=:.\" %%p in ('chcp') do @set FIXED_PAGE=%%p"
            lines = [remember, "@chcp 65001 >nul", *lines, "@chcp %FIXED_PAGE% >nul"]
        text = "".join(f"{line}\n" for line in (f"@rem {about}", "@setlocal", *lines, *last))
        return 0, 0, text.encode().decode("latin-1").replace("\n", line_end(self.text) or "\r\n")


def _target_span(script: StartScript, words: Sequence[str]) -> tuple[int, int] | None:
    """Return the first and the last of a line's words that name the program, if they do so plainly."""
    start, names = script.start, [command_name(word.strip("\"'")) for word in words]
    if not (start.command or command_name(start.origin.words[0]).startswith("python")):
        return None
    at = names.index(start.name.lower()) if start.name.lower() in names else -1
    if at < 0 or (start.module and words[at - 1] != "-m"):
        return None
    return at - bool(start.module), at


def _start_edits(copy: _BashCopy, line: ScriptCommand, new: NewStart) -> list[Edit]:
    """Return the edits to the line that leads to the program. It is kept if it can be, and else replaced."""
    start, spans = copy.script.start, line.place.words
    words = [copy.text[slice(*span)] for span in spans]
    begin, end = spans[words[0] in _OF_BASH_ITSELF][0], spans[-1][1]
    target = _target_span(copy.script, words)
    is_plain = line.place == start.origin.place and line.env == start.origin.env and not start.through
    is_plain = is_plain and command_name(words[0]) not in _TAKE_A_LINE
    if not (new.can_keep_line and is_plain and (target or not new.fixed_py)):
        env = {name: value for name, value in new.env.items() if line.env.get(name) != value}
        folder = start.origin.folder if start.origin.folder != line.folder else None
        return [(begin, end, copy.setting_up(env, line.env, folder) + " ".join(map(copy.word, new.words)))]
    edits = [(begin, begin, copy.setting_up(new.variables, {}, None))]
    edits.append((end, end, "".join(f" {copy.word(word)}" for word in new.added)))
    if target and new.fixed_py:
        instead = [new.words[0], new.fixed_py] if start.command else [new.fixed_py]
        edits.append((spans[target[0]][0], spans[target[1]][1], " ".join(map(copy.word, instead))))
    return edits


def copy_of(script: StartScript, place: Path, new: NewStart) -> bytes:
    """Return a copy of a start script, to be written at `place`."""
    text = script_text(script.path)
    copy = (_BatchCopy if script.is_batch else _BashCopy)(script, place, text)
    edits = [*_start_edits(copy, script.own_line, new), *copy.own_names()]
    about = (
        "A copy of your start script, with the workaround that rocmlab found. To undo it, delete this file."
    )
    edited = with_edits(text, [copy.head(about, script.first_on_path), *edits])
    return (edited if script.is_batch else edited.replace("\r\n", "\n")).encode("latin-1")
