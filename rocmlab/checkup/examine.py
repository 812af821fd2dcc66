"""The doctor: every check, in the order in which one problem causes the next."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from rocmlab.checkup import build, devices, settings
from rocmlab.checkup.hardware import compile_target, read_hardware
from rocmlab.checkup.operators import magma, run_operators
from rocmlab.checkup.report import Answer, Check, Checkup
from rocmlab.checkup.survey import Survey, take_survey
from rocmlab.checkup.toolchain import cmake, hiprtc, thrust
from rocmlab.checkup.toolchain.probe import Probe
from rocmlab.checkup.toolchain.site import Site
from rocmlab.engine.activity import doing
from rocmlab.engine.pool import Pool
from rocmlab.engine.stop import Stop
from rocmlab.engine.workers import CaseOptions
from rocmlab.model.words import spell_option
from rocmlab.ops import operators

_CHECKS = (
    ("torch", "torch imports", build.torch_imports),
    ("build", "Build suits the GPU", build.suits_hardware),
    ("variables", "Variables", settings.environment),
    ("permissions", "Device permissions", devices.permissions),
    ("override", "gfx override", devices.override),
    ("gpu", "torch sees the GPU", devices.visible),
    ("order", "Card before iGPU", devices.order),
    ("architecture", "Kernels for the GPU", devices.architectures),
    ("companions", "Companion packages", build.companions),
    ("cuda-packages", "CUDA packages", build.cuda_leftovers),
    ("caches", "MIOpen's caches", settings.caches),
)


def judge(survey: Survey) -> list[Check]:
    """The checks that need nothing more than the survey."""
    return [Check(name, title, check(survey)) for name, title, check in _CHECKS]


def _answer(probe: Probe, excuse: str = "") -> Answer:
    """With an `excuse`, a failure is only a warning."""
    if probe.status in ("pass", "skip"):
        return Answer(probe.status, probe.summary)
    log = "\n".join(step.output for step in probe.steps if not step.passed)
    answer = Answer(probe.status, probe.summary, probe.findings, probe.actions, log)
    excused = excuse and probe.status == "fail"
    return replace(answer, status="warn", summary=f"{probe.summary} {excuse}") if excused else answer


def hiprtc_here(site: Site, folder: Path | None = None) -> Probe:
    """The probe for this machine's GPU. A pass for another target says nothing of one that is not known."""
    hardware = read_hardware(site)
    target = compile_target(site, hardware)
    found = hiprtc.probe(site, target, folder=folder)
    unknown = not target and (hardware.unread or hardware.amd or (hardware.wsl and site.hip))
    if unknown and found.is_unfaulted:
        summary = (
            f"This machine's GPU could not be identified; name it with {spell_option('gfx')}. {found.summary}"
        )
        return replace(found, status="blocked", summary=summary)
    return found


def hiprtc_check(site: Site, probe: Probe, runs: Sequence[Check]) -> Check:
    compiling = {op.backends.dispatch.compiles for op in operators().values() if op.backends.dispatch}
    backends = {c.run[0].backend for c in runs if c.run and c.id.partition("@")[0] in compiling}
    excuse = "" if site.hip else "This torch does not use it."
    if backends == {"miopen"} and all(check.answer.status != "fail" for check in runs):
        excuse = "MIOpen's kernels work all the same."
    if excuse and probe.weaker and probe.is_unfaulted:
        # No pass, but no warning either, or every sound installation on Windows would get one.
        return Check("hiprtc", "hipRTC", Answer("skip", f"{probe.summary} {excuse}"))
    return Check("hiprtc", "hipRTC", _answer(probe, excuse))


def build_checks(site: Site) -> list[Check]:
    titles = {"thrust": "Thrust", "cmake-hip": "CMake finds hip", "cmake-migraphx": "CMake finds migraphx"}
    if not site.has_sdk:
        absent = Answer("skip", "Only for building, and no HIP compiler or headers are installed.")
        return [Check(name, title, absent) for name, title in titles.items()]
    probes = [
        thrust.probe(site, stage=False),
        *(cmake.probe(site, p, stage=False) for p in ("hip", "migraphx")),
    ]
    answers = [_answer(probe, "It matters only if you build from source.") for probe in probes]
    if not site.which("cmake"):
        answers[1:] = [Answer("skip", "Only for building with CMake, which is not installed.")] * 2
    elif probes[-1].status == "fail" and not probes[-1].actions:
        answers[-1] = Answer("skip", "MIGraphX is not installed; only torch_migraphx and the like need it.")
    return [Check(name, title, answer) for (name, title), answer in zip(titles.items(), answers)]


def examine(pool: Pool, device: str | None, timeout: float, stop: Stop | None = None) -> Checkup:
    options = CaseOptions(timing=False, timeout=timeout, stop=stop or Stop())
    survey = take_survey(pool, device, timeout, options.stop)
    site, checks = survey.site, judge(survey)
    with doing("Checking the build tools"), ThreadPoolExecutor() as threads:
        compiled = threads.submit(hiprtc.probe, site, survey.gfx, stage=False)
        builds = threads.submit(build_checks, site)
        if survey.gpus and devices.override(survey).status == "fail":
            runs = [Check("operators", "Operators", Answer("blocked", "That override can hang the machine."))]
        else:
            runs = run_operators(pool, survey, options)
        checks += [
            Check("magma", "MAGMA", magma(survey, runs)),
            *runs,
            hiprtc_check(site, compiled.result(), runs),
            *builds.result(),
        ]
    machine = str(survey.chosen[0] if survey.chosen else site)
    return Checkup(site.python, machine, survey.facts(), tuple(checks))
