"""From a run to the text of an issue: gather the evidence for one finding, and fill in the form."""

from __future__ import annotations

import os
from collections.abc import Sequence

from rocmlab.engine import activity
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.investigation.finding.choose import FindingRequest, pick_finding
from rocmlab.investigation.finding.evidence import Evidence, evidence_for, gather_evidence
from rocmlab.investigation.program.permission import Ask
from rocmlab.investigation.search.of_call import related_findings
from rocmlab.model.errors import unknown_name
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord
from rocmlab.model.result import Result
from rocmlab.share.issue import FORMS, issue_text


@activity.doing("Gathering evidence for the issue")
def issue_markdown(
    run: RunRecord,
    *,
    form: str = "pytorch",
    finding: int = 0,
    python: str | os.PathLike[str] | None = None,
    device: str | None = None,
    allow_env: bool = False,
    rerun: bool = True,
    redact: bool = True,
    yes: bool = False,
    ask: Ask | None = None,
) -> str:
    """Return Markdown in the fields of the `pytorch` or `rocm` issue form, about one of the run's findings.

    With `rerun`, the script and the workarounds are run under `python`; whatever cannot be run here, the
    issue says so. After a GPU hang, it goes on only with `yes`, or if the answer to `ask` allows it.
    """
    if form.lower() not in FORMS:
        raise unknown_name("form", form, FORMS)
    result, evidence = None, Evidence()
    if run.findings or finding:
        result = pick_finding(run, finding)
        evidence = evidence_for(run, FindingRequest(finding, python, device, allow_env, yes, ask), rerun)
    return issue_text(run, result, evidence, form=form.lower(), redact=redact)


def issue_for(pool: Pool, machine: Machine, run: RunRecord, result: Result, stop: Stop) -> str:
    """Gather the evidence in open workers, and return the issue. The result must be trusted already."""
    evidence = gather_evidence(
        pool, machine, run.machine_of(result), result, stop, related_findings(run, result)
    )
    return issue_of(run, result, evidence)


def issue_of(
    run: RunRecord,
    result: Result,
    evidence: Evidence,
    arguments: Sequence[Sequence[str]] = (),
    title: str = "",
) -> str:
    """Return an issue in the form that suits the GPU. `arguments` are command lines to hide."""
    form = "rocm" if run.machine_of(result).kind == "rocm" else "pytorch"
    return issue_text(run, result, evidence, form=form, arguments=arguments, title=title)
