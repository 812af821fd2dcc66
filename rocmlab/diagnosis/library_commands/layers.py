"""From the commands in a log to its distinct layers, with how often each was called."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rocmlab.diagnosis.library_commands.parsing import OPERATOR_BY_FORMAT, CommandInLog, find_commands
from rocmlab.diagnosis.reader import Source, read_log
from rocmlab.engine.plan import MOST_CASES, make_case, vary
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.core.logs import CommandFormat, Flags, LoggedCall, RowFormat

# A command's text, and whether the logger wrote it. Its flags would take ten times the memory.
_CommandKey = tuple[str, bool]


@dataclass
class LoggedLayer:
    """One layer of a model, put together from the commands of its forward and backward passes."""

    forward: Case
    guesses: set[str]  # remarks on what every one of its commands left to be guessed
    passes: Counter[str] = field(default_factory=Counter)  # a pass that was only searched for counts 0
    axes: dict[str, Any] = field(default_factory=dict)  # what single passes told
    caveats: set[str] = field(default_factory=set)

    def add(self, call: LoggedCall, count: int) -> None:
        """Take in one of the layer's commands, which was called `count` times."""
        self.passes.update(dict.fromkeys(call.passes, count))
        for name, value in call.axes.items():
            self.axes[name] = max(value, self.axes.get(name, value))
        self.caveats.update(call.caveats)
        self.guesses.intersection_update(call.guesses)

    @property
    def calls(self) -> int:
        """How often its most frequent pass was called."""
        return max(self.passes.values())

    @property
    def case(self) -> Case:
        """The case that stands for all of its passes."""
        return vary(self.forward, None, **self.axes) if self.axes else self.forward


@dataclass(frozen=True)
class SkippedCommand:
    """A command that no case can stand for, with the reason and how often it was called."""

    command: str
    reason: str
    count: int


def read_layers(source: Source) -> tuple[list[LoggedLayer], list[SkippedCommand]]:
    """Return a log's layers and its skipped commands, both in the order of their first command."""
    calls, counts = _distinct_calls(source)
    layers: dict[Case, LoggedLayer] = {}
    skipped: Counter[tuple[str, str]] = Counter()
    for key, call_or_reason in calls.items():
        if isinstance(call_or_reason, str):
            text, _ = key
            skipped[text, call_or_reason] += counts[key]
        else:
            call = call_or_reason
            layer = layers.setdefault(call.layer, LoggedLayer(call.layer, set(call.guesses)))
            layer.add(call, counts[key])
    skipped_commands = [SkippedCommand(text, reason, count) for (text, reason), count in skipped.items()]
    return list(layers.values()), skipped_commands


def _distinct_calls(source: Source) -> tuple[dict[_CommandKey, LoggedCall | str], Counter[_CommandKey]]:
    """Return each distinct command's call, or the reason why it has none, and how often it was called."""
    calls: dict[_CommandKey, LoggedCall | str] = {}
    counts: Counter[_CommandKey] = Counter()
    for occurrence in find_commands(read_log(source)):
        key = occurrence.command.text, occurrence.is_from_logger
        if key not in calls:
            if len(calls) == MOST_CASES:
                raise LabError(f"the log has over {MOST_CASES:,} distinct commands, which is the limit")
            try:
                calls[key] = _read_call(occurrence)
            except LabError as reason:
                calls[key] = str(reason)
        if occurrence.is_search:
            continue
        if isinstance(occurrence.command.format, RowFormat):
            counts[key] = 1  # such a file lists each distinct call once, however often it ran
        else:
            counts[key] += 1
    return calls, counts


def _read_call(occurrence: CommandInLog) -> LoggedCall:
    """Return the call that a command stands for, or raise LabError with the reason why no case can."""
    command, form = occurrence.command, occurrence.command.format
    if form is None:
        raise LabError(f"{command.base} is neither {' nor '.join(_titles_of_known_bases())}")
    if command.problem:
        raise LabError(command.problem)
    make_its_case = partial(make_case, OPERATOR_BY_FORMAT[form].name)
    if isinstance(form, RowFormat):
        return form.read_call(command.text, make_its_case)
    flags = Flags(command.base, dict(command.flags), form.flags, occurrence.is_from_logger)
    return form.read_call(flags, make_its_case)


def _titles_of_known_bases() -> list[str]:
    """Return in words the kinds of MIOpenDriver command that some operator reads."""
    return [
        operator.logs.title
        for form, operator in OPERATOR_BY_FORMAT.items()
        if operator.logs and isinstance(form, CommandFormat) and form.base
    ]
