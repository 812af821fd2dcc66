import pytest

from tests.faults import wrap
from tests.target import unsound

pytestmark = pytest.mark.on_device

EIG, EIGVALS = (pytest.param(op, marks=pytest.mark.needs("eig")) for op in ("eig", "eigvals"))
OPS = [EIG, EIGVALS, "eigh", "eigvalsh"]
HARD = "normal,repeated,defective,scaled,singular,offset,constant,huge"
NO_MAGMA = "Calling torch.linalg.eig on a CUDA tensor requires compiling PyTorch with MAGMA."


def verdicts(check, op, body, **axes):
    run = check(op, fault=wrap(f"torch.linalg.{op}", body), **axes)
    return {result.verdict for result in run.results}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.quick
def test_healthy_solvers_pass_on_hard_matrices(check, op):
    dtypes = "float32,float64,complex64,complex128"
    run = check(op, shape=["1x1", "5x2x2", "2x12x12", "40x40"], dtype=dtypes, values=HARD, seed=range(2))
    assert not unsound(run.results)


@pytest.mark.parametrize("op", [EIG, "eigh"])
@pytest.mark.parametrize(
    "fault", ["v[1, :, 2] = v[1, :, 3]", "w *= 1.002", "v *= 0", "v[1, :, 2], w[1, 2] = v[1, :, 3], w[1, 3]"]
)
def test_a_wrong_pair_is_wrong(check, op, fault):
    assert verdicts(check, op, f"w, v = real(x); {fault}; return w, v", shape=["2x8x8", "2x64x64"]) == {
        "wrong"
    }


@pytest.mark.parametrize("op", [EIGVALS, "eigvalsh"])
@pytest.mark.parametrize("fault", ["w *= 1.002", "w[1, 2] = w[1, 5]", "w[0, 0] += 0.05; w[0, 1] -= 0.05"])
def test_a_wrong_eigenvalue_is_wrong(check, op, fault):
    assert verdicts(check, op, f"w = real(x); {fault}; return w", shape=["2x8x8", "2x40x40"]) == {"wrong"}


@pytest.mark.parametrize("op", [EIG, "eigh"])
def test_order_and_phase_do_not_matter(check, op):
    body = "w, v = real(x); return w.flip(-1), v.flip(-1) * 1j"
    assert verdicts(check, op, body, dtype="complex64") == {"pass"}


@pytest.mark.needs("eig")
def test_nan_is_refused_cleanly_by_eig(check):
    assert not unsound(check("eig", values="nan").results)


@pytest.mark.cpu_only
@pytest.mark.torch_fault("cpu-eigvals-nan-crash")
def test_nan_crashes_eigvals(check):
    crashed, after = check("eigvals", values="nan,normal").results
    assert (crashed.verdict, after.verdict) == ("crash", "pass")
    assert "GEBAL" in crashed.log


@pytest.mark.needs("eig")
def test_finite_answers_to_nan_are_wrong(check):
    assert verdicts(check, "eigvals", "return real(x.nan_to_num())", values="nan") == {"wrong"}


def test_a_build_without_magma_is_unsupported(check):
    run = check("eig", fault=wrap("torch.linalg.eig", f"raise RuntimeError({NO_MAGMA!r})"))
    assert run.results[0].verdict == "unsupported"
    assert "MAGMA" in run.results[0].message
    assert "A.cpu()" in run.results[0].notes[0]
    assert not run.findings


@pytest.mark.parametrize("op", OPS)
def test_a_zero_matrix_is_judged(check, op):
    axes = {"shape": ["2x5x5", "30x30"], "dtype": "float32,complex128", "scale": 0}
    assert not unsound(check(op, **axes).results)
    assert verdicts(check, op, "return real(x + 1e-3)", **axes) == {"wrong"}
