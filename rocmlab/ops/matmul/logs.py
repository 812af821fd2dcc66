"""Products as rocBLAS, hipBLASLt and TunableOp log them: a line's case, and a case's commands."""

from __future__ import annotations

import re
from dataclasses import replace

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.core.logs import CUT_SHORT, Flag, Flags, Logs, MakeCase, Meaning, Program, Rows
from rocmlab.ops.matmul.blas import Gemm, Matrix, products

_TYPES = {"f16_r": "float16", "bf16_r": "bfloat16", "f32_r": "float32", "f64_r": "float64"}
_LETTERS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c", "x": "xf32_r"}
_OTHER_TYPES = ("f32_c", "f64_c", "i8_r", "i32_r", "f8_r", "bf8_r", "f8_fnuz_r", "bf8_fnuz_r", "xf32_r")
_WORDS = (*_TYPES, *_OTHER_TYPES, "f32_f16_r", "f32_bf16_r", "none")
_ROUTINES = [f"gemm{kind}{ex}" for kind in ("", "_batched", "_strided_batched") for ex in ("", "_ex")]
_TUNABLE_TYPES = {"Half": "float16", "BFloat16": "bfloat16", "float": "float32", "double": "float64"}
_ALTERNATE = 4  # the bit of rocBLAS's --flags

_ADDED = "product(s) add to an existing matrix (beta 1), and are taken as linear with a bias"
_WIDE_RESULT = "product(s) write into a wider matrix, and their cases into a dense one"
_SPARSE_BATCH = "batched product(s) share or space out their matrices, and their cases do not"
_ACCUMULATOR = "product(s) compute in another type than PyTorch would"
_ALTERNATE_MODE = "product(s) ask for the MI200's bfloat16 mode, which PyTorch sets only in a backward pass"
_SOLUTION = "product(s) name a solution, and their cases leave the choice to the library"
_UNCOUNTED = "product(s) are from a TunableOp file, which has no counts: each counts once"


def _table(kind: str, default: str, names: str) -> dict[str, Flag]:
    return dict.fromkeys(names.split(), Flag("", default, kind))


_SHARED = {
    **{f"size{letter}": Flag(letter) for letter in "mnk"},
    **_table("size", "0", "lda ldb ldc ldd stride_a stride_b stride_c stride_d solution_index"),
    **_table("word", "", "a_type b_type c_type d_type compute_type"),
    **_table("code", "0", "beta alphai betai"),
    "alpha": Flag("", "1", "code"),
    "batch_count": Flag("", "1"),
    "iters": Flag("i"),
    "cold_iters": Flag("j"),
}
_ROCBLAS = {
    **_SHARED,
    "function": Flag("f", "", "word"),
    "precision": Flag("r", "f32_r", "word"),
    **_table("word", "N", "transposeA transposeB"),
    **_table("code", "0", "api algo math_mode"),
    "flags": Flag(""),
    "atomics_not_allowed": Flag("", "0", "switch"),
}
# What no case does, by the flags that ask for it.
_FUSED = {
    "scales a product": "scaleA scaleB scaleC scaleD scaleAlpha_vector amaxD",
    "groups products": "grouped_gemm",
    "fuses a gradient or a second output with a product": "gradient use_e",
    "swizzles an operand": "swizzleA swizzleB",
}
_HIPBLASLT = {
    **_SHARED,
    "function": Flag("f", "", "text"),
    "precision": Flag("r", "f16_r", "word"),
    "activation_type": Flag("", "none", "word"),
    **_table("word", "N", "transA transB"),
    **_table("word", "", "scale_type bias_type bias_source"),
    **_table("text", "", "api_method algo_method"),
    **_table("size", "0", "lde stride_e rotating batch_mode"),
    **_table("switch", "0", " ".join(("bias_vector any_stride", *_FUSED.values()))),
}


def _type(flags: Flags, name: str) -> str:
    word = flags.word(name) or flags.word("precision")
    return _LETTERS.get(word, word)


def _dtype(flags: Flags) -> str:
    types = list(dict.fromkeys(_type(flags, f"{operand}_type") for operand in "abcd"))
    for name in types:
        if name not in _TYPES:
            kind = "complex" if name.endswith("_c") else "8-bit" if "8" in name else "such"
            raise LabError(f"no case multiplies {kind} numbers ({name:.40})")
    if types[1:]:
        raise LabError(f"no case mixes the types of its operands and its output ({', '.join(types)})")
    return _TYPES[types[0]]


def _factor(flags: Flags, name: str, *legal: float) -> float:
    try:
        value = float(flags.word(name))
    except ValueError:
        raise LabError(f"--{name} must be a number, not {flags.word(name):.40}") from None
    if value not in legal:
        raise LabError(f"no case has --{name} {value:g}")
    return value


def _bench(flags: Flags, transpose: str, batched: bool, bias: bool) -> tuple[Gemm, dict[str, bool]]:
    """What the two programs share: the product, and whether each caveat holds."""
    if missing := [f"-{letter}" for letter in "mnk" if f"size{letter}" not in flags.given]:
        raise LabError(f"{CUT_SHORT}, or does not give {missing[0]}")
    for operand in "AB":
        flags.one_of(transpose + operand, *"NTCntc")
    _factor(flags, "alpha", 1)
    added = bool(_factor(flags, "beta", 0) if bias else _factor(flags, "beta", 0, 1))
    sizes = flags["sizem"], flags["sizen"], flags["sizek"]
    transposes = flags.word(f"{transpose}A") + flags.word(f"{transpose}B")
    gemm = Gemm.logged(sizes, transposes, max(0, flags["lda"]), max(0, flags["ldb"]))
    gemm = replace(gemm, batch=flags["batch_count"] if batched else None, bias=bias or added)
    dense = {"stride_a": gemm.a.stride, "stride_b": gemm.b.stride}
    spaced = any(name in flags.given and flags[name] != stride for name, stride in dense.items())
    return gemm, {
        _ADDED: added,
        _WIDE_RESULT: gemm.c.rows > 1 and max(flags["ldc"], flags["ldd"]) > gemm.c.lead,
        _SPARSE_BATCH: spaced and (gemm.batch or 1) > 1,
        _SOLUTION: flags["solution_index"] not in (0, -1),
    }


def _accumulator(dtype: str) -> str:
    return "f64_r" if dtype == "float64" else "f32_r"


def _meant(case: Case, caveats: dict[str, bool]) -> Meaning:
    return Meaning(case, caveats=tuple(caveat for caveat, holds in caveats.items() if holds))


def _require(flags: Flags, last: str) -> None:
    """The program's defaults would make another product of a logged line that lacks its end."""
    if last not in flags.given:
        raise LabError(f"{CUT_SHORT}: it starts as a logged one, and has no --{last}")


def _rocblas(flags: Flags, make_case: MakeCase) -> Meaning:
    routine = flags.word("function")
    if routine not in _ROUTINES:
        raise LabError(
            f"no case stands for rocBLAS's {routine:.40}" if routine else "it names no routine (-f)"
        )
    batched = "batched" in routine
    order = [name for name in flags.given if name not in ("api", "precision")]
    if order[:3] == ["function", "transposeA", "transposeB"]:
        _require(flags, "compute_type" if routine.endswith("_ex") else "batch_count" if batched else "ldc")
    dtype = _dtype(flags)
    gemm, caveats = _bench(flags, "transpose", batched, bias=False)
    caveats[_ACCUMULATOR] = _type(flags, "compute_type") != _accumulator(dtype)
    caveats[_ALTERNATE_MODE] = dtype == "float16" and bool(flags["flags"] & _ALTERNATE)
    tf32 = dtype == "float32" and flags["math_mode"] == 1
    return _meant(make_case({**gemm.axes(), "dtype": dtype, "library": "cublas", "tf32": tf32}), caveats)


def _hipblaslt(flags: Flags, make_case: MakeCase) -> Meaning:
    for reason, names in _FUSED.items():
        if asked := [name for name in names.split() if flags.word(name) != "0"]:
            raise LabError(f"no case {reason} (--{asked[0]})")
    if list(flags.given)[:2] == ["api_method", "sizem"]:
        _require(flags, "compute_type")
    if flags.word("activation_type") != "none":
        raise LabError(f"no case fuses an activation with a product ({flags.word('activation_type'):.40})")
    dtype = _dtype(flags)
    gemm, caveats = _bench(flags, "trans", flags["batch_count"] != 1, flags.word("bias_vector") != "0")
    computed = _type(flags, "compute_type") if "compute_type" in flags.given else _accumulator(dtype)
    tf32 = dtype == "float32" and computed == "xf32_r"
    caveats[_ACCUMULATOR] = not tf32 and computed != _accumulator(dtype)
    return _meant(make_case({**gemm.axes(), "dtype": dtype, "library": "cublaslt", "tf32": tf32}), caveats)


_KINDS = ("Gemm", "GemmAndBias", "GemmStridedBatched", "ScaledGemm")
# A spreadsheet changes the separator, and TunableOp's verbose output puts the sizes in brackets.
_ROW = re.compile(
    r"(\n*\\?_[\w<>:\\\n]{1,200})"
    r"(?:(?:[\"']?\s*[,;\t(|]\s*[\"']?|\s+)([nt]\n*[nt][\w\\]*(?:\n[\dldB_]+(?![\w :]))*))?"
)
_PARAMETERS = re.compile(
    r"(?P<kind>\w+)TunableOp_(?P<type>.+)_[NT]{2},(?P<transposes>[nt]{2})_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(?:_B_(?P<batch>\d+))?(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
)


def _tunable(row: str, make_case: MakeCase) -> Meaning:
    if row.startswith("Scaled"):
        raise LabError("no case scales a product (ScaledGemm)")
    found = _PARAMETERS.fullmatch(row)
    if not found or (found["kind"] == "GemmStridedBatched") != bool(found["batch"]):
        raise LabError(f"{CUT_SHORT}, or has fields that rocmlab does not know")
    tf32 = found["type"] == "tf32"
    dtype = _TUNABLE_TYPES.get("float" if tf32 else found["type"])
    if not dtype:
        raise LabError(f"no case multiplies {found['type']:.40} numbers")
    m, n, k, lda, ldb, ldc = (int(found[name] or 0) for name in ("m", "n", "k", "lda", "ldb", "ldc"))
    gemm = Gemm.logged((m, n, k), found["transposes"], lda, ldb)
    gemm = replace(gemm, batch=int(found["batch"]) if found["batch"] else None, bias="Bias" in found["kind"])
    case = make_case({**gemm.axes(), "dtype": dtype, "tf32": tf32})
    return _meant(case, {_UNCOUNTED: True, _WIDE_RESULT: n > 1 and ldc > m})


def _letter(operand: Matrix) -> str:
    return "T" if operand.column_major else "N"


def _sizes(gemm: Gemm) -> str:
    return f"-m {gemm.a.columns} -n {gemm.b.rows} -k {gemm.b.columns}"


def _rocblas_command(gemm: Gemm, kind: str, compute: str, tf32: bool) -> str:
    """torch copies a bias into the result, and has rocBLAS add to that."""

    def operand(name: str, matrix: Matrix) -> str:
        stride = f" --stride_{name} {matrix.stride}" if gemm.batch else ""
        return f"--{name}_type {kind} --ld{name} {matrix.lead}{stride}"

    words = [
        f"rocblas-bench -f {'gemm_strided_batched_ex' if gemm.batch else 'gemm_ex'}",
        f"--transposeA {_letter(gemm.a)} --transposeB {_letter(gemm.b)} {_sizes(gemm)} --alpha 1",
        f"{operand('a', gemm.a)} {operand('b', gemm.b)} --beta {gemm.bias:d}",
        f"{operand('c', gemm.c)} {operand('d', gemm.c)}",
        f"--batch_count {gemm.batch}" if gemm.batch else "",
        f"--compute_type {compute} --algo 0 --solution_index 0 --flags 0",
        "--math_mode 1" if tf32 else "",
    ]
    return " ".join(filter(None, words))


def _hipblaslt_command(gemm: Gemm, kind: str, compute: str, tf32: bool) -> str:
    operands, batch = dict(zip("abcd", (gemm.a, gemm.b, gemm.c, gemm.c))), gemm.batch or 1
    words = [
        f"hipblaslt-bench --api_method c {_sizes(gemm)}",
        *(f"--ld{name} {matrix.lead}" for name, matrix in operands.items()),
        *(f"--stride_{name} {matrix.stride if batch > 1 else 0}" for name, matrix in operands.items()),
        f"--alpha 1 --beta 0 --transA {_letter(gemm.a)} --transB {_letter(gemm.b)} --batch_count {batch}",
        f"--bias_vector --bias_source d --bias_type {kind}" if gemm.bias else "",
        *(f"--{name}_type {kind}" for name in operands),
        f"--scale_type {compute} --compute_type {'xf32_r' if tf32 else compute}",
    ]
    return " ".join(filter(None, words))


def _commands(case: Case) -> list[str]:
    """Which library is torch's default depends on the GPU. This takes hipBLASLt, and rocBLAS for float64."""
    library, dtype = case["library"], case["dtype"]
    if library == "ck":
        raise LabError("Composable Kernel is neither of their libraries")
    rocblas = library == "cublas" or (library == "default" and dtype == "float64")
    write = _rocblas_command if rocblas else _hipblaslt_command
    kind = next(name for name, known in _TYPES.items() if known == dtype)
    return [
        write(gemm, kind, _accumulator(dtype), case["tf32"] and dtype == "float32") for gemm in products(case)
    ]


LOGS = Logs(
    "a matrix product",
    ("rocBLAS", "hipBLASLt"),
    [
        Program("rocblas-bench", "ROCBLAS_LAYER=2", _ROCBLAS, (*_WORDS, *_ROUTINES, "gemv"), _rocblas),
        Program("hipblaslt-bench", "HIPBLASLT_LOG_MASK=32", _HIPBLASLT, _WORDS, _hipblaslt),
        Rows("TunableOp", [f"{kind}TunableOp" for kind in _KINDS], _ROW, _tunable),
    ],
    _commands,
)
