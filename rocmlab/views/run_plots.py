"""The plots that suit a run's results."""

from __future__ import annotations

from collections.abc import Sequence

from rocmlab.model.record import is_captured, only_scripts
from rocmlab.model.result import Result
from rocmlab.views.plots import error_plot, latency_plot
from rocmlab.views.program_plots import program_plots
from rocmlab.views.view import Figure


def run_plots(results: Sequence[Result]) -> list[Figure]:
    results = [result for result in results if not is_captured(result)]  # it is last, so no index moves
    if only_scripts(results):
        return program_plots(results)
    return [plot for plot in (error_plot(results), latency_plot(results)) if plot] if results else []
