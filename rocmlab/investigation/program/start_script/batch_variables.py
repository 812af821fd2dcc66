"""How cmd fills in a line's variables, and how a program then divides that line into words."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

PARAMETER = r"%(?:~(?P<modifiers>[fdpnxsaztFDPNX]*))?(?P<number>\d)"
_PERCENT = re.compile(rf"%%|%\*|{PARAMETER}|%(?P<variable>[^%\r\n]+)%|%")


def split_words(line: str) -> list[str]:
    """Return the words that a Windows program makes of its command line."""

    def unquoted(found: re.Match[str]) -> str:
        return found[1][::2][: len(found[1]) // 2] + '"' * (len(found[1]) % 2)

    words = re.findall(r'(?:\\\\|\\"|"(?:\\\\|\\"|[^"])*"?|[^\s"])+', line)
    return [re.sub(r'(\\*)"', unquoted, word) for word in words]


def split_items(line: str) -> list[str]:
    """Return the arguments of a .bat file, or the items of a `for`, with their quotes."""
    return re.findall(r'(?:"[^"]*"?|[^\s",;=])+', line)


def without_carets(line: str) -> str:
    """Return a line without the carets that keep a sign from being cmd's own."""
    return re.sub(r'("[^"]*"?)|\^(.)', lambda found: found[1] or found[2], line)


def modified(value: str, modifiers: str | None, folder: Path) -> str:
    """Return an argument as `%~dp1` and the like give it. With None it is as it was."""
    if modifiers is None:
        return value
    value, letters = value.strip('"'), set(modifiers.lower())
    if not (value and letters):
        return value
    path = Path(os.path.normpath(folder / value.replace("\\", "/")))
    if "z" in letters:
        return str(path.stat().st_size) if path.is_file() else ""
    inside = os.path.join(str(path.parent).removeprefix(path.drive), "")  # noqa: PTH118
    parts = {"d": path.drive, "p": inside, "n": path.stem, "x": path.suffix}
    return "".join(part for letter, part in parts.items() if letter in letters or not letters & parts.keys())


def _value_of(expression: str, variables: Mapping[str, str]) -> str:
    """Return what `%expression%` gives, which may cut a variable or replace text in it."""
    name, _, change = expression.partition(":")
    value = next((text for key, text in variables.items() if key.upper() == name.upper()), "")
    if cut := re.fullmatch(r"~(-?\d*)(?:,(-?\d+))?", change):
        return value[int(cut[1] or 0) :][: int(cut[2]) if cut[2] else None]
    old, equals, new = change.partition("=")
    pattern = f"^.*?{re.escape(old[1:])}" if old.startswith("*") else re.escape(old)
    return re.sub(pattern, lambda _: new, value, flags=re.IGNORECASE) if equals and old else value


def with_percents(
    line: str, variables: Mapping[str, str], args: Sequence[str], rest: str, folder: Path
) -> str:
    """Return a line with each `%NAME%` and `%1` filled in. `args` begin with `%0`, and `rest` is `%*`."""

    def value(found: re.Match[str]) -> str:
        if found["number"]:
            return modified("".join(args[int(found["number"]) :][:1]), found["modifiers"], folder)
        if found["variable"]:
            return _value_of(found["variable"], variables)
        return {"%%": "%", "%*": rest, "%": ""}[found[0]]

    return _PERCENT.sub(value, line)


def with_loop_values(line: str, values: Mapping[str, str], folder: Path) -> str:
    """Return a line with the letters of the `for` loops around it filled in."""
    if not values:
        return line
    pattern = rf"%(?:~([fdpnxsazt]*))?([{re.escape(''.join(values))}])"
    return re.sub(pattern, lambda found: modified(values[found[2]], found[1], folder), line)


def with_delayed(line: str, variables: Mapping[str, str]) -> str:
    """Return a line with each `!NAME!` filled in."""
    return re.sub(r"!([^!]+)!|!", lambda found: _value_of(found[1] or "", variables), line)


def loop_fields(line: str, options: str) -> list[str]:
    """Return the values that `for /f` with these options takes from a line. With none, it skips the line."""
    named = re.search(r"(?i)delims=(.*?)(?= (?:tokens|eol|skip|usebackq)|$)", options)
    delimiters = re.escape(named[1] if named else " \t")
    fields = list(re.finditer(f"[^{delimiters}]+" if delimiters else ".+", line))
    comment = re.search(r"(?i)eol=(.)", options)
    if not fields or fields[0][0].startswith(comment[1] if comment else ";"):
        return []
    tokens = re.search(r"(?i)tokens=([\d,*-]+)", options)
    ranges = re.findall(r"(\d+)(?:-(\d+))?", tokens[1] if tokens else "1")
    numbers = [number for first, last in ranges for number in range(int(first), int(last or first) + 1)]
    values = [fields[number - 1][0] if 0 < number <= len(fields) else "" for number in numbers]
    if tokens and "*" in tokens[1]:
        values.append("".join(line[field.start() :] for field in fields[max(numbers, default=0) :][:1]))
    return values if any(values) else []
