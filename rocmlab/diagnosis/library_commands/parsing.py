"""Finding the commands in a log.

A line break may be a hard wrap inside a word, or stand for the space that the wrap removed, or end the
command. Only the flags' own grammar tells which, so it is matched with breaks allowed anywhere.

A *mark* is the text that a command begins with. A *base* is MIOpenDriver's first argument, such as convfp16.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from rocmlab.ops import operators
from rocmlab.ops.core.logs import MIOPEN_DRIVER, CommandFormat, RowFormat

_LONGEST_COMMAND = 2000  # characters of one command; with every long flag it has about 900
_TAG_REACH = 120  # characters from the logger's tag to the program's name
_CACHE_SIZE = 1 << 14  # spellings of commands; a log repeats a few hundred


def _breakable(word: str) -> str:
    """Return a regex for `word` with line breaks anywhere in it. Markdown may drop or escape underscores."""
    is_long = len(word) > 2  # in the flag -_, the underscore is the whole name
    return r"\n*".join(r"(?:\\?_)?" if char == "_" and is_long else re.escape(char) for char in word)


def _any_breakable(words: Iterable[str]) -> str:
    """Return a regex for any of the `words`, which tries the longest first."""
    return "|".join(map(_breakable, sorted(words, key=len, reverse=True)))


def _bare(spelling: str) -> str:
    """Return what every damaged spelling of a word has in common."""
    return re.sub(r"[\n\\_]", "", spelling)


def _formats_by_mark() -> dict[str, CommandFormat | RowFormat]:
    """Return the formats other than MIOpenDriver's, by the text that a command or a row begins with."""
    formats: dict[str, CommandFormat | RowFormat] = {}
    for form in OPERATOR_BY_FORMAT:
        if isinstance(form, RowFormat):
            formats.update(dict.fromkeys(form.starts, form))
        elif not form.base:
            formats[form.name] = form
    return formats


OPERATOR_BY_FORMAT = {form: op for op in operators().values() if op.logs for form in op.logs.formats}
_DRIVER_FORMATS = [form for form in OPERATOR_BY_FORMAT if isinstance(form, CommandFormat) and form.base]
_FORMAT_BY_MARK = _formats_by_mark()
# Not MIOpenDriver: this starts the logger's tag too, which keeps times and process ids out of a command.
_MIOPEN_MARK = "MIOpen"
_LINE_CONTINUATION = re.compile(r" [\\^`]\n")  # by bash, cmd or PowerShell
_THEN_FLAG = r"(?=\s+-\n*[-A-Za-z!@$#^%_&])"
_NAME_END = re.compile(rf"(?:\n*{_breakable('.exe')})?[\"']?")
_BASE = re.compile(rf"\n*{_breakable('Driver')}{_NAME_END.pattern}\s+([A-Za-z][\w\n]{{1,30}}){_THEN_FLAG}")
_NUMBER = r"(?:-\n*)?\d+(?:\.\d+)?"
_VALUE_BY_KIND = {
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
class LibraryCommand:
    """A command of a library's own program, or a row of its log, with the damage undone."""

    format: CommandFormat | RowFormat | None  # None for a base of MIOpenDriver that no operator has
    base: str
    flags: tuple[tuple[str, str], ...]  # under their long names
    text: str
    problem: str = ""  # why its flags cannot be trusted


@dataclass(frozen=True)
class CommandInLog:
    """One occurrence of a command in a log."""

    command: LibraryCommand
    is_from_logger: bool  # MIOpen's logger wrote it, so it names every flag that matters
    is_search: bool  # an algorithm search, not a call


class _FlagGrammar(NamedTuple):
    """How the flags of one program are written."""

    flag: re.Pattern[str]  # matches any of them
    long_names: Mapping[str, str]  # by each bare spelling
    values: Mapping[str, re.Pattern[str]]  # by the flag's kind
    words: Mapping[str, str]  # the values that are words, by their bare spelling


class _ParsedFlags(NamedTuple):
    """The flags that a text begins with."""

    flags: tuple[tuple[str, str], ...]  # under their long names
    words: tuple[str, ...]  # as they were written, without line breaks
    problem: str
    is_whole_text: bool  # nothing but flags was there


def find_commands(chunks: Iterable[str]) -> Iterator[CommandInLog]:
    """Yield every occurrence of a command in a cleaned log, in order."""
    previous_text = ""
    for broken_mark, text in _split_at_marks(chunks):
        mark = broken_mark.replace("\n", "")
        is_tag = mark == _MIOPEN_MARK and text.lstrip("\n")[:1] != "D"  # and so not MIOpenDriver
        if mark and not is_tag and (command := _parse_command(mark, text[:_LONGEST_COMMAND])):
            tag = ""
            if command.base:
                tag = previous_text[-_TAG_REACH:].replace("\n", "").rpartition("Command")[2]
            yield CommandInLog(command, "[LogCmd" in tag, "[LogCmdFind" in tag)
        previous_text = text


def _split_at_marks(chunks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each mark with the text between it and the next. A long text keeps only its two ends."""
    mark = held = ""
    for chunk in chunks:
        lines = "\n".join(map(str.strip, chunk.split("\n")))
        text = held + _LINE_CONTINUATION.sub("\n", lines)
        if chunk.endswith(" "):
            text += "\n"  # a chunk of one long line ends at a space, which a break stands for
        unbroken = text.replace("\n", "")  # each test of it is many times faster than the pattern's branch
        present = tuple(other_mark for other_mark in _FORMAT_BY_MARK if other_mark in unbroken)
        parts = _pattern_of_marks(present).split(text)
        *finished, (mark, held) = zip((mark, *parts[1::2]), parts[::2])
        yield from finished
        if len(held) > 2 * _LONGEST_COMMAND:
            held = held[:_LONGEST_COMMAND] + held[-_LONGEST_COMMAND:]
    yield mark, held


@cache
def _pattern_of_marks(other_marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({_any_breakable((_MIOPEN_MARK, *other_marks))})")


@lru_cache(_CACHE_SIZE)
def _parse_command(mark: str, text: str) -> LibraryCommand | None:
    """Return the command that begins with `mark` and goes on with `text`, or None if that is no command."""
    if mark == _MIOPEN_MARK:
        return _parse_driver_command(text)
    form = _FORMAT_BY_MARK[mark]
    if isinstance(form, RowFormat):
        row = form.rest.match(text)
        if not row:
            return None
        fields = re.sub(r"[\n\\]", "", ",".join(filter(None, row.groups())))
        return LibraryCommand(form, "", (), mark + fields)
    name_end = _NAME_END.match(text)
    return _command_with_flags(form, "", text[name_end.end() :]) if name_end else None


def _parse_driver_command(text: str) -> LibraryCommand | None:
    """Return the MIOpenDriver command whose `text` follows the word MIOpen, or None."""
    start = _BASE.match(text)
    if not start:
        return None
    base = start[1].replace("\n", "")
    for program in _DRIVER_FORMATS:
        if base.startswith(program.base):
            return _command_with_flags(program, base, text[start.end() :])
    flags = _OTHER_FLAGS.match(text, start.end())
    if not flags:
        return None
    return LibraryCommand(None, base, (), " ".join((MIOPEN_DRIVER, base, *flags[0].split())))


def _command_with_flags(program: CommandFormat, base: str, text: str) -> LibraryCommand | None:
    """Return the program's command with the flags that `text` begins with, or None if it has no flag.

    What follows a command may be new every time, but it can change only the reading of the last flag. So the
    flags before that one are parsed apart, which the cache then answers.
    """
    last_flag_at = max(0, text.partition("\n")[0].rfind(" --"))
    head = _parse_flags(program, text[:last_flag_at])
    if head.is_whole_text:
        tail = _parse_flags(program, text[last_flag_at:])
        flags, words, problem = head.flags + tail.flags, head.words + tail.words, tail.problem
    else:
        flags, words, problem, _ = _parse_flags(program, text)
    if not words:
        return None
    shown = " ".join((f"{program.name} {base}".strip(), *words))
    return LibraryCommand(program, base, flags, shown, problem)


@cache
def _grammar_of(program: CommandFormat) -> _FlagGrammar:
    long_names = {f"--{name}": name for name in program.flags}
    for name, flag in program.flags.items():
        long_names.update({f"-{letter}": name for letter in flag.letters})
    return _FlagGrammar(
        flag=re.compile(rf"\s+({_any_breakable(long_names)})(?:\s+|=|\Z)"),
        long_names={_bare(spelling): name for spelling, name in long_names.items()},
        values={**_VALUE_BY_KIND, "word": re.compile(rf"(?:{_any_breakable(program.words)})(?!\w)|\w+")},
        words={_bare(word): word for word in program.words},
    )


@lru_cache(_CACHE_SIZE)
def _parse_flags(program: CommandFormat, text: str) -> _ParsedFlags:
    """Read flags from the start of `text` until something else follows, or a value cannot be read.

    An unknown flag is a problem for MIOpenDriver, and is passed over for any other program.
    """
    grammar, at = _grammar_of(program), 0
    unknown_flag = _ANY_FLAG if program.base else _LOOSE_FLAG
    flags: dict[str, str] = {}
    words: list[str] = []
    problem = ""
    while True:
        if flag := grammar.flag.match(text, at):
            name = grammar.long_names[_bare(flag[1])]
            kind = program.flags[name].kind
            words.append(flag[1].replace("\n", ""))
            value = grammar.values[kind].match(text, flag.end())
            if not value and kind == "switch":
                flags[name], at = "1", flag.end(1)
                continue
            if not value or _DAMAGED.match(text, value.end()):
                problem = problem or f"{words[-1]} has no value that can be read"
                words.extend(text[flag.end() :].partition("\n")[0].split())
                break
            flags[name] = grammar.words.get(_bare(value[0]), value[0].replace("\n", ""))
            words.append(flags[name])
            at = value.end()
        elif unknown := unknown_flag.match(text, at):
            if program.base and not problem:
                problem = f"rocmlab does not know the flag {unknown[1] or unknown[2]} of {program.base}"
            words.extend(unknown[0].split())
            at = unknown.end()
        else:
            break
    is_whole_text = not problem and not text[at:].strip()
    return _ParsedFlags(tuple(flags.items()), tuple(words), problem, is_whole_text)
