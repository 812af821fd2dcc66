"""The probes, with the real hipRTC, preprocessor and CMake."""

import os
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import rocmlab
from rocmlab.checkup import examine
from rocmlab.checkup.hardware import Hardware
from rocmlab.checkup.toolchain import cmake, hiprtc, hiprtc_library, thrust
from rocmlab.checkup.toolchain.compiler import Compiler
from rocmlab.checkup.toolchain.hiprtc_staging import _look_alike
from rocmlab.checkup.toolchain.probe import Probe
from rocmlab.checkup.toolchain.site import Site
from rocmlab.checkup.toolchain.tools import scratch_folder
from rocmlab.model.resources import DATA
from rocmlab.views.probe import ProbeReport
from tests.checkup.toolchain.probing import is_as_recorded, site, story, write

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
needs_thrust = pytest.mark.skipif(
    not (Path("/usr/include/thrust/system/cuda").is_dir() and shutil.which("c++")),
    reason="libthrust-dev and a C++ compiler are not installed",
)


@pytest.fixture
def hip():
    return os.environ.get("ROCMLAB_TEST_HIP") or pytest.skip("ROCMLAB_TEST_HIP is not set")


def test_hiprtc_reproduces_the_failure_and_its_look_alike(hip):
    found = hiprtc.probe(site(ROCM_PATH=hip))
    assert story(found.staged) == [
        *("miopen-missing-std-headers-linux", True),
        *("miopen-batchnorm-inline-asm", True, True),
    ]
    assert "'type_traits' file not found" in found.staged[0].output
    assert "when compiling for gfx1200" in found.staged[0].output
    assert (found.status, story(found.steps)) == ("warn", [True, True])
    assert "weaker" in found.summary and "no MIOpen" in found.weaker
    assert not ProbeReport(**vars(found)).view().finding


def test_the_look_alike_compiles_for_cdna_and_is_shown_on_rdna(hip):
    with scratch_folder() as scratch:
        steps = _look_alike(Compiler(site(), f"{hip}/lib/libhiprtc.so", scratch), None, "gfx942", "")
    assert story(steps) == ["miopen-batchnorm-inline-asm", True, True] and "gfx1030" in steps[0].title


def test_a_target_that_hiprtc_does_not_know_is_a_finding_and_no_crash(hip):
    found = hiprtc.probe(site(HIP_PATH=hip), "gfx1399", stage=False)
    assert found.status == "fail"
    assert "not for gfx1399" in found.summary


def test_before_hip_7_missing_headers_are_a_warning(hip, monkeypatch):
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-nostdinc++")
    found = hiprtc.probe(site(CONDA_PREFIX=hip), "gfx1100", stage=False)
    assert (found.status, found.findings[0].id) == ("warn", "miopen-missing-std-headers-linux")


def test_a_library_that_cannot_be_loaded_is_a_finding(tmp_path):
    write(tmp_path / "lib" / "libhiprtc.so.6", "cut short")
    found = hiprtc.probe(site(ROCM_PATH=tmp_path))
    assert found.status == "fail"
    assert "cannot be loaded" in found.summary
    assert found.recorded


def test_hiprtc_is_taken_from_torch_then_the_variables_then_the_system_then_conda(tmp_path):
    names = [
        "torch/lib/libhiprtc.so",
        "sdk/bin/hiprtc0702.dll",
        "a/lib/libhiprtc.so.7",
        "b/bin/hiprtc0604.dll",
    ]
    names += ["opt/rocm/lib/libhiprtc.so", "conda/Library/bin/hiprtc.dll"]
    libraries = [write(tmp_path / name) for name in names]
    write(tmp_path / "sdk/bin/hiprtc-builtins0702.dll")
    write(tmp_path / "torch/lib/libhiprtc-builtins.so")
    around = site(ROCM_PATH=tmp_path / "a", HIP_PATH=tmp_path / "b", CONDA_PREFIX=tmp_path / "conda")
    around = replace(around, torch_folder=str(tmp_path / "torch"), sdks=[str(tmp_path / "sdk")])
    with scratch_folder() as scratch:
        for library in libraries:
            assert [p.holds for p in hiprtc_library.search_order(around, scratch) if p.chosen] == [
                str(library)
            ]
            library.unlink()


def test_miopen_is_torchs_or_pips_or_beside_hiprtc_and_never_another_rocms(tmp_path):
    names = ["torch/lib/libMIOpen.so", "libraries/bin/MIOpen.dll", "core/lib/libMIOpen.so.1"]
    libraries = [write(tmp_path / name) for name in names]
    write(tmp_path / "opt/rocm/lib/libMIOpen.so.1")
    write(tmp_path / "torch/lib/libMIOpenCKGroupedConv_gfx942.so")
    around = replace(site(), torch_folder=str(tmp_path / "torch"), sdks=[str(tmp_path / "libraries")])
    with scratch_folder() as scratch:
        find = partial(hiprtc_library.miopen_for, str(tmp_path / "core/lib/libhiprtc.so"), around, scratch)
        for library in libraries:
            assert find() == str(library)
            library.unlink()
        assert find() == ""


@needs_thrust
def test_a_torch_that_ships_no_hiprtc_gets_the_one_that_it_links(hip, tmp_path):
    (tmp_path / "lib").mkdir()
    link = ["-Wl,--no-as-needed", f"-L{hip}/lib", "-lhiprtc", f"-Wl,-rpath,{hip}/lib"]
    with scratch_folder() as scratch:
        scratch.write("empty.cpp", "")
        assert scratch.run(
            ["c++", "-shared", "empty.cpp", "-o", f"{tmp_path}/lib/libtorch_hip.so", *link]
        ).passed
        [place] = hiprtc_library.search_order(replace(site(), torch_folder=str(tmp_path), hip="6.3"), scratch)
    assert place.holds.startswith(f"{hip}/lib/libhiprtc.so")


@needs_thrust
def test_thrust_reproduces_the_failure_and_does_not_blame_a_machine_without_rocm():
    found = thrust.probe(site())
    assert story(found.staged) == ["nvidia-thrust-shadows-rocthrust", True]
    assert "execution_policy.h" in found.staged[0].output
    assert is_as_recorded(found)
    assert found.status == "skip"
    assert [p.path for p in found.search if p.chosen and "NVIDIA" in p.holds] == ["/usr/include"]


@needs_thrust
def test_a_shadowed_rocthrust_is_mended_by_the_command_that_is_given(tmp_path, monkeypatch):
    rocm = tmp_path / "my rocm"
    write(rocm / "include/hip/hip_runtime.h")
    assert "rocThrust is not installed" in thrust.probe(site(ROCM_PATH=rocm), stage=False).summary
    for name in ("complex.h", "version.h", "system/hip/config.h"):
        write(rocm / "include/thrust" / name, "#define THRUST_VERSION 200302\n")
    found = thrust.probe(site(ROCM_PATH=rocm), stage=False)
    assert (found.status, story(found.steps)) == ("fail", ["nvidia-thrust-shadows-rocthrust", True])
    assert found.actions[0].commands == (f"export CPLUS_INCLUDE_PATH='{rocm}/include'",)
    monkeypatch.setenv(*next(iter(found.actions[0].env.items())))
    mended = thrust.probe(site(ROCM_PATH=rocm), stage=False)
    assert mended.status == "pass"
    assert "rocThrust (Thrust 2.3)" in mended.summary


@needs_cmake
def test_cmake_reproduces_the_failure_and_does_not_blame_a_machine_without_rocm():
    found = cmake.probe(site())
    assert story(found.staged) == ["migraphx-cmake-config-not-found", True]
    assert is_as_recorded(found)
    assert found.status == "skip"
    assert "/usr" in [place.path for place in found.search]


@needs_cmake
def test_a_package_off_the_path_is_mended_by_the_command_that_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # the probe does without, and sooner
    rocm = tmp_path / "my rocm"
    config = write(rocm / "lib/cmake/hip/hip-config.cmake")
    found = cmake.probe(site(ROCM_PATH=rocm), "hip", stage=False)
    assert (found.status, story(found.steps)) == ("fail", ["hip-cmake-config-not-found", True])
    monkeypatch.setenv(*next(iter(found.actions[0].env.items())))
    mended = cmake.probe(site(), "hip", stage=False)
    assert mended.status == "pass"
    assert [place.path for place in mended.search if place.chosen] == [str(config.parent)]
    write(config, "find_package(amd_comgr REQUIRED)\n")
    assert "cannot load it" in cmake.probe(site(), "hip", stage=False).summary
    absent = cmake.probe(site(), "NoSuchPackage", stage=False)
    assert (absent.status, absent.findings) == ("fail", ())


@pytest.mark.parametrize("module", [hiprtc, thrust, cmake])
def test_a_missing_tool_gives_a_labelled_recording_and_says_how_to_get_it(module, tmp_path):
    found = module.probe(Site(str(tmp_path / "python")))
    report = ProbeReport(**vars(found))
    assert (found.status, report.view().finding) == ("skip", False)
    assert found.staged[0].findings
    assert "install" in found.actions[0].commands[0]
    assert "Recorded, not run on this machine" in str(report)
    assert "Recorded, not run on this machine" in report.view().parts[0]
    stored = (DATA / "probes" / f"{found.name}.json").read_text(encoding="utf-8")
    assert not re.search(r"/(home|root/\.|tmp|Users)\b", stored)


def test_a_missing_tool_is_a_gap_where_the_question_applies(tmp_path):
    bare = Site(str(tmp_path / "python"))
    for found in hiprtc.probe(replace(bare, hip="7.2")), cmake.probe(bare, "hip"):
        view = ProbeReport(**vars(found)).view()
        assert (found.status, view.overall_status.exit_status()) == ("blocked", 2)
        assert "rl-banner rl-warn" in view.parts[0]


def test_a_cmake_that_fails_before_it_looks_has_not_found_migraphx_missing(tmp_path):
    write(tmp_path / "bin/cmake", "#!/bin/sh\necho broken; exit 1\n").chmod(0o755)
    write(tmp_path / "include/hip/hip_runtime.h")
    checks = examine.build_checks(Site(sys.executable, environ={"ROCM_PATH": str(tmp_path)}))
    assert [check.answer.status for check in checks if check.id.startswith("cmake")] == ["blocked"] * 2


def test_hiprtc_does_not_pass_for_a_gpu_that_it_could_not_identify(hip, monkeypatch):
    monkeypatch.setattr(examine, "read_hardware", lambda site: Hardware(unread="Access denied"))
    monkeypatch.setattr(hiprtc, "probe", partial(hiprtc.probe, stage=False))
    found = examine.hiprtc_here(site(ROCM_PATH=hip))
    assert found.status == "blocked" and "--gfx" in found.summary


def test_a_tool_that_hangs_is_ended():
    with scratch_folder() as scratch:
        ran = scratch.run([sys.executable, "-S", "-c", "import time; time.sleep(60)"], timeout=0.2)
    assert (ran.passed, ran.output) == (False, "no answer after 0.2 s")


def test_a_tools_words_stay_text():
    html = ProbeReport(**vars(Probe("cmake", "fail", "<img src=x>"))).view().parts[0]
    assert "<img" not in html


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("hiprt", {}, "did you mean hiprtc"),
        ("hiprtc", {"gfx": "gfx1200 -O0"}, "is no AMD GPU"),
        ("hiprtc", {"package": "hip"}, "takes no package"),
        ("cmake", {"headers": "new"}, "takes no headers"),
        ("cmake", {"package": "x)\nmessage(hello"}, "cannot be the name"),
        ("thrust", {"compiler": "no-such-compiler"}, "no compiler at"),
    ],
)
def test_bad_input_is_refused(name, options, reason):
    with pytest.raises(rocmlab.LabError, match=reason):
        rocmlab.probe(name, **options)


def test_a_target_may_be_a_products_name():
    assert [hiprtc.target(name) for name in ("RX 9060 XT", " GFX90a:xnack- ")] == ["gfx1200", "gfx90a:xnack-"]
