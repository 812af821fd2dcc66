"""Files of real tensors. One may come from a stranger, so `torch.load` never sees it.

rocmlab writes safetensors: the length of a JSON header, the header, and each tensor's bytes in row order.
That layout has no strides, and of the complex types only complex64. The header's metadata holds what is
missing, and other readers see such a complex tensor as pairs of reals.

It also reads a dict of tensors that `torch.save` wrote, without unpickling it. `weights_only=True` has let
files run code, and even an `Unpickler` that finds no class can be made to hash for ever or to fill the
memory. So the pickle is only parsed: a name stays text, and a call stays a list.

Repro scripts print the readers, which therefore use only functions, numbers and the standard library.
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
from typing import IO, Any, Callable

from rocmlab.model.call import Call
from rocmlab.model.case import format_value
from rocmlab.model.errors import OUT_OF_MEMORY, LabError, one_line
from rocmlab.ops.core.lazy import torch

SUFFIX = ".safetensors"
_UNFINISHED_SUFFIX = f"{SUFFIX}.rocmlab-part"
LONGEST_PICKLE = 1 << 22  # bytes; a tensor takes about a hundred


def stored_dtypes() -> dict[str, str]:
    """Return the name of the torch dtype for each of safetensors' codes."""
    floats = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64"}
    eights = {f"F8_{kind.upper()}": f"float8_{kind}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
    whole = {f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)}
    return {**floats, **eights, **whole, "F8_E4M3": "float8_e4m3fn", "BOOL": "bool"}


def typed(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    """Return a flat tensor of this dtype over these bytes."""
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def read_safetensors(path: str) -> dict[str, Any]:
    """Return the tensors of a safetensors file by name, with the strides that they were saved with."""
    with pathlib.Path(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        data_size = pathlib.Path(path).stat().st_size - 8 - length
        position, tensors = 0, {}
        if data_size < 0 or length > 1 << 24:
            raise ValueError("it is cut short, or not a safetensors file")
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), shape = entry["data_offsets"], torch.Size(entry["shape"])
            if not position == start <= end <= data_size or len(shape) > 64:
                raise ValueError("it is cut short, or its header is damaged")
            data, position = bytearray(end - start), end
            file.readinto(data)
            tensor = typed(data, getattr(torch, stored_dtypes()[entry["dtype"]])).view(shape)
            if f"{name}.complex" in metadata:
                tensor = torch.view_as_complex(tensor)
            if f"{name}.strides" in metadata and tensor.numel():
                steps = json.loads(metadata[f"{name}.strides"])
                used = sorted((step, size) for step, size in zip(steps, tensor.shape) if size > 1)
                if any(step != math.prod(n for _, n in used[:i]) for i, (step, _) in enumerate(used)):
                    raise ValueError("its strides are damaged")
                tensor = tensor.new_empty_strided(tensor.shape, steps).copy_(tensor)
            tensors[name] = tensor
    return tensors


def _safetensors_header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Return the JSON header for these tensors, padded to a multiple of eight bytes."""
    codes = {name: code for code, name in stored_dtypes().items()}
    metadata, start = {"format": "pt"}, 0
    header: dict[str, Any] = {"__metadata__": metadata}
    for name, tensor in tensors.items():
        dtype, shape = tensor.dtype, list(tensor.shape)
        if dtype in (torch.complex32, torch.complex128):
            dtype, shape = dtype.to_real(), [*shape, 2]
            metadata[f"{name}.complex"] = "pairs"
        if (code := codes.get(str(dtype).removeprefix("torch."))) is None:
            raise ValueError(f"safetensors has no {dtype}")
        # These are a clone's strides: the same order, without the gaps and the repeats of a view.
        metadata[f"{name}.strides"] = json.dumps(torch.empty_like(tensor, device="cpu").stride())
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, start + tensor.nbytes]}
        start += tensor.nbytes
    text = json.dumps(header).encode()
    return text + b" " * (-len(text) % 8)


def write_safetensors(path: pathlib.Path, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """Write the tensors, which may be on any device. If that fails, `path` stays as it was."""
    present = ((name, tensor.detach()) for name, tensor in tensors.items() if tensor is not None)
    aligned = dict(sorted(present, key=lambda item: -item[1].element_size()))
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
    """Delete what a process left in this folder when it was ended in the middle of writing tensors."""
    if not folder:
        return
    for part in pathlib.Path(folder).glob(f"*{_UNFINISHED_SUFFIX}"):
        with suppress(OSError):
            part.unlink()


def parsed_pickle(file: IO[bytes]) -> tuple[Any, dict[str, str]]:
    """Return a pickle's value, and the type of each storage that it names, by the storage's key.

    Tuples become lists, which cannot be hashed.
    """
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
            taken = len(opcode.stack_before)
            if code in ("APPEND", "SETITEM", "BUILD"):  # the object that they change stays on the stack
                taken -= 1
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
    """Return the dtype that a pickle names, as `torch.HalfStorage` or as `torch.float16`."""
    kind = name.rpartition(".")[2].removesuffix("Storage").lower().replace("complexf", "cf")
    kind = {"byte": "uint8", "untyped": "uint8", "char": "int8", "complexdouble": "cdouble"}.get(kind, kind)
    is_plain = re.fullmatch(r"(u?int|b?float|complex)\d\w*|c?float|c?double|half|long|int|short|bool", kind)
    dtype = getattr(torch, kind, None) if is_plain else None
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it holds a tensor of the type {name[:80]!a}")
    return dtype


def pickled_parts(path: str) -> tuple[Any, dict[str, str], dict[str, bytearray]]:
    """Return the value in an archive of `torch.save`, and the type and the bytes of each storage."""
    with pathlib.Path(path).open("rb") as file:
        start = file.read(32)
        if not start.startswith(b"PK"):
            if (0x1950A86A20F9469CFC6C).to_bytes(10, "little") in start:  # the old format's magic number
                raise ValueError(
                    "it is in the format from before torch 1.6; if you trust it, save it again with "
                    "torch.save(torch.load(old_path), new_path)"
                )
            raise ValueError("torch.save did not write it, and its name does not end in .safetensors")
        archive = zipfile.ZipFile(file)
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type for entry in entries.values()):
            raise ValueError("it is compressed, as no file of torch.save is")
        if sum(entry.compress_size for entry in entries.values()) > pathlib.Path(path).stat().st_size:
            raise ValueError("its parts overlap, or are cut short")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != sys.byteorder.encode():
            raise ValueError("it was saved with another byte order")
        value, types = parsed_pickle(io.BytesIO(archive.read(entries["data.pkl"])[:LONGEST_PICKLE]))
        return value, types, {key: bytearray(archive.read(entries["data/" + key])) for key in types}


def read_pickled(path: str) -> dict[str, Any]:
    """Return the dict that `torch.save` wrote. An entry that is not a dense tensor is None."""
    value, types, data = pickled_parts(path)
    if not isinstance(value, dict):
        raise ValueError("it is not a dict of tensors by name")
    tensors = dict.fromkeys(value)
    for name, call in value.items():
        function, arguments = call if isinstance(call, list) and len(call) == 2 else ("", [])
        if function in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            function, arguments = arguments[0]
        if function == "torch._tensor._rebuild_from_type_v2":
            function, _, arguments, _ = arguments
        if function in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            key, offset, shape, steps, _, _, *rest = arguments[:8]
            flat = typed(data[key], dtype_named(rest.pop(0) if function.endswith("3") else types[key]))
            if len(shape) > 64 or not all(type(n) is int and n >= 0 for n in (offset, *shape, *steps)):
                raise ValueError("a tensor's shape is damaged")
            if all(shape) and offset + sum((n - 1) * step for n, step in zip(shape, steps)) >= len(flat):
                raise ValueError("a tensor reaches beyond its data")
            tensor = flat.as_strided(shape, steps, offset)
            bits = rest[0] if rest and rest[0] else {}
            tensor = tensor.conj() if bits.get("conj") else tensor
            tensors[name] = torch._neg_view(tensor) if bits.get("neg") else tensor
    return tensors


def reader_for(path: str) -> Callable[[str], dict[str, Any]]:
    """Return the function that reads this file.

    It goes by the name alone, so that a script can be written where the file is not.
    """
    return read_safetensors if path.lower().endswith(SUFFIX) else read_pickled


def _failure_reason(error: Exception) -> str:
    """Return why a reader gave up. Only the system's words and the readers' own are fit to be shown."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if type(error) is ValueError and str(error):
        return str(error)[:200]
    return "it is damaged, or not a file of plain tensors"


def load_tensors(call: Call) -> dict[str, Any]:
    """Return a call's saved tensors by name. Raise LabError if they cannot be read, or do not fit it."""
    path = pathlib.Path(call.saved)
    try:
        if path.exists() and not path.is_file():  # a pipe would never end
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
