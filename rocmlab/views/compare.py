"""A comparison of runs, in sentences, tables and plots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rocmlab.investigation.analysis.compare import (
    CHANGES,
    Difference,
    Pair,
    machine_differences,
    regressions,
    status_between,
)
from rocmlab.model.codec import encode
from rocmlab.model.record import RunRecord, only_scripts
from rocmlab.model.result import Result
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    ByFormat,
    Column,
    Figure,
    Folded,
    Heading,
    NewOutput,
    Only,
    Paragraph,
    Section,
    Stack,
    Table,
    in_html,
    in_text,
)
from rocmlab.views.document import Document, Documented
from rocmlab.views.labels import MARKS, short_labels, urgency
from rocmlab.views.phrases import count, duration, two_digits
from rocmlab.views.plots.comparison import CHANGE_MARKS, error_plot, speed_plot
from rocmlab.views.program_figures import failure_rate
from rocmlab.views.redaction import command_lines_of
from rocmlab.views.run import is_example, machine_lines

if TYPE_CHECKING:
    import pandas

MOST_ROWS = 40  # of each kind of change
_CHANGE_WORDS = {
    "changed": "failing differently",
    "failing": "still failing",
    "not judged": "judged on one side only",
    "same": "unchanged",
}
_BRIEF_FIELDS = ("verdict", "impact", "unjudged", "message", "backend", "machine")


class ChangeRow(NamedTuple):
    """A line of a comparison's table: one case, or the number of those that are left out."""

    change: str
    label: str
    detail: str
    minor: bool = False


@dataclass(frozen=True, repr=False)
class RunComparison(Documented):
    """`regressions`, `frame`, `to_dict` and `runs`. As a cell's last line it shows what changed."""

    runs: tuple[RunRecord, ...]  # the baseline first
    names: tuple[str, ...]
    differences: tuple[Difference, ...]  # one for each run after the baseline

    @property
    def regressions(self) -> tuple[Pair, ...]:
        return regressions(self.differences)

    def each(self) -> Iterator[tuple[str, Difference]]:
        """Yield the name of each run after the baseline, and how it differs from that."""
        return zip(self.names[1:], self.differences)

    @property
    def first_broken(self) -> str | None:
        """The first of the runs in which a case that worked in the baseline is seriously broken."""
        for name, difference in self.each():
            if any(pair.change == "broken" and not pair.after.is_minor for pair in difference.pairs):
                return name
        return None

    @property
    def headline(self) -> str:
        sentences = []
        if self.first_broken and (len(self.runs) > 2 or only_scripts(self.runs[0].results)):
            sentences.append(f"The first that breaks is {self.first_broken}.")
        elif status_between(self.differences).minor:
            sentences.append("No serious regression.")
        for name, run in zip(self.names, self.runs):
            if run.missing:
                planned = count(len(run.results) + run.missing, "case")
                sentences.append(f"Incomplete: {name} has {len(run.results):,} of its {planned}.")
        sentences += [f"{self.names[0]} → {name}: {_tally(difference)}." for name, difference in self.each()]
        return " ".join(sentences)

    @property
    def remarks(self) -> list[str]:
        """The runs' notes, and what could not be compared."""
        shared = [note for note in self.runs[0].notes if all(note in run.notes for run in self.runs)]
        lines = [f"{', '.join(self.names)}: {note}" for note in shared]
        for name, run in zip(self.names, self.runs):
            lines += [f"{name}: {note}" for note in run.notes if note not in shared]
        for name, run in zip(self.names, self.runs):
            if unjudged := sum(result.is_unjudged for result in run.results):
                lines.append(f"{name}: {count(unjudged, 'case')} not judged.")
        for name, difference in self.each():
            prefix = f"{name}: " if len(self.runs) > 2 else ""
            lines += [prefix + remark for remark in _remarks(difference, self.names[0], name)]
        return lines

    @property
    def machines(self) -> list[str]:
        return [f"{name}: {line}" for name, run in zip(self.names, self.runs) for line in machine_lines(run)]

    @cached_property
    def machine_differences(self) -> dict[str, list[str]]:
        return machine_differences(self.runs)

    def rows(self, difference: Difference, name: str) -> list[ChangeRow]:
        """Return the table of the run called `name`: regressions first, and minor findings late."""
        results = [
            *(pair.before for pair in difference.pairs),
            *difference.only_before,
            *difference.only_after,
        ]
        labels = dict(zip(map(id, results), short_labels(results)))
        rows = []
        for (change, is_minor), pairs in _by_change(difference.pairs).items():
            for pair in pairs[:MOST_ROWS]:
                rows.append(ChangeRow(change, labels[id(pair.before)], _describe_change(pair), is_minor))
            if len(pairs) > MOST_ROWS:
                rows.append(ChangeRow(change, f"and {len(pairs) - MOST_ROWS:,} more", "", is_minor))
        for side, unmatched in ((self.names[0], difference.only_before), (name, difference.only_after)):
            for result in sorted(unmatched, key=urgency)[:MOST_ROWS]:
                rows.append(
                    ChangeRow("alone", labels[id(result)], f"only in {side}: {_verdict_and_why(result)}")
                )
            if len(unmatched) > MOST_ROWS:
                rows.append(ChangeRow("alone", f"and {len(unmatched) - MOST_ROWS:,} more", f"only in {side}"))
        return rows

    def to_dict(self) -> dict[str, Any]:
        cases, unmatched = [], []
        for name, difference in self.each():
            cases += [{"run": name, **_pair_as_json(pair)} for pair in difference.pairs]
            for side, results in ((self.names[0], difference.only_before), (name, difference.only_after)):
                for result in results:
                    unmatched.append(
                        {"run": name, "only_in": side, "case": result.case.to_json(), **_brief(result)}
                    )
        comparison = {
            "headline": self.headline,
            "regressions": len(self.regressions),
            "runs": self.names,
            "first_broken": self.first_broken,
            "incomplete": status_between(self.differences).gaps,
            "remarks": self.remarks,
            "machines": self.machine_differences,
            "cases": cases,
            "unmatched": unmatched,
        }
        return dict(encode(comparison))

    @property
    def frame(self) -> pandas.DataFrame:
        """One row for each case that a run shares with the baseline."""
        import pandas

        return pandas.DataFrame(
            {
                "run": name,
                **pair.before.case.settings,
                "change": pair.change,
                **{f"{key}_before": value for key, value in _brief(pair.before).items()},
                **{f"{key}_after": value for key, value in _brief(pair.after).items()},
                "time_ratio": pair.timing.ratio if pair.timing else None,
            }
            for name, difference in self.each()
            for pair in difference.pairs
        )

    def document(self) -> Document:
        return comparison_document(self)

    def __repr__(self) -> str:
        return f"<Comparison of {self.headline}>"


def comparison_document(comparison: RunComparison) -> Document:
    """Return what changed in each run after the baseline, and what differs between their machines."""
    headline, machines = comparison.headline, comparison.machines
    overall_status, example = status_between(comparison.differences), all(map(is_example, comparison.runs))
    changes = {pair.change for difference in comparison.differences for pair in difference.pairs}
    tone = (
        "plain"
        if overall_status.state == "pass" and not changes & {"fixed", "faster"}
        else overall_status.tone
    )
    traits = [f"{trait}: {' -> '.join(values)}" for trait, values in comparison.machine_differences.items()]
    blocks: list[Block] = [
        Banner(headline, tone, comparison.remarks, machines, example=example, text_layout="last"),
        in_text(Stack([*map(Paragraph, traits)])),
    ]
    for name, difference in comparison.each():
        blocks += [NewOutput(), *_difference_blocks(comparison, name, difference)]
    blocks += [
        NewOutput(),
        in_html(Section("What differs between the machines", [_machine_table(comparison)])),
    ]
    return Document(
        headline,
        blocks,
        overall_status,
        machine="; ".join(machines),
        example=example,
        command_lines=command_lines_of(*comparison.runs),
    )


def _difference_blocks(comparison: RunComparison, name: str, difference: Difference) -> list[Block]:
    """Return one run's changes. Text has the unchanged cases only if they ran on another device."""
    sides = (comparison.names[0], name)
    rows = comparison.rows(difference, name)
    changed = [row for row in rows if row.change != "same"]
    unchanged = [row for row in rows if row.change == "same"]
    text_rows = changed if all(pair.same_device for pair in difference.pairs) else rows
    text_title = f"{name}:" if text_rows and len(comparison.runs) > 2 else ""
    return [
        in_html(
            _change_table(changed, sides), Folded(f"Unchanged in {name}", [_change_table(unchanged, sides)])
        ),
        in_text(Heading(text_title), _change_table(text_rows, sides)),
        Only(("html",), lambda: _plots(difference, sides)),
    ]


def _change_table(rows: Sequence[ChangeRow], sides: tuple[str, str]) -> Table:
    cells = []
    for row in rows:
        mark = MARKS["minor"] if row.minor else CHANGE_MARKS[row.change]
        badge = Badge(f"{row.change}, minor" if row.minor else row.change, mark.tone, mark.symbol)
        cells.append((ByFormat(html=badge, text=Badge(row.change, mark.tone)), row.label, row.detail))
    detail = Column(ByFormat(html=" → ".join(sides), text="detail"), wraps=True)
    return Table((Column(ByFormat(text="change")), "case", detail), cells, css="", plain_titles="none")


def _plots(difference: Difference, sides: tuple[str, str]) -> list[Figure]:
    calls = [pair for pair in difference.pairs if not pair.after.case.is_script]
    plots = error_plot(calls, sides) if calls else None, speed_plot(difference.pairs, sides)
    return [plot for plot in plots if plot]


def _machine_table(comparison: RunComparison) -> Block:
    if not comparison.machine_differences:
        return Paragraph("Nothing that a run records: the device, the build and the variables are the same.")
    rows = [(trait, *values) for trait, values in comparison.machine_differences.items()]
    return Table((Column(names_rows=True), *comparison.names), rows, css="", scrolls=False)


def _by_change(pairs: Sequence[Pair]) -> dict[tuple[str, bool], list[Pair]]:
    """Group pairs by their change and whether they are minor, in the order of the table."""
    groups: dict[tuple[str, bool], list[Pair]] = {
        (change, is_minor): [] for is_minor in (False, True) for change in CHANGES
    }
    groups["same", False] = groups.pop(("same", False))  # these go last
    for pair in pairs:
        groups[pair.change, pair.after.is_minor].append(pair)
    for (change, _), group in groups.items():
        if change in ("slower", "faster"):
            group.sort(key=_speed_factor, reverse=True)
    return groups


def _speed_factor(pair: Pair) -> float:
    """Return how many times slower or faster a case has become."""
    return max(pair.timing.ratio, 1 / pair.timing.ratio) if pair.timing else 1


def _verdict_and_why(result: Result) -> str:
    why = "; ".join(filter(None, (failure_rate(result), result.message, str(result.known or ""))))
    return f"{result.shown} ({why})" if why and result.verdict != "pass" else result.shown


def _describe_change(pair: Pair) -> str:
    old, new, timing = pair.before, pair.after, pair.timing
    parts = []
    if pair.change == "failing":
        parts.append(_verdict_and_why(new))
    elif pair.change in ("broken", "fixed", "changed", "not judged"):
        parts.append(f"{_verdict_and_why(old)} → {_verdict_and_why(new)}")
    elif timing:
        ratio = f"{two_digits(timing.ratio)}x"
        if not pair.same_device:
            ratio += ", on another device"
        elif timing.change == "noisy":
            ratio += ", too noisy to tell"
        basis = "wall time" if new.case.is_script else timing.basis
        parts.append(f"{basis} {duration(timing.before_us)} → {duration(timing.after_us)} ({ratio})")
    if _changed_backend(pair):
        parts.append(f"backend {old.backend} → {new.backend}")
    return "; ".join(parts) or new.shown


def _changed_backend(pair: Pair) -> bool:
    old, new = pair.before.backend, pair.after.backend
    return bool(old and new) and old != new


def _tally(difference: Difference) -> str:
    """Return how many cases changed in each way, and how many of those are minor."""
    counts = Counter(pair.change for pair in difference.pairs)
    minor = Counter(pair.change for pair in difference.pairs if pair.after.is_minor)

    def how_many(change: str, minor_form: str) -> str:
        words = f"{counts[change]:,} {_CHANGE_WORDS.get(change, change)}"
        if not minor[change]:
            return words
        return words + minor_form.format(
            "minor" if minor[change] == counts[change] else f"{minor[change]:,} minor"
        )

    if counts.keys() <= {"same", "failing"}:
        failing = f" ({how_many('failing', ', {}')})" if counts["failing"] else ""
        return f"no change in {count(len(difference.pairs), 'case')}{failing}"
    return ", ".join(how_many(change, " ({})") for change in CHANGES if counts[change])


def _remarks(difference: Difference, before: str, after: str) -> Iterator[str]:
    timed = [(pair, pair.timing) for pair in difference.pairs if pair.timing and pair.change == "same"]
    if moved := sum(not pair.same_device for pair, _ in timed):
        yield f"{count(moved, 'case')} ran on another device: the timings are shown, and not judged."
    if noisy := sum(pair.same_device and timing.change == "noisy" for pair, timing in timed):
        yield f"Too noisy to tell the speed of {count(noisy, 'case')}; time again on an idle machine."
    if rerouted := sum(map(_changed_backend, difference.pairs)):
        yield f"{count(rerouted, 'case')} ran on another backend."
    for name, unmatched in ((before, difference.only_before), (after, difference.only_after)):
        if unmatched:
            findings = sum(result.is_finding for result in unmatched)
            among = f", with {count(findings, 'finding')}" if findings else ""
            if minor := sum(result.is_minor for result in unmatched):
                among += f" ({minor:,} minor)"
            yield f"Not compared: {count(len(unmatched), 'case')} only in {name}{among}."


def _brief(result: Result) -> dict[str, Any]:
    """Return the fields of a result that JSON and the frame give for each side."""
    return {
        **{name: getattr(result, name) for name in _BRIEF_FIELDS},
        "known": result.known.id if result.known else "",
        "median_us": result.latency.median_us if result.latency else None,
    }


def _pair_as_json(pair: Pair) -> dict[str, Any]:
    return {
        "case": pair.before.case.to_json(),
        "change": pair.change,
        "before": _brief(pair.before),
        "after": _brief(pair.after),
        "same_device": pair.same_device,
        "timing": {**asdict(pair.timing), "ratio": pair.timing.ratio} if pair.timing else None,
    }
