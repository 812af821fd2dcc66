"""Which of a program's arguments and variables are secret, and which are too private to share."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Sequence

from rocmlab.model.case import Env
from rocmlab.privacy.patterns import SECRET, SECRETS, is_ordinary

SHORTEST = 4  # a shorter value, sought everywhere, would be found in ordinary text
_SECRET_NAME = re.compile(
    r"(?i)secret|passw(or)?d|passphrase|credential|(token|api_?key|(?<![a-z])(key|auth|pass|pwd|pat|cookie))\d*$"
)
_NO_SECRET = re.compile(r"(?i)[01]?|true|false|none|yes|no|on|off")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"(?P<name>(--?|\+{0,2})[A-Za-z][\w.-]*)=(?P<value>.*)", re.DOTALL)
# Short numbers, sizes, devices and dtypes.
_HARMLESS = re.compile(
    r"(?i)([-+]?(\d{1,7}(\.\d*)?|\.\d+)(e[-+]?\d+)?[x,]?)+|(cuda|cpu|hip)(:\d+)?|(bf|fp)\d+|true|false|none|auto|yes|no|on|off|-*"
)
_STAND_IN = re.compile(rf"{SECRET}(-\d+)?")


def _values(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value on a command line, with the name of the flag or the setting that it is given for."""
    flag = ""
    for word in args:
        if setting := _SETTING.fullmatch(word):
            yield setting["name"], setting["value"]
        elif not _FLAG.fullmatch(word):
            yield flag, word
        flag = word if _FLAG.fullmatch(word) else ""


def is_secret(name: str, value: str) -> bool:
    """Return whether the name or the form of a value says that it is a password, a token or the like."""
    if _SECRET_NAME.search(name) and not _NO_SECRET.fullmatch(value):
        return True
    return any(pattern.search(value) for pattern in SECRETS)


def is_harmless(value: str) -> bool:
    """Return whether a value says nothing of its user: a number, a device, a common word, a script."""
    if _HARMLESS.fullmatch(value) or _STAND_IN.fullmatch(value) or re.fullmatch(r"[\w-]+\.py", value):
        return len(value) < 40 and not re.search(r"\d{8}", value)
    return len(value) > 2 and not value.isdigit() and is_ordinary(value)


def private_values(args: Sequence[str]) -> list[str]:
    """Return the values on a command line that must not be shared."""
    return [value for name, value in _values(args) if is_secret(name, value) or not is_harmless(value)]


def with_values_hidden(args: Sequence[str], values: Container[str]) -> list[str]:
    """Return a command line with SECRET for each of `values`, be it a whole word or after NAME=."""

    def hidden(word: str) -> str:
        if word in values:
            return SECRET
        name, equals, value = word.partition("=")
        return name + equals + SECRET if value in values else word

    return list(map(hidden, args))


class Secrets:
    """Keeps a program's tokens, passwords and input out of rocmlab's files, behind stand-in words."""

    def __init__(self, args: Sequence[str] = ()) -> None:
        self._variables: dict[tuple[str, str], str] = {}  # by name and stand-in
        self._arguments = {value for name, value in _values(args) if is_secret(name, value)}
        self._texts = set(self._arguments)

    def add(self, texts: Iterable[str]) -> None:
        self._texts.update(texts)

    def stand_in(self, name: str, value: str | None) -> str | None:
        """Return what a case holds for a variable: its value, unless that is a secret."""
        if value is None or _STAND_IN.fullmatch(value) or not is_secret(name, value):
            return value
        known = {real: stand_in for (other, stand_in), real in self._variables.items() if other == name}
        stand_in = known.get(value) or (f"{SECRET}-{len(known) + 1}" if known else SECRET)
        self._variables[name, stand_in] = value
        self._texts.add(value)
        return stand_in

    def revealed(self, env: Env) -> dict[str, str | None]:
        """Return the real variables for a case's."""
        real = {
            name: self._variables[name, v] for name, v in env.items() if v and (name, v) in self._variables
        }
        return {**without_stand_ins(env), **real}

    def masked_arguments(self, args: Sequence[str]) -> list[str]:
        """Return a command line without the secrets."""
        return with_values_hidden(args, self._arguments)

    def masked(self, text: str) -> str:
        """Return what the program printed, without the secrets."""
        for secret in sorted(self._texts, key=len, reverse=True):
            if len(secret) >= SHORTEST:
                text = text.replace(secret, SECRET).replace(repr(secret)[1:-1], SECRET)
            else:
                text = re.sub(rf"""(?<=['"=]){re.escape(secret)}(?=['"\s])""", SECRET, text)
        return text


def without_stand_ins(env: Env) -> dict[str, str | None]:
    """Return the variables whose values are real. The others are left to the user's own environment."""
    return {name: value for name, value in env.items() if not _STAND_IN.fullmatch(value or "")}
