"""Checks of the way from torch to the GPU."""

from __future__ import annotations

import re

from rocmlab.checkup.build import NO_TORCH
from rocmlab.checkup.hardware import overridden
from rocmlab.checkup.report import Answer
from rocmlab.checkup.survey import Survey
from rocmlab.checkup.toolchain.probe import Status
from rocmlab.knowledge.gpus import can_pose, generation, gpu, is_integrated
from rocmlab.model.machine import Machine

VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_NO_DEVICE = "No HIP GPUs are available"
_NO_AMD = Answer("skip", "Only for an AMD GPU.")


def _named(machine: Machine) -> str:
    return f"{machine.device} {machine.device_name} ({machine.arch})"


def permissions(survey: Survey) -> Answer:
    site, hardware = survey.site, survey.hardware
    if site.os != "linux":
        return Answer("skip", "Only Linux has device files.")
    nodes = {node.path: node for node in hardware.nodes}
    if hardware.wsl and site.hip:
        if "/dev/dxg" in nodes and nodes["/dev/dxg"].usable:
            return Answer("pass", "/dev/dxg can be opened.")
        action = site.action("Use WSL 2 with AMD's Windows driver, and give a container --device=/dev/dxg.")
        return Answer("fail", "/dev/dxg, WSL's way to the GPU, cannot be opened.", actions=(action,))
    if not hardware.amd and "/dev/kfd" not in nodes:
        return _NO_AMD
    renderers = [node for path, node in nodes.items() if "renderD" in path]
    needed = {"/dev/kfd": [nodes["/dev/kfd"]] if "/dev/kfd" in nodes else [], "/dev/dri/renderD*": renderers}
    closed = {name: found for name, found in needed.items() if not any(node.usable for node in found)}
    if not closed:
        return Answer("pass", "/dev/kfd and a render node can be opened.")
    said = (f"{name} {'cannot be opened' if found else 'does not exist'}" for name, found in closed.items())
    owners = (node.group for found in closed.values() for node in found)
    groups = ",".join(sorted(set(owners) - {"", "root"}))
    user = site.environ.get("LOGNAME") or site.environ.get("USER") or "<your name>"
    join = site.action(
        "Join the group that owns it, and log in again.", ["sudo", "usermod", "-aG", groups, user]
    )
    load = site.action(
        "Outside a container, see why the driver did not load.", ["sudo", "dmesg", "--level=err"]
    )
    actions = (join,) if groups else () if all(closed.values()) else (load,)
    status: Status = "fail" if site.hip and not survey.cpu_only else "warn"
    return Answer(status, " and ".join(said) + ".", survey.known("kfd-access"), actions)


def visible(survey: Survey) -> Answer:
    site, hardware, reply = survey.site, survey.hardware, survey.started
    if not survey.usable:
        return NO_TORCH
    if reply.failure:
        findings = survey.explain(f"{reply.log}\n{reply.message}")
        if not findings and site.hip and len(set(map(is_integrated, hardware.targets))) == 2:
            findings = survey.known("igpu-selected", confidence="low")
        return Answer("fail", f"torch cannot list its devices: {reply.message}.", findings, log=reply.log)
    if survey.gpus:
        return Answer("pass", "; ".join(map(_named, survey.gpus)) + ".")
    if survey.cpu_only:
        return Answer("skip", "The CPU was asked for.")
    if not site.hip and not (site.cuda and len(hardware.adapters) > len(hardware.amd)):
        return Answer("skip", "There is no GPU for this build; operators run on the CPU.")
    findings = survey.explain(reply.log)
    # A container lists its host's GPUs, and the default wheel is the CUDA one even for work on the CPU.
    status: Status = "fail" if site.hip else "warn"
    if hiding := [name for name in VISIBILITY if name in site.environ]:
        settings = ", ".join(f"{name}={site.environ[name]}" for name in hiding)
        action = site.action("Unset what may hide it.", env=dict.fromkeys(hiding))
        return Answer(status, f"torch sees no GPU, with {settings}.", findings, (action,), reply.log)
    if site.hip and hardware.wsl and not findings:
        causes = survey.explain(_NO_DEVICE)  # which one it is depends on the release
        findings = survey.known(causes[0].id, confidence="medium")
    tool = "nvidia-smi" if site.cuda else "hipInfo" if site.os == "windows" else "rocminfo"
    action = site.action("See whether the driver has one, and suits this build.", [tool])
    return Answer(
        status, f"torch is built for {site.build}, and sees no GPU.", findings, (action,), reply.log
    )


def _covers(target: str, arch: str) -> bool:
    """Whether code built for `target` runs on `arch`."""
    if built := re.fullmatch(r"(sm|compute)_(\d+)[a-z]?", target):
        have, need = int(built[2]), int(arch.partition("_")[2])
        return have <= need and (built[1] == "compute" or have // 10 == need // 10)
    if family := re.fullmatch(r"gfx(\d+)(?:-(\d))?-generic", target):
        return arch[:-2] == f"gfx{family[1]}" and family[2] in (None, arch[-2])
    return target.partition(":")[0] == arch


def architectures(survey: Survey) -> Answer:
    site = survey.site
    if not survey.usable:
        return NO_TORCH
    used = [machine.arch for machine in survey.chosen if machine.kind != "cpu"]
    archs = used or ([survey.gfx] if site.hip and survey.gfx else [])
    if not archs:
        return Answer("skip", "There is no GPU for this build.")
    if not survey.targets:
        return Answer("blocked", "This build does not list its architectures.")
    built = " ".join(survey.targets)
    for arch in archs:
        if not any(_covers(target, arch) for target in survey.targets):
            summary = f"torch has no kernels for {arch}; it was built for {built}."
            if site.hip:
                return Answer("fail", summary, survey.known("gfx-not-in-wheel", arch))
            return Answer("fail", summary, actions=(site.action(f"Install a build that lists {arch}."),))
        packs = [name for name in site.packages if name.startswith("amd-torch-device-")]
        if packs and f"amd-torch-device-{arch}" not in packs:  # a family's package, as gfx110x, is not enough
            summary = f"No package holds the kernels of {arch}; installed: {', '.join(packs)}."
            return Answer("fail", summary, survey.known("device-package-missing", arch))
    return Answer("pass", f"{', '.join(archs)} is covered by the build: {built}.")


def order(survey: Survey) -> Answer:
    gpus = survey.amd_gpus
    if not gpus:
        if survey.cpu_only:
            return Answer("skip", "The CPU was asked for.")
        return (
            Answer("blocked", "torch lists no GPU.") if survey.site.hip and survey.hardware.amd else _NO_AMD
        )
    real = [adapter.gfx for adapter in survey.hardware.amd]
    filtered = any(name in survey.site.environ for name in VISIBILITY)
    # Under an override every GPU poses as the same one, and only the driver's list tells them apart.
    posing = overridden(survey.site) and not filtered and len(real) == len(gpus)
    archs = [gfx or "" for gfx in real] if posing else [machine.arch for machine in gpus]
    cards = [index for index, arch in enumerate(archs) if not is_integrated(arch)]
    if not is_integrated(archs[0]):
        return Answer("pass", f"The first GPU is a card: {_named(gpus[0])}.")
    hidden = [gfx for gfx in survey.hardware.targets if not is_integrated(gfx)]
    if not cards and not hidden:
        if survey.hardware.unread:
            summary = "torch sees only the integrated GPU, and the system could not be asked for a card."
            return Answer("blocked", summary, log=survey.hardware.unread)
        return Answer("skip", "The only GPU in sight is the integrated one.")
    findings = survey.known("igpu-selected")
    if not cards:
        return Answer("fail", f"torch sees the integrated GPU, and not the {hidden[0]} card.", findings)
    # HIP's list is the one that torch counts in, so the card's entry there is what to keep.
    listed = next(filter(None, map(survey.site.environ.get, VISIBILITY[1:])), "").split(",")
    entry = listed[cards[0]].strip() if len(listed) > cards[0] else str(cards[0])
    env = {"HIP_VISIBLE_DEVICES": entry} | {n: None for n in VISIBILITY[2:] if n in survey.site.environ}
    action = survey.site.action(f"Show torch only {gpus[cards[0]].device_name}.", env=env)
    summary = f"The integrated GPU ({archs[0]}) comes before the card, so torch uses it by default."
    return Answer("fail" if gpus[0] in survey.chosen else "warn", summary, findings, (action,))


def override(survey: Survey) -> Answer:
    site, real = survey.site, survey.hardware.targets
    posed = overridden(site)
    if not posed or not site.hip:
        return Answer("skip", f"No {_OVERRIDE} is in effect.")
    value = site.environ[_OVERRIDE]
    if not real or not all(map(gpu, real)):
        return Answer("blocked", f"The GPU poses as {posed}, and its real generation is not known.")
    unset = site.action("Remove the override.", env={_OVERRIDE: None})
    kin = [gfx for gfx in real if can_pose(gfx, value)]
    if not kin:
        summary = f"{_OVERRIDE}={value} makes {real[0]} ({generation(real[0])}) run the code of {posed}."
        summary += " It may hold instructions that this GPU lacks."
        return Answer("fail", summary, survey.known("gfx-override-mismatch", real[0]), (unset,))
    if posed not in kin and any(_covers(target, kin[0]) for target in survey.targets):
        return Answer(
            "warn", f"{kin[0]} poses as {posed}, though torch has its own kernels.", actions=(unset,)
        )
    return Answer("pass", f"{kin[0]} runs the kernels of {posed}, and has every instruction of that target.")
