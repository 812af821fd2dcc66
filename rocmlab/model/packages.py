"""Packages to install or to take away, and the commands that do so in the user's own environment."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rocmlab.model.shell import command

TORCH_FAMILY = ("torch", "torchvision", "torchaudio")  # their builds must match
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]+)\?[^\s'\"]+")


def without_credentials(text: str) -> str:
    """Return a text with the user name, the password and the query of each address in it taken out."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def package_name(requirement: str) -> str:
    """Return the normalised name in a requirement: `Flash_Attn[x]>=2` gives `flash-attn`."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0]).lower()


@dataclass(frozen=True, repr=False)
class Packages:
    """A build of torch, or another version of any package: what to install, from where, and what must go."""

    requirements: tuple[str, ...] = ()  # as pip takes them, such as `torch[device-gfx1100]`
    index_url: str = ""  # empty for the user's usual index. It may hold credentials
    nightly: bool = False  # versions that are no releases count too
    remove: tuple[str, ...] = ()  # the names of packages to uninstall
    download_bytes: int = 0  # roughly, as a source reports it; 0 if unknown

    def __bool__(self) -> bool:
        return bool(self.requirements or self.remove)

    def __repr__(self) -> str:
        return f"Packages({self.label!r})"

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the packages that are installed."""
        return tuple(map(package_name, self.requirements))

    @property
    def label(self) -> str:
        """The packages in words, without credentials."""
        parts = [" ".join(self.requirements)] if self.requirements else []
        if self.index_url:
            parts.append(f"from {self.index_url}")
        if self.remove:
            parts.append(f"without {' '.join(self.remove)}")
        return without_credentials(" ".join(parts))

    @property
    def _loosely_named(self) -> list[str]:
        """The packages whose requirement another index's build would meet, so that pip would keep that one.

        `torch==2.9.1` is met by `2.9.1+cpu`, and `torch==2.9.1+rocm6.4` is not.
        """
        if not self.index_url:
            return []
        return [
            name
            for name, requirement in zip(self.names, self.requirements)
            if not re.search(r"==[^,;]*\+|@" if name in TORCH_FAMILY else "==|@", requirement)
        ]

    def commands(self, python: str = "python", shell: str = "", has_pip: bool = True) -> tuple[str, ...]:
        """Return the lines that make this change to a Python for good. They hold no credentials.

        An environment that uv made has no pip, so it gets uv's commands.
        """

        def pip(action: str, *words: str) -> str:
            if not has_pip:
                return command(["uv", "pip", action, "--python", python, *words], shell)
            return command([python, "-m", "pip", action, *words], shell)

        lines = []
        # uv can be told to replace one package. pip's --force-reinstall would replace numpy and the rest too.
        if removed := dict.fromkeys((*self.remove, *(self._loosely_named if has_pip else ()))):
            lines.append(pip("uninstall", *(["-y"] if has_pip else []), *removed))
        if self.requirements:
            options = ["--pre"] if self.nightly else []
            if not has_pip:
                options += [f"--reinstall-package={name}" for name in self._loosely_named]
            if self.index_url:
                options += ["--index-url", without_credentials(self.index_url)]
            lines.append(pip("install", *options, *map(without_credentials, self.requirements)))
        return tuple(lines)
