"""A symptom names the changes that ended such reports, and the search tries those same changes."""

import json

import pytest

from rocmlab.diagnosis.diagnose import diagnose_log
from rocmlab.diagnosis.facts import Facts
from rocmlab.diagnosis.symptoms.changes import reported_changes
from rocmlab.investigation.search.program_candidates import program_candidates
from rocmlab.knowledge.switches import active_switches, owner_of
from rocmlab.knowledge.variables import find_variable
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.resources import DATA
from rocmlab.model.result import Result
from tests.diagnosis.known_logs import KNOWN
from tests.diagnosis.symptom_logs import FAULT, raised

pytestmark = pytest.mark.quick
WAITING = "Waiting for 2 local, 0 remote core engine proc(s) to start."
BAD_ALLOC = "terminate called after throwing an instance of 'std::bad_alloc'"


def changes(log, gfx="gfx1100", system="linux", **known):
    return diagnose_log(log, Facts(gfx, system, platform="amd", **known)).symptom.changes


def deeds(*args, **known):
    """Return all that the changes say and do, as one text."""
    parts = ((c.text, c.python, *c.commands, *c.arguments) for c in changes(*args, **known))
    return "\n".join(part for change in parts for part in change)


@pytest.mark.parametrize(
    ("log", "gfx", "first"),
    [
        (f"got prompt\n{FAULT}", "gfx1100", "--disable-pinned-memory"),
        (
            "got prompt\nRuntimeWarning: invalid value encountered in cast",
            "gfx1201",
            "--use-quad-cross-attention",
        ),
        ("modules.devices.NansException: A tensor with NaNs was produced", "gfx1031", "--no-half"),
        ("{'loss': nan, 'grad_norm': nan}", "gfx1151", "enable_math_sdp(True)"),
        (WAITING, "gfx1201", "NCCL_PROTO=Simple"),
        (WAITING, "gfx942", "--enforce-eager"),
        (raised("aiter/fused_moe.py", FAULT), "gfx950", "VLLM_ROCM_USE_AITER_MOE=0"),
        ("RuntimeError: NCCL error: unhandled system error", "gfx1100", "NCCL_P2P_DISABLE=1"),
        ("RuntimeError: miopenStatusBadParm", "gfx1100", "cudnn.enabled = False"),
        (raised("xformers/ops/a.py", "RuntimeError: no"), "gfx1100", "uninstall -y xformers"),
        (BAD_ALLOC, "gfx1100", "torchaudio=="),
        ("Segmentation fault", "gfx1151", "torch[device-gfx1151]"),
    ],
)
def test_the_likeliest_change_fits_the_application_the_library_or_the_gpu(log, gfx, first):
    change = changes(log, gfx)[0]
    assert first in " ".join((change.python, *change.commands, *change.arguments))
    assert change.source.startswith("https://")


@pytest.mark.parametrize(
    ("words", "meant", "not_meant"),
    [
        ("ROCBLAS_USE_HIPBLASLT=0", {"gfx": "gfx1200"}, {"gfx": "gfx1100"}),
        (
            "PYTORCH_NO_HIP_MEMORY_CACHING=1",
            {"gfx": "gfx1200", "rocm": "7.14"},
            {"gfx": "gfx1200", "rocm": "7.0"},
        ),
        ("cwsr_enable=0", {"rocm": "7.1"}, {"rocm": "7.2"}),
        ("cwsr_enable=0", {}, {"wsl": True}),
        ("cwsr_enable=0", {}, {"system": "windows"}),
    ],
)
def test_a_change_is_kept_to_the_machines_that_it_helped(words, meant, not_meant):
    assert words in deeds(FAULT, **meant) and words not in deeds(FAULT, **not_meant)


@pytest.mark.parametrize(
    ("words", "meant", "not_meant"),
    [
        (
            "share/amd_smi",
            "AttributeError: /a/libamd_smi.so: undefined symbol: amdsmi_count",
            "ImportError: /a/libother.so: undefined symbol: count",
        ),
        (
            "torch[device-gfx1100]",
            "ERROR: Failed building wheel for torchaudio",
            "ERROR: Failed building wheel for torch-scatter",
        ),
        (
            "torch[device-gfx1100]",
            "Unexpected error from hipGetDeviceCount(). Error 101: hipErrorInvalidDevice",
            "Unable to open /dev/kfd read-write",
        ),
        ("Update AITER", "[AITER] a.cpp:1 [HIP error](invalid resource handle)", "hipErrorLaunchFailure"),
        ("libstdc++-12-dev", "what(): miopen::Exception", "RuntimeError: miopenStatusBadParm"),
        ("in the BIOS", "CPU: Ryzen 7 7700\nSegmentation fault", "CPU: Core i5\nSegmentation fault"),
    ],
)
def test_a_change_is_kept_to_the_logs_that_call_for_it(words, meant, not_meant):
    assert words in deeds(meant) and words not in deeds(not_meant)


def test_a_library_of_torchs_that_windows_cannot_load_may_lack_openmp():
    log = r'OSError: [WinError 126] Error loading "C:\env\torch\lib\a.dll" or one of its dependencies.'
    assert "libomp140" in deeds(log, system="windows")
    assert "libomp140" not in deeds(log.replace("torch", "other"), system="windows")


def test_the_drivers_fault_on_an_unnamed_gpu_gets_the_change_for_an_rx_9000():
    log = "amdgpu 0000:03:00.0: [gfxhub] page fault (src_id:0 ring:0 vmid:1 pasid:2)"
    assert "On an RX 9000" in deeds(log, gfx="") and "hipBLASLt" not in deeds(log, gfx="gfx1100")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (raised("play.py", "ModuleNotFoundError: No module named 'torchcodec'"), "torchcodec-missing"),
        ("OutOfResources: Required: 200000, Hardware limit: 163840.", "triton-shared-memory-limit"),
    ],
)
def test_a_log_that_names_no_machine_gets_its_cause_as_a_possibility(log, cause):
    finding = diagnose_log(log).findings[0]
    assert (finding.id, finding.confidence) == (cause, "low")


def test_an_application_that_the_log_does_not_name_gets_no_flags():
    assert not any(change.arguments for change in changes(FAULT))


def test_a_package_is_blamed_only_in_the_failures_own_frames():
    far_above = "loaded /env/site-packages/xformers/__init__.py\n" + "reading a file\n" * 200
    assert "xformers" not in deeds(f"{far_above}Segmentation fault")


@pytest.mark.parametrize(
    "log",
    [
        "got prompt\nRuntimeError: DefaultCPUAllocator: not enough memory",
        "ModuleNotFoundError: No module named 'yaml'",
        "RuntimeError: HIP error: device-side assert triggered",
    ],
)
def test_what_is_not_the_builds_or_the_gpus_fault_gets_no_change(log):
    assert changes(log) == ()


def test_no_change_repeats_another_or_a_fix_of_the_cause():
    diagnosis = diagnose_log(KNOWN["hipblaslt-rdna4-stray-read"])
    advice = [*diagnosis.findings[0].fixes, *diagnosis.symptom.changes]
    commands = [action.commands for action in advice if action.commands]
    assert len(commands) == len(set(commands)) > 2


def test_changes_are_plain_data_in_json():
    shown = json.loads(json.dumps(diagnose_log(f"RX 9070 XT on Ubuntu\n{FAULT}").to_dict()))["symptom"][
        "changes"
    ]
    assert shown[0]["packages"]["requirements"][0].startswith("torch[device-gfx1201]")
    assert (shown[0]["status"], shown[1]["switches"]) == ("reporter-confirmed", {"blas": "rocblas"})


def test_every_variable_of_a_change_is_listed_and_legal():
    named = (item for change in reported_changes() for item in active_switches(change.switches).items())
    values = [value for name, value in named if owner_of(name)]  # their variables are also tried alone
    settings = [setting for source in (*reported_changes(), *values) for setting in source.env.items()]
    assert settings and not any(find_variable(name).refusal(name, value) for name, value in settings)


def test_a_change_for_an_unknown_symptom_is_refused(tmp_path):
    path = tmp_path / "changes.toml"
    path.write_text((DATA / path.name).read_text(encoding="utf-8").replace('"stalled"', '"staled"'), "utf-8")
    with pytest.raises(LabError, match="did you mean stalled"):
        reported_changes(path)


@pytest.mark.parametrize(
    ("log", "arch", "first"),
    [
        (WAITING, "gfx1201", "rccl_protocol=simple"),
        ("{'loss': nan, 'grad_norm': nan}", "gfx1151", "attention=math"),
        (KNOWN["aiter-lacks-shape"], "gfx950", "VLLM_ROCM_USE_AITER_MOE=0"),
        (FAULT, "gfx1201", "blas=rocblas"),
    ],
)
def test_the_search_begins_with_what_the_advice_names(log, arch, first):
    machine = Machine(kind="rocm", arch=arch, torch="2.12.0+rocm7.14.0", os="Linux")
    candidates = program_candidates(Result(Case("script", {}), "error", log=log), machine, None, "failure")
    assert next(candidate.label for candidate in candidates if not candidate.clue) == first
