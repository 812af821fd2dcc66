"""An issue in the fields of PyTorch's or ROCm's form, within GitHub's size limit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from rocmlab.diagnosis.facts import Facts
from rocmlab.investigation.evidence import Evidence
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of
from rocmlab.model.result import IN_SEARCH, Result
from rocmlab.share.issue_sections import MOST_NOTES, Sections, environment
from rocmlab.views import summary
from rocmlab.views.markdown import Markdown
from rocmlab.views.remarks import remarks_on
from rocmlab.views.sharing import redactor_for

FORMS = ("pytorch", "rocm")
LIMIT = 65_536
SHRINK, SMALLEST_SCALE = 0.7, 0.001
_EMPTY = "_No response_"  # as GitHub fills a field that was left blank
_SYMPTOMS = {
    "wrong": "gives a wrong result",
    "minor": "has a minor rounding error",
    "not judged": "was not judged",
    "error": "raises an error",
    "crash": "crashes",
    "timeout": "hangs",
    "unsupported": "is not supported",
    "pass": "is correct",
}
_COMPONENTS = {"miopen": "MIOpen", "hipsolver": "hipSOLVER"}

Fields = dict[str, list[str]]


def _rocm_fields(md: Markdown, machine: Machine, processor: str, backend: str) -> Fields:
    cpu = machine.kind == "cpu"
    rocm = Facts.from_machine(machine).rocm or machine.hip
    values = {
        "Operating System": machine.os,
        "CPU": machine.device_name if cpu else processor or "Not recorded",
        "GPU": "None: it ran on the CPU" if cpu else f"{machine.device_name} ({machine.arch})",
        "ROCm Version": f"ROCm {rocm}" if rocm else "None: this torch is not a ROCm build",
        "ROCm Component": _COMPONENTS.get(backend, ""),
    }
    return {name: [md.text(value)] for name, value in values.items()}


def _fields(md: Markdown, run: RunRecord, result: Result | None, evidence: Evidence, form: str) -> Fields:
    machine = run.machine_of(result) if result else run.machine
    if result:
        parts = Sections(md, run, result, evidence)
        finding, steps, versions = parts.finding(), parts.script(), parts.versions()
        proof, tried = [*parts.proof(), *parts.log()], [*parts.diagnosis(), *parts.workarounds()]
    else:
        said = md.text(f"There is no finding to report. {summary.verdict(run)}")
        finding = [said, md.bullets(remarks_on(run)[:MOST_NOTES])]
        versions, steps, proof, tried = [environment(md, machine)], [], [], []
    if form == "pytorch":
        script = ["#### To reproduce", *steps] if steps else []
        return {"🐛 Describe the bug": [*finding, *script, *proof, *tried], "Versions": versions}
    return {
        "Problem Description": [*finding, *proof],
        **_rocm_fields(md, machine, evidence.processor, result.backend if result else ""),
        "Steps to Reproduce": steps,
        "(Optional for Linux users) Output of /opt/rocm/bin/rocminfo --support": [],
        "Additional Information": [*tried, "#### Versions", *versions],
    }


def _title(md: Markdown, run: RunRecord, result: Result | None) -> str:
    if result is None:
        return "# Incomplete run" if run.standing.gaps else "# No finding"
    machine = run.machine_of(result)
    label = f"{name_of(result.case)} {result.case.label(('test', 'dtype', 'layout', 'mode'))}".strip()
    symptom = summary.LONG_SEARCH if result.details.get(IN_SEARCH) else _SYMPTOMS[result.shown]
    return "# " + md.text(f"{label} {symptom} on {machine.device_name or machine.device}")


def _fits(text: str) -> bool:
    """By the strictest count: in bytes, with the two-character line ends that a browser sends."""
    return len(text.encode()) + text.count("\n") <= LIMIT


def issue_text(
    run: RunRecord,
    result: Result | None,
    evidence: Evidence,
    *,
    form: str = "pytorch",
    redact: bool = True,
    arguments: Sequence[Sequence[str]] = (),
) -> str:
    """Return an issue. Its first line is the title, and each ### heading is a field of the form.

    `arguments` are command lines to hide, besides the run's own.
    """
    printed = (evidence.collect_env, evidence.script.output if evidence.script else "")
    hide: Callable[[str], str] = cache(redactor_for(run, *printed, arguments=arguments)) if redact else str
    scale = 1.0
    while scale > SMALLEST_SCALE:
        md = Markdown(hide, scale)
        blocks = [_title(md, run, result)]
        for name, field in _fields(md, run, result, evidence, form).items():
            blocks += [f"### {name}", *(list(filter(None, field)) or [_EMPTY])]
        if _fits(text := "\n\n".join(blocks) + "\n"):
            return text
        scale *= SHRINK
    raise LabError(f"this result cannot be told in GitHub's {LIMIT:,} characters")
