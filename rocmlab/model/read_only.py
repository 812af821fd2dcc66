"""The commands that only look at a machine. They alone are really run while a start script is read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

_ALWAYS = (
    "arch basename bc cat cut dirname egrep expr fgrep findstr free getconf grep head id ldd ls lscpu lspci "
    "nproc printenv pwd readlink realpath rev rocm_agent_enumerator rocminfo seq stat tr uname wc "
    "whoami hipinfo amdgpu-arch offload-arch lsb_release"
)
# Each of these is safe if all of its arguments, joined by spaces, match.
_ONLY_WITH = {
    "date": r"(-u ?)?(\+.*|-I\w*)?",
    "hostname": r"(-[sfiI])?",
    "ldconfig": r"-p",
    "uniq": r"(-\w+)?",
    "xargs": r"",
    "hipconfig": r"--?[\w-]+",
    "git": r"(-C \S+ )?(rev-parse .*|--version)",
    "nvidia-smi": r"((-L|--(list|query|format)\S*) ?)*",
    "rocm-smi": r"((-i|--(show\w+|csv|json)) ?)*",
    "powershell": r"(?i)(-no\w+ )*(-c\w* )?\(?get-[^;&>|(]*(\|\s*(select|where|sort|format)[^;&>|(]*)*",
}
# And each of these is safe unless its arguments have this.
_UNLESS = {
    "awk": r"system|\||print[^;}]*>|(^| )-[filE]",
    "find": r"-(exec|ok|delete|fprint|fls)",
    "sed": r"(^| )(-\w*[if]|--)|(?<![a-zA-Z\\])[gpiI\d]*[wWe]( |$)(?<!-e )",
    "sort": r"(^| )(-\w*o|--(o|co))",
    "tail": r"(^| )(-\w*[fF]|--f)",
    "wmic": r"(?i)\b(call|create|delete|set)\b|/(output|append|record|node)",
}


def command_name(word: str) -> str:
    """Return the name of a command in lower case, without its folder and the ending that Windows gives it."""
    return re.sub(r"\.(exe|com|bat|cmd)$", "", PureWindowsPath(word).name.lower())


def is_read_only(words: Sequence[str]) -> bool:
    """Return whether a command is known to change nothing, to use no network, and to end by itself."""
    name, arguments = command_name(words[0]), " ".join(words[1:])
    if re.search(r"[/\\]", words[0]) and not PureWindowsPath(words[0]).root:  # the user's own, of that name
        return False
    if name in _ONLY_WITH:
        return bool(re.fullmatch(_ONLY_WITH[name], arguments))
    if name in _UNLESS:
        return not re.search(_UNLESS[name], arguments)
    return name in _ALWAYS.split()
