"""repro.py for a kernel that was compiled wrongly: its source and one launch, with torch and Triton alone."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocmlab.model.narrowing import TENSORS_BESIDE
from rocmlab.model.triton_faults import SCRIPT_SAYS_WRONG
from rocmlab.ops.core.healthy_runs import SHARED_NOISES
from rocmlab.ops.core.source import literal, printed
from rocmlab.ops.core.tensor_files import read_safetensors, write_safetensors
from rocmlab.worker.recorder.judging import MOST_SAVED
from rocmlab.worker.triton_kernels import messages
from rocmlab.worker.triton_kernels.packing import TORCH_DTYPES
from rocmlab.worker.triton_kernels.sample import GridSample, SampledOutput

_MODULES = {name: name for name in ("collections", "json", "math", "pathlib", "sys", "torch", "triton")}
_HEAD = '''\
"""Triton compiles {name} wrongly. This script exits with 1 while that is so.

The right values are those of the same source in float64, for some programs of the grid.
"""
'''
_MAIN = """\
def main():
    saved = read_safetensors(pathlib.Path(__file__).with_name({file!r}))
    memory = [saved[f"memory_{{number}}"].to({device!r}) for number in range({storages})]

    def tensor(number, offset, dtype):
        data = memory[number][offset:]
        return data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)

    {name}[{grid}](
{arguments}
    )
    got = tensor({storage}, 0, {dtype}).cpu().double()[saved["places"]]
    error = (got - saved["right"]).abs().max().item()
    print(f"Triton {{triton.__version__}}: {output} is off by {{error:.3g}}; rounding explains {allowed:.3g}")
    if not error <= {allowed!r}:
        sys.exit({wrong!r})


main()
"""


class NoTritonScript(Exception):
    """The launch cannot be written as one script."""


class _KernelText:
    """Writes a launch's functions and their global names as one module."""

    def __init__(self, launch: messages.LaunchRequest) -> None:
        self.functions = launch.functions
        self.names = [ast.parse(source.text).body[0].name for source in self.functions]  # type: ignore[attr-defined]
        self.imports = set(_MODULES)
        self.globals = {**_MODULES, "main": "main", "read_safetensors": "read_safetensors"}
        if len({*self.names, *self.globals}) < len(self.names) + len(self.globals):
            raise NoTritonScript("two of its functions have the same name")
        self.globals.update({name: name for name in self.names})
        for source in self.functions:
            for name, value in source.names.items():
                if self.globals.setdefault(name, text := self._global(value)) != text:
                    raise NoTritonScript(f"{name} means two things in its functions")

    def _global(self, value: Any) -> str:
        if isinstance(value, (messages.FunctionNumber, messages.TritonName)):
            return self.value(value)
        if isinstance(value, messages.UsedAttributes):
            raise NoTritonScript("it uses a module or a class that is not Triton's")
        return f"triton.language.constexpr({self.value(value)})"

    def value(self, value: Any) -> str:
        """Return source for a value of a `LaunchRequest`."""
        if isinstance(value, messages.FunctionNumber):
            return str(self.names[value.number])
        if isinstance(value, messages.TritonName):
            self.imports.add(value.module)
            return ".".join(filter(None, (value.module, value.name)))
        if isinstance(value, messages.TritonType):
            return f"triton.language.dtype({value.name!r})"
        if isinstance(value, messages.TensorPointer):
            return f"tensor({value.storage}, {value.offset}, torch.{TORCH_DTYPES[value.dtype]})"
        if isinstance(value, messages.DescriptorArgument):
            kind = self.value(messages.TritonName("triton.tools.tensor_descriptor", "TensorDescriptor"))
            rest = [*map(list, (value.shape, value.strides, value.block_shape))]
            padding = [value.padding] if value.padding != "zero" else []
            return f"{kind}({self.value(value.base)}, {', '.join(map(literal, [*rest, *padding]))})"
        if isinstance(value, messages.NamedItems):
            items = self.value(tuple(value.values.values()))
            return f"collections.namedtuple('Items', {list(value.values)}){items}"
        if isinstance(value, tuple):
            return f"({''.join(f'{self.value(item)}, ' for item in value).rstrip()})"
        return literal(value.value if isinstance(value, messages.TypedNumber) else value)

    def blocks(self, kernel_options: str) -> list[str]:
        """Return the imports, the global names and the functions. A function's default may need a name."""
        assigned = {name: f"{name} = {text}" for name, text in self.globals.items() if name != text}
        aliases = [assigned.pop(name) for name in list(assigned) if self.globals[name] in self.names]
        decorators = ["constexpr_function" if source.is_constexpr else "jit" for source in self.functions]
        decorators[0] += kernel_options
        functions = [f"@triton.{how}\n{one.text.strip()}" for how, one in zip(decorators, self.functions)]
        imports = "\n".join(f"import {module}" for module in sorted({*self.imports, "triton.language"}))
        return [imports, "\n".join(assigned.values()), *reversed(functions), "\n".join(aliases)]


def _allowed_error(sample: GridSample, output: SampledOutput, is_checked: Any) -> float:
    """Return one error that no element of a healthy run comes near."""
    true = output.true[is_checked].double()
    errors = [
        (run[output.name].double()[is_checked] - true).abs().nan_to_num(0, 0).max() for run in sample.healthy
    ]
    return float(f"{SHARED_NOISES * max(errors, default=0):.3g}")


def write_script(sample: GridSample, name: str, kernel: Any, options: Mapping[str, Any], path: Path) -> str:
    """Return the script that shows a sample's wrong output `name`, and write its tensors to `path`."""
    launch, request = sample.launch, sample.launch.request
    if sum(memory.numel() for memory in launch.storages) > MOST_SAVED:
        raise NoTritonScript("its tensors are too large to save")
    text = _KernelText(request)
    arguments = {**request.arguments, **options}
    output = next(output for output in sample.outputs if output.name == name)
    is_checked = output.is_judged & output.true.to(output.dtype).double().isfinite()
    main = _MAIN.format(
        file=TENSORS_BESIDE,
        device=launch.storages[0].device.type,
        storages=len(launch.storages),
        name=text.names[0],
        grid=launch.grid,
        arguments="\n".join(f"        {key}={text.value(value)}," for key, value in arguments.items()),
        storage=output.written.storage,
        dtype=output.dtype,
        output=name,
        allowed=_allowed_error(sample, output, is_checked),
        wrong=SCRIPT_SAYS_WRONG,
    )
    copies = [memory.to("cpu", copy=True) for memory in launch.storages]
    for one in sample.outputs:
        one.put_back_in(copies[one.written.storage])
    saved = {f"memory_{number}": memory for number, memory in enumerate(copies)}
    write_safetensors(path, {**saved, "places": output.places[is_checked], "right": output.true[is_checked]})
    unspecialized = [one.name for one in getattr(kernel, "params", ()) if one.do_not_specialize]
    blocks = text.blocks(f"(do_not_specialize={unspecialized})" if unspecialized else "")
    blocks[0] = f"{_HEAD.format(name=text.names[0])}\n{blocks[0]}"
    return "\n\n\n".join(filter(None, (*blocks, *printed(read_safetensors), main)))
