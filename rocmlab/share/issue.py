"""An issue in the fields of PyTorch's or ROCm's form, within GitHub's size limit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from rocmlab.diagnosis.facts import Facts
from rocmlab.investigation.finding.evidence import Evidence
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.record import RunRecord, name_of
from rocmlab.model.result import IN_SEARCH, Result
from rocmlab.share.issue_sections import MOST_NOTES, IssueSections, environment
from rocmlab.views.as_markdown import to_markdown
from rocmlab.views.blocks import (
    Block,
    Bullets,
    Heading,
    Paragraph,
    Section,
    verbatim,
)
from rocmlab.views.headlines import LONG_SEARCH, run_headline
from rocmlab.views.redaction import redactor_for
from rocmlab.views.remarks import remarks_on

FORMS = ("pytorch", "rocm")
LIMIT = 65_536
_SCALE_STEP, _SMALLEST_SCALE = 0.7, 0.001
_NO_RESPONSE = Paragraph(verbatim("_No response_"))  # as GitHub fills a field that was left blank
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

FormFields = dict[str, list[Block]]  # by their headings; a field that is left blank has no blocks


def issue_text(
    run: RunRecord,
    result: Result | None,
    evidence: Evidence,
    *,
    form: str = "pytorch",
    redact: bool = True,
    arguments: Sequence[Sequence[str]] = (),
    title: str = "",
) -> str:
    """Return an issue. Its first line is the title, and each ### heading is a field of the form.

    `arguments` are command lines to hide, besides the run's own. The `title` is by default the result's.
    """
    printed = (evidence.collect_env, evidence.script.output if evidence.script else "")
    hide = redactor_for(run, *printed, arguments=arguments) if redact else str
    return issue_in_form(title or _title(run, result), _form_fields(run, result, evidence, form), hide)


def issue_in_form(title: str, fields: FormFields, redact: Callable[[str], str]) -> str:
    """Return a title and a form's fields as Markdown, with its logs shortened until GitHub takes it."""
    blocks: list[Block] = [Paragraph((verbatim("# "), title))]
    for heading, field in fields.items():
        blocks += [Heading(verbatim(heading), major=True), *(field or [_NO_RESPONSE])]
    hide, scale = cache(redact), 1.0
    while scale > _SMALLEST_SCALE:
        text = to_markdown(blocks, hide, scale) + "\n"
        if _fits(text):
            return text
        scale *= _SCALE_STEP
    raise LabError(f"this result cannot be told in GitHub's {LIMIT:,} characters")


def _fits(text: str) -> bool:
    """Return whether GitHub takes it, by the strictest count: in bytes, with a browser's CRLF line ends."""
    return len(text.encode()) + text.count("\n") <= LIMIT


def _title(run: RunRecord, result: Result | None) -> str:
    if result is None:
        return "Incomplete run" if run.overall_status.gaps else "No finding"
    machine = run.machine_of(result)
    label = f"{name_of(result.case)} {result.case.label(('test', 'dtype', 'layout', 'mode'))}".strip()
    symptom = LONG_SEARCH if result.details.get(IN_SEARCH) else _SYMPTOMS[result.shown]
    return f"{label} {symptom} on {machine.device_name or machine.device}"


def pytorch_fields(description: list[Block], versions: list[Block]) -> FormFields:
    """Return the fields of PyTorch's form."""
    return {"🐛 Describe the bug": description, "Versions": versions}


def _form_fields(run: RunRecord, result: Result | None, evidence: Evidence, form: str) -> FormFields:
    """Return the sections of an issue, dealt into the fields of the form."""
    machine = run.machine_of(result) if result else run.machine
    if result:
        sections = IssueSections(run, result, evidence)
        finding, steps, versions = sections.finding(), sections.reproduction(), sections.versions()
        proof = [*sections.proof(), *sections.log()]
        tried = [*sections.diagnosis(), *sections.workarounds()]
    else:
        nothing = Paragraph(f"There is no finding to report. {run_headline(run)}")
        finding = [nothing, Bullets(remarks_on(run)[:MOST_NOTES])]
        versions, steps, proof, tried = [environment(machine)], [], [], []
    if form == "pytorch":
        return pytorch_fields([*finding, Section("To reproduce", steps), *proof, *tried], versions)
    return {
        "Problem Description": [*finding, *proof],
        **_rocm_machine_fields(machine, evidence.processor, result.backend if result else ""),
        "Steps to Reproduce": steps,
        "(Optional for Linux users) Output of /opt/rocm/bin/rocminfo --support": [],
        "Additional Information": [*tried, Section("Versions", versions)],
    }


def _rocm_machine_fields(machine: Machine, processor: str, backend: str) -> FormFields:
    ran_on_cpu = machine.kind == "cpu"
    rocm = Facts.from_machine(machine).rocm or machine.hip
    values = {
        "Operating System": machine.os,
        "CPU": machine.device_name if ran_on_cpu else processor or "Not recorded",
        "GPU": "None: it ran on the CPU" if ran_on_cpu else f"{machine.device_name} ({machine.arch})",
        "ROCm Version": f"ROCm {rocm}" if rocm else "None: this torch is not a ROCm build",
        "ROCm Component": _COMPONENTS.get(backend, ""),
    }
    return {heading: [Paragraph(value)] if value.strip() else [] for heading, value in values.items()}
