"""The safetensors layout: the length of a JSON header, the header, and each tensor's bytes in row order.

It has no strides, and of the complex types only complex64. The header's metadata holds what is missing, and
other readers see such a complex tensor as pairs of reals.
"""

from __future__ import annotations

import io
import json
import math
import pathlib
import pickletools
import re
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Callable

from rocmlab.model.call import Call
from rocmlab.model.case import format_value
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.ops.core.lazy import torch

SUFFIX = ".safetensors"
_UNFINISHED_SUFFIX = f"{SUFFIX}.rocmlab-part"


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


def _safetensors_header(tensors: Mapping[str, torch.Tensor]) -> bytes:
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


def write_safetensors(path: pathlib.Path, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """The whole file, or else `path` stays as it was. The tensors may be on any device."""
    given = ((name, tensor.detach()) for name, tensor in tensors.items() if tensor is not None)
    aligned = dict(sorted(given, key=lambda item: -item[1].element_size()))
    header, part = _safetensors_header(aligned), path.with_suffix(_UNFINISHED_SUFFIX)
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
    for part in pathlib.Path(folder).glob(f"*{_UNFINISHED_SUFFIX}") if folder else ():
        with suppress(OSError):
            part.unlink()


LONGEST_PICKLE = 1 << 22  # bytes; a tensor takes about a hundred


def parsed_pickle(file: IO[bytes]) -> tuple[Any, dict[str, str]]:
    """Its value, and the type of each storage that it names. Tuples become lists, which cannot be hashed."""
    stack: Any = []
    outer: list[Any] = []
    memo: dict[Any, Any] = {}
    storages = {}
    harmless = ("torch", "OrderedDict", "Counter", "set", "complex", "bytearray", "encode")
    for opcode, value, _ in pickletools.genops(file):
        code, items = opcode.name, []
        if pickletools.markobject in opcode.stack_before:
            items, stack = stack, outer.pop()
        elif code not in ("MEMOIZE", "STOP"):
            taken = len(opcode.stack_before) - (code in ("APPEND", "SETITEM", "BUILD"))
            items = [stack.pop() for _ in range(taken)][::-1]
        if code == "MARK":
            outer.append(stack)
            stack = []
        elif code in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(name := ".".join(items or str(value).split()))
            if name.partition(".")[0] not in harmless and name.rpartition(".")[2] not in harmless:
                raise ValueError(f"it holds more than tensors, and asks to run {name[:80]!a}")
        elif code == "EMPTY_DICT" or (code == "REDUCE" and items[0] == "collections.OrderedDict"):
            stack.append({})
        elif "TUPLE" in code or code in ("EMPTY_LIST", "EMPTY_SET", "REDUCE", "NEWOBJ"):
            stack.append(items)
        elif code == "BINPERSID":
            storages[items[0][2]] = items[0][1]
            stack.append(items[0][2])
        elif code in ("SETITEM", "SETITEMS"):
            stack[-1].update(pair for pair in zip(items[::2], items[1::2]) if isinstance(pair[0], str))
        elif code in ("APPEND", "APPENDS"):
            stack[-1].extend(items)
        elif code.endswith("PUT") or code == "MEMOIZE":
            memo[len(memo) if value is None else value] = stack[-1]
        elif code.endswith("GET"):
            stack.append(memo[value])
        elif code.startswith(("BIN", "SHORT_BIN", "LONG1", "NONE", "NEWTRUE", "NEWFALSE")):
            stack.append({"NEWTRUE": True, "NEWFALSE": False}.get(code, value))
        elif code not in ("PROTO", "FRAME", "STOP", "BUILD", "ADDITEMS"):
            raise ValueError("it is not a file of plain tensors")
    return stack.pop(), storages


def dtype_named(name: str) -> torch.dtype:
    kind = name.rpartition(".")[2].removesuffix("Storage").lower().replace("complexf", "cf")
    kind = {"byte": "uint8", "untyped": "uint8", "char": "int8", "complexdouble": "cdouble"}.get(kind, kind)
    plain = re.fullmatch(r"(u?int|b?float|complex)\d\w*|c?float|c?double|half|long|int|short|bool", kind)
    dtype = getattr(torch, kind, None) if plain else None
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it holds a tensor of the type {name[:80]!a}")
    return dtype


def pickled_parts(path: str) -> tuple[Any, dict[str, str], dict[str, bytearray]]:
    """As `parsed_pickle`, and each storage's bytes."""
    size = pathlib.Path(path).stat().st_size
    with pathlib.Path(path).open("rb") as file:
        start = io.BytesIO(file.read(LONGEST_PICKLE))
        if start.getvalue().startswith(b"PK"):
            archive = zipfile.ZipFile(file)
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if any(entry.compress_type for entry in entries.values()):
                raise ValueError("it is compressed, as no file of torch.save is")
            if sum(entry.compress_size for entry in entries.values()) > size:
                raise ValueError("its parts overlap, or are cut short")
            if "byteorder" in entries and archive.read(entries["byteorder"]) != sys.byteorder.encode():
                raise ValueError("it was saved with another byte order")
            value, types = parsed_pickle(io.BytesIO(archive.read(entries["data.pkl"])[:LONGEST_PICKLE]))
            return value, types, {key: bytearray(archive.read(entries["data/" + key])) for key in types}
        # Before torch 1.6: three pickles of preamble, the value, the storages' keys, and the storages.
        if (0x1950A86A20F9469CFC6C).to_bytes(10, "little") not in start.getvalue()[:32]:
            raise ValueError("torch.save did not write it, and its name does not end in .safetensors")
        *_, (value, types), (keys, _) = (parsed_pickle(start) for _ in range(5))
        file.seek(start.tell())
        data = {}
        for key in keys:
            length = int.from_bytes(file.read(8), "little") * dtype_named(types[key]).itemsize
            if file.tell() + length > size:
                raise ValueError("it is cut short")
            data[key] = bytearray(file.read(length))
        return value, types, data


def read_pickled(path: str) -> dict[str, Any]:
    """An entry that is not a dense tensor is None."""
    value, types, data = pickled_parts(path)
    if not isinstance(value, dict):
        raise ValueError("it is not a dict of tensors by name")
    tensors = dict.fromkeys(value)
    for name, call in value.items():
        function, given = call if isinstance(call, list) and len(call) == 2 else ("", [])
        if function in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            function, given = given[0]
        if function == "torch._tensor._rebuild_from_type_v2":
            function, _, given, _ = given
        if function in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            key, offset, shape, steps, _, _, *rest = given[:8]
            flat = typed(data[key], dtype_named(rest.pop(0) if function.endswith("3") else types[key]))
            if len(shape) > 64 or not all(type(n) is int and n >= 0 for n in (offset, *shape, *steps)):
                raise ValueError("a tensor's shape is damaged")
            if all(shape) and offset + sum((n - 1) * step for n, step in zip(shape, steps)) >= len(flat):
                raise ValueError("a tensor reaches beyond its data")
            tensor, bits = flat.as_strided(shape, steps, offset), (rest and rest[0]) or {}
            tensor = tensor.conj() if bits.get("conj") else tensor
            tensors[name] = torch._neg_view(tensor) if bits.get("neg") else tensor
    return tensors


def reader_for(path: str) -> Callable[[str], dict[str, Any]]:
    """By name, so that a script can be written where the file is not."""
    return read_safetensors if path.lower().endswith(SUFFIX) else read_pickled


def _failure_reason(error: Exception) -> str:
    """Why a reader gave up."""
    said = getattr(error, "strerror", None) or (str(error)[:200] if type(error) is ValueError else "")
    return said or "it is damaged, or not a file of plain tensors"


def load_tensors(call: Call) -> dict[str, Any]:
    """The call's saved tensors, which fit it."""
    try:
        if Path(call.saved).exists() and not Path(call.saved).is_file():  # a pipe would never end
            raise ValueError("it is not a file")
        saved = reader_for(call.saved)(call.saved)
    except Exception as error:
        if OUT_OF_MEMORY.search(one_line(error)):
            raise
        raise LabError(f"cannot load the saved tensors {call.saved}: {_failure_reason(error)}") from None
    if call.used and not saved.keys() & call.used.keys():
        raise LabError(f"{call.saved} has none of this case's tensors, which are {', '.join(call.used)}")
    for name, spec in call.used.items():
        if name in saved and getattr(saved[name], "shape", None) != spec.shape:
            raise LabError(
                f"the saved {name} does not have the shape {format_value(spec.shape)} that this case needs"
            )
    return saved
