"""One result in full: its checks, timing, kernels, diagnosis and log."""

from __future__ import annotations

import re

from markupsafe import Markup

from rocmlab.diagnosis.dispatch import surprise
from rocmlab.diagnosis.driver.commands import library_commands
from rocmlab.investigation.analysis.logs import diagnosis_of, symptom_of
from rocmlab.model.ending import Ending
from rocmlab.model.machine import Machine
from rocmlab.model.result import Known, Result
from rocmlab.views import program
from rocmlab.views.diagnosis import diagnosis_html, symptom_html
from rocmlab.views.labels import MARKS
from rocmlab.views.summary import MINOR, count, micros
from rocmlab.views.view import render


def links(known: Known | None) -> list[str]:
    """A run file may come from a stranger, so only addresses of web pages are links."""
    return [url for url in known.sources if re.fullmatch(r"https?://[!-~]+", url)] if known else []


def _facts(result: Result) -> list[str]:
    if result.case.is_script:
        return program.facts(result)
    facts = [
        f"backend {result.backend}" if result.backend else "",
        f"on {result.machine}" if result.machine else "",
    ]
    facts.append(count(result.threads, "thread") if result.threads else "")
    facts.append(f"first call {micros(result.first_us)}" if result.first_us else "")
    if latency := result.latency:
        spread = f"spread {micros(latency.spread_us)}, {count(len(latency.samples_us), 'sample')}"
        facts.append(f"warm {micros(latency.median_us)} ({spread}, {latency.clock})")
        if latency.bandwidth_gbps and latency.copy_gbps:
            facts.append(
                f"{latency.bandwidth_gbps:,.1f} GB/s, where a copy moves {latency.copy_gbps:,.0f} GB/s"
            )
    return [fact for fact in facts if fact]


def _kernel_time(result: Result) -> str:
    total = sum(kernel.total_us for kernel in result.kernels)
    parts = [f"{micros(total)} on the GPU"]
    if converting := sum(kernel.total_us for kernel in result.kernels if kernel.converts):
        parts.append(f"{micros(converting)} of it converting layouts")
    if result.latency and result.latency.median_us > total:
        parts.append(f"{micros(result.latency.median_us - total)} of launch overhead and gaps")
    return ", ".join(parts)


def log_advice(result: Result, machine: Machine) -> Markup:
    """The causes and the symptom in its log, folded. An operator's case has next steps of its own."""
    diagnosis, symptom = diagnosis_of(result, machine), symptom_of(result, machine)
    html = diagnosis_html(diagnosis, compact=True) if diagnosis else Markup()
    return html + symptom_html(symptom, leads_on=result.case.is_script) if symptom else html


def result_html(result: Result, machine: Machine) -> Markup:
    settings = "\n".join(f"{name}: {value}" for name, value in result.case.settings.items())
    commands = "\n".join(library_commands(result.case))
    return render(
        "result.html.j2",
        result=result,
        mark=MARKS[result.shown],
        minor=MINOR,
        links=links(result.known),
        notes=(*result.notes, *program.idle_notes(result)),
        stdout=Ending.of(result).stdout,
        facts=list(filter(None, (*_facts(result), surprise(result, machine)))),
        kernel_time=_kernel_time(result),
        diagnosis=log_advice(result, machine),
        settings=settings,
        commands=commands,
        micros=micros,
    )
