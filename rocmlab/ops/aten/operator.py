"""The operator `aten`: any ATen call as a case, its workarounds, and how it shrinks.

It is judged by the same operator in float64 on the CPU.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rocmlab.model.axes import Axis, choice, sizes
from rocmlab.model.call import ITEM_BYTES, Call, Code, Setting, TensorSpec, Values, is_floating, strides_of
from rocmlab.model.case import Case
from rocmlab.model.errors import LabError
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.aten import judge, judged_forms
from rocmlab.ops.aten.arguments import Arguments, Symbol, TensorArgument, parse
from rocmlab.ops.aten.cpu_references import CPU_REFERENCES
from rocmlab.ops.aten.product_references import scaled_mm, scaled_mm_v2
from rocmlab.ops.aten.rnn_references import LAYER_REFERENCES
from rocmlab.ops.core import remedies, tensors
from rocmlab.ops.core.remedies import Remedy, RemedyTarget
from rocmlab.ops.core.simplify import (
    AxisChanges,
    ShrinkableNumber,
    ShrinkRules,
    shrinkable_numbers,
    without_a_dimension,
)
from rocmlab.ops.core.spec import COMMON_AXES, Costs, ExpectedErrors, Operator

USUAL_SHAPE = (64, 64)
_FUNCTION = re.compile(
    r"(?:torch\.ops\.)?(?:aten(?:\.|::))?((?!__)[A-Za-z_]\w*|__i?(?:and|or|xor|lshift|rshift)__)(?:\.([A-Za-z]\w*))?",
    re.ASCII,
)
_TOUCHES_FILES = re.compile(r"\w*file\w*|save|load|_?print")
# Numbers in the upstream gradient; a prime, so that they fall differently in each row.
UPSTREAM_NUMBERS = 4099
# Convolutions and RNNs are judged as a program that asks for exact float32 would run them.
_NO_TF32 = Setting("torch.backends.cudnn.allow_tf32", False, only_on="gpu")


def _parse_function(given: Any) -> str:
    """Return an operator's name as `aten.name.overload`, however it was spelt."""
    match = _FUNCTION.fullmatch(str(given).strip())
    if not match:
        raise LabError(f"function must be an ATen operator, such as aten.addmm.default, and not {given!r}")
    if _TOUCHES_FILES.fullmatch(match[1]):
        raise LabError(f"aten.{match[1]} reads or writes outside its tensors, so rocmlab does not run it")
    return f"aten.{match[1]}.{match[2] or 'default'}"


AXES = (
    Axis("function", "The operator, as in aten.addmm.default.", "aten.gelu.default", _parse_function),
    Axis(
        "arguments",
        "As in Python: x, tensor(64, 32), dim=-1. x is the tensor that shape, layout and values describe.",
        "x",
        lambda given: str(parse(str(given).strip())),
        separator=";",
    ),
    sizes("shape", "Of x. Default: 64x64.", None),
    choice(
        "dtype",
        "Of x, and of each tensor that names none.",
        *tensors.DTYPE.choices,
        "complex64",
        "complex128",
    ),
    choice("layout", "Memory layout of x.", *tensors.LAYOUTS, "column_major", optional=True),
    replace(tensors.VALUES, default=None),
    choice("mode", "train: also the gradient of the first floating tensor.", "eval", "train", optional=True),
    *tensors.INPUT_DETAILS,
    *COMMON_AXES,
)


def _shape_of_x(case: Case) -> tuple[int, ...]:
    """Return the shape of the tensor `x`. It is empty if the arguments do not use `x`."""
    used = any(isinstance(leaf, Symbol) and leaf == "x" for leaf in parse(case["arguments"]).leaves())
    return tuple(case.get("shape", USUAL_SHAPE)) if used else ()


def tiled(numbers: Any, like: Any) -> Any:
    """Repeat `numbers` to fill a tensor like `like`. That makes the upstream gradient.

    It cannot be drawn beforehand, because only torch knows the output's shape.
    """
    return numbers.repeat(like.numel() // len(numbers) + 1)[: like.numel()].view(like.shape).to(like)


def _is_representable(dtype: str, number: Any) -> bool:
    """Return whether torch takes this number for a tensor of this dtype.

    A float that is too large becomes infinity, but torch refuses such a whole number.
    """
    bits = 8 * ITEM_BYTES[dtype] if "int" in dtype else 64
    least = 0 if dtype.startswith("uint") else -(2 ** (bits - 1))
    return not isinstance(number, int) or least <= number < least + 2**bits


def _values_of(tensor: TensorArgument, dtype: str) -> Values:
    """Return how to draw a tensor argument's numbers. Raise LabError if they do not suit the dtype."""
    if tensor.values is not None:
        if "complex" not in dtype and any(isinstance(number, complex) for number in tensor.values):
            raise LabError(f"a {dtype} tensor cannot hold complex values")
        if not all(map(partial(_is_representable, dtype), tensor.values)):
            raise LabError(f"a value does not fit {dtype}")
        return Values("given", numbers=tuple(tensor.values))
    if not is_floating(dtype):
        low, high = map(int, tensor.uniform or (0, 2 if dtype == "bool" else 1))
        if tensor.normal or not -(2**53) < low < high < 2**53:
            raise LabError(f"a {dtype} tensor takes values, or uniform=[from, to] with to above from")
        return Values("whole", high - low, low)
    wide = "complex64" if "complex" in dtype else ""
    if tensor.uniform:
        return Values("uniform", tensor.uniform[1] - tensor.uniform[0], tensor.uniform[0], draw_dtype=wide)
    mean, deviation = tensor.normal or (0, 1)
    return Values("normal", deviation, mean, draw_dtype=wide)


def _tensor_spec(tensor: TensorArgument, case: Case) -> TensorSpec:
    dtype = str(tensor.dtype or case["dtype"])
    learns = tensor.requires_grad and case.get("mode") == "train" and is_floating(dtype)
    return TensorSpec(
        tensor.shape, dtype, tensor.strides, _values_of(tensor, dtype), learns, on_cpu=tensor.on_cpu
    )


def _name_tensors(case: Case) -> tuple[Arguments, dict[str, TensorSpec]]:
    """Return the arguments with source in place of tensors and symbols, and the tensors by their names."""
    specs: dict[str, TensorSpec] = {}
    symbols = {
        "dtype": f"torch.{case['dtype']}",
        "device": "torch.device(device)",
        "cpu": "torch.device('cpu')",
    }

    def source(leaf: Any) -> Any:
        if isinstance(leaf, TensorArgument):
            name = f"t{len(specs)}"
            specs[name] = _tensor_spec(leaf, case)
            return Code(name)
        if not isinstance(leaf, Symbol):
            return leaf
        if leaf == "x":
            x = tensors.main_input(case, _shape_of_x(case))
            wide = "complex64" if "complex" in x.dtype and not x.values.steps else ""
            specs["x"] = replace(x, values=replace(x.values, draw_dtype=wide))
            return Code("x")
        return Code(symbols.get(leaf, f"torch.{leaf}"))

    return parse(case["arguments"]).map(source), specs


def call(case: Case) -> Call:
    """Describe the call that a case stands for. Raise LabError if its axes do not fit its arguments."""
    name = case["function"].split(".")[1]
    arguments, specs = _name_tensors(case)
    axes_of_x = case.axes.keys() & {"shape", "layout", "values", "strides", "scale", "shift"}
    if axes_of_x and "x" not in specs:
        raise LabError(f"{min(axes_of_x)} describes x, and the arguments have no x")
    then, helpers = judged_forms.judged_form(case["function"], arguments, next(iter(specs), ""))
    written = tuple(specs)  # only torch knows which it may write, and no other may change
    if case.get("mode") == "train":
        first = next((key for key, spec in specs.items() if is_floating(spec.dtype)), None)
        if first is None:
            raise LabError("mode train needs a floating tensor among the arguments")
        specs[first] = replace(specs[first], requires_grad=True)
        specs["grad"] = tensors.gradient(case, (UPSTREAM_NUMBERS,), "contiguous")
        helpers = (*helpers, tiled)
    return Call(
        f"torch.ops.{case['function']}",
        specs,
        arguments.positional,
        arguments.keywords,
        settings=(_NO_TF32,) if re.search("conv(?!ert)|rnn", name) else (),
        definition=CPU_REFERENCES.get(name),
        outputs=(),
        written=written,
        judged_form=then,
        upstream="tiled(grad, {})",
        helpers=helpers,
    )


def _output_dtype(result: Result, narrowest: str) -> str:
    """Return a snippet's expression for the dtype that output number `at` had in this result."""
    if result.case["function"].split(".")[1] in judged_forms.ALWAYS_COMPLEX:
        return "x.dtype.to_complex()"
    stored = result.details.get("dtypes")  # from a run file, perhaps a stranger's
    if not (isinstance(stored, list) and stored):
        return f"torch.{narrowest}"
    dtypes = [f"torch.{dtype if str(dtype) in ITEM_BYTES else narrowest}" for dtype in stored]
    return dtypes[0] if len(set(dtypes)) == 1 else f"[{', '.join(dtypes)}][at]"


def _remedies(result: Result, call: Call, machine: Machine) -> Iterator[Remedy]:
    """Yield remedies that replace the kernel, for calls in the failing dtype only."""
    function = result.case["function"]
    specs = [spec for name, spec in call.used.items() if name != "grad"]
    # A recurrent layer's two kernels share a workspace, so neither can be changed by itself.
    if not specs or function.split(".")[1] in LAYER_REFERENCES:
        return
    floating = [spec.dtype for spec in specs if is_floating(spec.dtype)]
    narrowest = min(floating, key=ITEM_BYTES.__getitem__, default=specs[0].dtype)
    target = RemedyTarget(
        function,
        kernels=(function,),
        backward=bool(call.leaves),
        dtype=_output_dtype(result, narrowest),
        only=f"any(t.dtype == torch.{narrowest} for t in tensors)",
    )
    changed_an_input = any(check.name in call.written for check in result.checks)
    if changed_an_input or re.search(r"_\.|out", function):  # an in-place or an out form
        target = replace(target, written="not torch.equal(convert(t), copy)")
    if call.definition in (scaled_mm, scaled_mm_v2):  # these kernels take nothing but float8
        asked = "next((t for t in given if isinstance(t, torch.dtype)), x.dtype)"
        yield from remedies.definition_remedies(replace(target, dtype=asked), call.definition)
        return
    yield from remedies.conversion_remedies(target, call)
    yield from remedies.cpu_remedies(target, machine, last_resort=False)
    before = [f"parts = torch._decomp.decomposition_table[torch.ops.{function}]"]
    snippet = remedies.wrapper_snippet(
        replace(target, backward=False), ["return parts(*args, **kwargs)"], before
    )
    yield Remedy(f"Compute {function} from simpler operators", snippet, last_resort=True)


def _corner(tensor: TensorArgument, shape: tuple[int, ...]) -> TensorArgument:
    """Return the tensor's first elements along each dimension, as a tensor of this smaller shape."""
    if shape == tensor.shape:
        return tensor
    values = tensor.values
    if values is not None:
        steps = strides_of(tensor.shape, "contiguous")
        places = itertools.product(*(range(0, size * step, step) for size, step in zip(shape, steps)))
        values = [values[sum(place)] for place in places]
    return replace(tensor, shape=shape, values=values)


def _with_size_replaced(case: Case, old: int, numbers_too: bool, new: int) -> AxisChanges:
    """Return the changes that make every size `old` into `new`, and with `numbers_too` every such number."""

    def sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new if size == old else size for size in shape)

    def change(leaf: Any) -> Any:
        if isinstance(leaf, TensorArgument):
            return _corner(leaf, sizes(leaf.shape))
        return new if numbers_too and type(leaf) is int and leaf == old else leaf

    return {"arguments": str(parse(case["arguments"]).map(change)), "shape": sizes(_shape_of_x(case)) or None}


def _with_tensor(arguments: Arguments, old: TensorArgument, new: TensorArgument) -> AxisChanges:
    return {"arguments": str(arguments.map(lambda leaf: new if leaf is old else leaf))}


def _with_tensor_size(arguments: Arguments, tensor: TensorArgument, dim: int, size: int) -> AxisChanges:
    return _with_tensor(
        arguments, tensor, _corner(tensor, (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    )


def _shrinkable_numbers(case: Case) -> list[ShrinkableNumber]:
    """Return the sizes to lower. Equal sizes usually must stay equal, so they first move together."""
    arguments = parse(case["arguments"])
    described = [leaf for leaf in arguments.leaves() if isinstance(leaf, TensorArgument)]
    numbers = {leaf for leaf in arguments.leaves() if type(leaf) is int}
    distinct_sizes = {*_shape_of_x(case), *(size for tensor in described for size in tensor.shape)}
    shrinkable = []
    for size in sorted(distinct_sizes, reverse=True):
        if size in numbers:
            shrinkable.append(ShrinkableNumber(size, 1, partial(_with_size_replaced, case, size, True), True))
        shrinkable.append(ShrinkableNumber(size, 1, partial(_with_size_replaced, case, size, False), True))
    shrinkable += shrinkable_numbers(case, "shape")
    for tensor in described:
        for dim, size in enumerate(tensor.shape):
            shrinkable.append(ShrinkableNumber(size, 1, partial(_with_tensor_size, arguments, tensor, dim)))
    return shrinkable


def _simpler_cases(case: Case) -> Iterator[AxisChanges]:
    """Yield changes that each drop one thing: a dimension, a tensor's strides or numbers, or a keyword."""
    arguments = parse(case["arguments"])
    yield from without_a_dimension(case)
    for tensor in (leaf for leaf in arguments.leaves() if isinstance(leaf, TensorArgument)):
        yield _with_tensor(arguments, tensor, replace(tensor, strides=None))
        if tensor.dtype is None:
            yield _with_tensor(arguments, tensor, replace(tensor, values=None, uniform=None, normal=None))
    for dropped in arguments.keywords:
        others = {name: value for name, value in arguments.keywords.items() if name != dropped}
        yield {"arguments": str(Arguments(arguments.positional, others))}


def _elements(case: Case) -> int:
    return sum(spec.elements for spec in call(case).used.values())


OPERATORS = (
    Operator(
        "aten",
        "Any ATen call, judged by the same operator in float64",
        AXES,
        call,
        judge=judge.judge,
        errors=ExpectedErrors(unsupported_reason=judge.unsupported_reason),
        prepare=judge.prepare,
        remedies=_remedies,
        shrink_rules=ShrinkRules(
            _shrinkable_numbers, _simpler_cases, kept=("function", "arguments", "shape")
        ),
        costs=Costs(judged_at_once=lambda case: 2 * _elements(case)),
        panel={"dtype": ["float32", "float16", "bfloat16"]},
    ),
)
