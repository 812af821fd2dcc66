"""Products as rocBLAS, hipBLASLt and TunableOp log them: a line's case, and a case's commands.

BLAS libraries see a product in column-major order, as `C(m x n) = op(A) op(B)`. A row-major matrix is its own
transpose in that order. So torch gets a row-major `input @ other` by asking for the product of the
transposes: A is `other`, B is `input`, m is N and n is M.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.ops.core.logs import (
    CUT_SHORT,
    CommandFormat,
    Flag,
    Flags,
    LibraryLogs,
    LoggedCall,
    MakeCase,
    RowFormat,
)


@dataclass(frozen=True)
class BlasOperand:
    """One matrix of a product, with its sizes as torch has them."""

    rows: int
    columns: int
    column_major: bool = False  # BLAS then transposes it
    given_lead: int = 0  # the leading dimension that a log or a case gives; 0 means the least possible

    @property
    def _runs(self) -> tuple[int, int]:
        """How many runs of neighbouring elements it has, and their length."""
        return (self.columns, self.rows) if self.column_major else (self.rows, self.columns)

    @property
    def lead(self) -> int:
        """The leading dimension: the distance from the start of one run to that of the next."""
        runs, length = self._runs
        return self.given_lead if self.given_lead and runs > 1 else length

    @property
    def stride(self) -> int:
        """The distance from one matrix of a dense batch to the next."""
        return self.lead * self._runs[0]

    def transposed(self) -> BlasOperand:
        """Return the transpose, over the same memory."""
        return BlasOperand(self.columns, self.rows, not self.column_major, self.given_lead)

    def axes(self, prefix: str) -> dict[str, Any]:
        """Return the layout and the leading dimension as a case's axes, whose names start with `prefix`."""
        least = self._runs[1]
        if self.lead < least:
            raise LabError(
                f"the leading dimension {self.lead} is less than the {least} that its matrix needs"
            )
        return {
            f"{prefix}layout": "column_major" if self.column_major else "contiguous",
            f"{prefix}lead": self.lead if self.lead > least else None,
        }


@dataclass(frozen=True)
class Gemm:
    """One call of a BLAS library, with its operands under BLAS's names."""

    b: BlasOperand  # the input
    a: BlasOperand  # the other
    batch: int | None = None
    bias: bool = False

    @classmethod
    def logged(cls, sizes: tuple[int, int, int], transposes: str, lda: int, ldb: int) -> Gemm:
        """Return the product that a log gives by its m, n and k, and by its letters for A and B."""
        (m, n, k), (a, b) = sizes, (letter != "N" for letter in transposes.upper())
        return cls(BlasOperand(n, k, b, ldb), BlasOperand(k, m, a, lda))

    @property
    def c(self) -> BlasOperand:
        """The result, which is dense."""
        return BlasOperand(self.b.rows, self.a.columns)

    def axes(self) -> dict[str, Any]:
        """Return the axes of the case that makes this product. Raise LabError if none does."""
        if self.bias and self.batch:
            raise LabError("no case adds anything to a batched product")
        shape = (self.b.rows, self.b.columns, self.a.columns)
        operands = {**self.b.axes(""), **self.a.axes("other_")}
        return {"shape": shape, "batch": self.batch, "bias": self.bias, **operands, "mode": "eval"}


def _operand(case: Case, prefix: str, rows: int, columns: int) -> BlasOperand:
    """Return one of a case's matrices as the library gets it."""
    layout = case[f"{prefix}layout"]
    if layout == "strided":  # torch makes a contiguous copy
        return BlasOperand(rows, columns)
    return BlasOperand(rows, columns, layout == "column_major", case.get(f"{prefix}lead", 0))


def _products_of(case: Case) -> list[Gemm]:
    """Return a case's forward product, and in training those that give the two gradients."""
    rows, inner, columns = case["shape"]
    x, other = _operand(case, "", rows, inner), _operand(case, "other_", inner, columns)
    forward = Gemm(x, other, case.get("batch"), case["bias"])
    if case["mode"] != "train":
        return [forward]

    def gradient(operand: BlasOperand, left: BlasOperand, right: BlasOperand) -> Gemm:
        # mm gives a dense column-major operand a gradient of the same order, and bmm does not.
        if operand.column_major and operand.lead == operand.rows and not forward.batch:
            left, right = right.transposed(), left.transposed()
        return replace(forward, b=left, a=right, bias=False)

    return [forward, gradient(x, forward.c, other.transposed()), gradient(other, x.transposed(), forward.c)]


_TYPES = {"f16_r": "float16", "bf16_r": "bfloat16", "f32_r": "float32", "f64_r": "float64"}
_LETTERS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c", "x": "xf32_r"}
_OTHER_TYPES = ("f32_c", "f64_c", "i8_r", "i32_r", "f8_r", "bf8_r", "f8_fnuz_r", "bf8_fnuz_r", "xf32_r")
_WORDS = (*_TYPES, *_OTHER_TYPES, "f32_f16_r", "f32_bf16_r", "none")
_ROUTINES = [f"gemm{kind}{ex}" for kind in ("", "_batched", "_strided_batched") for ex in ("", "_ex")]
_TUNABLE_TYPES = {"Half": "float16", "BFloat16": "bfloat16", "float": "float32", "double": "float64"}
_ALTERNATE_BIT = 4  # the bit of rocBLAS's --flags

# The caveats of a line. Each continues a sentence that begins with a count.
_ADDED = "product(s) add to an existing matrix (beta 1), and are taken as linear with a bias"
_WIDE_RESULT = "product(s) write into a wider matrix, and their cases into a dense one"
_SPARSE_BATCH = "batched product(s) share or space out their matrices, and their cases do not"
_ACCUMULATOR = "product(s) compute in another type than PyTorch would"
_ALTERNATE_MODE = "product(s) ask for the MI200's bfloat16 mode, which PyTorch sets only in a backward pass"
_SOLUTION = "product(s) name a solution, and their cases leave the choice to the library"
_UNCOUNTED = "product(s) are from a TunableOp file, which has no counts: each counts once"


def _flag_table(kind: str, default: str, names: str) -> dict[str, Flag]:
    """Return flags without a short form, from their names with spaces between them."""
    return dict.fromkeys(names.split(), Flag("", default, kind))


_SHARED_FLAGS = {
    **{f"size{letter}": Flag(letter) for letter in "mnk"},
    **_flag_table("size", "0", "lda ldb ldc ldd stride_a stride_b stride_c stride_d solution_index"),
    **_flag_table("word", "", "a_type b_type c_type d_type compute_type"),
    **_flag_table("code", "0", "beta alphai betai"),
    "alpha": Flag("", "1", "code"),
    "batch_count": Flag("", "1"),
    "iters": Flag("i"),
    "cold_iters": Flag("j"),
}
_ROCBLAS_FLAGS = {
    **_SHARED_FLAGS,
    "function": Flag("f", "", "word"),
    "precision": Flag("r", "f32_r", "word"),
    **_flag_table("word", "N", "transposeA transposeB"),
    **_flag_table("code", "0", "api algo math_mode"),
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
_HIPBLASLT_FLAGS = {
    **_SHARED_FLAGS,
    "function": Flag("f", "", "text"),
    "precision": Flag("r", "f16_r", "word"),
    "activation_type": Flag("", "none", "word"),
    **_flag_table("word", "N", "transA transB"),
    **_flag_table("word", "", "scale_type bias_type bias_source"),
    **_flag_table("text", "", "api_method algo_method"),
    **_flag_table("size", "0", "lde stride_e rotating batch_mode"),
    **_flag_table("switch", "0", " ".join(("bias_vector any_stride", *_FUSED.values()))),
}


def _type_word(flags: Flags, name: str) -> str:
    """Return a flag's type in its long form, such as `f32_r`. Without the flag it is the line's precision."""
    word = flags.word(name) or flags.word("precision")
    return _LETTERS.get(word, word)


def _read_dtype(flags: Flags) -> str:
    """Return the dtype that all four matrices share. Raise LabError if no case has their types."""
    types = list(dict.fromkeys(_type_word(flags, f"{operand}_type") for operand in "abcd"))
    for name in types:
        if name in _TYPES:
            continue
        if name.endswith("_c"):
            kind = "complex"
        elif "8" in name:
            kind = "8-bit"
        else:
            kind = "such"
        raise LabError(f"no case multiplies {kind} numbers ({name:.40})")
    if len(types) > 1:
        raise LabError(f"no case mixes the types of its operands and its output ({', '.join(types)})")
    return _TYPES[types[0]]


def _read_factor(flags: Flags, name: str, *legal: float) -> float:
    """Return alpha or beta. Raise LabError unless it is one of the `legal` values."""
    try:
        value = float(flags.word(name))
    except ValueError:
        raise LabError(f"--{name} must be a number, not {flags.word(name):.40}") from None
    if value not in legal:
        raise LabError(f"no case has --{name} {value:g}")
    return value


def _read_product(flags: Flags, transpose: str, batched: bool, bias: bool) -> tuple[Gemm, dict[str, bool]]:
    """Read what both programs' lines share. Return the product, and whether each caveat holds.

    `transpose` is how the program's flags for A and B start.
    """
    if missing := [f"-{letter}" for letter in "mnk" if f"size{letter}" not in flags.given]:
        raise LabError(f"{CUT_SHORT}, or does not give {missing[0]}")
    for operand in "AB":
        flags.require_one_of(transpose + operand, *"NTCntc")
    _read_factor(flags, "alpha", 1)
    added = bool(_read_factor(flags, "beta", 0) if bias else _read_factor(flags, "beta", 0, 1))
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


def _accumulator_type(dtype: str) -> str:
    return "f64_r" if dtype == "float64" else "f32_r"


def _logged_call(case: Case, caveats: dict[str, bool]) -> LoggedCall:
    return LoggedCall(case, caveats=tuple(caveat for caveat, holds in caveats.items() if holds))


def _require_end(flags: Flags, last: str) -> None:
    """Raise LabError if a logged line lacks the flag `last`, and so was cut short.

    The program's defaults would make another product of it.
    """
    if last not in flags.given:
        raise LabError(f"{CUT_SHORT}: it starts as a logged one, and has no --{last}")


def _last_logged_flag(routine: str) -> str:
    """Return the last flag that matters in the line that rocBLAS logs for this routine."""
    if routine.endswith("_ex"):
        return "compute_type"
    return "batch_count" if "batched" in routine else "ldc"


def _read_rocblas(flags: Flags, make_case: MakeCase) -> LoggedCall:
    """Return the call that a rocblas-bench line asks for."""
    routine = flags.word("function")
    if routine not in _ROUTINES:
        raise LabError(
            f"no case stands for rocBLAS's {routine:.40}" if routine else "it names no routine (-f)"
        )
    batched = "batched" in routine
    order = [name for name in flags.given if name not in ("api", "precision")]
    if order[:3] == ["function", "transposeA", "transposeB"]:
        _require_end(flags, _last_logged_flag(routine))
    dtype = _read_dtype(flags)
    gemm, caveats = _read_product(flags, "transpose", batched, bias=False)
    caveats[_ACCUMULATOR] = _type_word(flags, "compute_type") != _accumulator_type(dtype)
    caveats[_ALTERNATE_MODE] = dtype == "float16" and bool(flags["flags"] & _ALTERNATE_BIT)
    tf32 = dtype == "float32" and flags["math_mode"] == 1
    return _logged_call(
        make_case({**gemm.axes(), "dtype": dtype, "library": "cublas", "tf32": tf32}), caveats
    )


def _read_hipblaslt(flags: Flags, make_case: MakeCase) -> LoggedCall:
    """Return the call that a hipblaslt-bench line asks for."""
    for reason, names in _FUSED.items():
        if asked := [name for name in names.split() if flags.word(name) != "0"]:
            raise LabError(f"no case {reason} (--{asked[0]})")
    if list(flags.given)[:2] == ["api_method", "sizem"]:
        _require_end(flags, "compute_type")
    if flags.word("activation_type") != "none":
        raise LabError(f"no case fuses an activation with a product ({flags.word('activation_type'):.40})")
    dtype = _read_dtype(flags)
    gemm, caveats = _read_product(flags, "trans", flags["batch_count"] != 1, flags.word("bias_vector") != "0")
    computed = (
        _type_word(flags, "compute_type") if "compute_type" in flags.given else _accumulator_type(dtype)
    )
    tf32 = dtype == "float32" and computed == "xf32_r"
    caveats[_ACCUMULATOR] = not tf32 and computed != _accumulator_type(dtype)
    return _logged_call(
        make_case({**gemm.axes(), "dtype": dtype, "library": "cublaslt", "tf32": tf32}), caveats
    )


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


def _read_tunable(row: str, make_case: MakeCase) -> LoggedCall:
    """Return the call that a row of a TunableOp file stands for."""
    if row.startswith("Scaled"):
        raise LabError("no case scales a product (ScaledGemm)")
    match = _PARAMETERS.fullmatch(row)
    if not match or (match["kind"] == "GemmStridedBatched") != bool(match["batch"]):
        raise LabError(f"{CUT_SHORT}, or has fields that rocmlab does not know")
    tf32 = match["type"] == "tf32"
    dtype = _TUNABLE_TYPES.get("float" if tf32 else match["type"])
    if not dtype:
        raise LabError(f"no case multiplies {match['type']:.40} numbers")
    m, n, k, lda, ldb, ldc = (int(match[name] or 0) for name in ("m", "n", "k", "lda", "ldb", "ldc"))
    gemm = Gemm.logged((m, n, k), match["transposes"], lda, ldb)
    gemm = replace(gemm, batch=int(match["batch"]) if match["batch"] else None, bias="Bias" in match["kind"])
    case = make_case({**gemm.axes(), "dtype": dtype, "tf32": tf32})
    return _logged_call(case, {_UNCOUNTED: True, _WIDE_RESULT: n > 1 and ldc > m})


def _transpose_letter(operand: BlasOperand) -> str:
    return "T" if operand.column_major else "N"


def _size_flags(gemm: Gemm) -> str:
    return f"-m {gemm.a.columns} -n {gemm.b.rows} -k {gemm.b.columns}"


def _rocblas_command(gemm: Gemm, kind: str, compute: str, tf32: bool) -> str:
    """Return the rocblas-bench line for a product.

    torch copies a bias into the result, and has rocBLAS add to that.
    """

    def operand(name: str, matrix: BlasOperand) -> str:
        stride = f" --stride_{name} {matrix.stride}" if gemm.batch else ""
        return f"--{name}_type {kind} --ld{name} {matrix.lead}{stride}"

    words = [
        f"rocblas-bench -f {'gemm_strided_batched_ex' if gemm.batch else 'gemm_ex'}",
        f"--transposeA {_transpose_letter(gemm.a)} --transposeB {_transpose_letter(gemm.b)}",
        f"{_size_flags(gemm)} --alpha 1",
        f"{operand('a', gemm.a)} {operand('b', gemm.b)} --beta {gemm.bias:d}",
        f"{operand('c', gemm.c)} {operand('d', gemm.c)}",
    ]
    if gemm.batch:
        words.append(f"--batch_count {gemm.batch}")
    words.append(f"--compute_type {compute} --algo 0 --solution_index 0 --flags 0")
    if tf32:
        words.append("--math_mode 1")
    return " ".join(words)


def _hipblaslt_command(gemm: Gemm, kind: str, compute: str, tf32: bool) -> str:
    """Return the hipblaslt-bench line for a product."""
    operands, batch = dict(zip("abcd", (gemm.a, gemm.b, gemm.c, gemm.c))), gemm.batch or 1
    words = [
        f"hipblaslt-bench --api_method c {_size_flags(gemm)}",
        *(f"--ld{name} {matrix.lead}" for name, matrix in operands.items()),
        *(f"--stride_{name} {matrix.stride if batch > 1 else 0}" for name, matrix in operands.items()),
        f"--alpha 1 --beta 0 --transA {_transpose_letter(gemm.a)} --transB {_transpose_letter(gemm.b)}",
        f"--batch_count {batch}",
    ]
    if gemm.bias:
        words.append(f"--bias_vector --bias_source d --bias_type {kind}")
    words += [f"--{name}_type {kind}" for name in operands]
    words.append(f"--scale_type {compute} --compute_type {'xf32_r' if tf32 else compute}")
    return " ".join(words)


def _commands(case: Case) -> list[str]:
    """Return a line for each of a case's products.

    Which library is torch's default depends on the GPU. This takes hipBLASLt, and rocBLAS for float64.
    """
    library, dtype = case["library"], case["dtype"]
    if library == "ck":
        raise LabError("Composable Kernel is neither of their libraries")
    rocblas = library == "cublas" or (library == "default" and dtype == "float64")
    write = _rocblas_command if rocblas else _hipblaslt_command
    kind = next(name for name, known in _TYPES.items() if known == dtype)
    return [
        write(gemm, kind, _accumulator_type(dtype), case["tf32"] and dtype == "float32")
        for gemm in _products_of(case)
    ]


LOGS = LibraryLogs(
    "a matrix product",
    ("rocBLAS", "hipBLASLt"),
    [
        CommandFormat(
            "rocblas-bench", "ROCBLAS_LAYER=2", _ROCBLAS_FLAGS, (*_WORDS, *_ROUTINES, "gemv"), _read_rocblas
        ),
        CommandFormat("hipblaslt-bench", "HIPBLASLT_LOG_MASK=32", _HIPBLASLT_FLAGS, _WORDS, _read_hipblaslt),
        RowFormat("TunableOp", [f"{kind}TunableOp" for kind in _KINDS], _ROW, _read_tunable),
    ],
    _commands,
)
