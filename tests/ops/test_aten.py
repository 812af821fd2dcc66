import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocmlab.engine.plan import make_case
from rocmlab.investigation.repro.script_text import WRONG, script_source
from rocmlab.investigation.repro.shrink import shrink
from rocmlab.investigation.search.call_candidates import candidates
from rocmlab.investigation.search.of_call import search_call
from rocmlab.model.errors import LabError
from rocmlab.ops.aten.arguments import Arguments, TensorArgument, parse
from tests.faults import wrap
from tests.investigation.planted import Planted
from tests.ops.planting import in_kernel

pytestmark = pytest.mark.on_device


@pytest.mark.parametrize("name", ["addmm", "aten.addmm", "aten::addmm", "torch.ops.aten.addmm.default"])
def test_a_function_has_one_name(name):
    assert make_case("aten", {"function": name})["function"] == "aten.addmm.default"


@pytest.mark.parametrize(
    "name",
    ["from_file", "aten.from_file.out", "save", "aten.add.__class__", "__class__.mro", "os.system('x')", ""],
)
def test_only_a_tensor_operator_can_be_named(name):
    with pytest.raises(LabError):
        make_case("aten", {"function": name})


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "x.sum()",
        "x) + f(x",
        "*x",
        "**x",
        "lambda: 1",
        "f'{x}'",
        "x, dim=1, dim=2",
        "tensor(-1)",
        "tensor(2, values=[1])",
        "tensor(2, values=[x, x])",
        "tensor(2, dtype='int64')",
        "tensor(2, dtype=int64, values=[0.5, 1])",
        "tensor(2, strides=[1, 1])",
        "tensor(2, uniform=[0, inf])",
        "tensor(2, colour=1)",
        "tensor(dtype=int8, values=[128])",
        f"tensor(values=[{10**400}])",
        "x, \0",
        "[" * 5000,
        "1," * 600_000,
    ],
    ids=lambda text: repr(text[:30]),
)
@pytest.mark.quick
def test_arguments_are_data_and_anything_else_is_refused(text):
    with pytest.raises(LabError):
        make_case("aten", {"arguments": text})


_PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.lists(st.recursive(_PLAIN, st.lists, max_leaves=6)))
def test_written_arguments_read_back(values):
    written = Arguments((TensorArgument((2, 1), strides=(1, 7), values=[0.5, -3]), *values), {"last": values})
    assert parse(str(written)) == written


@pytest.mark.cpu_only
def test_text_stays_text_in_a_script(pool):
    lab, text = Planted(pool), "'); raise SystemExit('ran')  # {}\n"
    result = lab.result("aten", function="gelu", arguments=f"x, approximate={text!r}".replace(";", r"\x3b"))
    assert result.verdict == "unsupported"
    assert "approximate argument must be" in lab.complaint(script_source(lab.machine, result))


@pytest.mark.parametrize(
    ("function", "arguments", "dtype", "why"),
    [
        ("bernoulli", "tensor(50, uniform=[0, 1])", "float32", "random numbers"),
        ("empty_like", "x", "float32", "nothing has written"),
        ("as_strided", "x, [2, 2], [1, 3]", "float32", "lie in memory"),
        pytest.param("gelu", "x", "float64", "the same kernel", marks=pytest.mark.cpu_only),
        ("_to_sparse", "x", "float32", "not a dense tensor"),
    ],
)
def test_a_call_that_cannot_be_judged_says_why(check, function, arguments, dtype, why):
    (result,) = check("aten", function=function, arguments=arguments, dtype=dtype).results
    assert result.shown == "not judged" and why in result.message


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("function", "arguments", "why"),
    [
        ("no_such", "x", "has no tensor operator"),
        ("add", "x, x", "it has aten.add.Tensor"),
        ("len.str", "'a'", "has no tensor operator"),
        ("mm", "x, tensor(3, 3)", "in float64 on the CPU too"),
        ("linalg_cholesky_ex", "tensor(2, 2, dtype=float16)", "not implemented for 'Half'"),
    ],
)
def test_a_call_that_torch_refuses_is_no_finding(check, function, arguments, why):
    (result,) = check("aten", function=function, arguments=arguments).results
    assert result.verdict == "unsupported" and why in result.message


@pytest.mark.quick
def test_a_difference_at_a_step_is_neither_wrong_nor_a_pass(check):
    fault = in_kernel("floor", "y -= 1")
    at, beside = (
        check("aten", fault=fault, function="floor", arguments=f"tensor(values=[{x}])") for x in (2, 2.5)
    )
    assert at.results[0].shown == "not judged" and "at a step" in at.results[0].message
    assert beside.serious


def test_an_exception_on_valid_input_is_a_finding(check):
    assert (
        check("aten", fault=in_kernel("gelu", "raise RuntimeError('no luck')")).results[0].verdict == "error"
    )


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("_linalg_svd", "x, False, True"),
        ("_linalg_eigh", "x"),
        pytest.param("linalg_eig", "x", marks=pytest.mark.needs("eig")),
        ("linalg_qr", "x"),
        ("topk", "tensor(3, 40, uniform=[256, 260], dtype=bfloat16), 5, -1, True, False"),
        ("unique_dim", "x, 0"),
        ("argmax", "x, 0"),
        ("equal", "x, x"),
        ("log", "tensor(2, values=[0, -1])"),
        ("add_.Tensor", "x, tensor(12), alpha=2"),
        ("sum.dim_IntList", "x, [0], dtype=dtype"),
        ("linspace", "0, 7, 50, dtype=dtype, device=device"),
        ("_local_scalar_dense", "tensor()"),
        ("native_batch_norm", "x, None, None, tensor(12), tensor(12, uniform=[1, 2]), True, 0.1, 1e-5"),
        ("mul.Tensor", "tensor(5, dtype=complex64), complex(0, 1)"),
    ],
)
@pytest.mark.quick
def test_any_form_of_call_passes_and_so_does_its_script(pool, function, arguments):
    lab = Planted(pool)
    shape = (12, 12) if "x" in arguments.split(", ") else None
    result = lab.result("aten", function=function, arguments=arguments, shape=shape)
    assert result.verdict == "pass", result.message
    assert not lab.complaint(script_source(lab.machine, result))


@pytest.mark.parametrize(
    ("function", "arguments", "size"),
    [
        ("_linalg_svd", "x, False, True", 300),
        ("_linalg_eigh", "x", 300),
        pytest.param("linalg_eig", "x", 600, marks=pytest.mark.needs("eig")),
    ],
)
def test_a_healthy_solver_passes_on_a_large_matrix(check, function, arguments, size):
    (result,) = check("aten", function=function, arguments=[arguments], shape=f"{size}x{size}").results
    assert result.verdict == "pass", result.message


@pytest.mark.quick
def test_a_kernel_that_writes_its_input_is_wrong(pool):
    lab = Planted(pool, in_kernel("gelu", "x.data[3, 4] = 9"))
    result = lab.result("aten")
    assert result.failed_checks == ("x",)
    assert WRONG in lab.complaint(script_source(lab.machine, result))


def test_a_wrong_index_shows_in_the_script(pool):
    lab = Planted(
        pool, in_kernel("argmin", "y[2] += 1").replace("x.new_empty(0)", "x.new_empty(0, dtype=int)")
    )
    result = lab.result("aten", function="argmin", arguments="x, 1")
    assert result.is_serious and WRONG in lab.complaint(script_source(lab.machine, result))
    assert not Planted(pool).complaint(script_source(lab.machine, result))


def test_contiguous_copies_mend_a_program_in_every_thread_and_in_the_backward_pass(pool):
    lab = Planted(pool, in_kernel("gelu_backward", "y *= 2", when="not args[1].is_contiguous()"))
    found = lab.result("aten", function="gelu_backward", arguments="tensor(64, 64), x", layout="column_major")
    best = search_call(lab, lab.machine, found, first_only=True).workarounds[0]
    assert best.change == "Run aten.gelu_backward.default on contiguous tensors"
    program = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "x = torch.zeros(4, 3, device=DEVICE).T.requires_grad_()\n"
        "ThreadPoolExecutor().submit(lambda: torch.nn.GELU()(x).sum().backward()).result()\n"
        "assert (x.grad == 0.5).all()\n"
    )
    assert lab.complaint(program) and not lab.complaint(best.snippet + program)


@pytest.mark.torch_fault("matrix-exp-16-bit")
def test_a_wider_dtype_mends_a_real_fault_and_keeps_the_outputs_dtype(pool):
    lab = Planted(pool)
    found = lab.result("aten", function="linalg_matrix_exp", shape=(5, 5), dtype="bfloat16")
    best = search_call(lab, lab.machine, found, first_only=True).workarounds[0]
    assert best.change.endswith("in float32")
    program = "y = torch.linalg.matrix_exp(torch.randn(5, 5, device=DEVICE).bfloat16())\n"
    assert not lab.complaint(
        best.snippet + program + "assert y.dtype == torch.bfloat16 and y.isfinite().all()"
    )


@pytest.mark.cpu_only
def test_spelt_out_tensors_and_equal_sizes_shrink_together(pool):
    lab = Planted(pool, in_kernel("mm", "y += 1", when="x.shape[1] > 2"))
    arguments = f"tensor(4, 6, values={[*range(24)]}), tensor(6, 5, uniform=[1, 2])"
    smallest = shrink(lab, lab.machine, lab.result("aten", function="mm", arguments=arguments)).smallest
    assert smallest.case["arguments"] == "tensor(1, 3), tensor(3, 1)"


@pytest.mark.cpu_only
def test_a_kernel_that_only_gpus_have_has_a_definition_that_agrees_with_torch(pool):
    program = """
        from rocmlab.ops.aten.cpu_references import CPU_REFERENCES as references, gradients
        F, close = torch.nn.functional, torch.testing.assert_close
        q, k, v, grad = torch.randn(4, 1, 2, 6, 8, dtype=torch.float64)
        attend = lambda *t: F.scaled_dot_product_attention(*t, is_causal=True)
        out, true = attend(q, k, v), gradients(attend, (q, k, v), grad)
        name = "_scaled_dot_product_{}_attention".format
        close(references[name("flash")](q, k, v, 0.0, True)[0], out)
        close(references[name("efficient")](q, k, v, None, True, 0.0, True)[0], out)
        rest = (None, None, None, 6, 6, 0.0, True, None, None)
        close(references[name("flash") + "_backward"](grad, q, k, v, out, *rest), true)
        weight, bias = torch.randn(2, 2, dtype=torch.float64)
        close(references["miopen_batch_norm"](q, weight, bias, None, None, True, 0.1, 1e-5)[0],
              F.batch_norm(q, None, None, weight, bias, True))
        kernel = k[..., :3, :3]
        close(references["miopen_convolution"](q, kernel, None, [1, 1], [2, 2], [1, 1], 1, False, False),
              F.conv2d(q, kernel, None, 2, 1))
    """
    assert not Planted(pool).complaint(program)


@pytest.mark.cpu_only
@pytest.mark.parametrize("oldest", [False, True])
@pytest.mark.torch_fault("matrix-exp-16-bit")
def test_snippets_for_one_operator_can_be_pasted_together_and_twice(pool, request, oldest):
    lab = Planted(pool)
    dtypes = ("float16", "bfloat16", "float16")
    results = (
        lab.result("aten", function="linalg_matrix_exp", shape=(5, 5), dtype=dtype) for dtype in dtypes
    )
    snippets = "".join(
        c.snippet for result in results for c in candidates(result, lab.machine) if "float32" in c.change
    )
    check = (
        "for t in torch.half, torch.bfloat16: assert torch.randn(5, 5).to(t).matrix_exp().isfinite().all()"
    )
    python = request.getfixturevalue("torch23") if oldest else sys.executable
    subprocess.run([python, "-c", f"import torch\n{snippets}\n{check}"], check=True)


@pytest.mark.torch_fault("matrix-exp-16-bit")
def test_a_sweep_of_one_call_names_the_axis_that_matters(check):
    run = check("aten", function="linalg_matrix_exp", shape="5x5", dtype="float32,bfloat16", seed="0,1")
    assert "when dtype is bfloat16" in run.view().headline
    assert len(check("aten", arguments="x; x, approximate='tanh'").results) == 2


def test_float8_input_does_not_excuse_a_wrong_result(check):
    axes = {"function": "_to_copy", "arguments": "tensor(40, 40, dtype=float8_e4m3fn), dtype=float32"}
    fault = wrap(
        "torch.ops.aten._to_copy.default",
        "y = real(*args, **kwargs)\nreturn y * 1.09 if x.itemsize == 1 else y",
    )
    assert check("aten", **axes).results[0].verdict == "pass"
    assert check("aten", fault=fault + "planted.tags, planted.name = real.tags, real.name", **axes).findings


def test_a_gradient_may_be_missing_only_if_it_was_not_asked_for(check):
    body = "y = real(*args, **kwargs)\nreturn y if x.dtype == torch.float64 else (y[0], None, y[2])"
    fault = (
        wrap("torch.ops.aten.convolution_backward.default", body)
        + "planted.tags, planted.name = real.tags, real.name"
    )
    rest = "tensor(1, 2, 3), tensor(1, 2, 3), tensor(2, 2, 1), [2], [1], [0], [1], False, [0], 1"
    masks = [f"{rest}, [True, {wanted}, True]" for wanted in (True, False)]
    run = check("aten", fault=fault, function="convolution_backward", arguments=masks)
    assert [result.verdict for result in run.results] == ["wrong", "pass"]


def test_positional_arguments_are_visited_before_keywords():
    """Saved tensors are named t0, t1 and so on in this order."""
    assert [*Arguments((1, [2, 3]), {"weight": 4}).leaves()] == [1, 2, 3, 4]
