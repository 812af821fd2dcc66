"""Finding the commands in a log.

A line break may be a hard wrap inside a word, or stand for the space that the wrap removed, or end the
command. Only the flags' own grammar tells which, so it is matched with breaks allowed anywhere.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from rocmlab.diagnosis.driver.flags import FLAGS, WORDS

LONGEST = 2000  # characters of one command; with every long flag it has about 900
_TAG_REACH = 120  # characters from the logger's tag to the program's name
_REMEMBERED = 1 << 14  # spellings of commands; a log repeats a few hundred


def _broken(word: str) -> str:
    """Markdown drops or escapes underscores."""
    return r"\n*".join(r"(?:\\?_)?" if c == "_" and len(word) > 2 else re.escape(c) for c in word)


_MARK = re.compile(_broken("MIOpen"))
_CONTINUED = re.compile(r" [\\^`]\n")  # by bash, cmd or PowerShell
_BASE = re.compile(
    rf"\n*{_broken('Driver')}(?:\n*{_broken('.exe')})?[\"']?\s+([A-Za-z][\w\n]{{1,30}})(?=\s+-\n*[-A-Za-z!@$#^%_&])"
)
_THEN_FLAG = r"(?=\s+-\n*[-A-Za-z!@$#^%_&])"
_NUMBER = r"(?:-\n*)?\d+(?:\.\d+)?"
_VALUES = {
    # Digits on the next line belong to it only if they end that line, or another flag follows.
    "size": re.compile(rf"{_NUMBER}(?:\n+\d+(?:{_THEN_FLAG}|(?=\n|\Z)))?"),
    "code": re.compile(rf"{_NUMBER}(?:\n+[\d.]+{_THEN_FLAG})?(?:(?<=\d)\.\n\d+{_THEN_FLAG})?"),
    "word": re.compile(rf"(?:{'|'.join(map(_broken, WORDS))})(?![A-Za-z])|\w+"),
    "text": re.compile(rf"(?:-\n*)?\S+(?:\n[^\s-]\S*{_THEN_FLAG})?"),
}
_ANY_FLAG = re.compile(r" +(--?[A-Za-z]\w*) [^\s-]\S*|\n+(--[a-z]\w+) [^\s-]\S*")
_DAMAGED = re.compile(r"\S+ +-[-A-Za-z]")
_OTHER_FLAGS = re.compile(r"(?:\s+-\n?(?:-[\w\n]+|\S)\s+-?[\w.,]+(?:\n[\w.,]+(?=\s+-))?)+")


@dataclass(frozen=True)
class Command:
    base: str
    flags: tuple[tuple[str, str], ...]  # under their long names
    text: str
    problem: str = ""


@dataclass(frozen=True)
class Sighting:
    command: Command
    logged: bool  # MIOpen's logger wrote it, so it names every flag that matters
    search: bool  # an algorithm search, not a call


def family(base: str) -> str:
    return next((name for name in FLAGS if base.startswith(name)), "")


@cache
def _grammar(name: str) -> tuple[re.Pattern[str], dict[str, str]]:
    """A pattern for any one flag, and each spelling's long name."""
    spellings = {f"--{long}": long for long in FLAGS[name]}
    spellings.update({f"-{letter}": long for long, flag in FLAGS[name].items() for letter in flag.letters})
    either = "|".join(map(_broken, sorted(spellings, key=len, reverse=True)))
    names = {_bare(spelling): long for spelling, long in spellings.items()}
    return re.compile(rf"\s+({either})(?:\s+|=|\Z)"), names


def _bare(spelling: str) -> str:
    return re.sub(r"[\n\\_]", "", spelling)


@lru_cache(_REMEMBERED)
def _command(text: str) -> Command | None:
    """`text` follows the letters MIOpen."""
    start = _BASE.match(text)
    if not start:
        return None
    base, at = start[1].replace("\n", ""), start.end()
    if not (name := family(base)):
        rest = _OTHER_FLAGS.match(text, at)
        return Command(base, (), " ".join(("MIOpenDriver", base, *rest[0].split()))) if rest else None
    pattern, names = _grammar(name)
    flags: dict[str, str] = {}
    words, problem = ["MIOpenDriver", base], ""
    while True:
        if flag := pattern.match(text, at):
            long = names[_bare(flag[1])]
            words.append(flag[1].replace("\n", ""))
            value = _VALUES[FLAGS[name][long].kind].match(text, flag.end())
            if not value or _DAMAGED.match(text, value.end()):
                problem = problem or f"{words[-1]} has no value that can be read"
                words.extend(text[flag.end() :].partition("\n")[0].split())
                break
            flags[long], at = value[0].replace("\n", ""), value.end()
            words.append(flags[long])
        elif other := _ANY_FLAG.match(text, at):
            problem = problem or f"rocmlab does not know the flag {other[1] or other[2]} of {name}"
            words.append(other[0].strip())
            at = other.end()
        else:
            break
    return Command(base, tuple(sorted(flags.items())), " ".join(words), problem) if words[2:] else None


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """What stands between one MIOpen and the next; of a long stretch, only its two ends."""
    held = ""
    for chunk in chunks:
        lines = "\n".join(map(str.strip, chunk.split("\n")))
        # A chunk of one long line ends at a space, which a break stands for.
        *whole, held = _MARK.split(held + _CONTINUED.sub("\n", lines) + ("\n" if chunk[-1:] == " " else ""))
        yield from whole
        if len(held) > 2 * LONGEST:
            held = held[:LONGEST] + held[-LONGEST:]
    yield held


def sightings(chunks: Iterable[str]) -> Iterator[Sighting]:
    before = None
    for piece in _pieces(chunks):
        if before is not None and piece.lstrip("\n")[:1] == "D" and (command := _command(piece[:LONGEST])):
            tag = before[-_TAG_REACH:].replace("\n", "").rpartition("Command")[2]
            yield Sighting(command, "[LogCmd" in tag, "[LogCmdFind" in tag)
        before = piece
