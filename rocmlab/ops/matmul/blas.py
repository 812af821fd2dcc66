"""A product as BLAS libraries see it: column-major, `C(m x n) = op(A) op(B)`.

A row-major matrix is its own transpose in column-major order. So torch gets a row-major `input @ other` by
asking for the product of the transposes: A is `other`, B is `input`, m is N and n is M.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rocmlab.model.case import Case
from rocmlab.model.errors import LabError


@dataclass(frozen=True)
class Matrix:
    """An operand, with its sizes as torch has them."""

    rows: int
    columns: int
    column_major: bool = False  # BLAS then transposes it
    given_lead: int = 0  # 0 is the least

    @property
    def _runs(self) -> tuple[int, int]:
        """How many runs of neighbouring elements it has, and their length."""
        return (self.columns, self.rows) if self.column_major else (self.rows, self.columns)

    @property
    def lead(self) -> int:
        runs, length = self._runs
        return self.given_lead if self.given_lead and runs > 1 else length

    @property
    def stride(self) -> int:
        """From one matrix of a dense batch to the next."""
        return self.lead * self._runs[0]

    def transposed(self) -> Matrix:
        return Matrix(self.columns, self.rows, not self.column_major, self.given_lead)

    def axes(self, prefix: str) -> dict[str, Any]:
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
    b: Matrix  # the input
    a: Matrix  # the other
    batch: int | None = None
    bias: bool = False

    @classmethod
    def logged(cls, sizes: tuple[int, int, int], transposes: str, lda: int, ldb: int) -> Gemm:
        """From a log's m, n and k, and its letters for A and B."""
        (m, n, k), (a, b) = sizes, (letter != "N" for letter in transposes.upper())
        return cls(Matrix(n, k, b, ldb), Matrix(k, m, a, lda))

    @property
    def c(self) -> Matrix:
        return Matrix(self.b.rows, self.a.columns)

    def axes(self) -> dict[str, Any]:
        if self.bias and self.batch:
            raise LabError("no case adds anything to a batched product")
        shape = (self.b.rows, self.b.columns, self.a.columns)
        operands = {**self.b.axes(""), **self.a.axes("other_")}
        return {"shape": shape, "batch": self.batch, "bias": self.bias, **operands, "mode": "eval"}


def _operand(case: Case, prefix: str, rows: int, columns: int) -> Matrix:
    layout = case[f"{prefix}layout"]
    if layout == "strided":  # torch makes a contiguous copy
        return Matrix(rows, columns)
    return Matrix(rows, columns, layout == "column_major", case.get(f"{prefix}lead", 0))


def products(case: Case) -> list[Gemm]:
    """The forward product, and in training those that give the two gradients."""
    rows, inner, columns = case["shape"]
    x, other = _operand(case, "", rows, inner), _operand(case, "other_", inner, columns)
    forward = Gemm(x, other, case.get("batch"), case["bias"])
    if case["mode"] != "train":
        return [forward]

    def gradient(of: Matrix, left: Matrix, right: Matrix) -> Gemm:
        # mm gives a dense column-major operand a gradient of the same order, and bmm does not.
        if of.column_major and of.lead == of.rows and not forward.batch:
            left, right = right.transposed(), left.transposed()
        return replace(forward, b=left, a=right, bias=False)

    return [forward, gradient(x, forward.c, other.transposed()), gradient(other, x.transposed(), forward.c)]
