import json
import os
import subprocess
import venv

import pytest
import typer

import rocmlab
from rocmlab.checkup.examine import examine
from rocmlab.checkup.report import Conclusion, DoctorCheck
from rocmlab.cli import doctor as commands
from rocmlab.diagnosis.facts import Facts
from rocmlab.ops import operators
from rocmlab.views.doctor import DoctorReport
from tests.investigation.planted import BATCH_NORM, Planted, wrapped

FAILS_AS_MIOPEN_DOES = """
import os

real = torch.nn.functional.batch_norm

def batch_norm(input, running_mean, running_var, weight=None, bias=None, training=False, *more, **named):
    if training and torch.backends.cudnn.enabled:
        os.write(2, b"MIOpen(HIP): Error [Compile] HIPRTC_ERROR_COMPILATION\\n")
        os.write(2, b"miopen_type_traits.hpp:151:10: fatal error: 'type_traits' file not found\\n")
        os.write(2, b"1 error generated when compiling for gfx1200.\\n")
        raise RuntimeError("miopenStatusUnknownError")
    return real(input, running_mean, running_var, weight, bias, training, *more, **named)

torch.nn.functional.batch_norm = batch_norm
"""


@pytest.fixture
def bare(tmp_path):
    """A Python with nothing installed, in a path with a space, and its site-packages."""
    folder = tmp_path / "my env"
    venv.create(folder, symlinks=os.name != "nt")
    return folder, next(folder.rglob("site-packages"))


def install_torch(packages, source):
    (packages / "torch").mkdir()
    (packages / "torch/__init__.py").write_text(source)
    (packages / "torch/version.py").write_text("__version__ = '2.9.1+rocm7.2.1'\nhip: str = '7.2.5'\n")


def statuses(report):
    return {check["id"]: check["status"] for check in report["checks"]}


@pytest.mark.quick
def test_a_healthy_machine_passes_what_applies_to_it(pool):
    checkup = examine(pool, "cpu", 120)
    result = statuses(checkup.to_dict())
    assert checkup.healthy
    assert {result[name] for name in ("torch", "matmul", "batchnorm", "conv", "eig")} == {"pass"}
    assert result["gpu"] == "skip"
    assert checkup.tally.startswith(f"{list(result.values()).count('pass')} passed")

    smokes = [smoke for op in operators().values() for smoke in op.smoke if not smoke.gpu_only]
    ran = [check for check in checkup.checks if check.run]
    assert sorted(check.id for check in ran) == sorted(smoke.id for smoke in smokes)
    assert [check.is_basic for check in ran] == sorted((smoke.first for smoke in smokes), reverse=True)


def test_a_device_that_does_not_exist_is_refused(pool):
    with pytest.raises(rocmlab.LabError, match="unknown device"):
        examine(pool, "banana", 120)


def test_the_oldest_python_and_torch_exit_0(cli, torch23):
    done = cli("doctor", "--python", torch23, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["facts"]["torch"].startswith("2.3")


def test_a_failing_operator_gets_its_cause_and_a_workaround_that_works(plant):
    plant(FAILS_AS_MIOPEN_DOES)
    report = rocmlab.doctor(device="cpu")
    data = json.loads(json.dumps(report.to_dict()))
    assert [name for name, status in statuses(data).items() if status == "fail"] == ["batchnorm"]
    assert data["findings"][0]["id"].startswith("miopen-missing-std-headers")
    offer = data["workarounds"][0]
    assert offer["verdict"] == "pass"
    assert "'type_traits' file not found" in str(report)
    assert offer["snippet"].strip() in str(report)
    assert report.view().finding
    assert "Workarounds, tried on this machine" in report.view().parts[0]
    train = "torch.nn.BatchNorm2d(4)(torch.randn(2, 4, 3, 3)).sum().backward()"
    subprocess.run([report.python, "-c", f"import torch\n{offer['snippet']}\n{train}"], check=True)


def test_a_python_without_torch_is_named(cli, bare):
    done = cli("doctor", "--python", bare[0])
    assert done.returncode == 1
    assert "has no torch" in " ".join(done.stdout.split())


@pytest.mark.skipif(os.name == "nt", reason="ctypes turns the fault into an exception there")
def test_a_crash_on_import_is_reported_and_nothing_is_written(bare):
    folder, packages = bare
    install_torch(packages, "import ctypes; ctypes.string_at(0)")
    (packages / "torchaudio-2.9.1.dist-info").mkdir()
    (packages / "torchaudio-2.9.1.dist-info/METADATA").write_text("Name: torchaudio\nVersion: 2.9.1\n")
    (packages / "torchaudio").mkdir()
    (packages / "torchaudio/version.py").write_text("__version__ = '2.9.1+cu128'")
    (packages / "half_removed-1.dist-info").mkdir()
    before = sorted(folder.rglob("*"))
    report = rocmlab.doctor(python=folder)
    result = statuses(report.to_dict())
    assert report.headline.startswith("import torch crashes: the process died of SIGSEGV")
    assert (result["companions"], result["operators"]) == ("fail", "blocked")
    assert report.facts.rocm == "7.2.1"
    assert sorted(folder.rglob("*")) == before


def test_an_import_that_hangs_is_reported(bare):
    install_torch(bare[1], "import time; time.sleep(600)")
    assert rocmlab.doctor(python=bare[0], timeout=0.5).headline.startswith("import torch hangs")


def test_a_missing_python_exits_2_with_one_line(cli):
    done = cli("doctor", "--python", "no-such-python")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_probe_command_exits_1_only_for_a_finding_about_this_machine(cli):
    done = cli("probe", "thrust", "--json")
    report = json.loads(done.stdout)
    assert not report["staged"][0]["passed"]
    assert done.returncode == (report["status"] == "fail")


class Faulty(Planted):
    """A pool for the doctor, whose cases alone get the fault."""

    def __getattr__(self, name):
        return getattr(self.pool, name)

    def call(self, function, **arguments):
        return self.pool.call(function, **arguments)


def checked_with(pool, fault):
    return DoctorReport(**vars(examine(Faulty(pool, fault), "cpu", 120)))


def test_a_minor_error_looks_minor_and_fails_nothing(pool):
    report = checked_with(pool, wrapped(BATCH_NORM, "if not args[4]: return real() * (1 + 1.2e-6)"))
    assert report.healthy and statuses(report.to_dict())["batchnorm-eval"] == "minor"
    assert report.headline.startswith("Nothing serious was found. A minor error: Batch norm, inference")
    assert report.view().minor and "rl-banner rl-minor" in report.view().parts[0]


def test_a_check_that_was_not_judged_is_no_pass(pool):
    report = checked_with(pool, "import rocmlab.ops.eig.spectra as spectra; spectra.judge = None")
    assert report.healthy and statuses(report.to_dict())["eig"] == "blocked"
    assert "Not judged: linalg.eig" in report.headline
    assert report.view().gaps and "rl-banner rl-warn" in report.view().parts[0]


def test_a_broken_bfloat16_product_fails(pool):
    fault = wrapped("torch.nn.functional.linear", "if x.dtype == torch.bfloat16: return real() * 1.5")
    report = checked_with(pool, fault)
    assert [check.id for check in report.having("fail")] == ["matmul-bfloat16"]
    assert report.to_dict()["state"] == "serious" and "No problem found" not in str(report)


@pytest.mark.parametrize(("status", "code"), [("minor", 0), ("warn", 0), ("fail", 1), ("blocked", 2)])
def test_the_exit_status_follows_the_state(monkeypatch, status, code):
    report = DoctorReport(
        "python", "", Facts(), (DoctorCheck("a", "A check", Conclusion(status, "So it went.")),)
    )
    monkeypatch.setattr("rocmlab.api.doctor.doctor", lambda **_: report)
    with pytest.raises((typer.Exit, rocmlab.LabError)) as ended:
        commands.doctor()
    assert getattr(ended.value, "exit_code", 2) == code


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.is_symlink()}


def install_hipcc(folder, packages, source):
    """As ROCm's wheel has it: a Python script beside the interpreter, which imports from the environment."""
    (packages / "sdk_cli.py").write_text(source)
    hipcc = folder / "bin/hipcc"
    hipcc.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -c "import sdk_cli"\n')
    hipcc.chmod(0o755)
    return hipcc


@pytest.fixture
def packed(bare):
    """Its hipcc unpacks rocm[devel] and deletes the archive, whatever it was asked."""
    folder, packages = bare
    archive = packages / "rocm_sdk_devel/_devel.tar"
    archive.parent.mkdir()
    archive.touch()
    archive.with_name("__init__.py").touch()
    return install_hipcc(folder, packages, f"import os; os.remove({str(archive)!r})")


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
def test_the_doctor_leaves_rocms_development_package_packed(bare, packed):
    before = files_of(bare[0])
    report = rocmlab.doctor(python=bare[0])
    assert files_of(bare[0]) == before
    assert statuses(report.to_dict())["thrust"] == "blocked"
    assert str(report).count("rocm-sdk") == 1


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
@pytest.mark.parametrize("way", ["python", "PATH", "CXX", "compiler"])
def test_no_probe_unpacks_it_however_the_compiler_is_reached(bare, packed, monkeypatch, way):
    before = files_of(bare[0])
    if way in ("PATH", "CXX"):
        monkeypatch.setenv(way, *((str(packed.parent), os.pathsep) if way == "PATH" else (str(packed),)))
    options = {"python": {"python": bare[0]}, "compiler": {"compiler": packed}}.get(way, {})
    reports = [
        rocmlab.probe(name, **options) for name in ("thrust", "cmake")[: 1 if way == "compiler" else 2]
    ]
    assert files_of(bare[0]) == before
    for report in reports:
        assert report.status == "blocked" and report.recorded
        assert report.actions[0].commands == (f"'{packed.with_name('rocm-sdk')}' init",)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
def test_a_tool_written_in_python_leaves_no_bytecode(bare, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    install_hipcc(*bare, "print('a compiler')")
    before = files_of(bare[0])
    assert "a compiler" in rocmlab.probe("thrust", python=bare[0]).steps[0].output
    assert files_of(bare[0]) == before


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
def test_a_probe_that_did_not_run_exits_2_and_names_its_python(cli, bare, packed):
    done = cli("probe", "thrust", "--python", bare[0], "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["state"]) == (2, "incomplete")
    assert report["python"] == str(packed.with_name("python"))
