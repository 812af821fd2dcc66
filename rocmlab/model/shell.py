"""Commands for a person to paste, quoted for the shell that will read them.

A shell is `bash`, `cmd`, `powershell`, or `bat` for a line of a .bat file. Without one, it is this machine's.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from rocmlab.model.embedded import is_embedded, without_user_site

_PLAIN_ON_WINDOWS = re.compile(r"[\w:\\/.=+~-]+")
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'[$`%"\u201c-\u201e]|\\$')  # to cmd or to PowerShell


def local_shell() -> str:
    """Return this machine's shell. Of the two on Windows, only cmd sets PROMPT."""
    if sys.platform != "win32":
        return "bash"
    return "cmd" if "PROMPT" in os.environ else "powershell"


def _powershell_string(text: str) -> str:
    return "'" + re.sub(r"['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def _shell_for(words: Sequence[str]) -> str:
    """Return the shell to quote these for here. cmd's double quotes mostly suit PowerShell too."""
    agree = sys.platform == "win32" and not any(map(_SPECIAL_IN_DOUBLE_QUOTES.search, words))
    return "cmd" if agree else local_shell()


def _quote_for_bash(word: str) -> str:
    home = os.path.expanduser("~/")  # noqa: PTH111  # Path.home raises for a user who has none
    if word.startswith(home) and word != home and shlex.quote(home) == home:
        # A shared page has ~ in place of the home folder, and bash does not expand a quoted ~.
        return home + _quote_for_bash(word.removeprefix(home))
    quoted = shlex.quote(word)
    if quoted != word and re.fullmatch(r"[\w ,.=+'()\[\]-]+", word):
        return f'"{word}"'  # no shell expands such a word, and double quotes suit Windows too
    return quoted


def quote(word: str, shell: str = "") -> str:
    """Quote one word, if it needs that."""
    shell = shell or _shell_for([word])
    if shell == "bash":
        return _quote_for_bash(word)
    if shell != "bat" and _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if shell == "powershell":
        return _powershell_string(word)
    # A program halves the backslashes before a quote. A doubled quote keeps cmd inside the string.
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""')
    return '"' + escaped.replace("%", "%%" if shell == "bat" else '"^%"') + '"'


def _can_pass_through_call(word: str) -> bool:
    """Return whether a word survives `cmd /c call` in PowerShell.

    PowerShell drops the quotes of a word without a space before cmd sees it, and `call` mangles % and ^.
    """
    return bool(_PLAIN_ON_WINDOWS.fullmatch(word)) or (" " in word and not re.search("[%^]", word))


def command(words: Sequence[str | os.PathLike[str]], shell: str = "") -> str:
    """Return the line that runs these words."""
    texts = without_user_site([os.fspath(word) for word in words])
    line = " ".join(quote(text, shell or _shell_for(texts)) for text in texts)
    reader = shell or local_shell()
    if reader == "bash" or shell in ("cmd", "bat") or not line.startswith(('"', "'")):
        return line
    # PowerShell may read this line, and would take one that starts with a quote for a string.
    if line.startswith('"') and all(map(_can_pass_through_call, texts)):
        return f"cmd /c call {line}"  # this suits both cmd and PowerShell
    return f"& {line}" if reader == "powershell" else line


def in_folder(folder: str, line: str, shell: str = "") -> str:
    """Return a line that changes to `folder`, and runs `line` there."""
    shell = shell or local_shell()
    if shell == "powershell":
        return f"cd -LiteralPath {quote(folder, shell)}; {line}"
    return f"cd {'' if shell == 'bash' else '/d '}{quote(folder, shell)} && {line}"


def assignment(name: str, value: str | None, shell: str) -> str:
    """Return the line that sets a variable, or with None unsets it."""
    if shell in ("cmd", "bat"):
        line = f'set "{name}={value or ""}"'
        return line.replace("%", "%%") if shell == "bat" else line
    if shell == "powershell":
        return f"$env:{name} = " + ("$null" if value is None else _powershell_string(value))
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def shortest_name(executable: str) -> str:
    """Return a program's bare name if the PATH leads to that very file, and else its path."""
    if is_embedded(executable):  # only its path shows that it needs -s
        return executable
    path = Path(executable)
    name = path.stem if path.suffix.lower() == ".exe" else path.name
    on_path = shutil.which(name)
    return name if on_path and Path(on_path).absolute() == path.absolute() else executable


def rocmlab_command(*words: str, shell: str = "") -> str:
    """Return the line that runs this rocmlab, which `start.py` installs outside the PATH."""
    if shell and (shell == "bash") != (local_shell() == "bash"):  # it is meant for another machine
        return command(["rocmlab", *words], shell)
    script = shutil.which("rocmlab", path=sysconfig.get_path("scripts"))
    start = [shortest_name(script)] if script else [shortest_name(sys.executable), "-m", "rocmlab"]
    return command([*start, *words], shell)
