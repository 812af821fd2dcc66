import pytest

from rocmlab.engine.plan import make_case
from rocmlab.investigation.search.of_call import search_call
from rocmlab.model.errors import LabError
from rocmlab.ops import operator
from tests.investigation.planted import Planted
from tests.ops.planting import in_kernel
from tests.target import unsound

pytestmark = pytest.mark.on_device

LAYOUTS = "contiguous,column_major,strided"


@pytest.mark.quick
def test_healthy_kernels_pass_in_every_form(check):
    axes = {
        "dtype": "float32,float16,bfloat16,float64",
        "layout": LAYOUTS,
        "other_layout": LAYOUTS,
        "bias": "off,on",
    }
    for more in ({"shape": "17x33x9"}, {"shape": "1x70x5", "batch": 3}):
        assert not unsound(check("matmul", **axes, **more).results)


def test_values_that_overflow_or_are_nan_are_no_fault(check):
    run = check("matmul", shape="17x33x9", dtype="float32,float16", values="huge,nan,offset,uniform")
    assert not unsound(run.results)


def test_a_leading_dimension_is_a_slice_of_a_wider_matrix():
    axes = {"shape": "5x6x7", "batch": 2, "lead": 8, "other_layout": "column_major", "other_lead": 9}
    specs = operator("matmul").call(make_case("matmul", axes)).tensors
    assert (specs["input"].strides, specs["other"].strides) == ((40, 8, 1), (63, 1, 9))
    with pytest.raises(LabError, match="lead must be at least 6"):
        make_case("matmul", {**axes, "lead": 5})


def test_a_fault_of_very_tall_products_is_mended_by_slices_however_they_are_called(pool):
    lab = Planted(pool, in_kernel("mm", "y[100_000:] = 0"))
    found = lab.result("matmul", shape=(150_000, 4, 4))
    assert found.checks[0].at[0] >= 100_000
    best = search_call(lab, lab.machine, found, first_only=True).workarounds[0]
    assert best.change.startswith("Multiply at most 65,536 rows")
    program = "torch.set_default_device(DEVICE)\nassert (torch.ones(3, 50_000, 4) @ torch.eye(4)).all()\n"
    program += (
        "with torch.inference_mode(): assert torch.nn.Linear(4, 4, bias=False)(torch.ones(150_000, 4)).all()"
    )
    assert lab.complaint(program) and not lab.complaint(best.snippet + program)
