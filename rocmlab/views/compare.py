"""A comparison of runs, in sentences, tables and plots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rocmlab.investigation.analysis.compare import (
    CHANGES,
    Difference,
    Pair,
    machine_differences,
    regressions,
    standing_between,
)
from rocmlab.model.codec import encode
from rocmlab.model.record import only_scripts
from rocmlab.model.result import Result
from rocmlab.views import program
from rocmlab.views.labels import MARKS, short_labels, urgency
from rocmlab.views.plots.comparison import CHANGE_MARKS, error_plot, speed_plot
from rocmlab.views.run import is_example, machine_lines
from rocmlab.views.sharing import command_lines_of
from rocmlab.views.summary import count, micros
from rocmlab.views.view import Displayed, Part, View, render

if TYPE_CHECKING:
    import pandas

    from rocmlab.api.run import Run

MOST_ROWS = 40  # of each kind of change
_WORDS = {
    "changed": "failing differently",
    "failing": "still failing",
    "not judged": "judged on one side only",
    "same": "unchanged",
}


class Row(NamedTuple):
    change: str
    label: str
    detail: str
    minor: bool = False


def _outcome(result: Result) -> str:
    why = "; ".join(filter(None, (program.rate(result), result.message, str(result.known or ""))))
    return f"{result.shown} ({why})" if why and result.verdict != "pass" else result.shown


def describe(pair: Pair) -> str:
    old, new, timing = pair.before, pair.after, pair.timing
    parts = []
    if pair.change == "failing":
        parts.append(_outcome(new))
    elif pair.change in ("broken", "fixed", "changed", "not judged"):
        parts.append(f"{_outcome(old)} → {_outcome(new)}")
    elif timing:
        doubt = (
            ", on another device"
            if not pair.same_device
            else ", too noisy to tell" * (timing.change == "noisy")
        )
        span = f"{micros(timing.before_us)} → {micros(timing.after_us)}"
        basis = "wall time" if new.case.is_script else timing.basis
        parts.append(f"{basis} {span} ({float(f'{timing.ratio:.2g}'):g}x{doubt})")
    if old.backend and new.backend and old.backend != new.backend:
        parts.append(f"backend {old.backend} → {new.backend}")
    return "; ".join(parts) or new.shown


def _tally(found: Difference) -> str:
    counts = Counter(pair.change for pair in found.pairs)
    minor = Counter(pair.change for pair in found.pairs if pair.after.is_minor)

    def said(change: str, aside: str = " ({})") -> str:
        words = f"{counts[change]:,} {_WORDS.get(change, change)}"
        which = "minor" if minor[change] == counts[change] else f"{minor[change]:,} minor"
        return words + aside.format(which) if minor[change] else words

    if not counts.keys() - {"same", "failing"}:
        failing = f" ({said('failing', ', {}')})" if counts["failing"] else ""
        return f"no change in {count(len(found.pairs), 'case')}{failing}"
    return ", ".join(said(change) for change in CHANGES if counts[change])


def _remarks(found: Difference, before: str, after: str) -> Iterator[str]:
    timed = [(pair, pair.timing) for pair in found.pairs if pair.timing and pair.change == "same"]
    if moved := sum(not pair.same_device for pair, _ in timed):
        yield f"{count(moved, 'case')} ran on another device: the timings are shown, and not judged."
    if noisy := sum(pair.same_device and timing.change == "noisy" for pair, timing in timed):
        yield f"Too noisy to tell the speed of {count(noisy, 'case')}; time again on an idle machine."
    if rerouted := sum("" != p.before.backend != p.after.backend != "" for p in found.pairs):
        yield f"{count(rerouted, 'case')} ran on another backend."
    for name, alone in ((before, found.only_before), (after, found.only_after)):
        if alone:
            findings = sum(result.is_finding for result in alone)
            among = f", with {count(findings, 'finding')}" if findings else ""
            if minor := sum(result.is_minor for result in alone):
                among += f" ({minor:,} minor)"
            yield f"Not compared: {count(len(alone), 'case')} only in {name}{among}."


def _brief(result: Result) -> dict[str, Any]:
    median = result.latency.median_us if result.latency else None
    named = {
        name: getattr(result, name)
        for name in ("verdict", "impact", "unjudged", "message", "backend", "machine")
    }
    return {**named, "known": result.known.id if result.known else "", "median_us": median}


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """`regressions`, `frame`, `to_dict` and `runs`. As a cell's last line it shows what changed."""

    runs: tuple[Run, ...]  # the baseline first
    names: tuple[str, ...]
    differences: tuple[Difference, ...]  # one for each run after the baseline

    @property
    def regressions(self) -> tuple[Pair, ...]:
        return regressions(self.differences)

    def each(self) -> Iterator[tuple[str, Difference]]:
        return zip(self.names[1:], self.differences)

    @property
    def first_broken(self) -> str | None:
        """The first of the runs in which a case that worked in the baseline is seriously broken."""
        broken = (
            name
            for name, found in self.each()
            for pair in found.pairs
            if pair.change == "broken" and not pair.after.is_minor
        )
        return next(broken, None)

    @property
    def headline(self) -> str:
        lead = "No serious regression. " if standing_between(self.differences).minor else ""
        if self.first_broken and (self.runs[2:] or only_scripts(self.runs[0].results)):
            lead = f"The first that breaks is {self.first_broken}. "
        for name, run in zip(self.names, self.runs):
            if run.missing:
                planned = count(len(run.results) + run.missing, "case")
                lead += f"Incomplete: {name} has {len(run.results):,} of its {planned}. "
        return lead + " ".join(f"{self.names[0]} → {name}: {_tally(found)}." for name, found in self.each())

    @property
    def remarks(self) -> list[str]:
        shared = [note for note in self.runs[0].notes if all(note in run.notes for run in self.runs)]
        lines = [f"{', '.join(self.names)}: {note}" for note in shared]
        for name, run in zip(self.names, self.runs):
            lines += [f"{name}: {note}" for note in run.notes if note not in shared]
        for name, run in zip(self.names, self.runs):
            if unjudged := sum(result.is_unjudged for result in run.results):
                lines.append(f"{name}: {count(unjudged, 'case')} not judged.")
        for name, found in self.each():
            prefix = f"{name}: " * (len(self.runs) > 2)
            lines += [prefix + remark for remark in _remarks(found, self.names[0], name)]
        return lines

    @property
    def machines(self) -> list[str]:
        return [f"{name}: {line}" for name, run in zip(self.names, self.runs) for line in machine_lines(run)]

    @cached_property
    def machine_differences(self) -> dict[str, list[str]]:
        return machine_differences(self.runs)

    def rows(self, found: Difference, name: str) -> list[Row]:
        """Regressions first and minor findings late, with a line in place of what is beyond MOST_ROWS."""
        alone = {f"only in {self.names[0]}": found.only_before, f"only in {name}": found.only_after}
        results = [*(pair.before for pair in found.pairs), *found.only_before, *found.only_after]
        labels = dict(zip(map(id, results), short_labels(results)))
        groups: dict[tuple[str, bool], list[Any]] = {
            (c, minor): [] for minor in (False, True) for c in CHANGES
        }
        groups["same", False] = groups.pop(("same", False))
        for pair in found.pairs:
            groups[pair.change, pair.after.is_minor].append(pair)
        rows = []
        for (change, minor), pairs in groups.items():
            if change in ("slower", "faster"):
                pairs.sort(key=lambda pair: -max(pair.timing.ratio, 1 / pair.timing.ratio))
            rows += [
                Row(change, labels[id(pair.before)], describe(pair), minor) for pair in pairs[:MOST_ROWS]
            ]
            if len(pairs) > MOST_ROWS:
                rows.append(Row(change, f"and {len(pairs) - MOST_ROWS:,} more", "", minor))
        for where, left in alone.items():
            first = sorted(left, key=urgency)[:MOST_ROWS]
            rows += [Row("alone", labels[id(r)], f"{where}: {_outcome(r)}") for r in first]
            if len(left) > MOST_ROWS:
                rows.append(Row("alone", f"and {len(left) - MOST_ROWS:,} more", where))
        return rows

    def to_dict(self) -> dict[str, Any]:
        cases = [
            {
                "run": name,
                "case": pair.before.case.to_json(),
                "change": pair.change,
                "before": _brief(pair.before),
                "after": _brief(pair.after),
                "same_device": pair.same_device,
                "timing": pair.timing and {**asdict(pair.timing), "ratio": pair.timing.ratio},
            }
            for name, found in self.each()
            for pair in found.pairs
        ]
        unmatched = [
            {"run": name, "only_in": where, "case": result.case.to_json(), **_brief(result)}
            for name, found in self.each()
            for where, alone in ((self.names[0], found.only_before), (name, found.only_after))
            for result in alone
        ]
        whole: dict[str, Any] = {
            "headline": self.headline,
            "regressions": len(self.regressions),
            "runs": self.names,
        }
        whole |= {"first_broken": self.first_broken, "incomplete": standing_between(self.differences).gaps}
        parts = {"machines": self.machine_differences, "cases": cases, "unmatched": unmatched}
        return dict(encode({**whole, "remarks": self.remarks, **parts}))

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
                "time_ratio": pair.timing and pair.timing.ratio,
            }
            for name, found in self.each()
            for pair in found.pairs
        )

    def view(self) -> View:
        improved = any(p.change in ("fixed", "faster") for found in self.differences for p in found.pairs)
        worst = standing_between(self.differences)
        tone = "plain" if worst.state == "pass" and not improved else worst.tone
        example = all(map(is_example, self.runs))
        parts: list[Part] = [
            render(
                "banner.html.j2",
                tone=tone,
                headline=self.headline,
                remarks=self.remarks,
                machines=self.machines,
                example=example,
            )
        ]
        for name, found in self.each():
            sides = (self.names[0], name)
            parts.append(
                render(
                    "compare.html.j2",
                    sides=sides,
                    rows=self.rows(found, name),
                    marks=CHANGE_MARKS,
                    minor=MARKS["minor"],
                )
            )
            calls = [pair for pair in found.pairs if not pair.after.case.is_script]
            parts += filter(
                None, (error_plot(calls, sides) if calls else None, speed_plot(found.pairs, sides))
            )
        parts.append(
            render("compare_machines.html.j2", names=self.names, differences=self.machine_differences)
        )
        machines = "; ".join(self.machines)
        view = View(
            self.headline, tuple(parts), worst.finding, machines, worst.minor, worst.gaps, example=example
        )
        return replace(view, command_lines=command_lines_of(*self.runs))

    def __repr__(self) -> str:
        return f"<Comparison of {self.headline}>"
