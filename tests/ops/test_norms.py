import pytest

from rocmlab.engine.plan import make_case
from rocmlab.model.errors import LabError
from tests.ops.planting import in_call
from tests.target import unsound

pytestmark = pytest.mark.on_device


@pytest.mark.parametrize(
    ("op", "axes"),
    [
        ("layernorm", {"shape": ["2x1031", "1x2x5"], "layout": "contiguous,column_major,strided"}),
        ("layernorm", {"shape": "2x6x5", "dims": 2}),
        ("rmsnorm", {"shape": ["7x1031", "3x2x6x5"], "layout": "contiguous,column_major,strided"}),
        ("groupnorm", {"shape": ["2x12x7x5", "3x12", "1x12x3x4x5"], "groups": "1,3"}),
    ],
)
def test_healthy_kernels_pass(check, op, axes):
    dtypes = "float32,float16,bfloat16,float64"
    run = check(op, dtype=dtypes, affine="on,off", values="normal,offset,constant,nan", **axes)
    assert not unsound(run.results)


@pytest.mark.parametrize(
    ("op", "axes", "at"),
    [
        ("layernorm", {"shape": (2, 900, 400)}, (1, 850, 7)),
        ("groupnorm", {"shape": (1, 12, 250, 250), "groups": 4}, (0, 10, 3, 4)),
    ],
)
@pytest.mark.quick
def test_a_large_input_is_judged_in_pieces(check, op, axes, at):
    assert check(op, **axes).results[0].verdict == "pass"
    assert check(op, fault=in_call(op, axes, f"y[{at}] += 0.01"), **axes).results[0].checks[0].at == at


@pytest.mark.parametrize(
    ("op", "axes", "words"),
    [
        ("groupnorm", {"groups": 5}, "cannot be split"),
        ("layernorm", {"shape": "4x8", "dims": 2}, "batch size"),
    ],
)
def test_an_impossible_case_is_refused(op, axes, words):
    with pytest.raises(LabError, match=words):
        make_case(op, axes)
