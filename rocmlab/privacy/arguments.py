"""Which of a program's arguments and variables are secret, and which are too private to share."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Sequence

from rocmlab.model.case import Env
from rocmlab.privacy.patterns import SECRET, SECRET_PATTERNS, is_ordinary

SHORTEST_ARGUMENT = 4  # a shorter value, sought everywhere, would be found in ordinary text
_SECRET_NAME = re.compile(
    r"(?i)secret|passw(or)?d|passphrase|credential|(token|api_?key|(?<![a-z])(key|auth|pass|pwd|pat|cookie))\d*$"
)
_TRUTH_VALUE = re.compile(r"(?i)[01]?|true|false|none|yes|no|on|off")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"(?P<name>(--?|\+{0,2})[A-Za-z][\w.-]*)=(?P<value>.*)", re.DOTALL)
# Short numbers, sizes, devices and dtypes.
_HARMLESS = re.compile(
    r"(?i)([-+]?(\d{1,7}(\.\d*)?|\.\d+)(e[-+]?\d+)?[x,]?)+|(cuda|cpu|hip)(:\d+)?|(bf|fp)\d+|true|false|none|auto|yes|no|on|off|-*"
)
_STAND_IN = re.compile(rf"{SECRET}(-\d+)?")


def _named_values(args: Sequence[str]) -> Iterator[tuple[str, str]]:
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
    if _SECRET_NAME.search(name) and not _TRUTH_VALUE.fullmatch(value):
        return True
    return any(pattern.search(value) for pattern in SECRET_PATTERNS)


def is_harmless(value: str) -> bool:
    """Return whether a value says nothing of its user: a number, a device, a common word, a script."""
    if _HARMLESS.fullmatch(value) or _STAND_IN.fullmatch(value) or re.fullmatch(r"[\w-]+\.py", value):
        return len(value) < 40 and not re.search(r"\d{8}", value)
    return len(value) > 2 and not value.isdigit() and is_ordinary(value)


def private_values(args: Sequence[str]) -> list[str]:
    """Return the values on a command line that must not be shared."""
    return [value for name, value in _named_values(args) if is_secret(name, value) or not is_harmless(value)]


def with_values_hidden(args: Sequence[str], values: Container[str]) -> list[str]:
    """Return a command line with SECRET for each of `values`, be it a whole word or after NAME=."""

    words = []
    for word in args:
        name, equals, value = word.partition("=")
        if word in values:
            words.append(SECRET)
        elif value in values:
            words.append(name + equals + SECRET)
        else:
            words.append(word)
    return words


class Secrets:
    """Keeps a program's tokens, passwords and input out of rocmlab's files, behind stand-in words."""

    def __init__(self, args: Sequence[str] = ()) -> None:
        self._variables: dict[tuple[str, str], str] = {}  # each real value, by its name and stand-in
        self._arguments = {value for name, value in _named_values(args) if is_secret(name, value)}
        self._texts = set(self._arguments)  # all that is masked in what the program prints

    def add(self, texts: Iterable[str]) -> None:
        """Mask these texts too, such as the lines of the program's input."""
        self._texts.update(texts)

    def stand_in(self, name: str, value: str | None) -> str | None:
        """Return what a case holds for a variable: its value, unless that is a secret."""
        if value is None or _STAND_IN.fullmatch(value) or not is_secret(name, value):
            return value
        stand_ins = {real: word for (variable, word), real in self._variables.items() if variable == name}
        if value in stand_ins:
            return stand_ins[value]
        # A second secret value of the same variable is REDACTED-2, so that their cases stay distinct.
        stand_in = f"{SECRET}-{len(stand_ins) + 1}" if stand_ins else SECRET
        self._variables[name, stand_in] = value
        self._texts.add(value)
        return stand_in

    def revealed(self, env: Env) -> dict[str, str | None]:
        """Return a case's variables with the real value for each stand-in. An unknown one is left out."""
        real_env = without_stand_ins(env)
        for name, value in env.items():
            if value and (name, value) in self._variables:
                real_env[name] = self._variables[name, value]
        return real_env

    def masked_arguments(self, args: Sequence[str]) -> list[str]:
        """Return a command line without the secrets."""
        return with_values_hidden(args, self._arguments)

    def masked(self, text: str) -> str:
        """Return what the program printed, without the secrets."""
        for secret in sorted(self._texts, key=len, reverse=True):
            if len(secret) >= SHORTEST_ARGUMENT:
                text = text.replace(secret, SECRET).replace(repr(secret)[1:-1], SECRET)
            else:  # a short one is also ordinary text, so it is masked only where a value stands
                text = re.sub(rf"""(?<=['"=]){re.escape(secret)}(?=['"\s])""", SECRET, text)
        return text


def without_stand_ins(env: Env) -> dict[str, str | None]:
    """Return the variables whose values are real. The others are left to the user's own environment."""
    return {name: value for name, value in env.items() if not _STAND_IN.fullmatch(value or "")}
