"""What a log says about the machine that wrote it."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from functools import cache

from rocmlab.diagnosis.phrases import VALUES, Pattern, Squashed, find
from rocmlab.knowledge.gpus import GFX, gfx_in, gpu, is_integrated, product_names
from rocmlab.model.machine import Machine


@dataclass(frozen=True)
class Facts:
    gfx: str | None = None
    os: str | None = None  # linux, windows or macos
    torch: str | None = None
    rocm: str | None = None
    wsl: bool = False
    shell: str | None = None  # bash, powershell or cmd
    gpus: tuple[str, ...] = ()  # every target that the machine has
    # amd; other-gpu (NVIDIA, Apple, Intel, or the CPU); other-build (a CUDA or CPU torch, GPU unknown)
    platform: str | None = None
    python: str | None = None  # the one that was tested; a log never chooses it

    @classmethod
    def from_machine(cls, machine: Machine) -> Facts:
        """Facts of a run. One that did not use ROCm gets no findings."""
        rocm, system = machine.kind == "rocm", machine.os.lower()
        names = {"linux": "linux", "windows": "windows", "macos": "macos", "darwin": "macos"}
        said = read_facts(f"torch=={machine.torch} hip version: {machine.rocm or machine.hip}")
        return cls(
            gfx=machine.arch.partition(":")[0] or None if rocm else None,
            os=next((name for word, name in names.items() if word in system), None),
            torch=machine.torch or None,
            rocm=said.rocm if rocm else None,
            wsl="wsl" in system,
            platform="amd" if rocm else "other-gpu",
            python=machine.executable or None,
        )

    def over(self, other: Facts) -> Facts:
        """These facts, with the gaps filled from `other`."""
        return replace(other, **{f.name: value for f in fields(self) if (value := getattr(self, f.name))})

    def __str__(self) -> str:
        system = "WSL" if self.wsl else {"macos": "macOS"}.get(self.os or "", (self.os or "").title())
        parts = (self.gfx, system, self.torch and f"torch {self.torch}", self.rocm and f"ROCm {self.rocm}")
        return ", ".join(part for part in parts if part)


# These run on text without spaces, so each grammar has to know by itself where its value ends.
_ROCM = r"(?:[3-6]\.\d|7\.(?:1\d|\d)|1\d\.\d)(?:\.\d(?!\d{4}))?(?:a20\d{6}|rc(?:20\d{6}|\d))?"
_LOCAL = (
    rf"rocmsdk\d{{8}}|rocm{_ROCM}(?:\.lw|\.dev\d|\.git[0-9a-f]{{7,8}}|\.[0-9a-f]{{40}})*|cu\d{{3}}|cpu|xpu"
)
_TORCH = rf"[12]\.\d{{1,2}}\.\d(?:a0)?(?:\.dev\d{{8}})?(?:\+(?:{_LOCAL}|git[0-9a-f]{{7}}))?"
_ONE = rf"({GFX})(?![,;]?gfx|--offload)"  # not the head of a list
_DISTROS = "linux|ubuntu|debian|fedora|archlinux|nixos|centos|rhel|redhat|rocky|opensuse|manjaro|cachyos|pop"
_FIELD = "os:|operatingsystem|operatingsystem:|platform:|system:|osname=|os:name=|os:posix"
_NVIDIA = "geforce|nvidiartx|teslat4|teslav100|teslap100|nvidiaa10|nvidiah100|nvidiah200|nvidial4|quadrortx"


def _after(leads: str, value: str = "") -> Pattern:
    """One of the `leads`, which are plain text between bars, and then the regex `value`."""
    anchors = tuple(lead.encode() for lead in leads.split("|"))
    escaped = leads.translate({ord(mark): f"\\{mark}" for mark in "\\.+()[]"})
    return Pattern((anchors,), f"(?:{escaped}){value}".encode() if value else None)


def _around(anchors: str, regex: str) -> Pattern:
    return Pattern((tuple(anchors.encode().split(b"|")),), regex.encode())


# For each fact, where it may be stated, the most trustworthy first.
_CUES: dict[str, tuple[Pattern, ...]] = {
    "used": (  # the GPU that was working
        _after("forgpuarch:|amdarch:|gcnarchname=|gcnarchname:", f"({GFX})"),
        _around("-[notfound]", rf"({GFX})[a-z:+-]{{0,20}}-\[notfound\]"),
        _after("rocblaslterror:cannotread|rocblaslterror:couldnotload", f".{{0,250}}?lazy({GFX})"),
        _after(
            "databasefile",
            rf"(?:(?!databasefile).){{0,150}}?({GFX})[0-9a-f.]{{0,12}}(?:hip\.)?[a-z]{{1,2}}db",
        ),
        _around("comgr-", rf"comgr-.{{0,600}}?whencompilingfor({GFX})"),
    ),
    "listed": (  # rocminfo, collect_env and llama.cpp
        _around("name:gfx", f"name:({GFX})"),
        _around("(gfx", rf"(?:radeon|instinct|configuration:)[a-z0-9()/-]{{0,40}}?\(({GFX})"),
        _around("(0x", rf",({GFX})[a-z:+-]{{0,20}}\(0x"),
    ),
    "beside": (_after("integrated|igpu", rf"(?:gpu|graphics|is|[:(=]){{0,3}}({GFX})"),),
    "built": (  # a build's target is usually the builder's GPU
        _after("pytorchrocmarch=|gpuarchs=|gputargets=|gpuarchsof[|[device-|torch-device-", _ONE),
        _after("whencompilingfor", f"({GFX})"),
    ),
    "named": (_around("gfx", rf"(?<!lazy)(?<!library)({GFX})(?!metadata|\.dat|\.co|\.hsaco|\.kpack|\.tn)"),),
    "override": (_after("hsaoverridegfxversion", r"[=:,\]]{0,2}\d"),),
    "torch": (
        _after("pytorchversion:|torchversion:|torch.version=|torch.version:", f"({_TORCH})"),
        _after("(youhave", rf"({_TORCH})\)python"),
        _around(
            "torch1.|torch2.|torch-1.|torch-2.|torch:1.|torch:2.|torch==|torchversion",
            rf"(?<!builtfor:py)(?<![a-z]-)(?<!for-py)torch(?:==|[-:]|version)?({_TORCH})",
        ),
    ),
    "rocm": (
        _around("+rocm", rf"\+rocm({_ROCM})"),
        _after("rocmversion|rocm==|rocm-sdk-core==", rf":?(?:rocm)?v?({_ROCM})"),
        _after("/opt/rocm-|\\rocm\\|rocm:", f"({_ROCM})"),
        _after("rocmversion:(", r"(\d{1,2},\d{1,2})\)"),
        _after("rocmusedtobuildpytorch:|hipruntimeversion:|hipversion:", f"({_ROCM})"),
    ),
    "system": (_after(_FIELD, f"(?:microsoft)?(windows|win32|win1[01]|macos|darwin|wsl|{_DISTROS})"),),
    "windows": (
        # Not the \n of a message that was printed with its escapes.
        _around(":\\", r"[a-z]:\\{1,2}(?!n|r\\|x1b|u00|t(?!emp|herock))[a-z0-9.()~-]{1,40}[\\>]"),
        _around(":/users/|:c:/|:d:/", "[c-h]:/users/[^/]{1,30}/appdata|:[cd]:/"),
        _around(".dll", r"\.dll(?!type)"),
        _after("\\site-packages|-winamd64.whl|\\appdata\\|[winerror|.hip.obj|miopendriver.exe|python.exe"),
    ),
    "macos": (_after("/opt/homebrew/|.dylib|/library/frameworks/|macosx1"),),
    "linux": (
        _after(
            "/home/|/usr/|/opt/|/tmp/|/dev/kfd|/var/lib/|/lib/python|/lib64/|.so:|.so.|coredumped|.sh:line"
            "|linuxx8664|]amdgpu|amdgpu0000:|kfdkfd:|/root/|rockmodule"
        ),
    ),
    "mentioned": (_around("windows1|ubuntu2", r"(windows(?=1[01])|ubuntu(?=2\d\.))"),),
    "linux-word": (_after("ubuntu|fedora|archlinux|nobara|cachyos|manjaro|opensuse|linuxmint"),),
    "wsl": (
        _after(
            "wslenvironmentdetected|microsoft-standard|/usr/lib/wsl|/dev/dxg|wsl2|/mnt/c/|os:wsl|onwsl|inwsl"
        ),
    ),
    "wsl-host": (_after("windows10|windows11", r"(?:pro|home)?[+(/,-]?(?:with|via)?(wsl)"),),
    "powershell": (
        _around(":\\", r"ps[a-z]:\\[^>]{0,150}>"),
        _after("fullyqualifiederrorid|env:hip|env:hsa"),
    ),
    "cmd": (_around(":\\", r"(?<!ps)[c-h]:\\[^>:,;=]{0,150}>(?:python|pip|set|call|\.\\)"),),
    "amd": (
        _after(
            "hiperror|hipoutofmemory|miopen(hip)|miopenstatus|miopenerror|amdserializekernel|/opt/rocm|+rocm"
            "|\\rocm\\|rocmsdk|whl/rocm|rocblas|hipblas|libamdhip|amdgpu|hsastatus|hsaoverride|rocminfo|zluda"
            "|nohipgpus|hip/sdputils|hip\\sdputils|backends/amd/|hipdsa"
            "|hipcc|therock/|therock\\|torchhipgenerated|rocmplatform|platformrocm|amd.com/|radeon.com/"
            "|amdgcn|.hsaco|linkhsaco|/dev/kfd|kfdkfd|bygpunode-|offload-arch.exe|aotriton.images"
            "|torchhip.dll|libtorchhip|c10hip|rsmistatus|librccl|/rccl/|rcclversion|/hipify/src"
        ),
    ),
    "other-gpu": (
        _after(
            f"{_NVIDIA}|cudacapabilitysm|driveronyoursystemistooold|intel(r)arc|applem1|applem2|applem3|device:mps"
        ),
        _after("rtx|gtx", "[1-5]0[5-9]0"),
        _after("nvidiadriverversion:|nvidia-smi", r"\d{3}\."),
        _around("intelextensionforpytorch", "(?<!install)intelextensionforpytorch"),  # not advice to get it
        _around("+xpu", r"\d\+xpu"),
    ),
    "other-tool": (  # NVIDIA's compilers, which a confused program also runs for a Radeon
        _after("compilingforsm|-gencode|backends/nvidia/driver|nvrm:xid|ptxasfatal|ptxaserror|llvm.nvvm."),
    ),
    "hinted": (  # AMD, unless another GPU is named
        _around("radeon", r"(?<!with)(?<!w/)radeon"),  # not a CPU's "with Radeon Graphics"
        _after("strixhalo|strix-halo|amdinstinct"),
        _after("rocm", r"[-:=v]{0,2}[3-7]\.\d"),
    ),
    "other-build": (
        _around("+cu1|+cpu", r"\d\+(?:cu1\d\d|cpu)"),
        _after(
            "rocmusedtobuildpytorch:n/a|cudalaunchblocking|/cuda/sdputils|\\cuda\\sdputils|/usr/local/cuda"
        ),
    ),
}
# Sought in the text as it is. Only its capital tells a Mac's home from a cluster's /users, a home that
# IPython or redaction has shortened keeps only its slash, and a short word needs its spaces. Each begins
# with plain text, which is what makes the search fast.
_UNSQUASHED = {
    "windows-word alone": re.compile(r"Windows(?<!\wWindows)\b"),
    "linux-word alone": re.compile(r"Linux(?<!\wLinux)\b"),
    "spoken amd": re.compile(r"AMD(?<![\w,] AMD)(?<!\wAMD)(?=,|\s*$)|AMD (?:GPU|RX|card|graphics|APU)", re.M),
    "spoken rocm": re.compile(
        r"ROC[mM](?<!\wROC.)(?<!\bor ROC.)(?<!/ROC.)\b(?!/|: Disabled| Version *: Could)"
    ),
    "macos home": re.compile(r'"/Users/'),
    "windows home": re.compile(r"~(?<![~^\w]~)\\{1,2}(?!n|r\\|x1b|u00)[\w.-]{2}"),
    "tilde home": re.compile(r"~(?<![~^\w]~)/[\w.]"),
}
_SEVERAL = ("listed", "named", "product")  # facts with more than one value
_PER_CHUNK = 16  # matches of one cue to look at: an eight-GPU node and its CPUs
_NAME_ROOM = 40  # characters around a product's name that show whether it is a whole word


@cache
def _patterns() -> dict[str, Pattern]:
    cues = {f"{fact} {rank}": cue for fact, cues in _CUES.items() for rank, cue in enumerate(cues)}
    names = [*product_names(), *(name.replace("radeon", "(tm)") for name in product_names())]
    return {**cues, "product 0": Pattern((tuple(dict.fromkeys(name.encode() for name in names)),))}


class FactReader:
    """Takes a log chunk by chunk."""

    def __init__(self) -> None:
        self._wanted = dict(_patterns())
        self._seen: dict[str, dict[str, None]] = {}

    def feed(self, text: str) -> None:
        squashed = Squashed(text, VALUES)
        for match in find(self._wanted, squashed.data, most=_PER_CHUNK):
            values = [match.value]
            if match.key == "product 0":
                at = squashed.origin(match.start)
                values = gfx_in(text[max(0, at - _NAME_ROOM) : at + 2 * _NAME_ROOM])
            elif match.key == "named 0" and gpu(match.value) is None:  # such as a kernel's gfx11_1024
                continue
            self._seen.setdefault(match.key, {}).update(dict.fromkeys(values))
            if not match.key.startswith(_SEVERAL):
                self._wanted.pop(match.key, None)
        sought = (key for key in _UNSQUASHED if key not in self._seen)
        self._seen.update({key: {"": None} for key in sought if _UNSQUASHED[key].search(text)})
        if len(self._all("named")) > 1:
            self._wanted.pop("named 0", None)

    def _all(self, fact: str) -> list[str]:
        keys = sorted(key for key in self._seen if key.split()[0] == fact)
        return list(dict.fromkeys(value for key in keys for value in self._seen[key]))

    def _first(self, fact: str) -> str | None:
        return next(iter(self._all(fact)), None)

    def _os(self) -> str | None:
        if self._all("wsl") and self._all("linux"):  # a WSL user's form may say Windows; the paths do not
            return "linux"
        if self._all("wsl-host") and not self._all("windows"):
            return "linux"
        by_paths = (system for system in ("windows", "macos", "linux") if self._all(system))
        word = self._first("system") or next(by_paths, None) or self._first("mentioned")
        if word is None:
            said = [system for system in ("windows", "linux") if self._all(f"{system}-word")]
            return "linux" if self._all("tilde") else said[0] if len(said) == 1 else None
        return "windows" if word.startswith("win") else "macos" if word in ("macos", "darwin") else "linux"

    def _platform(self, system: str | None) -> str | None:
        if self._all("amd") or self._all("used") or self._all("listed"):
            return "amd"
        card = not all(map(is_integrated, self._all("product")))
        if self._all("other-gpu") or system == "macos" or (self._all("other-tool") and not card):
            return "other-gpu"
        if self._all("hinted") or self._all("product") or self._all("named"):
            return "amd"
        if self._all("other-build"):
            return "other-build"
        return "amd" if self._all("spoken") else None

    def facts(self) -> Facts:
        system = self._os()
        platform = self._platform(system)
        # The CPU's name gives away its integrated GPU, but the card is what its owner means to use.
        listed, products = (sorted(self._all(fact), key=is_integrated) for fact in ("listed", "product"))
        named = self._all("named")
        # Under an override the runtime reports the pretended target; only the product's name is true.
        real = products if self._all("override") else []
        targets = [*real, *self._all("used"), *listed, *products, *self._all("built")]
        targets += named if len(named) == 1 else []
        amd = platform == "amd"
        return Facts(
            gfx=targets[0] if targets and amd else None,
            os=system,
            torch=self._first("torch"),
            rocm=(self._first("rocm") or "").replace(",", ".") or None,
            wsl=bool(self._all("wsl") or self._all("wsl-host")) and system != "windows",
            shell=next((s for s in ("powershell", "cmd") if self._all(s) and system == "windows"), None),
            gpus=tuple(dict.fromkeys([*self._all("used"), *listed, *products, *self._all("beside")]))
            if amd
            else (),
            platform=platform,
        )


def read_facts(text: str) -> Facts:
    reader = FactReader()
    reader.feed(text)
    return reader.facts()
