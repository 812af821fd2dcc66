"""A dict of tensors that `torch.save` wrote, read without unpickling it.

`weights_only=True` has let files run code, and even an `Unpickler` that finds no class can be made to hash
for ever or to fill the memory. So the pickle is only parsed: a name stays text, and a call stays a list.
"""

from __future__ import annotations

import io
import pathlib
import pickletools
import re
import sys
import zipfile
from typing import IO, Any

from rocmlab.ops.core.lazy import torch
from rocmlab.ops.saved.plain import typed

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
