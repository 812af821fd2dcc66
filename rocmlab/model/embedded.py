"""An embedded Python, such as that of ComfyUI portable, and the flag that it always needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath


def is_embedded(python: str) -> bool:
    """Return whether a path is that of an embedded Python. It may be a path of another machine."""
    path = PureWindowsPath(python)
    if not path.name.lower().startswith("python") or not path.parent.name:
        return False
    if path.parent.name.lower() in ("python_embeded", "python_embedded"):
        return True
    with suppress(OSError, ValueError):
        return path.suffix.lower() == ".exe" and any(Path(python).parent.glob("python*._pth"))
    return False


def without_user_site(words: Sequence[str]) -> list[str]:
    """Return a command, with -s if it starts an embedded Python.

    Without that flag, a torch from `pip install --user` would come before the embedded Python's own.
    """
    if words and "-s" not in words[1:2] and is_embedded(words[0]):
        return [words[0], "-s", *words[1:]]
    return list(words)
