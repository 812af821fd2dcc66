from dataclasses import replace

import pytest
from pydantic import ValidationError

import rocmlab
from rocmlab.engine.plan import make_case, vary
from rocmlab.knowledge.faults import FaultSignature, known_fault
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Result
from rocmlab.views.headlines import headline
from tests.probes import real

RADEON = Machine(kind="rocm", torch="2.9.1+rocm7.2")
ROUNDED = Result(
    make_case("batchnorm", {"shape": "32x256x14x14", "dtype": "bfloat16"}),
    "wrong",
    "native",
    (Check("output", True), Check("grad_input", False, 5e-6, 1e-6, minor=True)),
    impact="minor",
)


def test_a_known_minor_fault_is_said_to_be_so_first():
    result = replace(ROUNDED, known=known_fault(ROUNDED, RADEON))
    assert "https://github.com/pytorch/pytorch/issues/156513" in result.known.sources
    text = headline([result, result, Result(result.case, "pass")])
    assert text.startswith("Nothing serious was found") and "known upstream, on every GPU" in text


@pytest.mark.quick
@pytest.mark.parametrize(
    "change",
    [
        {"impact": "serious"},
        {"backend": "miopen"},
        {"verdict": "crash"},
        {"checks": (*ROUNDED.checks, Check("running_var", False))},
        {"case": vary(ROUNDED.case, dtype="float32")},
        {"case": vary(ROUNDED.case, layout="channels_last")},
        {"case": make_case("conv", {"dtype": "bfloat16"})},
        {"depends_on": (ROUNDED.case,)},
    ],
)
def test_another_fault_is_not_called_known(change):
    assert known_fault(replace(ROUNDED, **change), RADEON) is None


@pytest.mark.parametrize(
    ("op", "axes", "failed", "other_shape"),
    [
        ("eig", {"shape": "1x1", "values": "huge"}, "input", (2, 2)),
        ("groupnorm", {"shape": "3x12", "dtype": "bfloat16", "values": "offset"}, "grad_input", (3, 12, 2)),
    ],
)
def test_a_fault_of_one_shape_is_known_for_that_shape_alone(op, axes, failed, other_shape):
    checks = (Check(failed, False, 800.0, 98.0),)
    seen = Result(make_case(op, axes), "wrong", checks=checks, message=f"{failed} is off by 8e+02")
    assert known_fault(seen, Machine(kind="cuda"))
    assert not known_fault(replace(seen, case=vary(seen.case, shape=other_shape)), Machine(kind="cuda"))


@pytest.mark.quick
def test_a_match_is_for_its_machines_releases_sizes_and_message():
    crash = Result(make_case("eig", {"shape": "4x4"}), "crash", message="the process died of SIGSEGV")
    fields = {"ops": ["eig"], "kinds": ["rocm"], "verdict": "crash", "message": "SIGSEGV"}
    assert FaultSignature(**fields, torch=">=2.9,<2.10", least_elements=16).fits(crash, RADEON)
    for change in ({"kinds": ["cpu"]}, {"torch": "<2.9"}, {"least_elements": 17}, {"message": "SIGABRT"}):
        assert not FaultSignature(**{**fields, **change}).fits(crash, RADEON)


@pytest.mark.parametrize(
    "change",
    [{"checks": []}, {"verdict": "error"}, {"ops": ["cnov"]}, {"one_of": [{"dtyp": "x"}]}, {"torch": "new"}],
)
@pytest.mark.quick
def test_a_match_that_is_broad_or_misspelt_is_refused(change):
    with pytest.raises(ValidationError):
        FaultSignature(**{"ops": ["conv"], "kinds": ["cpu"], "checks": ["output"], **change})


@pytest.mark.parametrize(
    ("fault", "op", "axes"),
    [
        real("cpu-batchnorm-size-1-view", "batchnorm", shape="3x4x6x1", strides="24x1x4x1"),
        real("cpu-batchnorm-strided-weight", "batchnorm", shape="3x4x5x5", layout="nhwc", buffers="strided"),
        real("cpu-batchnorm-drift", "batchnorm_stats", shape="900000x2", values="offset"),
        real("batchnorm-variance-overflow", "batchnorm", shape="5x3", values="huge"),
        real("cpu-eigvals-nan-crash", "eigvals", values="nan"),
    ],
)
def test_a_real_fault_of_the_cpu_is_known(check, fault, op, axes):
    (result,) = check(op, **axes).results
    assert result.is_serious and result.known.id == fault


@pytest.mark.parametrize("op", ["batchnorm", "batchnorm_stats", "eigh", "eigvals"])
def test_the_findings_of_the_recorded_gpu_hunts_fit_an_entry(op):
    run = rocmlab.load(f"recorded:h100-hunt-{op}")
    # A recording may be older than impacts.
    findings = [replace(result, impact=result.impact or "minor") for result in run.findings]
    assert findings and all(known_fault(result, run.machine) for result in findings)
