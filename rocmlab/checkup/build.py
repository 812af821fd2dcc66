"""Checks of torch itself and of the packages beside it."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from rocmlab.checkup.report import Answer
from rocmlab.checkup.survey import Survey
from rocmlab.checkup.toolchain.site import Site
from rocmlab.diagnosis.findings import Finding
from rocmlab.knowledge.gpus import is_integrated
from rocmlab.model.words import spell_option

NO_TORCH = Answer("blocked", "It needs a torch that imports.")
_INSTALL = "pytorch.org/get-started/locally, or AMD's install page for Radeon and Ryzen"
_CUDA_WHEEL = re.compile(r"nvidia-(?!ml-py).*|cuda-(toolkit|bindings)|cupy-cuda.*")  # nvidia-ml-py is inert
_CUDA_CONDA = re.compile(r"magma-cuda\d*|pytorch-cuda|cudatoolkit|cudnn")
_BACKENDS = {"cu": "CUDA", "cpu": "the CPU", "rocm": "ROCm"}
_LOADS_ROCSHMEM = (2, 13)
_WHERE_IT_HANGS = "import faulthandler; faulthandler.dump_traceback_later(60, exit=True); import torch"


def _stopped_by_rocshmem(survey: Survey) -> tuple[Finding, ...]:
    """It ends or hangs the import without a word, so the installation is the only evidence."""
    site = survey.site
    release = tuple(map(int, re.findall(r"\d+", site.torch)[:2]))
    exposed = site.hip and site.os == "linux" and release >= _LOADS_ROCSHMEM
    if (
        not exposed
        or survey.imported.failure == "error"
        or Path(site.torch_folder, "lib/libnuma.so").exists()
    ):
        return ()
    usual = survey.imported.failure == "timeout" and all(n.path != "/dev/kfd" for n in survey.hardware.nodes)
    return survey.known("rocshmem-import-hang", confidence="medium" if usual else "low")


def torch_imports(survey: Survey) -> Answer:
    site, reply = survey.site, survey.imported
    if not site.torch_folder:
        action = site.action(
            f"Pass {spell_option('python')} with the Python that you train with, "
            f"or install torch: {_INSTALL}."
        )
        return Answer("fail", f"{site.python} has no torch.", actions=(action,))
    if reply.failure == "timeout":
        action = site.action(
            f"Raise {spell_option('timeout')} if the disk is slow. Otherwise this shows where it hangs:",
            [site.python, "-c", _WHERE_IT_HANGS],
        )
        return Answer(
            "fail", f"import torch hangs: {reply.message}.", _stopped_by_rocshmem(survey), (action,)
        )
    if reply.failure:
        findings = survey.explain(f"{reply.log}\n{reply.message}") or _stopped_by_rocshmem(survey)
        advice = f"Install torch again ({_INSTALL})." if site.torch else "Rename or remove that folder."
        action = site.action(f"torch is imported from {site.torch_folder}. {advice}")
        summary = f"import torch {'crashes' if reply.failure == 'crash' else 'fails'}: {reply.message}."
        explained = any(f.severity == "error" and f.confidence != "low" for f in findings)
        return Answer("fail", summary, findings, () if explained else (action,), reply.log)
    summary = f"torch {site.torch}, built for {site.build}."
    if site.hip and site.sdks and " " in site.torch_folder:
        return Answer("warn", f"{summary} Its path holds a space.", survey.known("space-in-install-path"))
    return Answer("pass", summary)


def suits_hardware(survey: Survey) -> Answer:
    site, hardware = survey.site, survey.hardware
    if not site.torch:
        return Answer("blocked", "There is no torch to compare with the hardware.")
    amd = ", ".join(dict.fromkeys(map(str, hardware.amd)))
    nvidia = len(hardware.adapters) > len(hardware.amd)
    built = f"torch is built for {site.build}"
    if survey.gpus:
        unused = f" It cannot use {amd}." if amd and not site.hip else ""
        return Answer("pass", f"{built}, and sees a GPU of that kind.{unused}")
    if (site.hip and amd) or (site.cuda and nvidia):
        return Answer("pass", f"{built}, and the machine has {amd if site.hip else 'an NVIDIA GPU'}.")
    if amd:
        # Many a desktop has a Radeon in its processor, and a CPU build of torch on purpose.
        card = any(not is_integrated(gfx) for gfx in hardware.targets)
        serious = not survey.cpu_only and (card or bool(site.cuda))
        summary = f"{built}, and cannot use {amd}."
        return Answer("fail" if serious else "warn", summary, survey.known("non-rocm-torch-wheel"))
    if nvidia:
        action = site.action("To use it, install a CUDA build: pytorch.org/get-started/locally.")
        return Answer("warn", f"{built}, and cannot use the NVIDIA GPU.", actions=(action,))
    if hardware.wsl or hardware.unread:
        if survey.cpu_only:
            return Answer("skip", "The CPU was asked for.")
        why = "WSL does not say" if hardware.wsl else "the system could not be asked"
        action = site.action(
            "If the machine has an AMD GPU, install a ROCm build. "
            f"For the CPU, pass {spell_option('device', 'cpu')}."
        )
        summary = f"{built} and uses no GPU, and {why} which GPUs the machine has."
        return Answer("blocked", summary, actions=() if site.hip else (action,), log=hardware.unread)
    return Answer("skip", "The system reports no AMD or NVIDIA GPU.")


def _unmet(site: Site, name: str) -> str:
    """The torch that a companion was built for, if it is not this release."""
    for line in site.requires[name]:
        with suppress(InvalidRequirement, InvalidVersion):
            wanted = Requirement(line)
            pins = [Version(s.version).base_version for s in wanted.specifier if s.operator == "=="]
            releases = SpecifierSet(f"=={pins[0]}") if pins else wanted.specifier
            if (
                wanted.name == "torch"
                and not wanted.marker
                and Version(site.torch).base_version not in releases
            ):
                return f"torch{wanted.specifier}"
    return ""


def _other_backend(site: Site, name: str) -> str:
    tag = re.search(r"\+(cu(?=\d)|cpu|rocm)", site.packages[name])
    return _BACKENDS[tag[1]] if tag and (tag[1] == "rocm") != bool(site.hip) else ""


def companions(survey: Survey) -> Answer:
    site = survey.site
    if not site.torch or not site.requires:
        return Answer("skip", "No torchvision, torchaudio or xFormers is installed beside a torch.")
    problems = {}
    for name in site.requires:
        if backend := _other_backend(site, name):
            problems[name] = (
                f"{name} {site.packages[name]} is built for {backend}, and torch for {site.build}."
            )
        elif wanted := _unmet(site, name):
            problems[name] = f"{name} {site.packages[name]} needs {wanted}, and torch is {site.torch}."
    if not problems:
        return Answer("pass", ", ".join(f"{n} {site.packages[n]}" for n in site.requires) + ": no mismatch.")
    summary = " ".join(problems.values())
    action = site.action(
        f"Install the release made for torch {site.torch}, from the index that torch came from.",
        [site.python, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
        + [f"{name}==<version>" for name in problems]
        + ["--index-url", "<that index>"],
    )
    if site.hip and "torchvision" in problems:
        return Answer("fail", summary, survey.known("torchvision-mismatch"), (action,))
    if site.hip and any(_other_backend(site, name) == "CUDA" for name in problems):
        return Answer("fail", summary, survey.known("cuda-built-extension"), (action,))
    return Answer("fail", summary, actions=(action,))


def cuda_leftovers(survey: Survey) -> Answer:
    site = survey.site
    if not site.hip:
        return Answer("skip", "Only for a ROCm torch.")
    wheels = sorted(name for name in site.packages if _CUDA_WHEEL.fullmatch(name))
    conda = sorted(name for name in site.conda if _CUDA_CONDA.fullmatch(name))
    tritons = sorted({"triton", "triton-rocm", "pytorch-triton-rocm"} & set(site.packages))
    said, actions = [], []
    if wheels or conda:
        names = [*conda, *wheels]
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        said.append(f"A ROCm torch has no use for {listed}; they can mislead a build.")
        commands = [[site.python, "-m", "pip", "uninstall", *wheels]] * bool(wheels)
        commands += [["conda", "remove", "--prefix", site.prefix, *conda]] * bool(conda)
        actions.append(site.action("Remove them, unless another package needs them.", *commands))
    if len(tritons) > 1:
        said.append(f"{' and '.join(tritons)} overwrite each other's files.")
        advice = "Remove both, then install the one that this torch requires, from torch's index."
        actions.append(site.action(advice, [site.python, "-m", "pip", "uninstall", *tritons]))
    return Answer("warn", " ".join(said), actions=(*actions,)) if said else Answer("pass", "There are none.")
