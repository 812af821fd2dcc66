import itertools
import random

import pytest

import rocmlab
from rocmlab.diagnosis import reader
from rocmlab.diagnosis.library_commands.writing import library_commands
from rocmlab.engine.plan import make_case, vary
from tests.diagnosis.log_forms import BYTE_FORMS, TEXT_FORMS, hard_wrapped

# Each is float16 linear(X, W) for X of 24 x 40 and W of 72 x 40.
ROCBLAS = (
    "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 72 -n 24 -k 40 --alpha 1 --a_type f16_r "
    "--lda 40 --b_type f16_r --ldb 40 --beta 0 --c_type f16_r --ldc 72 --d_type f16_r --ldd 72 "
    "--compute_type f32_r --algo 0 --solution_index 0 --flags 0"
)
HIPBLASLT = (
    "hipblaslt-bench --api_method c -m 72 -n 24 -k 40 --lda 40 --ldb 40 --ldc 72 --ldd 72  --stride_a 0 "
    "--stride_b 0 --stride_c 0 --stride_d 0  --alpha 1.000000 --beta 0.000000 --transA T --transB N "
    "--batch_count 1  --a_type f16_r --b_type f16_r --c_type f16_r --d_type f16_r --scale_type f32_r "
    "--bias_type f32_r   --compute_type f32_r"
)
ROW = "GemmTunableOp_Half_TN,tn_72_24_40_ld_40_40_72"
LINEAR = {"shape": (24, 40, 72), "dtype": "float16", "other_layout": "column_major", "mode": "eval"}
LATER = " --algo_method index --solution_index -7731 --novel 12 --activation_type none --any_stride --other"
COMMANDS = f"""\
try rocblas-bench or hipblaslt-bench on these
{ROCBLAS}
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -c 4 -F 1 -t 1
{HIPBLASLT}
3 errors so far
{ROCBLAS} --atomics_not_allowed
{HIPBLASLT.replace(" --a_type", "--scaleA 0 --bias_vector --bias_source d --a_type")}{LATER}
{HIPBLASLT.replace(" --a_type", "--scaleA --a_type")}
"""
ROWS = f"""\
Validator,PT_VERSION,2.9.1
{ROW},Gemm_Rocblas_-88,0.02
GemmStridedBatchedTunableOp_BFloat16_NT,nt_16_48_128_B_12_ld_16_48_16
GemmAndBiasTunableOp_float_TN,tn_100_200_300_ld_320_300_100
2 files written
"""


def listing(log):
    return rocmlab.replay(log + "\n" if isinstance(log, str) else log, list_only=True)


def summary(log):
    replay = listing(log)
    return replay.cases, replay.counts, [(skip.reason, skip.count) for skip in replay.skipped], replay.notes


def only(log):
    found = listing(log)
    assert not found.skipped
    (case,) = found.cases
    return case


@pytest.mark.parametrize(
    ("line", "library"), [(ROCBLAS, "cublas"), (HIPBLASLT, "cublaslt"), (ROW, "default")]
)
def test_the_swap_of_the_operands_is_undone(line, library):
    assert only(line) == make_case("matmul", {**LINEAR, "library": library})


@pytest.mark.quick
def test_one_log_may_mix_every_kind():
    found = listing(COMMANDS + ROWS * 2)
    assert [(case.op, case.get("library"), case["bias"]) for case in found.cases] == [
        ("matmul", "cublas", False),
        ("conv", None, False),
        ("matmul", "cublaslt", False),
        ("matmul", "cublaslt", True),
        ("matmul", "default", False),
        ("matmul", "default", False),
        ("matmul", "default", True),
    ]
    assert found.counts == (2, 1, 1, 1, 1, 1, 1)
    assert [skip.reason for skip in found.skipped] == ["no case scales a product (--scaleA)"]
    assert found.to_dict()["commands"][0] == [ROCBLAS.removeprefix("./")]


@pytest.mark.parametrize("form", {**TEXT_FORMS, **BYTE_FORMS}.items(), ids=lambda form: form[0])
def test_every_log_form_gives_the_same_cases(form):
    log = COMMANDS if form[0] == "no-underscores" else COMMANDS + ROWS  # a row's sizes would run together
    assert summary(form[1](log)) == summary(log)


@pytest.mark.parametrize("trim", [False, True])
def test_a_wrap_may_fall_anywhere(trim):
    expected = summary(COMMANDS + ROWS)
    for width in range(20, 140):
        wrapped = hard_wrapped(width)(COMMANDS + ROWS)
        text = "\n".join(line.strip() for line in wrapped.splitlines()) if trim else wrapped
        assert summary(text) == expected, width


def test_a_line_may_straddle_chunks(monkeypatch):
    log = hard_wrapped(37)(COMMANDS + ROWS) * 20
    expected = summary(log)
    monkeypatch.setattr(reader, "CHUNK", 301)
    assert summary(log) == expected


@pytest.mark.parametrize(
    ("line", "axes"),
    [
        ("rocblas-bench -f gemm -r d -m 3 -n 4 -k 5", {"shape": (4, 5, 3), "dtype": "float64", "lead": None}),
        ("rocblas-bench.exe -f gemm -m 3 -n 4 -k 5 --transposeB C", {"layout": "column_major"}),
        ("rocblas-bench -f gemm -m 3 -n 4 -k 5 --lda 8 --ldb 9", {"lead": 9, "other_lead": 8}),
        ("rocblas-bench -f gemm -m 3 -n 1 -k 5 --ldb 9", {"lead": None}),
        ("rocblas-bench -f gemm --sizem=3 -n 4 -k 5 --math_mode 1", {"tf32": True, "batch": None}),
        ("rocblas-bench --api 1 -f gemm_strided_batched -m 3 -n 4 -k 5 --batch_count 6", {"batch": 6}),
        ("hipblaslt-bench -m 3 -n 4 -k 5 --lda -1 --batch_count 6", {"dtype": "float16", "batch": 6}),
        ("hipblaslt-bench -m 3 -n 4 -k 5 -r f32_r --compute_type xf32_r", {"tf32": True}),
        ("hipblaslt-bench -m 3 -n 4 -k 5 --print_kernel_info --bias_vector", {"bias": True}),
        ("GemmTunableOp_float_NT,nt_3_4_5,1219,1.2", {"shape": (4, 5, 3), "layout": "column_major"}),
        ('"GemmTunableOp_tf32_NN";"nn_3_4_5_ld_3_7_3"', {"dtype": "float32", "tf32": True, "lead": 7}),
        (f"{ROW},Default,0.1,BLAS_PARAMS: - {{ M: 72 }}", LINEAR),
        ("finding fastest for GemmTunableOp_Half_TN(tn_72_24_40_ld_40_40_72) out of 9", LINEAR),
    ],
)
def test_dialects(line, axes):
    case = only(line)
    assert {name: case.get(name) for name in axes} == axes


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("rocblas-bench -f gemv -r f32_r --transposeA N -m 3 -n 4 --incx 1", "gemv"),
        ("rocblas-bench -f gemm -r f32_c -m 3 -n 4 -k 5", "complex"),
        ("rocblas-bench -f gemm -m 0 -n 4 -k 5", "from 1"),
        ("rocblas-bench -f gemm -m 3 -n 4", "-k"),
        ("rocblas-bench --yaml problems.yaml", "no routine"),
        ("rocblas-bench -f gemm_batched -m 3 -n 4 -k 5 --beta 1 --batch_count 2", "batched"),
        (ROCBLAS.replace("--lda 40", "--lda 39"), "leading dimension 39"),
        (ROCBLAS.replace("--alpha 1", "--alpha 1e-05"), "--alpha 1e-05"),
        (ROCBLAS.replace("--beta 0", "--beta 0.5"), "--beta 0.5"),
        (ROCBLAS.replace("--d_type f16_r", "--d_type f32_r"), "mixes the types"),
        (ROCBLAS.replace("--transposeA T", "--transposeA Q"), "--transposeA is Q"),
        (HIPBLASLT.replace("--a_type f16_r", "--a_type f8_fnuz_r"), "8-bit"),
        (f"{HIPBLASLT} --scaleB 2", "scales"),
        (f"{HIPBLASLT} --grouped_gemm", "groups"),
        (f"{HIPBLASLT} --gradient --bias_vector", "gradient"),
        (f"{HIPBLASLT} --activation_type gelu", "gelu"),
        (f"{HIPBLASLT} --bias_vector --beta 1", "--beta 1"),
        ("ScaledGemmTunableOp_Float8_e5m2_Float8_e5m2_Half_TN,tn_3_4_5_ld_5_5_3_rw_0_bias_None", "scales"),
        ("GemmTunableOp_c10::complex<float>_NN,nn_3_4_5_ld_3_5_3", "complex"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_3_4_5", "cut short"),
        (ROW.removesuffix("_72"), "cut short"),
        (ROW.partition(",")[0], "cut short"),
    ],
)
def test_a_line_that_no_case_stands_for_is_listed_with_its_reason(line, reason):
    found = listing(line)
    assert not found.cases
    assert [reason in skip.reason for skip in found.skipped] == [True]


@pytest.mark.parametrize("line", [ROCBLAS, HIPBLASLT])
def test_a_cut_line_is_never_another_product(line):
    for end in range(line.index(" -m "), len(line)):
        found = listing(line[:end])
        assert found.cases == (only(line),) or (found.skipped and not found.cases), line[:end]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        (ROCBLAS.replace("--beta 0", "--beta 1"), "taken as linear with a bias"),
        (ROCBLAS.replace("--ldd 72", "--ldd 80"), "wider matrix"),
        (ROCBLAS.replace("--flags 0", "--flags 4"), "bfloat16 mode"),
        (ROCBLAS.replace("--compute_type f32_r", "--compute_type f16_r"), "another type"),
        (HIPBLASLT.replace("--batch_count 1", "--batch_count 2"), "share or space out"),
        (HIPBLASLT + LATER, "name a solution"),
        (ROW, "no counts"),
    ],
)
def test_where_a_case_differs_from_its_line_a_note_says_so(line, note):
    assert [note in text for text in listing(line).notes] == [True]


@pytest.mark.quick
def test_round_trip():
    rng, orders = random.Random(9), ("contiguous", "column_major")
    for _ in range(300):
        dtype, batch = rng.choice(["float32", "float16", "bfloat16", "float64"]), rng.choice([None, 7])
        axes = {"shape": tuple(rng.sample(range(2, 99), 3)), "dtype": dtype, "batch": batch, "mode": "eval"}
        axes.update(layout=rng.choice(orders), other_layout=rng.choice(orders))
        axes.update(lead=rng.choice([None, 100]), other_lead=rng.choice([None, 128]))
        axes.update(bias=not batch and rng.random() < 0.5, tf32=dtype == "float32" and rng.random() < 0.5)
        case = make_case("matmul", {**axes, "library": rng.choice(["cublas", "cublaslt"])})
        assert only(*library_commands(case)) == case
        passes = library_commands(vary(case, mode="train"))
        assert [library_commands(only(command))[0] for command in passes] == passes


@pytest.mark.parametrize("orders", list(itertools.product(("contiguous", "column_major"), repeat=2)))
@pytest.mark.parametrize("batch", [None, 2])
def test_the_commands_of_training_are_the_products_that_torch_makes(orders, batch):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
                layouts = ("contiguous" if operand.is_contiguous() else "column_major" for operand in args)
                seen.add(((*args[0].shape[-2:], args[1].shape[-1]), *layouts))
            return function(*args, **(kwargs or {}))

    lead = (batch,) if batch else ()
    drawn = zip((torch.ones(*lead, 3, 4), torch.ones(*lead, 4, 5)), orders)
    pair = [(x if order == "contiguous" else x.mT.contiguous().mT).requires_grad_() for x, order in drawn]
    with Products():
        (torch.bmm if batch else torch.mm)(*pair).backward(torch.ones(*lead, 3, 5))
    axes = {"shape": (3, 4, 5), "batch": batch, "layout": orders[0], "other_layout": orders[1]}
    cases = listing("\n".join(library_commands(make_case("matmul", {**axes, "mode": "train"})))).cases
    assert {(case["shape"], case["layout"], case["other_layout"]) for case in cases} == seen


@pytest.mark.parametrize("letters", ["nn", "nt", "tn", "tt"])
def test_a_row_gives_the_operands_that_torch_rebuilds_from_it(letters, monkeypatch):
    import torch
    from torch.cuda import tunable

    create, seen = tunable._create_matrices, []
    monkeypatch.setattr(tunable, "_create_matrices", lambda *args, **more: create(*args[:-1], "cpu", **more))
    monkeypatch.setattr(torch, "mm", lambda *operands: seen.extend(operands))
    row = f"GemmTunableOp_float_{letters.upper()},{letters}_9_4_5_ld_16_32_9"
    tunable._process_single_offline_gemm(row, 0)
    case = only(row)
    assert case["shape"] == (*seen[0].shape, seen[1].shape[1])
    for prefix, operand in zip(("", "other_"), seen):
        lead = case[f"{prefix}lead"]
        assert operand.stride() == ((lead, 1) if case[f"{prefix}layout"] == "contiguous" else (1, lead))


def test_which_program_a_case_gets():
    def first(**axes):
        return library_commands(make_case("matmul", axes))[0]

    assert first().startswith("hipblaslt-bench ")
    assert first(dtype="float64").startswith("rocblas-bench ")
    assert first(library="ck").startswith("# No rocblas-bench or hipblaslt-bench command: ")
    assert first(layout="strided") == first()
