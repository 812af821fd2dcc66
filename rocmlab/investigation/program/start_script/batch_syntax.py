"""The statements of a .bat file, as cmd divides them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Union

from rocmlab.investigation.program.start_script.records import ScriptPlace
from rocmlab.model.errors import LabError

_QUOTED = r'"[^"\r\n]*"?'
_BLANKS = re.compile(r"(?:[ \t]|\^\r?\n)*")
_OPERAND = rf"(?:{_QUOTED}|%\w+:[^%\r\n]*%|!\w+:[^!\r\n]*!|[^\s\"=])+"
_IF = re.compile(
    rf"if\s+(?P<fold>/i\s+)?(?P<negated>not\s+)?(?:/i\s+)?(?:(?P<test>exist|defined|errorlevel)\s+|(?P<left>{_OPERAND})"
    rf"\s*(?P<operator>==|(?<=\s)(?:equ|neq|lss|leq|gtr|geq)(?=\s))\s*)(?P<right>{_OPERAND})[ \t]+",
    re.IGNORECASE,
)
_FOR = re.compile(
    rf"for\s+(?:/(?P<kind>[fld])\s+)?(?:\"(?P<options>[^\"]*)\"\s+)?%%(?P<letter>\S)\s+in\s*"
    rf"\((?P<items>(?:{_QUOTED}|\^.|[^)])*)\)\s*do\s*",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"(:|rem(?![^\s.:/]))[^\n]*", re.IGNORECASE)
_LINK = re.compile(r"[ \t]*(&&|\|\||&|\|)")
_REDIRECT = re.compile(rf"(?:(?<!\S)\d)?(?:>>?|<)(?:&\d|[ \t]*(?:{_QUOTED}|[^\s\"&|<>)])+)")
_BLOCK_END = re.compile(rf"\)(?:[ \t]*{_REDIRECT.pattern})*")


@dataclass(frozen=True)
class BatchCommand:
    """A simple command, without its redirections."""

    place: ScriptPlace
    text: str


@dataclass(frozen=True)
class BatchChain:
    """Statements, each after the sign that links it to the last: `&`, `&&`, `||` or `|`."""

    links: tuple[tuple[str, Statement], ...]


@dataclass(frozen=True)
class BatchIf:
    """An `if`. Its `parts` are the named groups of its pattern."""

    parts: dict[str, str]
    then: Statement
    otherwise: Statement


@dataclass(frozen=True)
class BatchFor:
    """A `for`. Its `parts` are the named groups of its pattern."""

    place: ScriptPlace
    parts: dict[str, str]
    body: Statement


Statement = Union[BatchCommand, BatchChain, BatchIf, BatchFor]
_NOTHING = BatchChain(())


class BatchParser:
    """Reads one statement after another, from the position `at`. Like cmd, it never looks further ahead."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text, self.at = path, text, 0

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        found = re.compile(pattern).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def _place(self, start: int, words: tuple[tuple[int, int], ...] = ()) -> ScriptPlace:
        return ScriptPlace(self.path, self.text.count("\n", 0, start) + 1, words)

    def go_to(self, label: str) -> bool:
        """Move to the next place with this label, or else the first. Return whether there is one."""
        pattern = re.compile(rf"(?im)^[ \t]*:{re.escape(label)}(?![^\s:+])")
        found = pattern.search(self.text, self.at) or pattern.search(self.text)
        self.at = found.start() if found else self.at
        return bool(found)

    def next_statement(self) -> Statement | None:
        """Return the next line, with the lines of its blocks, or None at the end."""
        self._take(r"(?:[\s\x1a]|\)[^\n]*)*")  # after a goto out of a block, cmd passes over its )
        return self._chain(False) if self.at < len(self.text) else None

    def _chain(self, in_block: bool) -> Statement:
        links = [("&", self._statement(in_block))]
        while link := self._take(_LINK):
            links.append((link[1], self._statement(in_block)))
        return BatchChain(tuple(links))

    def _block(self) -> Statement:
        start, links = self.at, []
        while self._take(r"\s*") and not self._take(_BLOCK_END):
            if self.at >= len(self.text):
                raise LabError(f"{self._place(start)}: this bracket is never closed")
            links.append(("&", self._chain(True)))
        return BatchChain(tuple(links))

    def _statement(self, in_block: bool) -> Statement:
        self._take(r"[ \t@]*")
        start = self.at
        if self._take(_COMMENT):
            return _NOTHING
        if self._take(r"\("):
            return self._block()
        if found := self._take(_IF):
            then = self._chain(in_block)
            otherwise = self._chain(in_block) if self._take(r"(?i)[ \t]*else\b") else _NOTHING
            return BatchIf(found.groupdict(""), then, otherwise)
        if found := self._take(_FOR):
            return BatchFor(self._place(start), found.groupdict(""), self._chain(in_block))
        if self._take(r"(?i)(if|for)\s"):
            raise LabError(
                f"{self._place(start)}: rocmlab cannot read this line; write it more plainly in a copy, or "
                "name the Python script, with its variables and arguments"
            )
        return self._command(in_block)

    def _command(self, in_block: bool) -> BatchCommand:
        start, text, words = self.at, "", []
        word = rf"(?:{_QUOTED}|\^[^\r\n]|[^\s\"&|<>^{')' * in_block}])+"
        while True:
            blanks = self._take(_BLANKS)
            text += re.sub(r"\^\r?\n", "", blanks[0] if blanks else "")
            if self._take(_REDIRECT):
                continue
            if not (found := self._take(word)):
                break
            text += found[0]
            words.append(found.span())
        if self.at == start and not re.match(r"[\r\n)]|$", self.text[start : start + 1]):
            self.at += 1  # a stray sign
        return BatchCommand(self._place(start, tuple(words)), text)
