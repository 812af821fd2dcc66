"""The functions of libdevice, NVIDIA's and AMD's, which Triton's interpreter lacks."""

from __future__ import annotations

import importlib
import inspect
import math
import re
from contextlib import suppress
from typing import Any, Callable

import numpy as np
import triton.language as tl

from rocmlab.worker.triton_kernels.interpreter.builder import JudgeBuilder
from rocmlab.worker.triton_kernels.interpreter.formats import Array
from rocmlab.worker.triton_kernels.interpreter.run_state import CannotInterpret

_MODULES = ("libdevice", "cuda.libdevice", "hip.libdevice")
_FAST_ERROR = {"tanh": 1 << 13}  # roundings; the other fast functions get _USUAL_FAST_ERROR
_USUAL_FAST_ERROR = 64
_erfc = np.vectorize(math.erfc, otypes=[float])
_AS_IN_NUMPY = (
    "abs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh "
    "hypot fmod copysign isnan isinf signbit"
)
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("div", "divide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "nearbyint": np.rint,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": _erfc,
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": lambda x: 1 / x,
    "exp10": lambda x: 10.0**x,
    "fma": lambda x, y, z: x * y + z,
    "ldexp": lambda x, power: x * 2.0**power,
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
}
_TO_WHOLE_NUMBERS = {
    "llrint": ("rint", "int64"),
    "llround": ("round", "int64"),
    "float2int_rn": ("rint", "int32"),
}


def _stand_in(name: str, builder: JudgeBuilder, semantic: Any) -> Callable[..., Any]:
    """Return a function that does what libdevice's of this name does, or else says that it cannot."""
    if name in _TO_WHOLE_NUMBERS:
        rounding, dtype = _TO_WHOLE_NUMBERS[name]
        return lambda x: _stand_in(rounding, builder, semantic)(x).to(getattr(tl, dtype))
    if name == "round":  # a half goes away from zero
        return lambda x: tl.where(x < 0, tl.ceil(x - 0.5), tl.floor(x + 0.5))
    fast = re.fullmatch(r"fast_(\w+)f", name)
    plain = fast[1] if fast else re.sub(r"_r[nzdu]$", "", name)
    error = _FAST_ERROR.get(plain, _USUAL_FAST_ERROR) if fast else 0

    def call(*arguments: Any) -> Any:
        if plain not in _FUNCTIONS:
            raise CannotInterpret(f"it calls libdevice's {name}, which the interpreter lacks")
        tensors = [semantic.to_tensor(argument) for argument in arguments]
        widest = max(tensors, key=lambda tensor: (tensor.handle.data.size, len(tensor.shape)))
        handle = builder.function(_FUNCTIONS[plain], *(tensor.handle for tensor in tensors), error=error)
        return tl.tensor(handle, tl.block_type(handle.dtype, widest.shape) if widest.shape else handle.dtype)

    return call


def install_libdevice(builder: JudgeBuilder, semantic: Any) -> None:
    """Replace every function of the libdevice modules."""
    for name in _MODULES:
        with suppress(ImportError):  # a build of Triton may have one backend only
            module = importlib.import_module(f"triton.language.extra.{name}")
            for function, _ in inspect.getmembers(module, inspect.isfunction):
                setattr(module, function, _stand_in(function, builder, semantic))
