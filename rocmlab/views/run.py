"""A run as users hold it: it displays itself, and gives its results as a table."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from rocmlab.diagnosis.driver.commands import driver_commands
from rocmlab.engine import runfile
from rocmlab.model.case import show
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.views import summary
from rocmlab.views.labels import MARKS, short_labels, tone_of
from rocmlab.views.remarks import remarks_on
from rocmlab.views.view import Part, View, render

if TYPE_CHECKING:
    import pandas

RECORDED_NOTE = "This run comes with rocmlab. It was recorded on the machine named here, not on this one."

# A page shows this much in full, whatever the size of the run.
MOST_GROUPS, MOST_IN_GROUP, MOST_OTHERS = 20, 4, 24


def machine_lines(run: RunRecord) -> list[str]:
    when = f", {run.created[:10]}" if run.created else ""
    named = len(run.machines) > 1
    return [f"{f'{machine.name}: ' if named else ''}{machine}{when}" for machine in run.machines]


def banner(run: RunRecord) -> Markup:
    tone = tone_of(run.results)
    headline, remarks = summary.headline(run.results), remarks_on(run)
    return render(
        "banner.html.j2", tone=tone, headline=headline, remarks=remarks, machines=machine_lines(run)
    )


def details_html(run: RunRecord) -> Markup:
    from rocmlab.views.groups import by_cause
    from rocmlab.views.result import result_html

    labels = dict(zip(map(id, run.results), short_labels(run.results)))
    sections = [
        (
            group.title,
            [(r, labels[id(r)], result_html(r, run.machine_of(r))) for r in group.results[:MOST_IN_GROUP]],
        )
        for group in by_cause(run)[:MOST_GROUPS]
    ]
    rest = sorted((r for r in run.results if not r.is_finding), key=lambda result: result.verdict == "pass")
    others = [result_html(result, run.machine_of(result)) for result in rest[:MOST_OTHERS]]
    title = (
        f"{len(others)} of the {len(rest):,} cases"
        if len(rest) > len(others)
        else summary.count(len(rest), "case")
    )
    return render(
        "results.html.j2",
        sections=sections,
        others=others,
        others_title=f"{title} without a finding",
        marks=MARKS,
    )


def _row(result: Result) -> dict[str, Any]:
    case, latency = result.case, result.latency
    timing = ("median_us", "spread_us", "bandwidth_gbps", "copy_gbps")
    return {
        "op": case.op,
        **{name: show(value) if isinstance(value, tuple) else value for name, value in case.axes.items()},
        **{name: show(value) for name, value in case.env.items()},
        "verdict": result.verdict,
        "backend": result.backend,
        "error_ratio": result.ratio,
        "failed_checks": ", ".join(result.failed_checks),
        "first_us": result.first_us,
        **{name: getattr(latency, name, None) for name in timing},
        "kernel_us": sum(kernel.total_us for kernel in result.kernels) or None,
        "machine": result.machine,
        "message": result.message,
        "miopen_driver": "\n".join(driver_commands(case)),
    }


class Run(RunRecord):
    """`results`, `findings`, `machine`, `frame` and `save`. As a cell's last line it shows what was found."""

    @classmethod
    def of(cls, record: RunRecord) -> Run:
        return cls(record.machines, record.results, record.created, record.notes)

    @property
    def frame(self) -> pandas.DataFrame:
        """One row for each case."""
        import pandas

        return pandas.DataFrame([_row(result) for result in self.results])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        runfile.write(path, self, overwrite)

    def view(self) -> View:
        from rocmlab.views.grid import verdict_grid
        from rocmlab.views.plots import run_plots

        parts: tuple[Part, ...] = (
            banner(self) + verdict_grid(self.results),
            *run_plots(self.results),
            details_html(self),
        )
        return View(
            summary.headline(self.results), parts, bool(self.findings), "; ".join(machine_lines(self))
        )

    def _ipython_display_(self) -> None:
        self.view()._ipython_display_()
