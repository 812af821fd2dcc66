import pytest

from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.knowledge.gpus import generation, gfx_of, is_integrated
from rocmlab.model.machine import Machine
from tests.diagnosis.log_forms import TEXT_FORMS

pytestmark = pytest.mark.quick
COLLECT_ENV = """PyTorch version: 2.5.1+rocm6.2
ROCM used to build PyTorch: 6.2.41133-dd7f95766
OS: Ubuntu 22.04.5 LTS (x86_64)
GPU models and configuration: Radeon Graphics (gfx1101)
[pip3] nvidia-cublas-cu12==12.1.3.1
"""
ROCMINFO = """  Name:                    AMD Ryzen 9 7950X 16-Core Processor
  Name:                    gfx1036
  Name:                    gfx1100
      Name:                    amdgcn-amd-amdhsa--gfx1100
"""
FORM = "### Operating System\n\nWindows 11\n\n### GPU\n\nRX 9060XT 16GB\n\n### ROCm Version\n\nROCm 7.2.1\n"


def facts(text):
    found = diagnose_log(text).facts
    return found.gfx, found.os, found.torch, found.rocm


@pytest.mark.parametrize("form", ["crlf", "one-line", "hard-wrapped", "no-underscores", "quoted"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (COLLECT_ENV, ("gfx1101", "linux", "2.5.1+rocm6.2", "6.2")),
        (ROCMINFO, ("gfx1100", None, None, None)),
        (FORM, ("gfx1200", "windows", None, "7.2.1")),
    ],
    ids=["collect_env", "rocminfo", "form"],
)
def test_facts_are_read(text, expected, form):
    assert facts(TEXT_FORMS[form](text)) == expected


@pytest.mark.parametrize(
    ("text", "gfx"),
    [
        ("rocBLAS error\nTensileLibrary_lazy_gfx1030.dat", None),
        ("for GPU arch : gfx900\nTensileLibrary_lazy_gfx1030.dat", "gfx900"),
        ("MIOpen(HIP): Unable to load file: gfx908_metadata.tn.model", None),
        ("hipcc --offload-arch=gfx906 --offload-arch=gfx908", None),
        ("PYTORCH_ROCM_ARCH=gfx906;gfx908", None),
        ("only supported on ROCm MI300+", None),
        ("8xMI300X", "gfx942"),
        ("NVIDIA-SMI 450.80 on a CPU w/ Radeon 780M", None),
        ("Ryzen 9 7940HS w/ Radeon 780M, RX 7700S", "gfx1102"),
        ("HSA_OVERRIDE_GFX_VERSION=10.3.0\nAMD arch: gfx1030\nRX 5700 XT", "gfx1010"),
    ],
)
def test_only_the_users_gpu_counts(text, gfx):
    assert facts(text)[0] == gfx


@pytest.mark.parametrize(
    ("text", "system", "shell"),
    [
        (r"PS C:\work> python a.py", "windows", "powershell"),
        (r"(env) C:\work>python a.py", "windows", "cmd"),
        (r'{"log": "failed:\nFile\n/home/a.py"}', "linux", None),
        ("/usr/lib/ctypes.py: self._dlltype(name)", "linux", None),
        ("OS: Windows 11 with WSL2\n/home/a/b.py", "linux", None),
        ("RX 7600, Windows", "windows", None),
        ("RX 7600 on fedora 42", "linux", None),
        ("It fails on Windows and on Linux", None, None),
        ("16 sliding windows", None, None),
        ("OS: Windows 11 + WSL2 Ubuntu", "linux", None),
        ("OS: Windows 11. It works on WSL", "windows", None),
        ("OS: Windows 11 (WSL2 installed)\nC:\\env\\python.exe", "windows", None),
    ],
)
def test_system_and_shell(text, system, shell):
    found = diagnose_log(text).facts
    assert (found.os, found.shell) == (system, shell)


@pytest.mark.parametrize(
    ("product", "gfx"),
    [
        ("AMD Radeon RX 6800", "gfx1030"),
        ("AMD Radeon RX 6800M", "gfx1031"),
        ("7900xtx", "gfx1100"),
        ("AMD Radeon(TM) 8060S Graphics", "gfx1151"),
        ("AMD Instinct MI250X", "gfx90a"),
        ("AMD Radeon AI PRO R9700", "gfx1201"),
        ("AMD Ryzen 9 7900X", None),
        ("AMD Radeon Graphics", None),
    ],
)
def test_products(product, gfx):
    assert gfx_of(product) == gfx


@pytest.mark.parametrize(
    ("text", "platform"),
    [
        ("AMD, Windows", "amd"),
        ("I use an AMD GPU", "amd"),
        ("on ROCm it fails", "amd"),
        ("Cannot select: intrinsic %llvm.amdgcn.a", "amd"),
        ("AMD Ryzen 7 5800X, AuthenticAMD\nMSC v.1942 64 bit (AMD64), AMD-V", None),
        ("supported on CUDA devices, or ROCm MI300+", None),
        ("torch 2.6.0+cu124; does ROCm work?", "other-build"),
        ("NVRM: Xid 79. It works on ROCm", "other-gpu"),
        ("ptxas fatal: no such GPU. CPU w/ Radeon 780M", "other-gpu"),
        ("ptxas fatal: no such GPU. Radeon RX 7900 XT", "amd"),
        ("crash in torch_hip.dll", "amd"),
        ("torch 2.8.0+xpu", "other-gpu"),
        ("File site-packages/intel_extension_for_pytorch/a.py", "other-gpu"),
        ("ROCm 6.3. For Intel's GPUs, pip install intel_extension_for_pytorch", "amd"),
    ],
)
def test_whose_gpu_it_is(text, platform):
    assert diagnose_log(text).facts.platform == platform


def test_kinds_of_gpu():
    assert is_integrated("gfx1036") and not is_integrated("gfx1100") and not is_integrated("gfx9999")
    assert generation("gfx90a:sramecc+:xnack-") == "CDNA 2"


def test_facts_of_a_run():
    machine = Machine(kind="rocm", arch="gfx942:xnack-", torch="2.8.0a0", hip="6.4.43482", os="Linux-6.8")
    assert Facts.from_machine(machine) == Facts("gfx942", "linux", "2.8.0a0", "6.4", platform="amd")


def test_wsl_is_known_without_its_version():
    assert diagnose_log("OS: Windows 11 + WSL").facts.wsl
