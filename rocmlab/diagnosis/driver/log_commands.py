"""Finding the commands in a log.

A line break may be a hard wrap inside a word, or stand for the space that the wrap removed, or end the
command. Only the flags' own grammar tells which, so it is matched with breaks allowed anywhere.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from rocmlab.ops import operators
from rocmlab.ops.core.logs import MIOPEN_DRIVER, CommandFormat, RowFormat

LONGEST = 2000  # characters of one command; with every long flag it has about 900
_TAG_REACH = 120  # characters from the logger's tag to the program's name
_REMEMBERED = 1 << 14  # spellings of commands; a log repeats a few hundred


def _broken(word: str) -> str:
    """Markdown drops or escapes underscores."""
    return r"\n*".join(r"(?:\\?_)?" if c == "_" and len(word) > 2 else re.escape(c) for c in word)


def _any(words: Iterable[str]) -> str:
    return "|".join(map(_broken, sorted(words, key=len, reverse=True)))


def _bare(spelling: str) -> str:
    return re.sub(r"[\n\\_]", "", spelling)


READERS = {reader: op for op in operators().values() if op.logs for reader in op.logs.formats}
_BASES = [reader for reader in READERS if isinstance(reader, CommandFormat) and reader.base]
_LIBRARY = "MIOpen"  # it starts the logger's tag too, which keeps times and process ids out of a command
_MARKS: Mapping[str, CommandFormat | RowFormat] = {
    mark: reader
    for reader in READERS
    if reader not in _BASES
    for mark in (reader.starts if isinstance(reader, RowFormat) else (reader.name,))
}
_CONTINUED = re.compile(r" [\\^`]\n")  # by bash, cmd or PowerShell
_THEN_FLAG = r"(?=\s+-\n*[-A-Za-z!@$#^%_&])"
_NAME_END = re.compile(rf"(?:\n*{_broken('.exe')})?[\"']?")
_BASE = re.compile(rf"\n*{_broken('Driver')}{_NAME_END.pattern}\s+([A-Za-z][\w\n]{{1,30}}){_THEN_FLAG}")
_NUMBER = r"(?:-\n*)?\d+(?:\.\d+)?"
_VALUES = {
    # Digits on the next line belong to it only if they end that line, or another flag follows.
    "size": re.compile(rf"{_NUMBER}(?:\n+\d+(?:{_THEN_FLAG}|(?=\n|\Z)))?"),
    "code": re.compile(rf"{_NUMBER}(?:e[-+]?\d+|\n+[\d.]+{_THEN_FLAG})?(?:(?<=\d)\.\n\d+{_THEN_FLAG})?"),
    "switch": re.compile(rf"\w(?:{_THEN_FLAG}|(?=\n|\Z))"),
    "text": re.compile(rf"(?:-\n*)?\S+(?:\n[^\s-]\S*{_THEN_FLAG})?"),
}
_ANY_FLAG = re.compile(r" +(--?[A-Za-z]\w*) [^\s-]\S*|\n+(--[a-z]\w+) [^\s-]\S*")
_LOOSE_VALUE = r"(?:-\n*\d|[^\s-])\S*"
_LOOSE_FLAG = re.compile(  # an unknown one, perhaps without a value
    rf"\s+-\n*-?\n*[A-Za-z]\w*(?:\n\w+(?=(?: \S+)?{_THEN_FLAG}))?"
    rf"(?:\s+{_LOOSE_VALUE}(?:\n[^\s-]\S*)?{_THEN_FLAG}|[ =]{_LOOSE_VALUE})?"
)
_DAMAGED = re.compile(r"\S+ +-[-A-Za-z]")
_OTHER_FLAGS = re.compile(r"(?:\s+-\n?(?:-[\w\n]+|\S)\s+-?[\w.,]+(?:\n[\w.,]+(?=\s+-))?)+")


@dataclass(frozen=True)
class Command:
    reader: CommandFormat | RowFormat | None  # None for a base of MIOpenDriver that no operator has
    base: str
    flags: tuple[tuple[str, str], ...]  # under their long names
    text: str
    problem: str = ""


@dataclass(frozen=True)
class Sighting:
    command: Command
    logged: bool  # MIOpen's logger wrote it, so it names every flag that matters
    search: bool  # an algorithm search, not a call


class _Grammar(NamedTuple):
    flag: re.Pattern[str]  # any one
    names: Mapping[str, str]  # the long name for each spelling
    values: Mapping[str, re.Pattern[str]]  # by the flag's kind
    words: Mapping[str, str]  # by their spelling without underscores


@cache
def _grammar(program: CommandFormat) -> _Grammar:
    spellings = {f"--{long}": long for long in program.flags}
    spellings.update({f"-{letter}": long for long, flag in program.flags.items() for letter in flag.letters})
    return _Grammar(
        re.compile(rf"\s+({_any(spellings)})(?:\s+|=|\Z)"),
        {_bare(spelling): long for spelling, long in spellings.items()},
        {**_VALUES, "word": re.compile(rf"(?:{_any(program.words)})(?!\w)|\w+")},
        {_bare(word): word for word in program.words},
    )


class _Read(NamedTuple):
    flags: tuple[tuple[str, str], ...]
    words: tuple[str, ...]
    problem: str
    whole: bool  # nothing but flags was there


@lru_cache(_REMEMBERED)
def _read(program: CommandFormat, text: str) -> _Read:
    grammar, at = _grammar(program), 0
    flags: dict[str, str] = {}
    words: list[str] = []
    problem = ""
    while True:
        if flag := grammar.flag.match(text, at):
            long = grammar.names[_bare(flag[1])]
            kind = program.flags[long].kind
            words.append(flag[1].replace("\n", ""))
            value = grammar.values[kind].match(text, flag.end())
            if not value and kind == "switch":
                flags[long], at = "1", flag.end(1)
                continue
            if not value or _DAMAGED.match(text, value.end()):
                problem = problem or f"{words[-1]} has no value that can be read"
                words.extend(text[flag.end() :].partition("\n")[0].split())
                break
            flags[long], at = grammar.words.get(_bare(value[0]), value[0].replace("\n", "")), value.end()
            words.append(flags[long])
        elif other := (_ANY_FLAG if program.base else _LOOSE_FLAG).match(text, at):
            if program.base:
                problem = (
                    problem or f"rocmlab does not know the flag {other[1] or other[2]} of {program.base}"
                )
            words.extend(other[0].split())
            at = other.end()
        else:
            break
    return _Read(tuple(flags.items()), tuple(words), problem, not (problem or text[at:].strip()))


def _flags(program: CommandFormat, base: str, text: str) -> Command | None:
    # What follows a command may be new every time, but it can change only the reading of the last flag.
    last = max(0, text.partition("\n")[0].rfind(" --"))
    head = _read(program, text[:last])
    flags, words, problem, _ = _read(program, text[last:] if head.whole else text)
    if head.whole:
        flags, words = head.flags + flags, head.words + words
    shown = " ".join((f"{program.name} {base}".strip(), *words))
    return Command(program, base, flags, shown, problem) if words else None


def _driver_command(text: str) -> Command | None:
    start = _BASE.match(text)
    if not start:
        return None
    base = start[1].replace("\n", "")
    if program := next((one for one in _BASES if base.startswith(one.base)), None):
        return _flags(program, base, text[start.end() :])
    rest = _OTHER_FLAGS.match(text, start.end())
    return Command(None, base, (), " ".join((MIOPEN_DRIVER, base, *rest[0].split()))) if rest else None


@lru_cache(_REMEMBERED)
def _command(mark: str, text: str) -> Command | None:
    """`text` follows the `mark`."""
    if mark == _LIBRARY:
        return _driver_command(text)
    reader = _MARKS[mark]
    found = (reader.rest if isinstance(reader, RowFormat) else _NAME_END).match(text)
    if not found:
        return None
    if isinstance(reader, RowFormat):
        return Command(reader, "", (), mark + re.sub(r"[\n\\]", "", ",".join(filter(None, found.groups()))))
    return _flags(reader, "", text[found.end() :])


@cache
def _marks(present: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({_any((_LIBRARY, *present))})")


def _pieces(chunks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each mark, and what stands between it and the next; of a long stretch, only its two ends."""
    mark = held = ""
    for chunk in chunks:
        lines = "\n".join(map(str.strip, chunk.split("\n")))
        # A chunk of one long line ends at a space, which a break stands for.
        text = held + _CONTINUED.sub("\n", lines) + ("\n" if chunk[-1:] == " " else "")
        unbroken = text.replace("\n", "")  # each test of it is many times faster than the pattern's branch
        parts = _marks(tuple(one for one in _MARKS if one in unbroken)).split(text)
        *whole, (mark, held) = zip((mark, *parts[1::2]), parts[::2])
        yield from whole
        if len(held) > 2 * LONGEST:
            held = held[:LONGEST] + held[-LONGEST:]
    yield mark, held


def sightings(chunks: Iterable[str]) -> Iterator[Sighting]:
    before = ""
    for broken, piece in _pieces(chunks):
        mark = broken.replace("\n", "")
        is_tag = mark == _LIBRARY and piece.lstrip("\n")[:1] != "D"
        if mark and not is_tag and (command := _command(mark, piece[:LONGEST])):
            tag = before[-_TAG_REACH:].replace("\n", "").rpartition("Command")[2] if command.base else ""
            yield Sighting(command, "[LogCmd" in tag, "[LogCmdFind" in tag)
        before = piece
