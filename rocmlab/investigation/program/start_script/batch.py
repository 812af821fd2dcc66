"""Reading a .bat file: its statements are followed here as cmd would follow them, and change nothing.

cmd itself cannot be used, since nothing keeps it from running `del`, or a program that is named by its path.
"""

from __future__ import annotations

import glob
import operator
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmlab.investigation.program.start_script import batch_variables as variables
from rocmlab.investigation.program.start_script import commands
from rocmlab.investigation.program.start_script.batch_syntax import (
    BatchChain,
    BatchCommand,
    BatchFor,
    BatchIf,
    BatchParser,
    Statement,
)
from rocmlab.investigation.program.start_script.reading import Printed, ReadingOver, ScriptReading
from rocmlab.investigation.program.start_script.records import BATCH_SUFFIXES, ScriptCommand, ScriptPlace
from rocmlab.investigation.program.start_script.script_text import readable, script_text
from rocmlab.model.read_only import command_name

_COMPARISONS = {"==": "eq", "equ": "eq", "neq": "ne", "lss": "lt", "leq": "le", "gtr": "gt", "geq": "ge"}
_OWN_COMMAND = re.compile(
    r"(?is)\s*(echo|set|setlocal|endlocal|goto|call|exit|shift|cd|chdir|pushd|popd|path|start|choice|dir|where|type)"
    r"(?:\s+|$|(?=[:/=])|(?<=echo)[.(]|(?<=cd)(?=[.\\]))(.*)"
)
_MOST_STATEMENTS, _MOST_CALLS = 100_000, 30


class _Jump(Exception):
    """The rest of the statement is skipped, and the file goes on where its parser now stands."""


@dataclass
class _BatchCall:
    """One file or subroutine that is being followed."""

    parser: BatchParser
    args: list[str]  # from %0 on
    rest: str  # %*
    caller: ScriptCommand | None
    saved: list[tuple[dict[str, str], Path, bool]] = field(default_factory=list)  # by each setlocal
    before: dict[str, str] = field(default_factory=dict)  # the variables as the statement began
    loops: dict[str, str] = field(default_factory=dict)


class _BatchReader:
    """The state of the cmd that follows one file. Each `_do_NAME` method is one of cmd's own commands."""

    def __init__(self, reading: ScriptReading, folder: Path, env: Mapping[str, str]) -> None:
        self.reading, self.folder, self.env = reading, folder, dict(env)
        self.status, self.delayed, self.is_captured = 0, False, False
        self.output = self.input = ""  # of the last command, and for the next one in a pipe
        self._calls: list[_BatchCall] = []
        self._pushed: list[Path] = []
        self._statements = 0

    def follow(self, parser: BatchParser, rest: str, caller: ScriptCommand | None) -> None:
        """Follow a file, or a subroutine, from where its parser stands to its end."""
        if len(self._calls) > _MOST_CALLS:
            raise ReadingOver
        call = _BatchCall(parser, [str(parser.path), *variables.split_items(rest)], rest, caller)
        self._calls.append(call)
        while statement := parser.next_statement():
            call.before, call.loops = self._visible(), {}
            with suppress(_Jump):
                self._run(statement)
        while call.saved:
            self.env, self.folder, self.delayed = call.saved.pop()
        self._calls.pop()

    def _visible(self) -> dict[str, str]:
        """Return the variables, and after them those that cmd computes."""
        computed = {"CD": str(self.folder), "ERRORLEVEL": str(self.status), "RANDOM": "1"}
        computed |= {"DATE": time.strftime("%x"), "TIME": time.strftime("%H:%M:%S.00")}
        return self.env | {name: value for name, value in computed.items() if name not in self.env}

    def _expanded(self, text: str) -> str:
        call = self._calls[-1]
        line = variables.with_percents(readable(text), call.before, call.args, call.rest, self.folder)
        line = variables.with_loop_values(variables.without_carets(line), call.loops, self.folder)
        return variables.with_delayed(line, self._visible()) if self.delayed else line

    def _path(self, word: str) -> Path:
        return Path(os.path.normpath(self.folder / word.strip().replace('"', "").replace("\\", "/")))

    def _matches(self, word: str) -> list[str]:
        pattern = glob.escape(str(self._path(word))).replace("[*]", "*").replace("[?]", "?")
        return sorted(glob.glob(pattern)) if word.strip('" ') else []  # noqa: PTH207

    def _run(self, statement: Statement) -> bool:
        """Follow a statement, and return whether it has succeeded."""
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise ReadingOver
        if isinstance(statement, BatchCommand):
            return self._run_line(statement.place, self._expanded(statement.text))
        if isinstance(statement, BatchIf):
            return self._run(statement.then if self._holds(statement.parts) else statement.otherwise)
        if isinstance(statement, BatchFor):
            for values in self._rounds(statement):
                letters = (chr(ord(statement.parts["letter"]) + at) for at in range(len(values)))
                self._calls[-1].loops |= dict(zip(letters, values))
                self._run(statement.body)
            return True
        return self._run_chain(statement)

    def _run_chain(self, chain: BatchChain) -> bool:
        succeeded = True
        for link, statement in chain.links:
            if link != ("||" if succeeded else "&&"):
                self.input = self.output if link == "|" else ""
                succeeded = self._run(statement)
        return succeeded

    def _holds(self, parts: Mapping[str, str]) -> bool:
        test, left, right = (
            parts["test"].lower(),
            self._expanded(parts["left"]),
            self._expanded(parts["right"]),
        )
        is_number = re.compile(r"-?\d+").fullmatch
        if test == "exist":
            holds = bool(self._matches(right))
        elif test == "defined":
            holds = right.upper() in map(str.upper, self.env)
        elif test == "errorlevel":
            holds = bool(is_number(right)) and self.status >= int(right)
        else:
            compare = getattr(operator, _COMPARISONS[parts["operator"].lower()])
            if parts["operator"] != "==" and is_number(left) and is_number(right):
                holds = compare(int(left), int(right))
            else:
                holds = compare(left.lower(), right.lower()) if parts["fold"] else compare(left, right)
        return holds != bool(parts["negated"])

    def _rounds(self, loop: BatchFor) -> Iterator[list[str]]:
        """Yield the values of a loop's letters, for each of its rounds."""
        kind, items = loop.parts["kind"].lower(), self._expanded(loop.parts["items"]).strip()
        if kind == "f":
            options = self._expanded(loop.parts["options"])
            skipped = re.search(r"(?i)skip=(\d+)", options)
            lines = self._loop_text(loop.place, items, "usebackq" in options.lower()).splitlines()
            fields = (
                variables.loop_fields(line, options) for line in lines[int(skipped[1]) if skipped else 0 :]
            )
            yield from filter(None, fields)
        elif kind == "l":
            first, step, last = (*map(int, re.findall(r"-?\d+", items)), 0, 0, 0)[:3]
            yield from ([str(number)] for number in range(first, last + (-1 if step < 0 else 1), step or 1))
        else:
            for item in variables.split_items(items):
                yield from ([name] for name in (self._matches(item) if re.search(r"[*?]", item) else [item]))

    def _loop_text(self, place: ScriptPlace, items: str, backquoted: bool) -> str:
        """Return the text that `for /f` goes through: a command's output, a string, or files."""
        command_mark, string_mark = "`'" if backquoted else "'\""
        if items.startswith(string_mark):
            return items[1:-1]
        if not items.startswith(command_mark):
            files = (Path(name) for item in variables.split_items(items) for name in self._matches(item))
            return "\n".join(readable(script_text(file)) for file in files)
        text = items[1:-1].replace("%", "%%").replace("!", "")
        parser = BatchParser(place.file, "\n" * (place.line - 1) + text.encode().decode("latin-1"))
        inner = _BatchReader(self.reading, self.folder, self.env)
        inner.is_captured = True
        inner.follow(parser, "", self._calls[-1].caller)
        return inner.output

    def _run_line(self, place: ScriptPlace, line: str) -> bool:
        """Follow one command whose variables have been filled in, and return whether it has succeeded."""
        words, self.output = tuple(variables.split_words(line)), ""
        if not words:
            return True
        command = ScriptCommand(
            place, words, self.folder, dict(self.env), self.is_captured, self._calls[-1].caller
        )
        if own := _OWN_COMMAND.fullmatch(line):
            name = {"chdir": "cd"}.get(own[1].lower(), own[1].lower())
            status = getattr(self, f"_do_{name}")(own[2], command)
        else:
            self.reading.count(command)
            status = self._run_program(command, line, is_called=False)
        self.status = self.status if status is None else status
        return not status

    def _run_program(self, command: ScriptCommand, line: str, is_called: bool) -> int | None:
        name, file = command_name(command.words[0]), commands.find_executable(command.words[0], command)
        if re.fullmatch(r"[a-z]:", command.words[0].lower()):  # it changes the drive
            self.folder = (
                self.folder if self.folder.drive.lower() == line.strip().lower() else self._path(line + "/")
            )
            return None
        if name == "cmd" and (inner := re.search(r"(?is)/[ck]\s*(.*)", line)):
            text = re.sub(r'^"(.*[ &].*(?<!\.bat)(?<!\.exe))"$', r"\1", inner[1].strip())
            return int(
                not all(self._run_line(command.place, f"call {part}") for part in re.split("&+", text))
            )
        if environment := commands.conda_activation(command):
            self.env |= commands.conda_variables(environment, command)
            for hook in sorted(Path(self.env["CONDA_PREFIX"]).glob("etc/conda/activate.d/*.bat")):
                self._follow_file(hook, "", command)
            return 0
        if file and file.suffix.lower() in BATCH_SUFFIXES and name not in commands.CONDAS:
            self._follow_file(file, re.sub(r'^\s*("[^"]*"|\S)+\s*', "", line), command)
            if not is_called:  # without `call`, cmd does not come back
                self._do_goto(":eof", command)
            return self.status
        unwrapped = commands.unwrapped(command)
        status, self.output = self.reading.run(unwrapped, self.input) if unwrapped.words else Printed()
        return status

    def _caller_for(self, command: ScriptCommand) -> ScriptCommand | None:
        return command if command.place.file == self.reading.path else command.caller

    def _follow_file(self, path: Path, rest: str, command: ScriptCommand) -> None:
        if path not in self.reading.files:
            self.reading.files.append(path)
        self.follow(BatchParser(path, script_text(path)), rest.strip(), self._caller_for(command))

    def _set(self, name: str, value: str) -> None:
        name = next((known for known in self.env if known.upper() == name.upper()), name.upper())
        self.env.pop(name, None)
        if value:
            self.env[name] = value

    def _do_echo(self, rest: str, command: ScriptCommand) -> None:
        self.output = f"{rest}\n"
        if rest.strip().lower() not in ("", "on", "off"):
            self.reading.last_words = rest.strip()

    def _do_set(self, rest: str, command: ScriptCommand) -> None:
        mode = rest[:2].lower() if rest.startswith("/") else ""
        text = rest[len(mode) :].lstrip()
        if text.startswith('"'):
            text = text[1:].rpartition('"')[0] or text[1:]
        name, equals, value = text.partition("=")
        if mode == "/p" and name:
            self.reading.note_question(command, "Enter")
        elif mode == "/a":
            self._set(name.strip(" +-"), self._sum(name, value, command))
        elif equals and name:
            self._set(name, value)

    def _sum(self, name: str, expression: str, command: ScriptCommand) -> str:
        """Return the value of `set /a`, if it only adds and subtracts."""
        if name.endswith(("+", "-")):
            expression = name + expression
        known = {key.upper(): value for key, value in self.env.items()}
        numbers = re.sub(r"[A-Za-z_]\w*", lambda word: known.get(word[0].upper(), "0"), expression).replace(
            " ", ""
        )
        if re.fullmatch(r"[+-]?\d+([+-]\d+)*", numbers) and re.fullmatch(r"\w+ *[+-]?", name):
            return str(sum(map(int, re.findall(r"[+-]?\d+", numbers))))
        return self.reading.leave_out(replace(command, is_captured=True)).text.strip()

    def _do_path(self, rest: str, command: ScriptCommand) -> None:
        if rest.strip():
            self._set("PATH", rest.lstrip("= "))

    def _do_setlocal(self, rest: str, command: ScriptCommand) -> None:
        self._calls[-1].saved.append((dict(self.env), self.folder, self.delayed))
        if choice := re.search(r"(en|dis)abledelayedexpansion", rest.lower()):
            self.delayed = choice[1] == "en"

    def _do_endlocal(self, rest: str, command: ScriptCommand) -> None:
        if saved := self._calls[-1].saved:
            self.env, self.folder, self.delayed = saved.pop()

    def _do_goto(self, rest: str, command: ScriptCommand) -> None:
        parser, label = self._calls[-1].parser, "".join(rest.lstrip(": ").split()[:1])
        if label.lower() == "eof" or not parser.go_to(label):
            parser.at = len(parser.text)
        raise _Jump

    def _do_exit(self, rest: str, command: ScriptCommand) -> None:
        if not rest.lower().startswith("/b"):
            raise ReadingOver
        if status := re.search(r"-?\d+", rest):
            self.status = int(status[0])
        self._do_goto(":eof", command)

    def _do_call(self, rest: str, command: ScriptCommand) -> int | None:
        if not rest.startswith(":"):
            if _OWN_COMMAND.fullmatch(rest) or not rest.strip():
                return int(
                    not self._run_line(
                        command.place, variables.with_percents(rest, self._visible(), [], "", self.folder)
                    )
                )
            return self._run_program(replace(command, words=tuple(variables.split_words(rest))), rest, True)
        label, _, args = rest[1:].partition(" ")
        parser = BatchParser(command.place.file, self._calls[-1].parser.text)
        if not parser.go_to(label):
            return 1
        self.follow(parser, args.strip(), self._caller_for(command))
        return self.status

    def _do_start(self, rest: str, command: ScriptCommand) -> int | None:
        line, before = re.sub(r'^"[^"]*"\s*', "", rest), self.folder
        while option := re.match(r'(?i)/(?:d\s*("[^"]*"|\S+)|(?:affinity|node)\s+\S+|\w+(?=\s))\s*', line):
            self.folder, line = self._path(option[1]) if option[1] else self.folder, line[option.end() :]
        if not re.match(r'"?\w\w+://', line):  # an address would open a browser
            self._run_line(command.place, f"call {line}")
        self.folder = before
        return None

    def _do_shift(self, rest: str, command: ScriptCommand) -> None:
        del self._calls[-1].args[1:2]

    def _do_cd(self, rest: str, command: ScriptCommand) -> int:
        folder = self._path(re.sub(r"(?i)^/d\b", "", rest))
        self.output = "" if rest.strip() else f"{self.folder}\n"
        self.folder = folder if folder.is_dir() else self.folder
        return int(not folder.is_dir())

    def _do_pushd(self, rest: str, command: ScriptCommand) -> int:
        self._pushed.append(self.folder)
        return self._do_cd(rest, command)

    def _do_popd(self, rest: str, command: ScriptCommand) -> None:
        self.folder = self._pushed.pop() if self._pushed else self.folder

    def _do_choice(self, rest: str, command: ScriptCommand) -> int:
        named, default = (re.search(rf"(?i)/{letter}[: ]\s*(\w+)", rest) for letter in "cd")
        keys = (named[1] if named else "YN").upper()
        key = default[1].upper() if default else keys[0]
        self.reading.note_question(command, key)
        return keys.find(key) + 1

    def _do_dir(self, rest: str, command: ScriptCommand) -> int:
        found = self._matches(
            next((word for word in command.words[1:] if not re.match(r"/\w(:?-?\w)?$", word)), ".")
        )
        paths = [
            inner
            for path in map(Path, found)
            for inner in (path.iterdir() if path.is_dir() and "*" not in rest else [path])
        ]
        self.output = "".join(f"{path.name}\n" for path in paths)
        return int(not found)

    def _do_where(self, rest: str, command: ScriptCommand) -> int:
        file = commands.find_executable(command.words[-1], command)
        self.output = f"{file}\n" if file else ""
        return int(not file)

    def _do_type(self, rest: str, command: ScriptCommand) -> None:
        self.output = "".join(readable(script_text(Path(name))) for name in self._matches(rest))


def read_batch(reading: ScriptReading, args: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
    """Go through a .bat file that begins in `folder` with `env`, and note what it does in `reading`."""
    parser = BatchParser(reading.path, script_text(reading.path))
    with suppress(ReadingOver):
        _BatchReader(reading, folder, env).follow(parser, subprocess.list2cmdline(args), None)
