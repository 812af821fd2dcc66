"""The safetensors layout: the length of a JSON header, the header, and each tensor's bytes in row order.

It has no strides, and of the complex types only complex64. The header's metadata holds what is missing, and
other readers see such a complex tensor as pairs of reals.
"""

from __future__ import annotations

import json
import math
import pathlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rocmlab.ops.core.lazy import torch

SUFFIX = ".safetensors"
_UNFINISHED = f"{SUFFIX}.rocmlab-part"


def stored_dtypes() -> dict[str, str]:
    floats = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64"}
    eights = {f"F8_{kind.upper()}": f"float8_{kind}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
    whole = {f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)}
    return {**floats, **eights, **whole, "F8_E4M3": "float8_e4m3fn", "BOOL": "bool"}


def typed(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def read_safetensors(path: str) -> dict[str, Any]:
    with pathlib.Path(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        left, at, tensors = pathlib.Path(path).stat().st_size - 8 - length, 0, {}
        if left < 0 or length > 1 << 24:
            raise ValueError("it is cut short, or not a safetensors file")
        header = json.loads(file.read(length))
        more = header.pop("__metadata__", None) or {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), shape = entry["data_offsets"], torch.Size(entry["shape"])
            if not at == start <= end <= left or len(shape) > 64:
                raise ValueError("it is cut short, or its header is damaged")
            data, at = bytearray(end - start), end
            file.readinto(data)
            tensor = typed(data, getattr(torch, stored_dtypes()[entry["dtype"]])).view(shape)
            if f"{name}.complex" in more:
                tensor = torch.view_as_complex(tensor)
            if f"{name}.strides" in more and tensor.numel():
                steps = json.loads(more[f"{name}.strides"])
                used = sorted((step, size) for step, size in zip(steps, tensor.shape) if size > 1)
                if any(step != math.prod(n for _, n in used[:i]) for i, (step, _) in enumerate(used)):
                    raise ValueError("its strides are damaged")
                tensor = tensor.new_empty_strided(tensor.shape, steps).copy_(tensor)
            tensors[name] = tensor
    return tensors


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    codes = {name: code for code, name in stored_dtypes().items()}
    more, at = {"format": "pt"}, 0
    header: dict[str, Any] = {"__metadata__": more}
    for name, tensor in tensors.items():
        dtype, shape = tensor.dtype, list(tensor.shape)
        if dtype in (torch.complex32, torch.complex128):
            dtype, shape, more[f"{name}.complex"] = dtype.to_real(), [*shape, 2], "pairs"
        if (code := codes.get(str(dtype).removeprefix("torch."))) is None:
            raise ValueError(f"safetensors has no {dtype}")
        # As a clone has them: the same order, without the gaps and the repeats of a view.
        more[f"{name}.strides"] = json.dumps(torch.empty_like(tensor, device="cpu").stride())
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [at, at := at + tensor.nbytes]}
    text = json.dumps(header).encode()
    return text + b" " * (-len(text) % 8)


def write(path: pathlib.Path, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """The whole file, or else `path` stays as it was. The tensors may be on any device."""
    given = ((name, tensor.detach()) for name, tensor in tensors.items() if tensor is not None)
    aligned = dict(sorted(given, key=lambda item: -item[1].element_size()))
    header, part = _header(aligned), path.with_suffix(_UNFINISHED)
    try:
        with part.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for tensor in aligned.values():
                data = bytearray(tensor.nbytes)
                typed(data, tensor.dtype).view(tensor.shape).copy_(tensor)
                file.write(data)
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def remove_unfinished(folder: str) -> None:
    """What a process left that was ended in the middle of `write`."""
    for part in pathlib.Path(folder).glob(f"*{_UNFINISHED}") if folder else ():
        with suppress(OSError):
            part.unlink()
