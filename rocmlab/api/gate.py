"""`rocmlab.gate` and `rocmlab.parameters`: what makes a notebook safe to run under papermill."""

from __future__ import annotations

from typing import Any

from rocmlab.model.errors import LabError
from rocmlab.model.notebook_parameters import parse_fail, parse_injected


class FindingError(LabError):
    """A notebook found something, and was asked to fail if it did."""


def gate(*outcomes: Any, fail: bool | str) -> None:
    """With `fail`, raise if any of these runs, diagnoses or other results has a finding.

    `fail="serious"` lets minor findings through. Either way it raises if a result is incomplete.
    """
    if not (fails := parse_fail("fail", fail)):
        return
    views = [result.view() for result in outcomes]
    fail_on = "any" if fails is True else fails
    with_findings = [view for view in views if view.overall_status.exit_status(fail_on) == 1]
    if with_findings:
        raise FindingError(" ".join(view.headline for view in with_findings))
    for view in views:
        if view.overall_status.exit_status(fail_on) == 2:
            raise LabError(view.overall_status.complaint)


def parameters(namespace: dict[str, Any]) -> None:
    """Validate what papermill injected. Call it with `globals()` in the cell after the parameters.

    papermill only warns of a misspelt name, and passes `false` as a string, which is true. Here an
    unknown name is an error, and each value takes the type of its default.
    """
    parse_injected(namespace)
