"""Plain-torch definitions of the scaled and the grouped products, with the arguments of their kernels.

Repro scripts print them.
"""

from __future__ import annotations

from typing import Any, Callable

from rocmlab.ops.core.lazy import torch

BLOCKS_1X128, BLOCKS_128X128 = 4, 5  # of torch's ScalingType


def scale_places(size: int, count: int) -> Any:
    """Return which of `count` scales each of `size` elements has. A block's length is a power of two."""
    return torch.arange(size) // (1 << max(0, -(-size // count) - 1).bit_length())


def scaled(matrix: Any, grid: Any) -> Any:
    """Multiply each block of a matrix by its scale in `grid`, which may have one for all, or for a row."""
    grid = grid if grid.dim() == 2 else grid.reshape(-1, 1)
    return (
        matrix * grid[scale_places(len(matrix), len(grid))][:, scale_places(matrix.shape[1], grid.shape[1])]
    )


def scale_grid(scale: Any, recipe: int, inner: int) -> Any:
    """Return the float32 scales of the newer form as a grid, with the summed dimension last."""
    if recipe == BLOCKS_128X128:  # it comes transposed and padded
        return scale.mT[:, : -(-inner // 128)]
    return scale if recipe == BLOCKS_1X128 else scale.reshape(-1, 1)


def scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *_: Any, **__: Any) -> Any:
    """Stand for the scaled float8 product."""
    return scaled(a, scale_a) @ scaled(b.mT, scale_b.t()).mT + (0 if bias is None else bias)


def scaled_mm_v2(a: Any, b: Any, *rest: Any, **_: Any) -> Any:
    """Stand for its newer form. `rest` has each side's scales, recipes and swizzles, and then the bias."""
    grid_a, grid_b = (scale_grid(rest[at][0], rest[at + 1][0], len(b)) for at in (0, 3))
    return scaled_mm(a, b, grid_a, grid_b.mT, rest[6])


def group_places(a: Any, b: Any, offs: Any) -> Any:
    """Return each group's index into `a`, into `b` and into the output. `offs` has where the groups end."""
    if offs is None:
        return [(at, at, at) for at in range(len(a))]
    ends, rows = offs.tolist(), slice(None)
    parts = enumerate(map(slice, [0, *ends], ends))
    if a.dim() == b.dim():
        return [((rows, part), part, at) for at, part in parts]
    return [(part, at, part) if a.dim() == 2 else (at, (rows, part), (rows, part)) for at, part in parts]


def group_scales(scale: Any, place: Any, at: int, rows: int, is_ragged: bool) -> Any:
    """Return a group's scale for each of its `rows`. Only a ragged side has other rows in each group."""
    if not is_ragged:
        return scale.reshape(-1, rows)[at]
    return scale.flatten()[place[-1] if isinstance(place, tuple) else place]


def written_part(output: Any, a: Any, b: Any, offs: Any) -> Any:
    """Return a grouped product's output without what follows the last group, which nothing writes."""
    if a.dim() == b.dim() or not len(offs):
        return output
    return output[: int(offs[-1])] if a.dim() == 2 else output[:, : int(offs[-1])]


def scaled_grouped_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, offs: Any = None, *_: Any) -> Any:
    """Stand for the grouped product with a scale for each row and each column, or with none."""
    products = []
    for at, (in_a, in_b, _) in enumerate(group_places(a, b, offs)):
        product = a[in_a] @ b[in_b]
        if scale_a is not None:
            product = product * group_scales(scale_a, in_a, at, len(product), a.dim() < b.dim())[:, None]
            product = product * group_scales(scale_b, in_b, at, product.shape[1], b.dim() < a.dim())
        products.append(product)
    return torch.stack(products) if a.dim() == b.dim() else torch.cat(products, a.dim() - 2)


def scaled_grouped_mm_v2(a: Any, b: Any, *rest: Any) -> Any:
    """Stand for its newer form. `rest` has each side's scales, recipes and swizzles, and then `offs`."""
    return scaled_grouped_mm(a, b, rest[0][0], rest[3][0], *rest[6:7])


def grouped_mm(a: Any, b: Any, offs: Any = None, *_: Any) -> Any:
    """Stand for the grouped product."""
    return scaled_grouped_mm(a, b, None, None, offs)


# By the name of the ATen operator.
PRODUCT_REFERENCES: dict[str, Callable[..., Any]] = {
    "_scaled_mm": scaled_mm,
    "_scaled_mm_v2": scaled_mm_v2,
    "_grouped_mm": grouped_mm,
    "_scaled_grouped_mm": scaled_grouped_mm,
    "_scaled_grouped_mm_v2": scaled_grouped_mm_v2,
}
# Where `offs` stands among the arguments of the grouped ones.
OFFSETS_POSITION = {"_grouped_mm": 2, "_scaled_grouped_mm": 4, "_scaled_grouped_mm_v2": 8}
