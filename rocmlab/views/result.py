"""One result in full: its checks, timing, kernels, diagnosis and log."""

from __future__ import annotations

from markupsafe import Markup

from rocmlab.diagnosis.dispatch import surprise
from rocmlab.diagnosis.driver.commands import library_commands
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.findings import Diagnosis
from rocmlab.diagnosis.matching import diagnose_text
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.views.diagnosis import diagnosis_html
from rocmlab.views.labels import MARKS
from rocmlab.views.summary import count, micros
from rocmlab.views.view import render


def diagnosis_of(result: Result, machine: Machine) -> Diagnosis | None:
    if result.verdict == "pass" or not result.log:
        return None
    diagnosis = diagnose_text(result.log, Facts.from_machine(machine))
    return diagnosis if diagnosis.findings else None


def _facts(result: Result) -> list[str]:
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


def result_html(result: Result, machine: Machine) -> Markup:
    diagnosis = diagnosis_of(result, machine)
    settings = "\n".join(f"{name}: {value}" for name, value in result.case.settings.items())
    commands = "\n".join(library_commands(result.case))
    return render(
        "result.html.j2",
        result=result,
        mark=MARKS[result.verdict],
        facts=list(filter(None, (*_facts(result), surprise(result, machine)))),
        kernel_time=_kernel_time(result),
        diagnosis=diagnosis_html(diagnosis, compact=True) if diagnosis else "",
        extras=[("Every axis", settings), *([("Without PyTorch", commands)] if commands else [])],
        micros=micros,
    )
