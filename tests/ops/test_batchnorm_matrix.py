import pytest

import rocmlab
from rocmlab.ops.batchnorm.matrix import TESTS

TRAIN = "test_batchnorm_2D_train_{}_float32"
FAULT = """
real = torch.nn.functional.batch_norm
def batch_norm(x, *rest):
    y = real(x, *rest)
    last, native = not x.is_contiguous(), not torch.backends.cudnn.enabled
    return {}
torch.nn.functional.batch_norm = batch_norm
"""


def test_the_names_are_upstreams():
    assert len(TESTS) == 60
    assert TESTS["test_batchnorm_3D_inference_NHWC_vs_NCHW_mixed_bfloat16"] == (
        (2, 64, 50, 50, 50),
        False,
        "channels_last",
        "NCHW",
        "bfloat16",
    )


def test_a_healthy_cpu_passes_and_says_which_comparisons_are_vacuous(check):
    names = [name for name in TESTS if "3D_inference" not in name]
    run = check("batchnorm_matrix", test=names)
    assert [result.verdict for result in run.results] == ["pass"] * 45
    assert [result.details["vacuous"] for result in run.results] == ["vs_NCHW" not in n for n in names]
    trained = {check.name for check in run.results[0].checks}
    assert {"tested grad_weight", "reference running_var", "tested layout"} <= trained
    assert rocmlab.study("matrix", run=run).view().headline.startswith("36 of the comparisons prove nothing")


@pytest.mark.parametrize(
    ("test", "fault", "guilty"),
    [
        (TRAIN.format("NHWC_vs_NCHW"), "y * 1.01 if last else y", "tested"),
        (TRAIN.format("NHWC_vs_NCHW"), "y if last else y * 1.01", "reference"),
        (TRAIN.format("NCHW_vs_native"), "y * 1.01 if native else y", "reference"),
        (TRAIN.format("NHWC_vs_NCHW"), "y + (1 if last else 2)", "both"),
        (TRAIN.format("NHWC_vs_NCHW"), "y.contiguous()", "tested"),
        (TRAIN.format("NHWC_vs_NCHW"), "y + (x - x.detach()) if last else y", "tested"),
        (TRAIN.format("NHWC_vs_NCHW"), "y[:1] if last else y", "tested"),
        ("test_batchnorm_2D_inference_NHWC_vs_NCHW_mixed_float16", "y * 1.01 if last else y", "tested"),
        ("test_batchnorm_2D_inference_NHWC_vs_native_float32", "y + 1e-3 if native else y", "reference"),
    ],
)
def test_a_mismatch_names_the_guilty_side(check, test, fault, guilty):
    run = check("batchnorm_matrix", test=test, fault=FAULT.format(fault))
    (result,) = run.results
    assert (result.verdict, result.details["guilty"]) == ("wrong", guilty)
    assert result.failed_checks[0] == "upstream"
    for side in "tested", "reference":
        assert (f"the {side} side" in result.message) == (guilty in (side, "both"))
    text = rocmlab.study("matrix", run=run).text
    assert "FAIL" in text
    assert ("both sides are wrong" if guilty == "both" else f"the {guilty} side is wrong") in text


def test_a_fault_that_both_sides_share_is_found_though_upstream_passes(check):
    run = check("batchnorm_matrix", test=TRAIN.format("NHWC_vs_NCHW"), fault=FAULT.format("y + 0.01"))
    assert run.results[0].failed_checks[0] == "float64"
    assert "it passes although a side is wrong" in rocmlab.study("matrix", run=run).view().headline


def test_a_tolerance_tighter_than_rounding_blames_neither_side(check):
    fault = FAULT.format("y * (1 + 2e-7) if last else y") + (
        "import rocmlab.ops.batchnorm.matrix as matrix\nmatrix.ATOL = matrix.RTOL['torch.float32'] = 0\n"
    )
    (result,) = check("batchnorm_matrix", test=TRAIN.format("NHWC_vs_NCHW"), fault=fault).results
    assert (result.failed_checks, result.details["guilty"]) == (("upstream",), "neither")
    assert "both sides are within rounding" in result.message


def test_an_error_on_the_reference_side_says_so(check):
    fault = FAULT.format("1 / 0 if native else y")
    run = check("batchnorm_matrix", test=[TRAIN.format("NCHW_vs_native")], fault=fault)
    assert run.results[0].verdict == "error"
    assert "reference side that raised" in run.results[0].notes[0]
    assert "ZeroDivisionError" in rocmlab.study("matrix", run=run).text
