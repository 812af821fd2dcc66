"""The hipRTC probe, against the real MIOpen and its batch norm kernel."""

import json
import re
import subprocess
from dataclasses import replace

import pytest

import rocmlab
from rocmlab.checkup.toolchain import hiprtc, hiprtc_headers
from rocmlab.checkup.toolchain.hiprtc import HIDE_CPP_LIBRARY
from rocmlab.checkup.toolchain.hiprtc_kernels import REPORTED_SHAPE
from rocmlab.views.probe import ProbeReport
from tests.checkup.toolchain.probing import installation_with, is_as_recorded, story, write

MISSING, PARTIAL, ASM = (
    f"miopen-{name}" for name in ("missing-std-headers-linux", "partial-std-headers", "batchnorm-inline-asm")
)
REPORTED = "bnorm -n 20 -c 100 -H 35 -W 45 -m 1 --forw 1 -b 0 -r 1 -s 1"
HIDDEN = " ".join(HIDE_CPP_LIBRARY)
STUB = "namespace std { template <class T> struct remove_extent { using type = T; }; }\n"


@pytest.fixture
def installed(rocm, rocm_python, tmp_path):
    """`installed(miopen)` is a torch that ships this hipRTC, and that library or else the real MIOpen."""

    def make(miopen=rocm / "lib/libMIOpen.so.1", **variables):
        (folder := tmp_path / "torch/lib").mkdir(parents=True)
        for library in (rocm / "lib/libhiprtc.so.7", miopen):
            (folder / library.name).symlink_to(library)
        return replace(
            installation_with(**variables), python=rocm_python, torch_folder=str(folder.parent), hip="7.2"
        )

    return make


def exporting(folder, name, source):
    """A library that holds one kernel, as MIOpen does."""
    symbol = f"MIOPEN_KERNEL_{name.upper()}"
    text = f"char {symbol}[] = {json.dumps(source)}; unsigned long {symbol}_SIZE = {len(source)};"
    library = folder / "libMIOpen.so"
    subprocess.run(["c++", "-shared", "-fPIC", write(folder / "k.cpp", text), "-o", library], check=True)
    return library


def causes(log):
    return [finding.id for finding in rocmlab.diagnose(log).findings if finding.confidence != "low"]


def test_the_reporters_failure_and_its_look_alike_are_reproduced_in_the_real_kernel(installed):
    result = hiprtc.probe(installed())
    assert (result.status, result.weaker, result.overall_status.state) == ("pass", "", "pass")
    assert story(result.staged) == [MISSING, True, ASM, True, True]
    assert all(
        "MIOpenBatchNormFwdTrainSpatialHIP.cpp" in s.command for s in (result.steps[-1], *result.staged)
    )
    assert (
        "miopen_type_traits.hpp:151:10: fatal error: 'type_traits' file not found" in result.staged[0].output
    )
    assert "reduction_functions.hpp" in result.staged[2].output
    assert is_as_recorded(result)


@pytest.mark.parametrize("gfx", ["gfx1151", "gfx942:xnack-"])
def test_the_probe_gives_the_settings_that_miopen_gives(installed, driver, gfx):
    def settings(text):
        # MIOpen leaves these two uninitialised, since this variant of the kernel does not read them.
        return set(re.findall(r"(?<= )-(?:D(?!MIO_BN_N_ELEMENTS|MIO_BN_GRP0_FINAL)|[fO]|std)\S+", text))

    result = hiprtc.probe(installed(), gfx, stage=False)
    ours, its = settings(result.steps[-1].command), settings(driver(REPORTED, gfx).communicate()[0])
    assert result.status == "pass"
    assert its - ours == {"-DMIOPEN_DONT_USE_HIP_RUNTIME_HEADERS", "-fuse-cuid=none"}  # ours adds "=1"
    assert len(ours & its) > 30


def test_a_gpu_that_miopen_does_not_know_fails_the_probe_as_it_fails_miopen(installed, driver):
    result = hiprtc.probe(installed(), "gfx1010", stage=False)
    assert (result.status, story(result.steps), result.actions) == ("fail", [True, ASM], ())
    assert causes(driver(REPORTED, "gfx1010").communicate()[0]) == [ASM]


@pytest.mark.parametrize("exported", [True, False])
def test_a_stub_header_fails_the_probe(installed, tmp_path, exported):
    write(tmp_path / "stub/include/type_traits", STUB)
    miopen = [] if exported else [write(tmp_path / "MIOpen.dll")]
    result = hiprtc.probe(installed(*miopen, ROCM_PATH=tmp_path / "stub"), stage=False)
    assert (result.status, story(result.steps)) == ("fail", [True, PARTIAL])


def test_diagnose_names_what_the_real_miopen_prints(driver, tmp_path):
    write(tmp_path / "include/type_traits", STUB)
    assert causes(driver(REPORTED, ROCM_PATH=str(tmp_path)).communicate()[0]) == [PARTIAL]
    assert (
        causes(driver(REPORTED, **{hiprtc_headers.OPTIONS_VARIABLE: HIDDEN}).communicate()[0])[0] == MISSING
    )
    # Visual Studio's <type_traits> declares std::forward, as <utility> does here.
    clash = driver(
        "reduce -D 8,16,32 -R 0", **{hiprtc_headers.OPTIONS_VARIABLE: "-include utility"}
    ).communicate()[0]
    assert causes(clash) == ["miopen-std-redefinition"]


def test_the_check_that_diagnose_gives_reaches_the_kernel_that_fails():
    finding = rocmlab.diagnose(example="batchnorm").findings[0]
    assert f"randn{REPORTED_SHAPE}" in finding.verify.commands[0]
    assert "--headers" in finding.fixes[0].commands[0]
    assert not any("ROCM_PATH" in str(fix) for fix in finding.fixes)


OTHERS = {
    "no export": ("Other", "", "does not export"),
    "opencl": ("MIOpenBatchNormFwdTrainSpatial", "__kernel void train() {}", "OpenCL"),
    "new settings": ("MIOpenBatchNormFwdTrainSpatial", "int size = MIO_BN_UNHEARD_OF;", "settings"),
}


@pytest.mark.parametrize("kind", [*OTHERS, "damaged"])
def test_without_the_real_kernel_the_check_is_weaker_and_neither_passes_nor_fails(installed, tmp_path, kind):
    if kind in OTHERS:
        miopen, reason = exporting(tmp_path, *OTHERS[kind][:2]), OTHERS[kind][2]
    else:
        miopen, reason = write(tmp_path / "libMIOpen.so", "cut short"), "could not be loaded"
    result = hiprtc.probe(installed(miopen), stage=False)
    view = ProbeReport(**vars(result)).view()
    assert (result.status, result.overall_status.state, result.overall_status.exit_status()) == (
        "warn",
        "incomplete",
        0,
    )
    assert "weaker" in result.summary and reason in result.summary
    assert "rl-banner rl-warn" in view.parts[0]


def test_a_later_miopen_has_another_name_for_the_kernel_and_knows_more_gpus(installed, tmp_path):
    source = "static_assert(MIO_BN_GFX101X && !MIO_BN_GFX125X && MIO_BN_LDSGCN_SIZE == 32); // warpSize"
    miopen = exporting(tmp_path, "MIOpenBatchNormFwdTrainSpatial", source)
    assert hiprtc.probe(installed(miopen), "gfx1010", stage=False).status == "pass"


def test_the_fix_is_offered_written_and_then_mends_the_real_miopen(
    rocm, rocm_python, driver, tmp_path, monkeypatch
):
    monkeypatch.setattr(hiprtc, "_stage_failures", lambda *_: ())  # the test above has that
    monkeypatch.setenv("HIP_PATH", str(rocm))
    monkeypatch.setenv(hiprtc_headers.OPTIONS_VARIABLE, HIDDEN)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "rocmlab-headers"
    broken = rocmlab.probe("hiprtc", python=rocm_python, gfx="RX 9060 XT")
    assert (broken.status, story(broken.steps)) == ("fail", [True, MISSING, True])
    assert f"--headers {folder} --gfx gfx1200" in broken.actions[0].commands[0] and not folder.exists()

    fixed = rocmlab.probe("hiprtc", python=rocm_python, gfx="RX 9060 XT", headers="~/rocmlab-headers")
    action = fixed.actions[0]
    assert (fixed.status, story(fixed.steps)) == ("warn", [True, MISSING, True])
    assert action.commands == (f"export {hiprtc_headers.OPTIONS_VARIABLE}='{HIDDEN} -idirafter{folder}'",)
    output = driver(REPORTED, **action.env).communicate()[0]
    assert "code object" in output and "rror" not in output

    monkeypatch.setenv(hiprtc_headers.OPTIONS_VARIABLE, action.env[hiprtc_headers.OPTIONS_VARIABLE])
    sound = rocmlab.probe("hiprtc", python=rocm_python, gfx="gfx1200", headers=tmp_path / "needless")
    assert sound.status == "pass" and "no headers were written" in sound.summary
    assert not (tmp_path / "needless").exists()


def test_the_fix_is_written_for_windows_too_and_its_proof_is_called_weaker(installed, tmp_path, monkeypatch):
    monkeypatch.setenv(hiprtc_headers.OPTIONS_VARIABLE, HIDDEN)
    windows = replace(
        installed(write(tmp_path / "MIOpen.dll"), **{hiprtc_headers.OPTIONS_VARIABLE: HIDDEN}), os="windows"
    )
    result = hiprtc.probe(windows, headers_folder=tmp_path / "new")
    assert story(result.steps) == [True, "miopen-missing-std-headers-windows", True]
    assert "MIOpen.dll does not export" in result.weaker and result.weaker in result.summary
    assert result.actions[0].commands[0].startswith(f"$env:{hiprtc_headers.OPTIONS_VARIABLE}")


def test_headers_that_only_uncover_the_look_alike_are_not_offered_as_the_fix(
    installed, tmp_path, monkeypatch
):
    monkeypatch.setenv(hiprtc_headers.OPTIONS_VARIABLE, HIDDEN)
    result = hiprtc.probe(installed(), "gfx1010", stage=False, headers_folder=tmp_path / "new")
    assert (result.status, [finding.id for finding in result.findings]) == ("fail", [MISSING, ASM])
    assert not result.actions and not (tmp_path / "new").exists()
